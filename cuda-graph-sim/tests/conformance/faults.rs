//! After a kernel faults.

use std::sync::mpsc;

use cuda_graph_sim::Child;

use crate::objects::attach_object;
use crate::rig::*;

const LOST: Code = Code::cudaErrorLaunchFailure;

#[test]
fn faults_a_trap_fails_every_later_call_and_skips_host_functions() {
    Child::trapping().run(|| {
        let rig = Rig::new();
        let (sender, host_node) = mpsc::channel();
        let graph = capture(rig.s, || {
            write_slowly(rig.x, 1, rig.s);
            launch(c"trap_now", &[], rig.s);
            on_host(rig.s, move || sender.send(()).unwrap());
        });
        let released = attach_object(graph);
        let exec = make!(cudaGraphInstantiateWithFlags(_, graph, 0));
        ok!(cudaGraphDestroy(graph));
        ok!(cudaEventRecord(rig.event, rig.t));
        ok!(cudaGraphLaunch(exec, rig.s));

        assert_eq!(code!(cudaStreamSynchronize(rig.s)), LOST);
        assert_eq!(code!(cudaStreamSynchronize(rig.t)), LOST);
        assert_eq!(code!(cudaEventQuery(rig.event)), LOST);
        ok!(cudaGraphExecDestroy(exec));
        assert_eq!(code!(cudaFree(rig.x.cast())), LOST);
        assert_eq!(released.recv_timeout(PATIENCE), Ok(()));
        assert!(host_node.try_recv().is_err());
    });
}

#[test]
fn faults_a_callback_is_told_of_a_trap_without_any_further_call() {
    Child::trapping().run(|| {
        let rig = Rig::new();
        let trap = kernel(c"trap_now");
        let _: cudaFuncAttributes = make!(cudaFuncGetAttributes(_, trap));
        let gate = Gate::close(rig.s);
        assert_eq!(try_launch(trap, 1, 1, &[], rig.s), OK);
        let told = callback(rig.s);
        gate.open();
        assert_eq!(told.recv_timeout(PATIENCE), Ok(LOST));
    });
}
