//! Graphs built node by node.

use std::ptr::{null, null_mut};
use std::sync::mpsc;

use crate::nodes::*;
use crate::rig::*;

#[test]
fn faults_a_cycle_is_refused_only_at_instantiation() {
    with_rig(|rig| {
        let graph = rig.graph();
        let first = Params::empty().add_to(graph, &[]);
        let second = Params::empty().add_to(graph, &[first]);
        ok!(compat::cudaGraphAddDependencies(
            graph,
            &second,
            &first,
            null(),
            1
        ));
        assert_eq!(try_instantiate(graph), INVALID);
    });
}

#[test]
fn faults_foreign_and_repeated_dependencies_are_refused() {
    with_rig(|rig| {
        let graph = rig.graph();
        let node = Params::empty().add_to(graph, &[]);
        assert_eq!(Params::empty().try_add(rig.graph(), &[node]), Err(INVALID));
        assert_eq!(Params::empty().try_add(graph, &[node, node]), Err(INVALID));
    });
}

#[test]
fn faults_nodes_of_no_length_are_refused() {
    with_rig(|rig| {
        assert_eq!(
            Params::copy(rig.x, rig.at(1), 0).try_add(rig.graph(), &[]),
            Err(INVALID)
        );
        assert_eq!(
            Params::fill(rig.x, 0, 1, 0).try_add(rig.graph(), &[]),
            Err(INVALID)
        );
    });
}

#[test]
fn fills_repeat_an_element_of_one_two_or_four_bytes() {
    with_rig(|rig| {
        let graph = rig.graph();
        Params::fill(rig.at(0), 0xab, 1, 3).add_to(graph, &[]);
        Params::fill(rig.at(1), 0x1234, 2, 3).add_to(graph, &[]);
        Params::fill(rig.at(3), 0x0102_0304, 4, 2).add_to(graph, &[]);
        assert_eq!(
            rig.run(rig.exec(graph)),
            [
                0x00ab_abab,
                0x1234_1234,
                0x1234,
                0x0102_0304,
                0x0102_0304,
                0
            ]
        );
    });
}

#[test]
fn a_copy_node_follows_both_pitches() {
    with_rig(|rig| {
        upload(rig.at(16), &[1, 2, 3, 4, 5, 6], rig.s);
        let graph = rig.graph();
        Params::copy_rows((rig.x, 4), (rig.at(16), 3), 2, 2).add_to(graph, &[]);
        assert_eq!(rig.run(rig.exec(graph)), [1, 2, 0, 0, 4, 5, 0]);
    });
}

#[test]
fn a_child_is_a_copy_that_runs_between_its_neighbours() {
    with_rig(|rig| {
        let (parent, child) = (rig.graph(), rig.capture(|| multiply(rig.x, 10, rig.s)));
        let before = Params::add(rig.x, 2).add_to(parent, &[]);
        let nested = Params::child(child).add_to(parent, &[before]);
        Params::add(rig.x, 3).add_to(parent, &[nested]);
        Params::add(rig.at(1), 1).add_to(child, &[]);

        let mut copy = null_mut();
        ok!(cudaGraphChildGraphNodeGetGraph(nested, &mut copy));
        assert_eq!(types(copy), [Type::cudaGraphNodeTypeKernel]);
        assert_eq!(edges(parent), [(0, 1, 0), (1, 2, 0)]);
        assert_eq!(
            rig.run(rig.exec(rig.keep(make!(cudaGraphClone(_, parent))))),
            [23, 0]
        );
    });
}

#[test]
fn a_host_node_sees_the_work_before_it() {
    with_rig(|rig| {
        let graph = rig.capture(|| write_slowly(rig.pinned, 7, rig.s));
        let ((sender, seen), pinned) = (mpsc::channel(), Anywhere(rig.pinned));
        let look = move || {
            // SAFETY: the memory is live, and its writer has finished.
            let word = unsafe { pinned.get().read_volatile() };
            sender.send(word).unwrap();
        };
        Params::host(once(look)).add_to(graph, &nodes(graph));
        ok!(cudaGraphLaunch(rig.exec(graph), rig.s));
        assert_eq!(seen.recv_timeout(PATIENCE), Ok(7));
    });
}

#[test]
fn event_nodes_order_two_graphs() {
    with_rig(|rig| {
        let producer = rig.capture(|| write_slowly(rig.x, 4, rig.s));
        Params::of(Type::cudaGraphNodeTypeEventRecord, |members| {
            members.eventRecord.event = rig.event
        })
        .add_to(producer, &nodes(producer));
        let consumer = rig.graph();
        let wait = Params::of(Type::cudaGraphNodeTypeWaitEvent, |members| {
            members.eventWait.event = rig.event
        });
        Params::add(rig.x, 1).add_to(consumer, &[wait.add_to(consumer, &[])]);
        let (producer, consumer) = (rig.exec(producer), rig.exec(consumer));
        ok!(cudaGraphLaunch(producer, rig.t));
        assert_eq!(rig.run(consumer), [5]);
    });
}

#[test]
fn launches_of_one_exec_on_two_streams_do_not_overlap() {
    with_rig(|rig| {
        let exec = rig.exec(rig.capture(|| {
            copy(rig.at(1), rig.x, 1, rig.s);
            write_slowly(rig.x, 9, rig.s);
        }));
        ok!(cudaGraphUpload(exec, rig.t));
        ok!(cudaGraphLaunch(exec, rig.t));
        assert_eq!(rig.run(exec), [9, 9]);
    });
}

#[test]
fn faults_a_node_of_a_modules_kernel_cannot_be_read_back() {
    with_rig(|rig| {
        let node = Params::add(rig.x, 77).add_to(rig.graph(), &[]);
        let mut params = cudaKernelNodeParams::default();
        assert_eq!(
            code!(cudaGraphKernelNodeGetParams(node, &mut params)),
            Code::cudaErrorInvalidDeviceFunction
        );
    });
}
