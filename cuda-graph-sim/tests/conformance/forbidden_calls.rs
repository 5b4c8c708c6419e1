//! Ordinary calls that ruin a capture, by its mode and by the thread that makes them.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::null_mut;

use crate::rig::*;

const LOST: (Code, Code) = (
    Code::cudaErrorStreamCaptureUnsupported,
    Code::cudaErrorStreamCaptureInvalidated,
);

/// An object that one call under test makes and the next releases.
struct Slot<T>(Cell<*mut T>);

impl<T> Slot<T> {
    fn new() -> Self {
        Self(Cell::new(null_mut()))
    }

    fn out(&self) -> *mut *mut T {
        self.0.as_ptr()
    }

    fn get(&self) -> *mut T {
        self.0.get()
    }
}

/// Makes each call during a capture of its own. If `forbidden`, each must ruin it.
fn check(mode: cudaStreamCaptureMode, elsewhere: bool, relaxed: bool, forbidden: bool) {
    with_rig(|rig| {
        let during_capture = |call: &dyn Fn() -> Code| {
            let guarded = || {
                let mut mode = if relaxed { RELAXED } else { GLOBAL };
                ok!(cudaThreadExchangeStreamCaptureMode(&mut mode));
                let code = call();
                ok!(cudaThreadExchangeStreamCaptureMode(&mut mode));
                code
            };
            ok!(cudaStreamBeginCapture(rig.s, mode));
            rig.add(1);
            (
                if elsewhere {
                    on_another_thread(&guarded)
                } else {
                    guarded()
                },
                rig.end(),
            )
        };

        let graph = rig.capture(|| rig.add(1));
        let pool = make!(cudaDeviceGetDefaultMemPool(_, 0));
        let (memory, exec) = (Slot::<c_void>::new(), Slot::new());
        ok!(cudaEventRecord(rig.event, rig.t));
        ok!(cudaDeviceSynchronize());
        let calls: [(&str, &dyn Fn() -> Code); 12] = [
            ("malloc", &|| code!(cudaMalloc(memory.out(), 64))),
            ("free", &|| code!(cudaFree(memory.get()))),
            ("pin", &|| code!(cudaHostAlloc(memory.out(), 64, 0))),
            ("unpin", &|| code!(cudaFreeHost(memory.get()))),
            ("malloc on a stream", &|| {
                code!(cudaMallocAsync(memory.out(), 64, rig.t))
            }),
            ("free on a stream", &|| {
                code!(cudaFreeAsync(memory.get(), rig.t))
            }),
            ("wait for a stream", &|| code!(cudaStreamSynchronize(rig.t))),
            ("query an event", &|| code!(cudaEventQuery(rig.event))),
            ("wait for an event", &|| {
                code!(cudaEventSynchronize(rig.event))
            }),
            ("trim", &|| code!(cudaMemPoolTrimTo(pool, 0))),
            ("instantiate", &|| {
                code!(cudaGraphInstantiateWithFlags(exec.out(), graph, 0))
            }),
            ("destroy an exec", &|| {
                code!(cudaGraphExecDestroy(exec.get()))
            }),
        ];
        for (name, call) in calls {
            assert_eq!(
                during_capture(call),
                if forbidden { LOST } else { (OK, OK) },
                "{name}"
            );
            if forbidden {
                assert_eq!(call(), OK, "{name}, after the capture");
            }
        }

        let (spare_graph, spare_stream) =
            (make!(cudaGraphCreate(_, 0)), make!(cudaStreamCreate(_)));
        assert_eq!(
            during_capture(&|| code!(cudaGraphDestroy(spare_graph))),
            (OK, OK)
        );
        assert_eq!(
            during_capture(&|| code!(cudaStreamDestroy(spare_stream))),
            (OK, OK)
        );
        assert_eq!(during_capture(&|| code!(cudaDeviceSynchronize())), LOST);
        ok!(cudaMallocAsync(memory.out(), 64, rig.s));
        assert_eq!(
            during_capture(&|| code!(cudaFreeAsync(memory.get(), rig.s))),
            (INVALID, OK)
        );
        ok!(cudaFreeAsync(memory.get(), rig.s));
    });
}

#[test]
fn faults_a_global_capture_is_ruined_from_any_thread() {
    check(GLOBAL, false, false, true);
    check(GLOBAL, true, false, true);
}

#[test]
fn faults_a_local_capture_is_ruined_only_from_its_own_thread() {
    check(LOCAL, false, false, true);
    check(LOCAL, true, false, false);
}

#[test]
fn faults_a_relaxed_thread_ruins_a_capture_only_by_waiting_for_the_device() {
    check(GLOBAL, true, true, false);
    check(LOCAL, false, true, false);
}

#[test]
fn faults_a_blocking_streams_relaxed_capture_is_ruined_only_through_stream_0() {
    with_rig(|rig| {
        let (trap, zero) = (rig.stream(0, 0), null_mut());
        let graph = rig.capture(|| rig.add(1));
        let (exec, memory) = (rig.exec(graph), Slot::<c_void>::new());
        let pool = make!(cudaDeviceGetDefaultMemPool(_, 0));
        let (add, arguments) = (kernel(c"add_scalar"), [rig.x as u64, 1, 1]);
        let on_stream_0: &[&dyn Fn() -> Code] = &[
            &|| code!(cudaMemsetAsync(rig.x.cast(), 0, 4, zero)),
            &|| code!(cudaMemcpy(rig.pinned.cast(), rig.x.cast(), 4, ANY_WAY)),
            &|| try_launch(add, 1, 1, &arguments, zero),
            &|| code!(cudaGraphLaunch(exec, zero)),
            &|| code!(cudaStreamSynchronize(zero)),
            &|| code!(cudaEventRecord(rig.event, zero)),
            &|| code!(cudaStreamWaitEvent(zero, rig.event, 0)),
            &|| code!(cudaStreamGetFlags(zero, &mut 0)),
            &|| code!(cudaStreamGetPriority(zero, &mut 0)),
            &|| code!(cudaStreamGetDevice(zero, &mut 0)),
        ];
        let others: &[&dyn Fn() -> Code] = &[
            &|| code!(cudaMalloc(memory.out(), 64)),
            &|| code!(cudaFree(memory.get())),
            &|| code!(cudaHostAlloc(memory.out(), 64, 0)),
            &|| code!(cudaFreeHost(memory.get())),
            &|| code!(cudaMemPoolTrimTo(pool, 0)),
            &|| code!(cudaGraphLaunch(exec, rig.t)),
            &|| {
                code!(cudaMemcpyAsync(
                    [0_u32].as_mut_ptr().cast(),
                    rig.x.cast(),
                    4,
                    ANY_WAY,
                    rig.t
                ))
            },
            &|| code!(cudaStreamSynchronize(rig.t)),
        ];
        let ruined = (Code::cudaErrorStreamCaptureImplicit, LOST.1);
        for (calls, expected) in [(on_stream_0, ruined), (others, (OK, OK))] {
            for elsewhere in [false, true] {
                for (index, &call) in calls.iter().enumerate() {
                    ok!(cudaStreamBeginCapture(trap, RELAXED));
                    let code = if elsewhere {
                        on_another_thread(call)
                    } else {
                        call()
                    };
                    let mut graph = null_mut();
                    let end = code!(cudaStreamEndCapture(trap, &mut graph));
                    assert_eq!((code, end), expected, "call {index}");
                    if end == OK {
                        rig.keep(graph);
                    }
                }
            }
        }
    });
}
