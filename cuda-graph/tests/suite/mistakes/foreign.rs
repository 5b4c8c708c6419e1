//! Half-ported code in a foreign closure, in an import, in raw calls on a capture, and in an adopted graph.

use std::{ptr, thread};

use cuda_graph::prelude::*;
use cuda_graph::sys::cudaStream_t;
use cuda_graph::{
    CaptureMode, ErrorKind, ExecOptions, ForeignOptions, GraphOptions, ImportOptions,
    ManagerOptions, Result,
};

use crate::rig::{Mode, Rig, release_all, test};
use crate::support::other::{
    BYTES, GRAPHS, N, Other, RawMemory, RawStream, add_weights, allocate, call, made, raw_copy,
};
use crate::support::{assert_usable, fails, run_once};

/// Other code, which is given a stream and one buffer to write.
type Work<'a> = &'a dyn Fn(cudaStream_t, *mut u32) -> Result<()>;

/// The ways in which other code's work becomes a graph.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Route {
    Recorded,
    Captured,
    Managed,
    LoopBody,
    RawCalls,
    Imported,
}

impl Route {
    const ALL: [Self; 6] = [
        Self::Recorded,
        Self::Captured,
        Self::Managed,
        Self::LoopBody,
        Self::RawCalls,
        Self::Imported,
    ];

    /// Makes a graph of `work`, launches it once on a new buffer of zeros, and returns that buffer's contents.
    fn run(self, rig: &Rig, options: GraphOptions, work: Work<'_>) -> Result<Vec<u32>> {
        let (mut stream, device) = (rig.stream(), &rig.device);
        let mut x = stream.zeroed::<u32>(N)?;
        let (address, call) = (x.as_raw(), |raw, (x,)| work(raw, x));
        // SAFETY: the work writes only `x`, or else the library refuses it.
        let mut step = |q: &mut Queue<'_>| unsafe { q.foreign((&mut x,), call) };
        let graph = match self {
            Self::Recorded => Graph::record_with(device, options, step)?.0,
            Self::LoopBody => {
                Graph::record_with(device, options, |q| q.repeat(1, |q, _| step(q)))?.0
            }
            Self::Captured => stream.capture_with(options, step)?.0,
            Self::Managed => {
                let options = ManagerOptions::new().graph(options);
                GraphManager::<u8>::with_options(device, options)?.run(&0, &stream, &mut step)?;
                return stream.download(&x);
            }
            Self::RawCalls => {
                let session = stream.begin_capture_with(options)?;
                let issued = work(session.as_raw(), address);
                session.end().and_then(|graph| issued.map(|()| graph))?
            }
            Self::Imported => {
                let options = ImportOptions::new().graph(options);
                // SAFETY: as above.
                unsafe { Graph::import(device, options, (&mut x,), call) }?.0
            }
        };
        run_once(&graph, &stream)?;
        stream.download(&x)
    }
}

#[test]
fn work_on_stream_0_is_refused_whether_or_not_the_code_notices() {
    test(|rig| {
        let other = Other::new(rig)?;
        for (route, notices) in Route::ALL.into_iter().flat_map(|r| [(r, true), (r, false)]) {
            // SAFETY: both calls write only `x`.
            let result = route.run(rig, GraphOptions::new(), &|raw, x| unsafe {
                other.raw_slow_fill(raw, x, 1)?;
                let stray = call!(cudaMemsetAsync(x.cast(), 1, BYTES, ptr::null_mut()));
                if notices { stray } else { Ok(()) }
            });
            let error = fails(result, ErrorKind::Capture, "stream 0");
            assert!(error.to_string().contains("allow_default_stream"));
        }
        assert_usable(rig, &mut rig.stream())
    });
}

#[test]
fn raw_calls_on_a_stream_whose_handle_was_taken_earlier_are_checked_too() {
    test(|rig| {
        let (other, mut stream) = (Other::new(rig)?, rig.stream());
        let (raw, x) = (stream.as_raw(), stream.zeroed::<u32>(N)?);
        // SAFETY: both calls write only `x`.
        let graph = stream.capture(|_| unsafe {
            let _ = call!(cudaMemsetAsync(
                x.as_raw().cast(),
                1,
                BYTES,
                ptr::null_mut()
            ));
            other.raw_slow_fill(raw, x.as_raw(), 1)
        });
        fails(graph, ErrorKind::Capture, "stream 0");
        assert_usable(rig, &mut stream)
    });
}

#[test]
fn a_program_whose_other_threads_use_stream_0_can_say_so() {
    test(|rig| {
        let (other, theirs) = (Other::new(rig)?, RawMemory::new()?);
        let stream_0 = ptr::null_mut;
        // SAFETY: the fill stays within their memory, and has finished when this returns.
        let on_stream_0 = || unsafe {
            call!(cudaMemsetAsync(theirs.ptr().cast(), 1, BYTES, stream_0()))?;
            call!(cudaStreamSynchronize(stream_0()))
        };
        for route in Route::ALL {
            let options = GraphOptions::new().allow_default_stream(true);
            let values = route.run(rig, options, &|raw, x| {
                thread::scope(|scope| scope.spawn(on_stream_0).join().unwrap())?;
                // SAFETY: the kernel writes only `x`.
                unsafe { other.raw_slow_fill(raw, x, 7) }
            })?;
            assert_eq!(values, [7; N], "{route:?}");
        }
        Ok(())
    });
}

#[test]
fn a_temporary_from_cuda_malloc_is_refused() {
    test(|rig| {
        let other = Other::new(rig)?;
        for route in Route::ALL {
            // SAFETY: the allocation is refused, so nothing is issued.
            let result = route.run(rig, GraphOptions::new(), &|raw, x| unsafe {
                let temporary = made(|address| call!(cudaMalloc(address, BYTES)))?;
                other.raw_slow_fill(raw, temporary.cast(), 1)?;
                other.raw_mix(raw, x, temporary.cast(), 1)?;
                call!(cudaFree(temporary))
            });
            let error = fails(result, ErrorKind::Capture, "cudaMalloc");
            assert!(error.to_string().contains("capture_mode"), "{error}");
        }
        assert_usable(rig, &mut rig.stream())
    });
}

#[test]
fn code_that_allocates_for_good_on_its_first_call_can_ask_for_relaxed_mode() {
    test(|rig| {
        let other = Other::new(rig)?;
        for route in Route::ALL {
            let workspace = std::cell::OnceCell::new();
            let options = GraphOptions::new().capture_mode(CaptureMode::Relaxed);
            // SAFETY: the workspace outlives the launch.
            let values = route.run(rig, options, &|raw, x| unsafe {
                let workspace = workspace.get_or_init(|| RawMemory::new().unwrap());
                other.raw_slow_fill(raw, workspace.ptr(), 3)?;
                raw_copy(raw, x, workspace.ptr())
            })?;
            assert_eq!(values, [3; N], "{route:?}");
        }
        Ok(())
    });
}

#[test]
fn an_upload_of_a_local_vec_is_refused() {
    test(|rig| {
        for route in Route::ALL {
            // SAFETY: the copy writes only `x`, and is never launched.
            let result = route.run(rig, GraphOptions::new(), &|raw, x| unsafe {
                raw_copy(raw, x, Vec::from([1; N]).as_ptr())
            });
            let error = result.unwrap_err().to_string();
            assert!(error.contains("pageable"), "{route:?}: {error}");
        }
        Ok(())
    });
}

#[test]
fn pageable_memory_that_outlives_the_graph_can_be_vouched_for() {
    static VALUES: [u32; N] = [5; N];
    test(|rig| {
        let (mut stream, theirs) = (rig.stream(), RawStream::new()?);
        let vouched = || ForeignOptions::new().allow_pageable(true);
        // SAFETY: the copy writes only `x`, and its source lives for ever.
        let upload = |raw, (x,)| unsafe { raw_copy(raw, x, VALUES.as_ptr()) };
        for mode in GRAPHS {
            let mut x = stream.zeroed::<u32>(N)?;
            // SAFETY: as above.
            mode.run(&mut stream, |q| unsafe {
                q.foreign_with(vouched(), (&mut x,), upload)
            })?;
            assert_eq!(stream.download(&x)?, VALUES);
        }
        let mut x = stream.zeroed::<u32>(N)?;
        let raw = theirs.capture(|| upload(theirs.0, (x.as_raw(),)))?;
        // SAFETY: as above; the graph is ours.
        let graph = unsafe {
            let plain = Graph::from_raw(&rig.device, raw, (&mut x,));
            fails(plain, ErrorKind::Check, "allow_pageable");
            Graph::from_raw_with(&rig.device, vouched(), raw, (&mut x,))?
        };
        run_once(&graph, &stream)?;
        assert_eq!(stream.download(&x)?, VALUES);
        Ok(())
    });
}

#[test]
fn a_launch_is_refused_once_the_weights_are_freed_though_their_address_is_reused() {
    test(|rig| {
        let (other, mut stream) = (Other::new(rig)?, rig.stream());
        let (mut x, weights) = (stream.zeroed(N)?, RawMemory::filled(1)?);
        let (address, graphs) = (weights.ptr(), GraphManager::<u8>::new(&rig.device)?);
        let recorded = Graph::record(&rig.device, |q| add_weights(&other, q, &mut x, address))?;
        let captured = stream.capture(|q| add_weights(&other, q, &mut x, address))?;
        let parent = Graph::record(&rig.device, |q| q.child(&recorded))?;
        let execs = [recorded, captured, parent].map(|graph| graph.instantiate().unwrap());
        // SAFETY: the kernel touches `x` and the weights, and is refused once they are gone.
        let mut keyed = |q: &mut Queue<'_>| unsafe {
            let options = ForeignOptions::new().key(0);
            q.foreign_with(options, (&mut x,), |raw, (x,)| {
                other.raw_mix(raw, x, address, 1)
            })
        };
        graphs.run(&0, &stream, &mut keyed)?;
        for exec in &execs {
            exec.launch(&stream)?;
        }
        stream.synchronize()?;

        drop(weights);
        let _next = RawMemory::filled(9)?;
        fails(
            graphs.run(&0, &stream, keyed),
            ErrorKind::Check,
            "1 freed allocation",
        );
        for exec in &execs {
            fails(exec.launch(&stream), ErrorKind::Check, "check_allocations");
        }
        assert_eq!(stream.download(&x)?, [4; N]);
        Ok(())
    });
}

#[test]
fn a_fill_or_a_copy_into_a_buffer_that_was_declared_as_read_is_refused() {
    test(|rig| {
        let (mut stream, theirs) = (rig.stream(), RawStream::new()?);
        let (input, source) = (stream.zeroed::<u32>(N)?.named("input"), RawMemory::new()?);
        // SAFETY: both stay within their memory, and are never launched.
        let writes: [Work<'_>; 2] = unsafe {
            [
                &|raw, x| call!(cudaMemsetAsync(x.cast(), 1, BYTES, raw)),
                &|raw, x| raw_copy(raw, x, source.ptr()),
            ]
        };
        for write in writes {
            for mode in GRAPHS {
                // SAFETY: as above.
                let result = mode.run(&mut stream, |q| unsafe {
                    q.foreign((&input,), |raw, (input,)| write(raw, input.cast_mut()))
                });
                fails(
                    result,
                    ErrorKind::Check,
                    "\"input\", which was declared as only read",
                );
            }
            let raw = theirs.capture(|| write(theirs.0, input.as_raw()))?;
            // SAFETY: the graph is ours, and stays so when it is refused.
            unsafe {
                let adopted = Graph::from_raw(&rig.device, raw, (&input,));
                fails(adopted, ErrorKind::Check, "declared as only read");
                call!(cudaGraphDestroy(raw))?;
            }
        }
        Ok(())
    });
}

#[test]
fn auto_free_needs_to_be_told_who_frees_the_last_allocation() {
    test(|rig| {
        let mut stream = rig.stream();
        let graph = stream.capture(|q| allocate(q, 4096, false))?;
        let options = ExecOptions::new().auto_free(true);
        let unsaid = graph.instantiate_with(options.clone());
        fails(unsaid, ErrorKind::Check, "caller_frees");
        let exec = graph.instantiate_with(options.caller_frees(false))?;
        exec.launch(&stream)?;
        drop(exec);
        release_all(&rig.device)
    });
}

#[test]
fn adopted_graphs_and_raw_calls_keep_their_order_with_all_other_foreign_work() {
    test(|rig| {
        let (other, theirs, workspace) = (Other::new(rig)?, RawStream::new()?, RawMemory::new()?);
        let mut streams = [rig.stream(), rig.stream(), rig.stream()];
        let mut outputs = [(); 3].map(|()| streams[0].zeroed::<u32>(N).unwrap());
        // SAFETY: the work touches only the workspace and `out`.
        let through_workspace = |raw, out, value| unsafe {
            other.raw_slow_fill(raw, workspace.ptr(), value)?;
            raw_copy(raw, out, workspace.ptr())
        };
        let mut execs = Vec::new();
        for (out, value) in outputs[..2].iter_mut().zip(1..) {
            let raw = theirs.capture(|| through_workspace(theirs.0, out.as_raw(), value))?;
            // SAFETY: as above; the graph is ours, and the workspace outlives it.
            execs.push(unsafe { Graph::from_raw(&rig.device, raw, (out,)) }?.instantiate()?);
        }
        let session = streams[2].begin_capture()?;
        through_workspace(session.as_raw(), outputs[2].as_raw(), 3)?;
        execs.push(session.end()?.instantiate()?);

        for (exec, stream) in execs.iter().zip(&streams) {
            exec.launch(stream)?;
        }
        for (out, value) in outputs.iter().zip(1..) {
            assert_eq!(streams[0].download(out)?, [value; N]);
        }
        Ok(())
    });
}

#[test]
fn the_address_of_a_graphs_scratch_fails_the_graph() {
    test(|rig| {
        let mut stream = rig.stream();
        for (mode, of_view) in Mode::ALL.into_iter().flat_map(|m| [(m, true), (m, false)]) {
            let result = mode.run(&mut stream, |q| {
                let scratch = q.scratch::<u32>(N)?;
                let view = scratch.view(1..)?;
                Ok(if of_view {
                    view.as_raw()
                } else {
                    scratch.as_raw()
                })
            });
            if mode == Mode::Eager {
                result?;
            } else {
                fails(result, ErrorKind::InvalidArgument, "as_raw was called");
            }
        }
        let graphs = GraphManager::<u8>::new(&rig.device)?;
        let run = |asks: bool| {
            graphs.run(&0, &stream, |q| {
                let mut scratch = q.scratch::<u32>(N)?;
                q.fill(&mut scratch, 0)?;
                Ok(asks.then(|| scratch.as_raw()))
            })
        };
        run(false)?;
        fails(run(true), ErrorKind::InvalidArgument, "as_raw was called");
        run(false).map(drop)
    });
}
