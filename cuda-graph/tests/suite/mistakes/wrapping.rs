//! Wrapping other code's memory twice, beyond its end, or with nothing to keep it alive.

use std::sync::Arc;

use cuda_graph::prelude::*;
use cuda_graph::{ErrorKind, Outcome, Result};

use crate::rig::{Mode, Rig, test};
use crate::support::other::{N, RawMemory, survives};
use crate::support::{SLOW, fails, invalid};

/// Wraps `len` elements from `start` on, with no owner.
fn wrap(rig: &Rig, memory: &RawMemory, start: usize, len: usize) -> Result<DeviceBuffer<u32>> {
    // SAFETY: the tests keep the memory while work on it runs, and the library refuses the rest.
    unsafe { DeviceBuffer::from_raw(&rig.device, memory.ptr().wrapping_add(start), len, ()) }
}

#[test]
fn two_wrappings_of_the_same_bytes_are_ordered_as_one() {
    test(|rig| {
        let (mut stream, memory) = (rig.stream(), RawMemory::new()?);
        let (mut first, second) = (wrap(rig, &memory, 0, N)?, wrap(rig, &memory, 0, N)?);
        let mut out = stream.zeroed(N)?;
        for (mode, value) in Mode::ALL.into_iter().zip(1..) {
            mode.run(&mut stream, |q| {
                q.fork(|q| rig.slow_fill(q, &mut first, value, SLOW))?;
                q.copy(&second, &mut out)
            })?;
            assert_eq!(stream.download(&out)?, [value; N]);
        }
        Ok(())
    });
}

#[test]
fn a_new_wrapping_follows_the_work_of_dropped_ones() {
    test(|rig| {
        let (producer, consumer, memory) = (rig.stream(), rig.stream(), RawMemory::new()?);
        rig.slow_fill(
            &mut producer.queue(),
            &mut wrap(rig, &memory, 0, N)?,
            5,
            SLOW,
        )?;
        let (_front, back) = (wrap(rig, &memory, 0, 1)?, wrap(rig, &memory, 1, N - 1)?);
        assert_eq!(consumer.download(&back)?, [5; N - 1]);
        Ok(())
    });
}

#[test]
fn a_wrapping_that_overlaps_another_buffer_or_leaves_its_allocation_is_refused() {
    test(|rig| {
        let (stream, memory) = (rig.stream(), RawMemory::new()?);
        invalid(wrap(rig, &memory, 1, N), "its allocation has only 12");
        let mut front = wrap(rig, &memory, 0, 2)?.named("front");
        let graph = Graph::record(&rig.device, |q| q.fill(&mut front, 0))?;
        invalid(wrap(rig, &memory, 1, 2), "overlaps the buffer \"front\"");
        drop(front);
        invalid(wrap(rig, &memory, 1, 2), "a graph still holds");
        wrap(rig, &memory, 2, 2)?;
        drop(graph);
        wrap(rig, &memory, 1, 2)?;

        let own = stream.zeroed::<u32>(N)?;
        // SAFETY: it is refused.
        let again = unsafe { DeviceBuffer::from_raw(&rig.device, own.as_raw(), N, ()) };
        invalid(again, "overlaps the buffer");
        Ok(())
    });
}

#[test]
fn memory_that_is_wrapped_anew_for_each_run_is_the_same_buffer_and_piles_up_no_owners() {
    test(|rig| {
        let (stream, memory) = (rig.stream(), RawMemory::filled(0)?);
        let graphs = GraphManager::<u8>::new(&rig.device)?;
        for turn in 0..20 {
            // SAFETY: the owner holds `N` elements, which nothing else accesses.
            let mut x =
                unsafe { DeviceBuffer::from_raw(&rig.device, memory.ptr(), N, memory.clone()) }?;
            let outcome = graphs.run(&0, &stream, |q| rig.add(q, &mut x, 1))?;
            assert_eq!(outcome == Outcome::Unchanged, turn > 0);
        }
        let watch = Arc::downgrade(&memory);
        assert_eq!(stream.download(&wrap(rig, &memory, 0, N)?)?, [20; N]);
        drop(memory);
        assert!(survives(&rig.device, &watch)?);
        assert_eq!(watch.strong_count(), 1);
        drop(graphs);
        assert!(!survives(&rig.device, &watch)?);
        Ok(())
    });
}

#[test]
fn work_on_memory_with_no_owner_is_refused_once_that_is_freed() {
    test(|rig| {
        let (stream, memory) = (rig.stream(), RawMemory::filled(0)?);
        let mut x = wrap(rig, &memory, 0, N)?.named("x");
        let exec = Graph::record(&rig.device, |q| rig.add(q, &mut x, 1))?.instantiate()?;
        exec.launch(&stream)?;
        stream.synchronize()?;

        drop(memory);
        let next = RawMemory::filled(9)?;
        let cause = "\"x\" wraps memory";
        fails(exec.launch(&stream), ErrorKind::Check, cause);
        fails(
            rig.add(&mut stream.queue(), &mut x, 1),
            ErrorKind::Check,
            cause,
        );
        fails(stream.download(&x), ErrorKind::Check, cause);
        // The new allocation may have the old address, and is another buffer all the same.
        assert_eq!(stream.download(&wrap(rig, &next, 0, N)?)?, [9; N]);
        Ok(())
    });
}
