//! Streams, events, host functions, and what each thread has of its own.

use std::ffi::CStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::mpsc;
use std::time::Duration;

use crate::rig::*;

const NOT_READY: Code = Code::cudaErrorNotReady;

#[test]
fn an_event_orders_two_streams() {
    with_rig(|rig| {
        write_slowly(rig.x, 4, rig.t);
        rig.order(rig.t, rig.s);
        rig.add(1);
        assert_eq!(download(rig.x, rig.s), [5]);
    });
}

#[test]
fn the_legacy_stream_is_ordered_with_blocking_streams() {
    with_rig(|rig| {
        let blocking = rig.stream(cudaStreamDefault, 0);
        write_slowly(rig.x, 4, cudaStreamPerThread);
        add(rig.x, 1, cudaStreamLegacy);
        multiply(rig.x, 3, blocking);
        assert_eq!(download(rig.x, std::ptr::null_mut()), [15]);
    });
}

#[test]
fn a_held_stream_holds_up_no_other() {
    with_rig(|rig| {
        let gate = Gate::close(cudaStreamPerThread);
        add(rig.at(1), 1, cudaStreamPerThread);
        rig.add(2);
        assert_eq!(download(rig.x, rig.s), [2]);
        assert_eq!(
            on_another_thread(&|| code!(cudaStreamSynchronize(cudaStreamPerThread))),
            OK
        );
        assert!((0..10).all(|_| code!(cudaStreamQuery(cudaStreamPerThread)) == NOT_READY));
        gate.open();
        assert_eq!(rig.read(), [2, 1]);
    });
}

#[test]
fn a_destroyed_stream_finishes_its_work() {
    with_rig(|rig| {
        let stream = make!(cudaStreamCreateWithFlags(_, cudaStreamNonBlocking));
        let gate = Gate::close(stream);
        add(rig.pinned, 6, stream);
        ok!(cudaEventRecord(rig.event, stream));
        ok!(cudaStreamDestroy(stream));
        assert_eq!(
            (code!(cudaEventQuery(rig.event)), code!(cudaGetLastError())),
            (NOT_READY, OK)
        );
        gate.open();
        ok!(cudaEventSynchronize(rig.event));
        assert_eq!(rig.peek(), 6);
    });
}

#[test]
fn polling_ends_with_the_work_done() {
    with_rig(|rig| {
        write_slowly(rig.pinned, 8, rig.s);
        while code!(cudaStreamQuery(rig.s)) == NOT_READY {
            std::thread::yield_now();
        }
        assert_eq!(rig.peek(), 8);
    });
}

#[test]
fn a_callback_fires_without_any_further_call() {
    with_rig(|rig| {
        write_slowly(rig.pinned, 3, rig.s);
        assert_eq!(
            (callback(rig.s).recv_timeout(PATIENCE), rig.peek()),
            (Ok(OK), 3)
        );
    });
}

#[test]
fn host_functions_of_two_streams_take_turns() {
    with_rig(|rig| {
        let [inside, most] = [(); 2].map(|()| Arc::new(AtomicU32::new(0)));
        for stream in [rig.s, rig.t] {
            let (inside, most) = (inside.clone(), most.clone());
            on_host(stream, move || {
                most.fetch_max(inside.fetch_add(1, SeqCst) + 1, SeqCst);
                std::thread::sleep(Duration::from_millis(20));
                inside.fetch_sub(1, SeqCst);
            });
        }
        ok!(cudaDeviceSynchronize());
        assert_eq!(most.load(SeqCst), 1);
    });
}

#[test]
fn faults_a_host_function_may_not_call_cuda() {
    with_rig(|rig| {
        let ((sender, codes), other) = (mpsc::channel(), Anywhere(rig.t));
        on_host(rig.s, move || {
            sender.send(code!(cudaStreamQuery(other.get()))).unwrap()
        });
        ok!(cudaStreamSynchronize(rig.s));
        assert_eq!(codes.try_recv(), Ok(Code::cudaErrorNotPermitted));
    });
}

#[test]
fn faults_only_timed_events_measure_time() {
    with_rig(|rig| {
        let [start, end] = [(); 2].map(|()| rig.new_event(cudaEventDefault));
        ok!(cudaEventRecord(start, rig.s));
        write_slowly(rig.x, 1, rig.s);
        ok!(cudaEventRecord(end, rig.s));
        ok!(cudaEventRecord(rig.event, rig.s));
        ok!(cudaStreamSynchronize(rig.s));
        let milliseconds: f32 = make!(compat::cudaEventElapsedTime(_, start, end));
        assert!(milliseconds > 0.0);
        let code = code!(compat::cudaEventElapsedTime(&mut 0.0, start, rig.event));
        assert_eq!(code, Code::cudaErrorInvalidResourceHandle);
    });
}

#[test]
fn faults_the_last_error_is_kept_for_each_thread_until_read() {
    with_rig(|rig| {
        let refused = Code::cudaErrorInvalidDevice;
        assert_eq!(code!(cudaSetDevice(1000)), refused);
        ok!(cudaStreamSynchronize(rig.s));
        assert_eq!(on_another_thread(&|| code!(cudaGetLastError())), OK);
        assert_eq!(
            [code!(cudaPeekAtLastError()), code!(cudaGetLastError())],
            [refused; 2]
        );
        ok!(cudaGetLastError());
    });
}

#[test]
fn an_unknown_code_has_a_name_too() {
    cuda_graph_sim::init();
    // SAFETY: the result is a static C string, whatever the code.
    let name = |code| unsafe { CStr::from_ptr(cudaGetErrorName(code)) };
    assert_eq!(name(NOT_READY), c"cudaErrorNotReady");
    assert_eq!(name(cudaError(12345)), c"unrecognized error code");
}

#[test]
fn a_blocking_copy_follows_blocking_streams() {
    with_rig(|rig| {
        write_slowly(rig.x, 4, cudaStreamPerThread);
        ok!(cudaMemcpy(rig.pinned.cast(), rig.x.cast(), 4, ANY_WAY));
        assert_eq!(rig.peek(), 4);
    });
}
