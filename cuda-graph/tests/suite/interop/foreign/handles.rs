//! Borrowing, adopting and giving up raw handles.

use std::ptr;

use cuda_graph::prelude::*;
use cuda_graph::{ErrorKind, sys};

use crate::rig::{Mode, test};
use crate::support::other::{
    BYTES, N, Other, RawMemory, RawStream, call, made, raw_copy, survives,
};

#[test]
fn an_adopted_or_copied_graph_keeps_and_orders_its_buffers() {
    test(|rig| {
        let (other, theirs, stream, second) = (
            Other::new(rig)?,
            RawStream::new()?,
            rig.stream(),
            rig.stream(),
        );
        for copied in [false, true] {
            let (mut x, (mut source, owner)) = (stream.zeroed(N)?, RawMemory::buffer(&rig.device)?);
            // SAFETY: the graph's one kernel touches the two buffers, and the graph is destroyed once.
            let graph = unsafe {
                let raw =
                    theirs.capture(|| other.raw_mix(theirs.0, x.as_raw(), source.as_raw(), 10))?;
                let adopt = if copied {
                    Graph::copy_of_raw
                } else {
                    Graph::from_raw
                };
                let graph = adopt(&rig.device, raw, (&mut x, &source))?;
                assert_eq!((graph.as_raw() != raw, graph.len()), (copied, 1));
                copied.then(|| call!(cudaGraphDestroy(raw))).transpose()?;
                graph
            };
            let exec = graph.instantiate()?;
            for (digit, mode) in (1..).zip(Mode::ALL) {
                rig.slow_fill(&mut second.queue(), &mut source, digit, 5)?;
                exec.launch(&stream)?;
                mode.run(&mut rig.stream(), |q| q.child(&graph))?;
            }
            drop((source, graph));
            assert_eq!(second.download(&x)?, [11_223_344; N]);
            assert!(survives(&rig.device, &owner)?);
            drop(exec);
            assert!(!survives(&rig.device, &owner)?);
        }
        Ok(())
    });
}

#[test]
fn faults_null_and_default_handles_cannot_be_adopted() {
    test(|rig| {
        // SAFETY: each call is refused.
        let errors = unsafe {
            [
                Graph::from_raw(&rig.device, ptr::null_mut(), ()).unwrap_err(),
                Graph::copy_of_raw(&rig.device, ptr::null_mut(), ()).unwrap_err(),
                Stream::from_raw(ptr::null_mut()).unwrap_err(),
                Stream::from_raw(sys::cudaStreamLegacy).unwrap_err(),
                Stream::from_raw(sys::cudaStreamPerThread).unwrap_err(),
            ]
        };
        for error in errors {
            assert_eq!(error.kind(), ErrorKind::InvalidArgument, "{error}");
        }
        Ok(())
    });
}

#[test]
fn a_stream_given_up_and_adopted_again_keeps_its_work_ordered() {
    test(|rig| {
        let (stream, second) = (rig.stream(), rig.stream());
        let (mut x, handle) = (stream.zeroed(N)?, stream.as_raw());
        rig.slow_fill(&mut stream.queue(), &mut x, 1, 10)?;
        let raw = stream.into_raw()?;
        assert_eq!(raw, handle);
        rig.add(&mut second.queue(), &mut x, 10)?;
        // SAFETY: the stream was given up to us.
        let adopted = unsafe { Stream::from_raw(raw) }?;
        rig.add(&mut adopted.queue(), &mut x, 100)?;
        drop(adopted);
        assert_eq!(second.download(&x)?, [111; N]);
        Ok(())
    });
}

#[test]
fn a_borrowed_stream_orders_its_owners_work_and_may_then_be_destroyed() {
    test(|rig| {
        let (other, second) = (Other::new(rig)?, rig.stream());
        for mode in Mode::ALL {
            let (theirs, (mut x, _)) = (RawStream::new()?, RawMemory::buffer(&rig.device)?);
            // SAFETY: the stream is live for each call on the borrow, and `x` is first used on it.
            let mut borrowed = unsafe {
                other.raw_slow_fill(theirs.0, x.as_raw(), 5)?;
                Stream::borrow_raw(theirs.0)?
            };
            mode.run(&mut borrowed, |q| rig.add(q, &mut x, 1))?;
            drop(theirs);
            assert_eq!(second.download(&x)?, [6; N], "{mode:?}");
        }
        Ok(())
    });
}

#[test]
fn a_borrowed_stream_is_left_alone_while_its_owner_captures() {
    test(|rig| {
        let (theirs, second) = (RawStream::new()?, rig.stream());
        // SAFETY: the stream outlives the borrow.
        let mut borrowed = unsafe { Stream::borrow_raw(theirs.0) }?;
        let (mut x, mut doomed) = (borrowed.zeroed(N)?, borrowed.zeroed(N)?);
        let exec = borrowed.capture(|q| rig.add(q, &mut x, 1))?.instantiate()?;
        exec.launch(&borrowed)?;
        rig.add(&mut borrowed.queue(), &mut doomed, 1)?;
        let raw = theirs.capture(|| {
            let refused = [
                rig.add(&mut borrowed.queue(), &mut x, 1).map(drop),
                exec.launch(&borrowed),
                borrowed.synchronize(),
                borrowed.begin_capture().map(drop),
                // SAFETY: the stream is live.
                unsafe { Stream::borrow_raw(theirs.0) }.map(drop),
            ];
            assert_eq!(
                refused.map(|result| result.unwrap_err().kind()),
                [ErrorKind::Capture; 5]
            );
            drop((doomed, exec, borrowed));
            assert_eq!(second.download(&x)?, [1; N]);
            rig.device.synchronize()?;
            rig.device.collect()
        })?;
        // SAFETY: the graph is ours, and has no nodes.
        assert!(unsafe { Graph::from_raw(&rig.device, raw, ()) }?.is_empty());
        Ok(())
    });
}

#[test]
fn the_per_thread_stream_works_in_every_mode_on_its_own_thread_only() {
    test(|rig| {
        let (other, mut stream) = (Other::new(rig)?, Stream::per_thread(&rig.device)?);
        let (mut x, one) = (stream.zeroed(N)?, stream.upload(&[1; N])?);
        for mode in Mode::ALL {
            mode.run(&mut stream, |q| other.mix(q, &mut x, &one, 10))?;
        }
        let stream: &Stream = &stream;
        let elsewhere = || (stream.synchronize(), rig.stream().download(&x));
        let (refused, values) = std::thread::scope(|scope| scope.spawn(elsewhere).join().unwrap());
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::WrongContext);
        assert_eq!(values?, [1111; N]);
        Ok(())
    });
}

#[test]
fn raw_calls_on_a_session_fall_into_place() {
    test(|rig| {
        let (other, mut stream) = (Other::new(rig)?, rig.stream());
        let mut x = stream.zeroed(N)?;
        let mut session = stream.begin_capture()?;
        session.queue().fill(&mut x, 2)?;
        // SAFETY: the graph's other nodes declare `x` as written.
        unsafe { other.raw_mix(session.as_raw(), x.as_raw(), x.as_raw(), 10) }?;
        rig.add(&mut session.queue(), &mut x, 1)?;
        let graph = session.end()?;
        assert_eq!((graph.len(), graph.inspect()?.depth()), (3, 3));
        graph.instantiate()?.launch(&stream)?;
        assert_eq!(stream.download(&x)?, [23; N]);
        Ok(())
    });
}

#[test]
fn raw_handles_are_cudas_own() {
    test(|rig| {
        let (stream, event, pool) = (
            rig.stream(),
            Event::new(&rig.device)?,
            MemoryPool::new(&rig.device)?,
        );
        let (mut x, pinned) = (stream.zeroed(N)?, PinnedBuffer::<u32>::new(&rig.device, N)?);
        let exec = Graph::record(&rig.device, |q| rig.add(q, &mut x, 3))?.instantiate()?;
        let raw = stream.as_raw();
        // SAFETY: every handle is live, and the host reads only after waiting.
        unsafe {
            let kernel = made(|kernel| {
                call!(cudaLibraryGetKernel(
                    kernel,
                    rig.module.as_raw(),
                    c"mix".as_ptr()
                ))
            })?;
            assert_eq!(
                kernel.cast_const().cast(),
                rig.module.kernel("mix")?.as_raw()
            );
            let from_pool = made(|out| {
                call!(cudaMallocFromPoolAsync(
                    out,
                    BYTES,
                    pool.as_raw().unwrap(),
                    raw
                ))
            })?;
            call!(cudaGraphLaunch(exec.as_raw()?, raw))?;
            raw_copy(raw, from_pool.cast(), x.as_raw())?;
            raw_copy(raw, pinned.as_raw(), from_pool.cast())?;
            call!(cudaFreeAsync(from_pool, raw))?;
            stream.record_event(&event)?;
            call!(cudaEventSynchronize(event.as_raw()))?;
            assert_eq!(std::slice::from_raw_parts(pinned.as_raw(), N), [3; N]);
        }
        Ok(())
    });
}
