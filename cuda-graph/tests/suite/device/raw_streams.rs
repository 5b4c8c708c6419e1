//! Streams that are borrowed, adopted, released, or a thread's own.

use std::ptr::null_mut;
use std::sync::mpsc;
use std::thread;

use cuda_graph::prelude::*;
use cuda_graph::{ErrorKind, PoolOptions, Priority, sys};

use crate::rig::test;
use crate::support::*;

fn create() -> sys::cudaStream_t {
    let mut raw = null_mut();
    // SAFETY: the output is a valid place.
    ok(unsafe { sys::cudaStreamCreateWithPriority(&mut raw, sys::cudaStreamNonBlocking, -1) });
    raw
}

#[test]
fn a_borrowed_stream_may_be_destroyed_while_its_work_is_pending() {
    test(|rig| {
        let (raw, ours) = (create(), rig.stream());
        // SAFETY: the stream is live until the last call that names the borrow.
        let mut borrowed = unsafe { Stream::borrow_raw(raw) }?;
        assert_eq!(
            (
                borrowed.as_raw(),
                borrowed.device(),
                borrowed.priority_level()
            ),
            (raw, rig.device, -1)
        );
        assert_usable(rig, &mut borrowed)?;
        let (mut x, mut y) = (borrowed.alloc(1)?, borrowed.alloc(1)?);
        let exec = borrowed
            .capture(|q| rig.slow_fill(q, &mut y, 2, SLOW))?
            .instantiate()?;
        rig.slow_fill(&mut borrowed.queue(), &mut x, 1, SLOW)?;
        exec.launch(&borrowed)?;
        // SAFETY: the stream is ours, and no later call names the borrow.
        ok(unsafe { sys::cudaStreamDestroy(raw) });
        assert_eq!([ours.download(&x)?, ours.download(&y)?], [[1], [2]]);
        rig.device.synchronize()?;
        let ((), log) = cuda_graph_sim::log_calls(|| drop(borrowed));
        assert_eq!(
            count(&log, "cudaStream") + count(&log, "cudaEventRecord"),
            0
        );
        Ok(())
    });
}

#[test]
fn a_borrowed_stream_is_refused_while_its_owner_captures_it() {
    test(|rig| {
        let (mut owner, other) = (rig.stream(), rig.stream());
        let raw = owner.as_raw();
        // SAFETY: `owner` outlives the borrow, through which no capture is begun.
        let borrowed = unsafe { Stream::borrow_raw(raw) }?;
        let mut x = borrowed.alloc(1)?;
        let exec = owner.capture(|q| q.fill(&mut x, 9))?.instantiate()?;
        rig.slow_fill(&mut borrowed.queue(), &mut x, 1, SLOW)?;
        let session = owner.begin_capture()?;
        let results = [
            borrowed.queue().fill(&mut x, 2).map(drop),
            borrowed.alloc::<u8>(1).map(drop),
            borrowed.synchronize(),
            block_on(borrowed.completion()),
            exec.launch(&borrowed),
            // SAFETY: as above.
            unsafe { Stream::borrow_raw(raw) }.map(drop),
        ];
        for result in results {
            fails(result, ErrorKind::Capture, "other code is capturing");
        }
        assert_eq!(other.download(&x)?, [1]);
        assert!(session.end()?.is_empty());
        borrowed.synchronize()
    });
}

#[test]
fn an_adopted_stream_is_destroyed_and_a_released_one_is_not() {
    test(|rig| {
        let stream = Stream::with_priority(&rig.device, Priority::Level(-1))?;
        let mut x = stream.alloc(1)?;
        rig.slow_fill(&mut stream.queue(), &mut x, 5, SLOW)?;
        let raw = stream.into_raw()?;
        assert_eq!(rig.stream().download(&x)?, [5]);
        // SAFETY: the stream was given up to us.
        let mut adopted = unsafe { Stream::from_raw(raw) }?;
        assert_eq!(adopted.priority_level(), -1);
        assert_usable(rig, &mut adopted)?;
        let ((), log) = cuda_graph_sim::log_calls(|| drop(adopted));
        assert_eq!(count(&log, "cudaStreamDestroy"), 1);
        Ok(())
    });
}

#[test]
fn default_streams_can_be_borrowed_but_not_owned() {
    test(|rig| {
        let ours = rig.stream();
        let mut digits = ours.zeroed(1)?;
        for (raw, digit) in [null_mut(), sys::cudaStreamLegacy, sys::cudaStreamPerThread]
            .into_iter()
            .zip(1..)
        {
            // SAFETY: default streams are always live.
            let (owned, borrowed) = unsafe { (Stream::from_raw(raw), Stream::borrow_raw(raw)?) };
            invalid(owned, "default stream");
            let mut next = ours.alloc(1)?;
            rig.slow_fill(&mut ours.queue(), &mut next, digit, 2)?;
            rig.mix(&mut borrowed.queue(), &mut digits, &next, 10, 0)?;
        }
        assert_eq!(ours.download(&digits)?, [123]);
        Ok(())
    });
}

#[test]
fn per_thread_streams_are_ordered_with_each_other_after_their_threads_end() {
    test(|rig| {
        let mut stream = rig.stream();
        let (mut digits, mut digit) = (stream.zeroed(1)?, stream.alloc(1)?);
        let exec = stream
            .capture(|q| rig.mix(q, &mut digits, &digit, 10, 0))?
            .instantiate()?;
        for value in 1..=3 {
            on_another_thread(|| {
                let own = Stream::per_thread(&rig.device)?;
                rig.slow_fill(&mut own.queue(), &mut digit, value, 5 - value)?;
                exec.launch(&own)
            })?;
        }
        assert_eq!(Stream::per_thread(&rig.device)?.download(&digits)?, [123]);
        Ok(())
    });
}

#[test]
fn a_second_handle_to_the_per_thread_stream_cannot_enter_a_capture() {
    test(|rig| {
        let (mut first, mut second) = (
            Stream::per_thread(&rig.device)?,
            Stream::per_thread(&rig.device)?,
        );
        let mut x = first.zeroed::<u8>(1)?;
        let graph = first.capture(|_| {
            fails(
                second.queue().fill(&mut x, 1),
                ErrorKind::Capture,
                "capturing",
            );
            fails(second.begin_capture(), ErrorKind::Capture, "capturing");
            Ok(())
        })?;
        assert!(graph.is_empty());
        assert_usable(rig, &mut second)
    });
}

#[test]
fn a_per_thread_stream_that_is_lent_to_another_thread_is_refused() {
    test(|rig| {
        let mut borrowed = Stream::per_thread(&rig.device)?;
        let lent: &Stream = &borrowed;
        fails(
            on_another_thread(|| lent.zeroed::<u8>(1)),
            ErrorKind::WrongContext,
            "another thread",
        );
        assert_usable(rig, &mut borrowed)
    });
}

#[test]
fn a_manager_captures_on_a_borrowed_stream() {
    test(|rig| {
        let (mut borrowed, graphs) = (
            Stream::per_thread(&rig.device)?,
            GraphManager::new(&rig.device)?,
        );
        let mut x = borrowed.zeroed(1)?;
        graphs.get_or_capture(&0, &mut borrowed, |q| rig.add(q, &mut x, 1))?;
        let mut session = graphs.begin_capture(&1, &mut borrowed)?;
        rig.add(&mut session.queue(), &mut x, 10)?;
        session.end()?;
        (0..2).try_for_each(|key| graphs.launch(&key, &borrowed))?;
        assert_eq!(borrowed.download(&x)?, [11]);
        Ok(())
    });
}

#[test]
fn threads_that_allocate_on_their_own_stream_end() {
    // A hang at a thread's exit would stop every later test, so this has a process of its own.
    in_child(cuda_graph_sim::Child::new(), |rig| {
        let main = Stream::per_thread(&rig.device)?;
        for turn in 0..30 {
            // Without a free list, every buffer comes from the driver and goes back to it.
            let pool =
                MemoryPool::with_options(&rig.device, PoolOptions::new().free_list(turn % 2 == 0))?;
            let mut held = pool.alloc(&main, 512)?;
            rig.slow_fill(&mut main.queue(), &mut held, 1, 1)?;
            let x = on_another_thread(|| {
                let stream = Stream::per_thread(&rig.device)?;
                let mut x = pool.alloc(&stream, 8)?;
                let graph = Graph::record(&rig.device, |q| rig.slow_fill(q, &mut x, turn, SLOW))?;
                drop(pool.zeroed::<u32>(&stream, 8)?);
                drop(pool.zeroed::<u32>(&stream, 8)?);
                run_once(&graph, &stream).map(|()| x)
            })?;
            assert_eq!(main.download(&x)?, [turn; 8]);
        }
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn a_thread_waits_for_its_own_stream_as_it_ends() {
    test(|rig| {
        let mut x = rig.stream().zeroed::<u32>(1)?;
        let log = calls(|| {
            on_another_thread(|| {
                Stream::per_thread(&rig.device)?;
                rig.slow_fill(
                    &mut Stream::per_thread(&rig.device)?.queue(),
                    &mut x,
                    1,
                    SLOW,
                )
            })
        });
        assert_eq!(count(&log, "cudaStreamSynchronize"), 1);
        Ok(())
    });
}

#[test]
fn the_wait_of_an_earlier_tests_thread_is_not_counted() {
    let ((passed, has_passed), (end, may_end)) = (mpsc::channel(), mpsc::channel::<()>());
    let earlier = thread::spawn(move || {
        test(|rig| Stream::per_thread(&rig.device).map(drop));
        passed.send(()).unwrap();
        let _ = may_end.recv();
    });
    has_passed.recv().unwrap();
    test(|_| {
        let log = calls(|| {
            drop(end);
            earlier.join().unwrap();
            Ok(())
        });
        assert_eq!(count(&log, "cudaStreamSynchronize"), 0);
        Ok(())
    });
}
