//! Stream capture.

use std::ptr::{null, null_mut};

use crate::nodes::*;
use crate::rig::*;

const INVALIDATED: Code = Code::cudaErrorStreamCaptureInvalidated;
const UNSUPPORTED: Code = Code::cudaErrorStreamCaptureUnsupported;

fn begin(rig: &Rig) {
    ok!(cudaStreamBeginCapture(rig.s, LOCAL));
    rig.add(1);
}

#[test]
fn captured_work_runs_only_when_launched() {
    with_rig(|rig| {
        let exec = rig.exec(rig.capture(|| rig.add(3)));
        assert_eq!(rig.read(), [0]);
        assert_eq!((rig.run(exec), rig.run(exec)), ([3], [6]));
    });
}

#[test]
fn a_fork_and_a_join_become_a_diamond() {
    with_rig(|rig| {
        let graph = rig.capture(|| {
            rig.add(1);
            rig.order(rig.s, rig.t);
            assert!(is_capturing(rig.t));
            rig.add(2);
            add(rig.at(1), 4, rig.t);
            rig.order(rig.t, rig.s);
            add(rig.at(1), 8, rig.s);
        });
        assert_eq!(edges(graph), [(0, 1, 0), (0, 2, 0), (1, 3, 0), (2, 3, 0)]);
        assert_eq!(rig.run(rig.exec(graph)), [3, 12]);
    });
}

#[test]
fn work_of_no_length_leaves_an_empty_graph_that_launches() {
    with_rig(|rig| {
        let graph = rig.capture(|| {
            copy(rig.x, rig.at(1), 0, rig.s);
            ok!(cudaMemsetAsync(rig.x.cast(), 1, 0, rig.s));
        });
        assert_eq!(nodes(graph), []);
        assert_eq!(rig.run(rig.exec(graph)), [0]);
    });
}

#[test]
fn a_captured_upload_reads_pageable_memory_at_launch() {
    with_rig(|rig| {
        let source = std::cell::Cell::new(1);
        let exec = rig.exec(rig.capture(|| copy(rig.x, source.as_ptr(), 1, rig.s)));
        source.set(2);
        assert_eq!(rig.run(exec), [2]);
    });
}

#[test]
fn dependencies_can_be_cleared() {
    with_rig(|rig| {
        let graph = rig.capture(|| {
            rig.add(1);
            ok!(compat::cudaStreamUpdateCaptureDependencies(
                rig.s,
                null_mut(),
                null(),
                0,
                1
            ));
            add(rig.at(1), 1, rig.s);
        });
        assert_eq!((nodes(graph).len(), edges(graph)), (2, vec![]));
    });
}

#[test]
fn a_node_can_be_spliced_into_a_capture() {
    with_rig(|rig| {
        let graph = rig.capture(|| {
            multiply(rig.x, 0, rig.s);
            let (mut status, mut graph, mut after, mut data, mut count) = Default::default();
            ok!(compat::cudaStreamGetCaptureInfo(
                rig.s,
                &mut status,
                null_mut(),
                &mut graph,
                &mut after,
                &mut data,
                &mut count
            ));
            // SAFETY: the call lends `count` nodes.
            let mut node = Params::add(rig.x, 2)
                .add_to(graph, unsafe { std::slice::from_raw_parts(after, count) });
            ok!(compat::cudaStreamUpdateCaptureDependencies(
                rig.s,
                &mut node,
                null(),
                1,
                1
            ));
            multiply(rig.x, 7, rig.s);
        });
        assert_eq!(edges(graph), [(0, 1, 0), (1, 2, 0)]);
        assert_eq!(rig.run(rig.exec(graph)), [14]);
    });
}

#[test]
fn a_captured_kernel_has_its_streams_priority() {
    with_rig(|rig| {
        let (mut least, mut greatest) = (1, 1);
        ok!(cudaDeviceGetStreamPriorityRange(&mut least, &mut greatest));
        assert!(least == 0 && greatest < 0);
        let urgent = rig.stream(cudaStreamNonBlocking, greatest - 1);
        let graph = rig.keep(capture(urgent, || add(rig.x, 1, urgent)));
        let (id, mut value) = (
            cudaLaunchAttributeID::cudaLaunchAttributePriority,
            Default::default(),
        );
        ok!(cudaGraphKernelNodeGetAttribute(
            nodes(graph)[0],
            id,
            &mut value
        ));
        // SAFETY: this is the member that was asked for.
        assert_eq!(unsafe { value.priority }, greatest);
    });
}

#[test]
fn faults_beginning_and_ending_out_of_turn_are_refused() {
    with_rig(|rig| {
        assert_eq!(
            code!(cudaStreamBeginCapture(cudaStreamLegacy, GLOBAL)),
            UNSUPPORTED
        );
        assert_eq!(rig.end(), Code::cudaErrorIllegalState);
        begin(rig);
        assert_eq!(
            code!(cudaStreamBeginCapture(rig.s, GLOBAL)),
            Code::cudaErrorIllegalState
        );
        assert_eq!(rig.end(), OK);
    });
}

#[test]
fn faults_ending_on_another_thread_loses_the_capture() {
    with_rig(|rig| {
        begin(rig);
        assert_eq!(
            on_another_thread(&|| rig.end()),
            Code::cudaErrorStreamCaptureWrongThread
        );
        assert!(!is_capturing(rig.s));
        assert_eq!(rig.end(), Code::cudaErrorIllegalState);
    });
}

#[test]
fn faults_a_ruined_capture_ends_and_the_next_one_works() {
    with_rig(|rig| {
        let exec = rig.exec(rig.capture(|| rig.add(1)));
        ok!(cudaEventRecord(rig.event, rig.t));
        let mistakes: [(&dyn Fn() -> Code, Code); 3] = [
            (&|| code!(cudaStreamSynchronize(rig.s)), UNSUPPORTED),
            (&|| code!(cudaGraphLaunch(exec, rig.s)), UNSUPPORTED),
            (
                &|| code!(cudaStreamWaitEvent(rig.s, rig.event, 0)),
                Code::cudaErrorStreamCaptureIsolation,
            ),
        ];
        for (mistake, refusal) in mistakes {
            begin(rig);
            assert_eq!(
                (mistake(), rig.end(), code!(cudaGetLastError())),
                (refusal, INVALIDATED, INVALIDATED)
            );
        }
        begin(rig);
        assert_eq!(rig.end(), OK);
    });
}

#[test]
fn faults_a_bad_launch_ruins_the_capture_from_cuda_13_on() {
    with_rig(|rig| {
        begin(rig);
        let code = try_launch(kernel(c"add_scalar"), 1, 2048, &[rig.x as u64, 1, 1], rig.s);
        let expected = match CUDART_VERSION / 1000 {
            12 => (Code::cudaErrorInvalidConfiguration, OK),
            _ => (INVALID, INVALIDATED),
        };
        assert_eq!((code, rig.end()), expected);
    });
}

#[test]
fn faults_an_unjoined_fork_ends_the_capture_on_both_streams() {
    with_rig(|rig| {
        begin(rig);
        rig.order(rig.s, rig.t);
        add(rig.x, 1, rig.t);
        assert_eq!(rig.end(), Code::cudaErrorStreamCaptureUnjoined);
        assert!(!is_capturing(rig.s) && !is_capturing(rig.t));
    });
}

#[test]
fn faults_a_captured_event_is_useless_until_recorded_again() {
    with_rig(|rig| {
        begin(rig);
        ok!(cudaEventRecord(rig.event, rig.s));
        assert_eq!(rig.end(), OK);
        assert_eq!(code!(cudaEventQuery(rig.event)), INVALID);
        assert_eq!(code!(cudaStreamWaitEvent(rig.t, rig.event, 0)), INVALID);
        rig.order(rig.s, rig.t);
    });
}

#[test]
fn a_capture_can_extend_an_existing_graph() {
    with_rig(|rig| {
        let graph = rig.capture(|| rig.add(2));
        ok!(cudaStreamBeginCaptureToGraph(
            rig.s,
            graph,
            nodes(graph).as_ptr(),
            null(),
            1,
            LOCAL
        ));
        multiply(rig.x, 5, rig.s);
        let mut ended = null_mut();
        ok!(cudaStreamEndCapture(rig.s, &mut ended));
        assert_eq!((ended, edges(graph)), (graph, vec![(0, 1, 0)]));
        assert_eq!(rig.run(rig.exec(graph)), [10]);
    });
}
