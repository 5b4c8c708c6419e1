//! Changing an exec, whole or by node.

use crate::nodes::*;
use crate::rig::*;

#[test]
fn an_update_takes_other_arguments_shapes_and_kernels_after_its_source_is_gone() {
    with_rig(|rig| {
        let source = capture(rig.s, || rig.add(1));
        let exec = rig.exec(source);
        ok!(cudaGraphDestroy(source));
        assert_eq!(
            (update(exec, rig.capture(|| rig.add(2))), rig.run(exec)),
            (Ok(()), [2])
        );
        let shape = || {
            assert_eq!(
                try_launch(kernel(c"launch_shape"), 5, 1, &[rig.x as u64], rig.s),
                OK
            )
        };
        assert_eq!(
            (update(exec, rig.capture(shape)), rig.run(exec)),
            (Ok(()), [5])
        );
    });
}

#[test]
fn an_update_takes_other_lengths_and_directions() {
    with_rig(|rig| {
        upload(rig.at(8), &[1, 2], rig.s);
        let copying = |from, words| rig.capture(|| copy(rig.x, from, words, rig.s));
        let exec = rig.exec(copying(rig.at(8), 1));
        assert_eq!(
            (update(exec, copying(rig.at(8), 2)), rig.run(exec)),
            (Ok(()), [1, 2])
        );
        assert_eq!(
            (update(exec, copying(rig.pinned, 1)), rig.run(exec)),
            (Ok(()), [0, 2])
        );
        let filling =
            |bytes| rig.capture(|| ok!(cudaMemsetAsync(rig.x.cast(), 0xff, bytes, rig.s)));
        let exec = rig.exec(filling(4));
        assert_eq!(
            (update(exec, filling(8)), rig.run(exec)),
            (Ok(()), [u32::MAX; 2])
        );
    });
}

#[test]
fn faults_a_refused_update_says_why_and_changes_nothing() {
    with_rig(|rig| {
        let exec = rig.exec(rig.capture(|| {
            rig.add(1);
            copy(rig.at(4), rig.at(8), 1, rig.s);
        }));
        let other_kind = rig.capture(|| {
            rig.add(100);
            ok!(cudaMemsetAsync(rig.at(4).cast(), 0, 4, rig.s));
        });
        assert_eq!(
            update(exec, other_kind),
            Err(Reason::cudaGraphExecUpdateErrorNodeTypeChanged)
        );
        assert_eq!(
            update(exec, rig.capture(|| rig.add(100))),
            Err(Reason::cudaGraphExecUpdateErrorTopologyChanged)
        );
        assert_eq!(
            code!(cudaGetLastError()),
            Code::cudaErrorGraphExecUpdateFailure
        );
        assert_eq!(rig.run(exec), [1]);
    });
}

#[test]
fn faults_only_the_first_graphs_nodes_address_an_exec() {
    with_rig(|rig| {
        let [first, second] = [1, 2].map(|amount| rig.capture(|| rig.add(amount)));
        let exec = rig.exec(first);
        assert_eq!(update(exec, second), Ok(()));
        assert_eq!(Params::add(rig.x, 4).set(exec, nodes(second)[0]), INVALID);
        assert_eq!(
            (
                Params::add(rig.x, 3).set(exec, nodes(first)[0]),
                rig.run(exec)
            ),
            (OK, [3])
        );
        let other_kernel = Params::kernel(c"mul_scalar", &[rig.x as u64, 5, 1]);
        assert_eq!(
            (other_kernel.set(exec, nodes(first)[0]), rig.run(exec)),
            (OK, [15])
        );
    });
}

#[test]
fn a_launch_in_flight_keeps_its_parameters() {
    with_rig(|rig| {
        upload(rig.at(8), &[3, 40], rig.s);
        let graph = rig.capture(|| {
            write_slowly(rig.at(16), 0, rig.s);
            rig.add(1);
            copy(rig.at(1), rig.at(8), 1, rig.s);
        });
        let exec = rig.exec(graph);
        ok!(cudaGraphLaunch(exec, rig.s));
        assert_eq!(Params::add(rig.x, 10).set(exec, nodes(graph)[1]), OK);
        assert_eq!(
            Params::copy(rig.at(2), rig.at(9), 1).set(exec, nodes(graph)[2]),
            OK
        );
        assert_eq!(rig.run(exec), [11, 3, 40]);
    });
}

#[test]
fn setting_a_kernels_arguments_breaks_no_capture_even_while_the_exec_runs() {
    with_rig(|rig| {
        let graph = rig.capture(|| rig.add(1));
        let (exec, node) = (rig.exec(graph), nodes(graph)[0]);
        for amount in 0..300 {
            ok!(cudaStreamBeginCapture(rig.t, GLOBAL));
            assert_eq!(Params::add(rig.x, amount).set(exec, node), OK);
            let mut captured = std::ptr::null_mut();
            ok!(cudaStreamEndCapture(rig.t, &mut captured));
            rig.keep(captured);
            if amount == 100 {
                write_slowly(rig.at(1), 1, rig.s);
            }
            ok!(cudaGraphLaunch(exec, rig.s));
        }
        assert_eq!(rig.read(), [299 * 300 / 2]);
    });
}

#[test]
fn faults_a_copy_node_cannot_be_set_from_a_pools_memory_to_other_memory() {
    with_rig(|rig| {
        let pooled: *mut std::ffi::c_void = make!(cudaMallocAsync(_, 4, rig.s));
        let graph = rig.capture(|| copy(rig.x, pooled.cast(), 1, rig.s));
        let (exec, node) = (rig.exec(graph), nodes(graph)[0]);
        for source in [rig.pinned, rig.at(8)] {
            assert_eq!(Params::copy(rig.x, source, 1).set(exec, node), INVALID);
        }
        ok!(cudaFreeAsync(pooled, rig.s));
    });
}

#[test]
fn a_child_node_can_be_set_to_a_graph_of_the_same_shape() {
    with_rig(|rig| {
        let parent = rig.graph();
        let node = Params::child(rig.capture(|| rig.add(1))).add_to(parent, &[]);
        let exec = rig.exec(parent);
        assert_eq!(
            (
                Params::child(rig.capture(|| rig.add(6))).set(exec, node),
                rig.run(exec)
            ),
            (OK, [6])
        );
    });
}
