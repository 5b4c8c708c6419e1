//! Eviction, and running without a graph.

use cuda_graph::prelude::*;
use cuda_graph::{Arena, ErrorKind, ManagerOptions, PoolOptions};

use super::{Did, did, manager};
use crate::heap;
use crate::rig::test;
use crate::support::graphs::{assert_fails, cells, read, settled_use};

#[test]
fn the_graph_used_longest_ago_is_evicted() {
    test(|rig| {
        let (stream, graphs) = (
            rig.stream(),
            manager(rig, ManagerOptions::new().capacity(3)),
        );
        let run = |key| did(graphs.run(&key, &stream, |q| q.empty()));
        assert_eq!([1, 2, 3].map(run), [Did::Build; 3]);
        graphs.launch(&1, &stream)?;
        assert_eq!(
            ([4, 3, 2].map(run), graphs.keys()),
            ([Did::Build, Did::Replay, Did::Build], vec![2, 3, 4])
        );
        assert_fails(graphs.launch(&1, &stream), ErrorKind::NotFound, "evicted 2");
        let empty =
            GraphManager::<u32>::with_options(&rig.device, ManagerOptions::new().capacity(0));
        assert_fails(empty, ErrorKind::InvalidArgument, "capacity");
        Ok(())
    });
}

#[test]
fn an_evicted_graph_finishes_with_all_that_it_needs() {
    test(|rig| {
        let (stream, other, pool) = (rig.stream(), rig.stream(), MemoryPool::new(&rig.device)?);
        let (graphs, [mut out]) = (
            manager(rig, ManagerOptions::new().capacity(1)),
            cells(&stream, [0]),
        );
        let input = pool.upload(&stream, &[5])?;
        graphs.run(&0, &stream, |q| {
            let mut scratch = q.scratch(1)?;
            rig.slow_fill(q, &mut scratch, 30, 30)?;
            rig.mix(q, &mut scratch, &input, 1, 0)?;
            q.copy(&scratch, &mut out)
        })?;
        drop(input);
        graphs.run(&1, &other, |q| q.empty())?;
        assert_eq!(graphs.keys(), [1]);
        drop(graphs);
        let canary = pool.upload(&other, &[999])?;
        assert_eq!(
            (read(&other, [&out, &canary]), settled_use(&pool)?),
            ([35, 999], 4)
        );
        Ok(())
    });
}

#[test]
fn soak_ten_thousand_keys_leave_memory_flat_and_show_as_thrashing() {
    test(|rig| {
        let (stream, pool) = (rig.stream(), MemoryPool::new(&rig.device)?);
        let (graphs, [mut sum]) = (
            manager(rig, ManagerOptions::new().capacity(8)),
            cells(&stream, [0]),
        );
        // It never collects: what an eviction leaves must go in passing.
        let mut run = |keys: std::ops::Range<u32>| {
            for key in keys {
                let input = pool.upload(&stream, &[1u32])?;
                graphs.run(&key, &stream, |q| {
                    let mut scratch = q.scratch(1)?;
                    q.copy(&input, &mut scratch)?;
                    rig.mix(q, &mut sum, &scratch, 1, 0)
                })?;
                if key % 100 == 99 {
                    stream.synchronize()?;
                }
            }
            Ok::<_, cuda_graph::Error>((
                pool.stats()?.peak,
                graphs.arena().bytes(),
                cuda_graph_sim::live().map_or(0, |live| live.execs),
            ))
        };
        let early = run(0..2000)?;
        let (late, heap) = heap::measure(|| run(2000..10_000));
        let late = late?;
        assert!(
            late.0 <= 4 * 300 && late.1 == early.1 && late.2 <= 300,
            "{early:?} {late:?}"
        );
        assert!(heap.net_bytes < 8000 * 32, "{heap:?}");
        let stats = graphs.stats()?;
        assert_eq!(
            (stats.builds, stats.evictions, stats.replays, stats.launches),
            (10_000, 9992, 0, 10_000)
        );
        assert_eq!(read(&stream, [&sum]), [10_000]);
        Ok(())
    });
}

#[test]
fn keys_that_never_repeat_run_eagerly_and_evict_nothing() {
    test(|rig| {
        let (stream, graphs) = (
            rig.stream(),
            manager(rig, ManagerOptions::new().capacity(1).eager_runs(2)),
        );
        let [mut x] = cells(&stream, [0]);
        let mut run = |key| did(graphs.run(&key, &stream, |q| rig.add(q, &mut x, 1)));
        assert_eq!(
            [0; 4].map(&mut run),
            [Did::Eager, Did::Eager, Did::Build, Did::Replay]
        );
        assert!((1..100).all(|key| run(key) == Did::Eager));
        let (all_eager, heap) = heap::measure(|| (100..2000).all(|key| run(key) == Did::Eager));
        assert!(all_eager && heap.net_bytes < 1900, "{heap:?}");
        assert_eq!(run(0), Did::Replay);
        let stats = graphs.stats()?;
        assert_eq!(
            (stats.eager_runs, stats.evictions, read(&stream, [&x])),
            (2001, 0, [2004])
        );
        Ok(())
    });
}

#[test]
fn a_switch_runs_everything_eagerly_and_keeps_the_graphs() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), manager(rig, ManagerOptions::new()));
        let [mut x] = cells(&stream, [0]);
        for (eager, expected) in [
            (false, Did::Build),
            (true, Did::Eager),
            (false, Did::Replay),
        ] {
            graphs.set_eager(eager);
            let (outcome, was_eager) =
                graphs.run_with(&0, &stream, |q| rig.add(q, &mut x, 1).map(|_| q.is_eager()))?;
            assert_eq!(
                (did(Ok(outcome)), was_eager, graphs.is_eager()),
                (expected, eager, eager)
            );
        }
        assert_eq!(read(&stream, [&x]), [3]);
        Ok(())
    });
}

#[test]
fn the_environment_can_throw_the_switch() {
    cuda_graph_sim::Child::simulated(Default::default()).run(|| {
        // SAFETY: the child runs this test alone, and no other thread of it reads the environment.
        unsafe { std::env::set_var("CUDA_GRAPH_EAGER", "1") };
        test(|rig| {
            let graphs = manager(rig, ManagerOptions::new());
            assert_eq!(
                did(graphs.run(&0, &rig.stream(), |q| q.empty())),
                Did::Eager
            );
            let missing = graphs.launch(&0, &rig.stream()).unwrap_err();
            assert!(missing.to_string().contains("eager mode"), "{missing}");
            Ok(())
        });
    });
}

#[test]
fn eager_runs_take_scratch_from_the_arenas_pool_in_a_conditional_too() {
    test(|rig| {
        let pool = MemoryPool::with_options(&rig.device, PoolOptions::new().limit(4096))?;
        let options = ManagerOptions::new().arena(&Arena::new(&pool));
        let (stream, graphs) = (rig.stream(), manager(rig, options));
        let [flag] = cells(&stream, [1]);
        for (eager, in_body) in [(true, false), (true, true), (false, false), (false, true)] {
            graphs.set_eager(eager);
            let run = |len| {
                let fill = |q: &mut Queue<'_>| {
                    let mut scratch = q.scratch(len)?;
                    q.fill(&mut scratch, 0u8)
                };
                graphs.run(&0, &stream, |q| match in_body {
                    true => q.if_then(&flag, fill),
                    false => fill(q),
                })
            };
            assert_fails(run(8192), ErrorKind::OutOfMemory, "limit");
            run(512)?;
        }
        Ok(())
    });
}
