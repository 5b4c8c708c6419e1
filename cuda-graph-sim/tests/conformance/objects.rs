//! How long user objects live.

use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use crate::nodes::*;
use crate::rig::*;

/// Gives `graph` the only reference to a new object, which reports its destruction.
pub fn attach_object(graph: Graph) -> Receiver<()> {
    let (sender, released) = mpsc::channel();
    let (destructor, data) = once(move || sender.send(()).unwrap_or(()));
    let flags = cudaUserObjectFlags::cudaUserObjectNoDestructorSync.0;
    let object = make!(cudaUserObjectCreate(_, data, destructor, 1, flags));
    ok!(cudaGraphRetainUserObject(
        graph,
        object,
        1,
        cudaUserObjectRetainFlags::cudaGraphUserObjectMove.0
    ));
    released
}

/// Gives a wrong release time to happen.
fn survives(object: &Receiver<()>) -> bool {
    object.recv_timeout(Duration::from_millis(20)).is_err()
}

#[test]
fn an_object_passes_to_clones_and_parents() {
    with_rig(|rig| {
        let graph = capture(rig.s, || rig.add(1));
        let object = attach_object(graph);
        let (clone, parent) = (
            make!(cudaGraphClone(_, graph)),
            make!(cudaGraphCreate(_, 0)),
        );
        ok!(cudaGraphDestroy(graph));
        assert!(survives(&object));
        Params::child(clone).add_to(parent, &[]);
        ok!(cudaGraphDestroy(clone));
        assert!(survives(&object));
        ok!(cudaGraphDestroy(parent));
        assert_eq!(object.recv_timeout(PATIENCE), Ok(()));
    });
}

/// Has `let_go` take the object from an exec whose launch has yet to run.
fn outlives_a_launch(rig: &Rig, let_go: impl FnOnce(cudaGraphExec_t)) {
    let graph = capture(rig.s, || rig.add(1));
    let object = attach_object(graph);
    let exec = make!(cudaGraphInstantiateWithFlags(_, graph, 0));
    ok!(cudaGraphDestroy(graph));
    ok!(cudaGraphUpload(exec, rig.s));
    let gate = Gate::close(rig.s);
    ok!(cudaGraphLaunch(exec, rig.s));
    let_go(exec);
    assert!(survives(&object));
    gate.open();
    assert_eq!(rig.read(), [1]);
    assert_eq!(object.recv_timeout(PATIENCE), Ok(()));
}

#[test]
fn a_launch_keeps_its_objects_when_its_exec_is_destroyed() {
    with_rig(|rig| outlives_a_launch(rig, |exec| ok!(cudaGraphExecDestroy(exec))));
}

#[test]
fn a_launch_keeps_its_objects_when_its_exec_is_updated() {
    with_rig(|rig| {
        let other = rig.capture(|| rig.add(2));
        outlives_a_launch(rig, |exec| {
            rig.defer(move || ok!(cudaGraphExecDestroy(exec)));
            assert_eq!(update(exec, other), Ok(()));
        });
    });
}
