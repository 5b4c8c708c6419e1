//! Scratch buffers and the arenas that hold them.

use cuda_graph::prelude::*;
use cuda_graph::{Arena, ErrorKind, GraphOptions, PoolOptions, Result};

use crate::rig::{Rig, release_all, test};
use crate::support::*;

/// Adds `value` to `out`, slowly, by way of as much scratch as `out` is long.
fn add_by_scratch(
    rig: &Rig,
    q: &mut Queue<'_>,
    out: &mut DeviceBuffer<u32>,
    value: u32,
) -> Result<NodeId> {
    let mut scratch = q.scratch(out.len())?;
    rig.slow_fill(q, &mut scratch, value, 1)?;
    rig.mix(q, out, &scratch, 1, 0)
}

fn capture_in(
    stream: &mut Stream,
    arena: &Arena,
    work: impl FnOnce(&mut Queue<'_>) -> Result<NodeId>,
) -> Result<Graph> {
    Ok(stream
        .capture_with(GraphOptions::new().arena(arena), work)?
        .0)
}

#[test]
fn eager_scratch_goes_back_to_the_pool() {
    test(|rig| {
        let (stream, pool) = (rig.stream(), rig.device.pool()?);
        let mut out = stream.zeroed(256)?;
        let baseline = pool.stats()?.in_use;
        for value in 1..=3 {
            add_by_scratch(rig, &mut stream.queue(), &mut out, value)?;
            assert_eq!(pool.stats()?.in_use, baseline);
        }
        assert_eq!(stream.download(&out)?, [6; 256]);
        Ok(())
    });
}

#[test]
fn a_capture_reuses_dropped_scratch_and_tells_what_it_holds() {
    test(|rig| {
        let mut stream = rig.stream();
        let (mut out, mut pinned) = (stream.zeroed(1024)?, PinnedBuffer::new(&rig.device, 1024)?);
        let graph = stream.capture(|q| {
            let mut lasting = q.scratch(1024)?;
            q.fill(&mut lasting, 100)?;
            (1..=4).try_for_each(|value| add_by_scratch(rig, q, &mut out, value).map(drop))?;
            rig.mix(q, &mut out, &lasting, 1, 0)?;
            q.copy(&out, &mut pinned)
        })?;
        let memory = graph.memory();
        assert_eq!(
            (memory.buffers, memory.scratch, memory.pinned),
            (4096, 8192, 4096)
        );
        assert!(!graph.has_allocation_nodes());
        run_once(&graph, &stream)?;
        assert_eq!(*pinned.read()?, [110; 1024]);
        Ok(())
    });
}

#[test]
fn forks_do_not_share_scratch_or_wait_for_it() {
    test(|rig| {
        let mut stream = rig.stream();
        let (mut left, mut right) = (stream.zeroed(64)?, stream.zeroed(64)?);
        let graph = stream.capture(|q| {
            q.fork(|q| add_by_scratch(rig, q, &mut left, 1))?;
            add_by_scratch(rig, q, &mut right, 2)
        })?;
        assert_eq!(
            (graph.inspect()?.roots().len(), graph.memory().scratch),
            (2, 512)
        );
        run_once(&graph, &stream)?;
        assert_eq!(
            [stream.download(&left)?, stream.download(&right)?],
            [[1; 64], [2; 64]]
        );
        Ok(())
    });
}

#[test]
fn graphs_that_share_an_arena_take_turns_and_it_never_moves() {
    test(|rig| {
        let mut streams = [rig.stream(), rig.stream(), rig.stream()];
        for (lengths, most) in [([4096, 512, 64], 4096), ([64, 512, 4096], 4672)] {
            let pool = MemoryPool::new(&rig.device)?;
            let (arena, mut all) = (Arena::new(&pool), Vec::new());
            for (stream, len) in streams.iter_mut().zip(lengths) {
                let mut out = stream.zeroed(len)?;
                let graph = capture_in(stream, &arena, |q| {
                    add_by_scratch(rig, q, &mut out, len as u32)
                })?;
                all.push((graph.instantiate()?, out));
            }
            assert!((4 * 4096..=4 * most).contains(&arena.bytes()), "{arena:?}");
            assert_eq!(pool.stats()?.in_use, arena.bytes());
            drop(arena);
            for ((exec, _), stream) in all.iter().zip(&streams).cycle().take(9) {
                exec.launch(stream)?;
            }
            for (_, out) in all {
                assert!(streams[0].download(&out)? == vec![3 * out.len() as u32; out.len()]);
            }
            release_all(&rig.device)?;
            assert_eq!(pool.stats()?.in_use, 0);
        }
        Ok(())
    });
}

#[test]
fn a_childs_scratch_never_overlays_its_parents_live_scratch() {
    test(|rig| {
        let (mut stream, arena) = (rig.stream(), Arena::new(rig.device.pool()?));
        let mut out = stream.zeroed(64)?;
        let sharing = capture_in(&mut stream, &arena, |q| add_by_scratch(rig, q, &mut out, 1))?;
        let separate = stream.capture(|q| add_by_scratch(rig, q, &mut out, 10))?;
        let too_late = capture_in(&mut stream, &arena, |q| {
            let mut lasting = q.scratch(64)?;
            q.fill(&mut lasting, 100u32)?;
            q.child(&sharing)
        });
        // A capture has fixed its addresses by the time that it meets the child.
        fails(too_late, ErrorKind::Unsupported, "an arena of its own");
        let parent = capture_in(&mut stream, &arena, |q| {
            q.child(&sharing)?;
            let mut lasting = q.scratch(64)?;
            q.fill(&mut lasting, 100)?;
            q.child(&sharing)?;
            q.child(&separate)?;
            rig.mix(q, &mut out, &lasting, 1, 0)
        })?;
        run_once(&parent, &stream)?;
        assert_eq!(stream.download(&out)?, [112; 64]);
        Ok(())
    });
}

#[test]
fn scratch_is_refused_outside_its_capture() {
    test(|rig| {
        let (mut stream, mut other) = (rig.stream(), rig.stream());
        invalid(
            stream.capture_with(GraphOptions::new(), |q| q.scratch::<u8>(1)),
            "outlives its recording",
        );
        let mut session = stream.begin_capture()?;
        let mut scratch = session.queue().scratch::<u8>(1)?;
        session.queue().fill(&mut scratch, 1)?;
        let mut assert_refused = || {
            invalid(other.queue().fill(&mut scratch, 2), "scratch");
            invalid(other.download(&scratch), "scratch");
            invalid(other.capture(|q| q.fill(&mut scratch, 2)), "scratch");
        };
        assert_refused();
        let graph = session.end()?;
        assert_refused();
        run_once(&graph, &stream)
    });
}

#[test]
fn scratch_counts_against_the_limit_of_the_arenas_pool() {
    test(|rig| {
        let mut stream = rig.stream();
        let arena = Arena::new(&MemoryPool::with_options(
            &rig.device,
            PoolOptions::new().limit(4096),
        )?);
        let mut out = stream.zeroed(1025)?;
        let too_large = capture_in(&mut stream, &arena, |q| add_by_scratch(rig, q, &mut out, 1));
        fails(too_large, ErrorKind::OutOfMemory, "limit of 4096");
        let mut out = stream.zeroed(1024)?;
        run_once(
            &capture_in(&mut stream, &arena, |q| add_by_scratch(rig, q, &mut out, 2))?,
            &stream,
        )?;
        assert_eq!(stream.download(&out)?, [2; 1024]);
        Ok(())
    });
}
