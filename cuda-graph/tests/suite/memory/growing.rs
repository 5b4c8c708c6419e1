//! Buffers that grow in place.

use cuda_graph::ErrorKind::OutOfMemory;
use cuda_graph::prelude::*;
use cuda_graph::{GrowingBuffer, Outcome, Result};
use cuda_graph_sim::Config;

use super::{WORDS, limited};
use crate::rig::{Mode, Rig, release_all, test};
use crate::support::*;

/// Adds `amount` to the first `len` elements, with the whole buffer as the argument.
///
/// # Safety
/// The buffer has that many whenever the launch runs.
unsafe fn add_to_start(
    rig: &Rig,
    q: &mut Queue<'_>,
    x: &mut GrowingBuffer<u32>,
    len: usize,
    amount: u32,
) -> Result<NodeId> {
    let add = rig.module.kernel("add_scalar")?;
    // SAFETY: the caller's promise.
    unsafe { q.launch(&add, LaunchConfig::new(64, 256), (x, amount, len as u32)) }
}

#[test]
fn it_keeps_its_address_and_contents_and_takes_memory_only_for_its_length() {
    test(|rig| {
        let (stream, pool) = (rig.stream(), MemoryPool::new(&rig.device)?);
        let mut x = GrowingBuffer::<u32>::new(&pool, 1 << 36)?;
        let (address, figures) = (x.as_raw(), || pool.stats().map(|s| (s.in_use, s.reserved)));
        assert_eq!((x.len(), x.capacity(), figures()?), (0, 1 << 36, (0, 0)));
        assert_eq!(stream.download(&x)?, [0u32; 0]);
        x.grow_to(3)?;
        stream.queue().upload(&[1, 2, 3], &mut x)?;
        x.grow_to(5 * WORDS)?;
        x.grow_to(1)?;
        assert_eq!(
            (x.as_raw(), x.len(), figures()?),
            (address, 5 * WORDS, (6 * MIB, 6 * MIB))
        );
        stream.queue().fill(&mut x.view_mut(3..)?, 9)?;
        let all = stream.download(&x)?;
        assert!(all[..3] == [1, 2, 3] && all[3..].iter().all(|&one| one == 9));
        invalid(x.view(..=5 * WORDS), "out of bounds");
        assert!(format!("{x:?}").contains("len: 1310720, capacity: 68719476736"));
        drop(x);
        release_all(&rig.device)?;
        assert_eq!(figures()?, (0, 0));
        Ok(())
    });
}

#[test]
fn it_and_its_views_work_in_every_mode() {
    test(|rig| {
        for mode in Mode::ALL {
            let (mut stream, mut x) = (
                rig.stream(),
                GrowingBuffer::new(rig.device.pool()?, 8 * WORDS)?,
            );
            x.grow_to(2 * WORDS)?;
            let mut out = stream.zeroed(4)?;
            mode.run(&mut stream, |q| {
                // Growing is allowed even in a capture. These elements lie on both sides of the seam.
                x.grow_to(2 * WORDS + 2)?;
                q.fill(&mut x, 1)?;
                rig.add(q, &mut x.view_mut(2 * WORDS - 1..)?, 1)?;
                q.copy(&x.view(2 * WORDS - 2..)?, &mut out)
            })?;
            drop(x);
            assert_eq!(rig.stream().download(&out)?, [1, 2, 2, 2], "{mode:?}");
        }
        Ok(())
    });
}

#[test]
fn a_graph_that_was_given_the_buffer_is_ordered_with_what_it_has_grown_by() {
    const LEN: usize = 2 * WORDS + 1;
    test(|rig| {
        let (writer, runner, reader) = (rig.stream(), rig.stream(), rig.stream());
        let mut x = GrowingBuffer::new(rig.device.pool()?, 8 * WORDS)?;
        // SAFETY: it has grown by the first launch.
        let exec = Graph::record(&rig.device, |q| unsafe {
            add_to_start(rig, q, &mut x, LEN, 1)
        })?
        .instantiate()?;
        x.grow_to(LEN)?;
        for turn in 1..4 {
            rig.slow_fill(
                &mut writer.queue(),
                &mut x.view_mut(LEN - 1..)?,
                10 * turn,
                SLOW,
            )?;
            exec.launch(&runner)?;
            assert_eq!(reader.download(&x.view(LEN - 1..)?)?, [10 * turn + 1]);
        }
        Ok(())
    });
}

#[test]
fn growing_changes_no_graph_costs_a_replay_nothing_and_waits_for_no_work() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), GraphManager::<u8>::new(&rig.device)?);
        let mut x = GrowingBuffer::new(rig.device.pool()?, 64 * WORDS)?;
        x.grow_to(1)?;
        stream.queue().fill(&mut x, 0)?;
        // SAFETY: it has an element.
        let run = |x: &mut _| graphs.run(&0, &stream, |q| unsafe { add_to_start(rig, q, x, 1, 1) });
        run(&mut x)?;
        let gate = Gate::hold(&stream)?;
        for mebibytes in 1..=8 {
            x.grow_to(mebibytes * WORDS)?;
            assert_eq!(run(&mut x)?, Outcome::Unchanged);
            assert_eq!(calls(|| graphs.launch(&0, &stream)), ["cudaGraphLaunch"]);
        }
        gate.open();
        assert_eq!(graphs.stats()?.memory.buffers, 8 * MIB);
        assert_eq!(stream.download(&x.view(..1)?)?, [17]);
        Ok(())
    });
}

#[test]
fn growing_past_its_capacity_or_the_limit_loses_nothing() {
    test(|rig| {
        let (stream, pool) = (rig.stream(), limited(rig, 6)?);
        let mut x = GrowingBuffer::<u32>::new(&pool, 8 * WORDS)?;
        x.grow_to(1)?;
        stream.queue().fill(&mut x, 7)?;
        let other = pool.alloc::<u32>(&stream, 4 * WORDS)?;
        invalid(x.grow_to(8 * WORDS + 1), "its capacity is 2097152");
        invalid(x.grow_to(usize::MAX), "its capacity");
        fails(x.grow_to(3 * WORDS), OutOfMemory, "limit of 6291456");
        assert_eq!(
            (stream.download(&x)?, pool.stats()?.in_use),
            (vec![7], 6 * MIB)
        );
        drop(other);
        x.grow_to(6 * WORDS)?;
        assert_eq!(stream.download(&x.view(..1)?)?, [7]);
        invalid(GrowingBuffer::<u32>::new(&pool, usize::MAX), "overflows");
        Ok(())
    });
}

#[test]
fn growing_on_a_full_device_loses_nothing_and_can_be_tried_again() {
    on_machine(Config::default().memory(256 * MIB), |rig| {
        let (stream, pool) = (rig.stream(), rig.device.pool()?);
        let mut x = GrowingBuffer::<u32>::new(pool, 1 << 30)?;
        x.grow_to(1)?;
        stream.queue().fill(&mut x, 7)?;
        let other = stream.alloc::<u32>(200 * WORDS)?;
        fails(x.grow_to(100 * WORDS), OutOfMemory, "free on the device");
        assert_eq!(stream.download(&x)?, [7]);
        drop(other);
        x.grow_to(100 * WORDS)?;
        fails(
            GrowingBuffer::<u8>::new(pool, 1 << 50),
            OutOfMemory,
            "address space",
        );
        Ok(())
    });
}

#[test]
fn a_graph_keeps_it_alive_and_is_named_as_what_holds_the_memory() {
    test(|rig| {
        let (stream, pool) = (rig.stream(), limited(rig, 4)?);
        let (mut x, mut out) = (
            GrowingBuffer::<u32>::new(&pool, 8 * WORDS)?,
            stream.zeroed(1)?,
        );
        x.grow_to(4 * WORDS)?;
        stream.queue().fill(&mut x, 7)?;
        let graph = Graph::record(&rig.device, |q| q.copy(&x.view(4 * WORDS - 1..)?, &mut out))?;
        drop(x);
        fails(
            pool.alloc::<u8>(&stream, 1),
            OutOfMemory,
            "4194304 are in dropped buffers that graphs keep alive",
        );
        run_once(&graph, &stream)?;
        drop(graph);
        pool.alloc::<u8>(&stream, 1)?;
        assert_eq!(stream.download(&out)?, [7]);
        Ok(())
    });
}

#[test]
fn small_ones_count_their_whole_pages_against_the_limit() {
    test(|rig| {
        let pool = limited(rig, 4)?;
        let small = || {
            let mut one = GrowingBuffer::<u8>::new(&pool, 1024)?;
            one.grow_to(1).map(|()| one)
        };
        let _two = [small()?, small()?];
        fails(small(), OutOfMemory, "limit of 4194304");
        Ok(())
    });
}
