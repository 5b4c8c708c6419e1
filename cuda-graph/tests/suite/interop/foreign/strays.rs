//! Work that other crates' safe code puts on the per-thread stream while the library captures it, and
//! the causes that are named when CUDA refuses a call in a capture.

use cuda_graph::prelude::*;
use cuda_graph::sys::{self, cudaStreamPerThread as PER_THREAD};
use cuda_graph::{ErrorKind, GraphOptions, Result};
use cuda_graph_sim::Child;

use crate::rig::{Mode, release_all, test};
use crate::support::other::{
    GRAPHS, N, Other, RawMemory, RawStream, call, hand_over, made, raw_copy,
};
use crate::support::{assert_usable, fails, in_child};

#[test]
fn a_stray_fails_the_capture_wherever_it_stands() {
    test(|rig| {
        let (other, mut stream) = (Other::new(rig)?, Stream::per_thread(&rig.device)?);
        let (mut x, tensor, mut on_host) = (stream.zeroed(N)?, RawMemory::new()?, [0; N]);
        for at in 0..5 {
            let mut stray = |here| match here == at {
                // SAFETY: the graph is never launched. candle's `to_vec1` does this with no `unsafe`.
                true => unsafe { raw_copy(PER_THREAD, on_host.as_mut_ptr(), tensor.ptr()) },
                false => Ok(()),
            };
            let mut session = stream.begin_capture()?;
            // Asking for the raw stream vouches for nothing that goes to another.
            let _ = session.as_raw();
            let mut work = |q: &mut Queue<'_>| {
                stray(0)?;
                rig.add(q, &mut x, 1)?;
                stray(1)?;
                other.slow_fill(q, &mut x, 1)?;
                q.fork(|_| stray(2))?;
                stray(3)?;
                q.join()?;
                stray(4)
            };
            // Ignoring the error does not help.
            let _ = work(&mut session.queue());
            assert!(!session.is_capturing());
            fails(
                session.end(),
                ErrorKind::Capture,
                "1 node(s) on the per-thread stream",
            );
            assert_usable(rig, &mut stream)?;
        }
        Ok(())
    });
}

#[test]
fn declared_work_and_raw_calls_on_the_sessions_stream_fall_into_place() {
    test(|rig| {
        let (other, mut stream) = (Other::new(rig)?, Stream::per_thread(&rig.device)?);
        let (mut x, one) = (stream.zeroed(N)?, stream.upload(&[1; N])?);
        let (mut session, address) = (stream.begin_capture()?, x.as_raw());
        let raw = session.as_raw();
        // SAFETY: the graph's other nodes declare both buffers.
        let raw_mix = |stream, a| unsafe { other.raw_mix(stream, address, one.as_raw(), a) };
        raw_mix(raw, 2)?;
        rig.mix(&mut session.queue(), &mut x, &one, 3, 0)?;
        raw_mix(raw, 5)?;
        // SAFETY: the stream that the closure is given is the per-thread one.
        unsafe {
            session
                .queue()
                .foreign((&mut x,), |_, _| raw_mix(PER_THREAD, 7))
        }?;
        raw_mix(raw, 11)?;
        let graph = session.end()?;
        assert_eq!((graph.len(), graph.inspect()?.depth()), (5, 5));
        graph.instantiate()?.launch(&stream)?;
        assert_eq!(stream.download(&x)?, [((4 * 5 + 1) * 7 + 1) * 11 + 1; N]);
        Ok(())
    });
}

#[test]
fn a_raw_borrow_vouches_for_all_work_on_the_per_thread_stream() {
    test(|rig| {
        // SAFETY: the stream lives as long as the thread, and the work below outlives its graph.
        let mut stream = unsafe { Stream::borrow_raw(PER_THREAD) }?;
        let (other, mut x) = (Other::new(rig)?, stream.zeroed::<u32>(N)?);
        let graph = stream.capture(|q| {
            q.fill(&mut x, 1)?;
            // SAFETY: the fill declares `x`.
            unsafe { other.raw_slow_fill(PER_THREAD, x.as_raw(), 7) }
        })?;
        graph.instantiate()?.launch(&stream)?;
        assert_eq!(stream.download(&x)?, [7; N]);
        Ok(())
    });
}

#[test]
fn dropping_what_a_declared_call_allocated_is_no_stray() {
    test(|rig| {
        let mut stream = Stream::per_thread(&rig.device)?;
        let graph = stream.capture(|q| {
            let (_, address) = crate::support::other::allocate(q, 4096, false)?;
            // SAFETY: the call above allocated it.
            unsafe { call!(cudaFreeAsync(address, PER_THREAD)) }
        })?;
        assert_eq!(graph.audit()?.findings, []);
        let exec = graph.instantiate()?;
        (0..2).try_for_each(|_| exec.launch(&stream))
    });
}

/// Ends the capture of the per-thread stream behind the library's back, and begins another.
fn take_graph_and_capture_again() -> Result<sys::cudaGraph_t> {
    let mode = sys::cudaStreamCaptureMode::cudaStreamCaptureModeRelaxed;
    // SAFETY: cudarc has a safe function for each of these calls.
    unsafe {
        let taken = made(|graph| call!(cudaStreamEndCapture(PER_THREAD, graph)))?;
        call!(cudaStreamBeginCapture(PER_THREAD, mode)).map(|()| taken)
    }
}

#[test]
fn faults_a_graph_that_other_code_takes_keeps_its_buffers_and_their_next_capture_is_left_alone() {
    in_child(Child::new(), |rig| {
        let mut stream = Stream::per_thread(&rig.device)?;
        let (mut x, mut session) = (stream.zeroed::<u32>(N)?, stream.begin_capture()?);
        session.queue().fill(&mut x, 7)?;
        let taken = take_graph_and_capture_again()?;
        // SAFETY: cudarc has a safe function for each of these calls.
        unsafe {
            fails(
                session.queue().fill(&mut x, 8),
                ErrorKind::Capture,
                "other code ended",
            );
            drop((session, x));
            made(|graph| call!(cudaStreamEndCapture(PER_THREAD, graph)))?;
            release_all(&rig.device)?;
            assert_eq!(rig.device.allocated()?, 4 * N);
            let exec = made(|exec| call!(cudaGraphInstantiate(exec, taken, 0)))?;
            call!(cudaGraphLaunch(exec, PER_THREAD))?;
        }
        stream.synchronize()
    });
}

#[test]
fn faults_a_taken_graph_keeps_its_buffers_even_if_their_next_capture_is_broken() {
    in_child(Child::new(), |rig| {
        let mut stream = Stream::per_thread(&rig.device)?;
        let (mut x, mut session) = (stream.zeroed::<u32>(N)?, stream.begin_capture()?);
        session.queue().fill(&mut x, 7)?;
        take_graph_and_capture_again()?;
        // SAFETY: cudarc has a safe function for each of these calls.
        unsafe {
            assert!(call!(cudaStreamSynchronize(PER_THREAD)).is_err());
            drop((session, x));
            assert!(call!(cudaStreamEndCapture(PER_THREAD, &mut std::ptr::null_mut())).is_err());
            let _ = sys::cudaGetLastError();
        }
        release_all(&rig.device)?;
        assert_eq!(rig.device.allocated()?, 4 * N);
        Ok(())
    });
}

#[test]
fn a_capture_of_the_per_thread_stream_that_is_only_broken_ends_and_leaks_nothing() {
    in_child(Child::new(), |rig| {
        let mut stream = Stream::per_thread(&rig.device)?;
        let (mut x, mut session) = (stream.zeroed::<u32>(N)?, stream.begin_capture()?);
        session.queue().fill(&mut x, 7)?;
        // SAFETY: cudarc has a safe function for this call.
        assert!(unsafe { call!(cudaStreamSynchronize(PER_THREAD)) }.is_err());
        fails(session.end(), ErrorKind::Capture, "broken");
        drop(x);
        assert_usable(rig, &mut stream)?;
        release_all(&rig.device)?;
        assert_eq!(rig.device.allocated()?, 0);
        Ok(())
    });
}

#[test]
fn a_free_on_the_per_thread_stream_follows_the_raw_calls_before_it() {
    test(|rig| {
        let mut stream = Stream::per_thread(&rig.device)?;
        let mut session = stream.begin_capture()?;
        let (_, address) = crate::support::other::allocate(&mut session.queue(), 4096, false)?;
        // SAFETY: the call above allocated it, and it is freed last.
        unsafe {
            call!(cudaMemsetAsync(address, 1, 4096, session.as_raw()))?;
            assert!(session.is_capturing());
            call!(cudaFreeAsync(address, PER_THREAD))?;
        }
        let graph = session.end()?;
        assert_eq!(graph.inspect()?.depth(), graph.len());
        graph.instantiate()?.launch(&stream)?;
        stream.synchronize()
    });
}

#[test]
fn freeing_older_memory_in_a_capture_is_explained() {
    test(|rig| {
        let mut stream = rig.stream();
        // SAFETY: the output is a valid place.
        let older = made(|raw| unsafe { call!(cudaMallocAsync(raw, 64, stream.as_raw())) })?;
        for mode in GRAPHS {
            // SAFETY: CUDA refuses the call.
            let graph = mode.run(&mut stream, |q| unsafe {
                q.foreign((), |raw, ()| call!(cudaFreeAsync(older, raw)))
            });
            fails(graph, ErrorKind::Cuda, "allocated before the capture");
        }
        // SAFETY: it is still allocated.
        unsafe { call!(cudaFreeAsync(older, stream.as_raw())) }?;
        stream.synchronize()
    });
}

#[test]
fn a_stream_used_before_and_inside_a_conditional_is_explained_and_works_recorded() {
    test(|rig| {
        let (other, theirs, mut stream) = (Other::new(rig)?, RawStream::new()?, rig.stream());
        let (mut x, one, yes) = (
            stream.zeroed(N)?,
            stream.upload(&[1; N])?,
            stream.upload(&[1u32])?,
        );
        // SAFETY: the kernel touches only the two buffers, on a stream that is forked and joined.
        let mut on_their_stream = |q: &mut Queue<'_>| unsafe {
            q.foreign((&mut x, &one), |raw, (x, one)| {
                hand_over(raw, theirs.0)?;
                other.raw_mix(theirs.0, x, one, 1)?;
                hand_over(theirs.0, raw)
            })
        };
        let mut step = |q: &mut Queue<'_>| {
            on_their_stream(q)?;
            q.if_then(&yes, &mut on_their_stream)
        };
        let captured = stream.capture_with(GraphOptions::new(), &mut step);
        fails(captured, ErrorKind::Capture, "Graph::record");
        Mode::Recorded.run(&mut stream, step)?;
        assert_eq!(stream.download(&x)?, [2; N]);
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU: the simulator has no managed memory or batched copies"]
fn a_prefetch_and_a_batched_copy_are_named() {
    /// # Safety
    /// The stream is being captured, so CUDA refuses either call.
    unsafe fn refused(batch: bool, managed: *mut u8, raw: sys::cudaStream_t) -> Result<()> {
        let mut attributes = sys::cudaMemcpyAttributes {
            srcAccessOrder: sys::cudaMemcpySrcAccessOrder::cudaMemcpySrcAccessOrderStream,
            ..Default::default()
        };
        let (to, from) = (managed.cast(), managed.wrapping_add(64).cast_const().cast());
        // SAFETY: the caller's promise; each array has the one entry that is passed.
        let status = unsafe {
            if batch {
                sys::compat::cudaMemcpyBatchAsync(
                    &to,
                    &from,
                    &8,
                    1,
                    &mut attributes,
                    &mut 0,
                    1,
                    raw,
                )
            } else {
                sys::compat::cudaMemPrefetchAsync(from, 64, sys::compat::device_location(0), 0, raw)
            }
        };
        Err(cuda_graph::Error::from_cuda("the call", status.0))
    }
    test(|rig| {
        let mut stream = rig.stream();
        // SAFETY: the output is a valid place.
        let managed =
            made(|raw| unsafe { call!(cudaMallocManaged(raw, 4096, sys::cudaMemAttachGlobal)) })?;
        for (batch, cause) in [(false, "prefetch"), (true, "batched copy")] {
            // SAFETY: CUDA refuses the call.
            let graph = stream.capture(|q| unsafe {
                q.foreign((), |raw, ()| refused(batch, managed.cast(), raw))
            });
            let error = fails(graph, ErrorKind::Capture, cause);
            assert!(
                error.to_string().contains("before or between launches"),
                "{error}"
            );
        }
        // SAFETY: the memory is ours, and the other call takes no arguments.
        unsafe {
            let _ = sys::cudaGetLastError();
            call!(cudaFree(managed))
        }
    });
}
