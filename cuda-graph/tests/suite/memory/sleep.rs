//! Giving memory back, and taking it again under the same graphs.

use cuda_graph::ErrorKind::{Asleep, OutOfMemory};
use cuda_graph::prelude::*;
use cuda_graph::{Arena, Contents, GraphOptions, GrowingBuffer, Outcome, Result};
use cuda_graph_sim::{Config, Fault};

use super::{WORDS, add_by_scratch, limited, manager_in, record_in};
use crate::rig::{Mode, test};
use crate::support::*;

/// Four mebibytes of sevens, in two mappings.
fn cache(pool: &MemoryPool, stream: &Stream) -> Result<GrowingBuffer<u32>> {
    let mut cache = GrowingBuffer::new(pool, 64 * WORDS)?.named("keys");
    cache.grow_to(1)?;
    cache.grow_to(4 * WORDS)?;
    stream.queue().fill(&mut cache, 7)?;
    Ok(cache)
}

#[test]
fn a_buffer_wakes_with_what_running_work_wrote_and_its_execs_still_run() {
    test(|rig| {
        let (stream, pool) = (rig.stream(), MemoryPool::new(&rig.device)?);
        let (mut x, mut out) = (cache(&pool, &stream)?, stream.zeroed(1)?);
        let graph = Graph::record(&rig.device, |q| {
            rig.add(q, &mut x, 1)?;
            q.copy(&x.view(4 * WORDS - 1..)?, &mut out)
        })?;
        let exec = graph.instantiate()?;
        for turn in 1..=3 {
            rig.slow_fill(&mut stream.queue(), &mut x.view_mut(..1)?, 100, SLOW)?;
            exec.launch(&stream)?;
            x.sleep(Contents::Keep)?;
            x.sleep(Contents::Keep)?;
            let stats = pool.stats()?;
            assert_eq!(
                (
                    x.is_asleep(),
                    stats.in_use,
                    stats.reserved,
                    graph.memory().buffers
                ),
                (true, 0, 0, 4)
            );
            x.wake()?;
            x.wake()?;
            run_once(&graph, &stream)?;
            assert_eq!(stream.download(&x.view(..1)?)?, [102]);
            assert_eq!(stream.download(&out)?, [7 + 2 * turn]);
            // The host's copy is then too small for the next sleep.
            x.grow_to(x.len() + (turn as usize - 1) * WORDS)?;
        }
        Ok(())
    });
}

#[test]
fn sleeping_again_pins_nothing_and_discarding_copies_nothing() {
    test(|rig| {
        let stream = rig.stream();
        let mut x = cache(rig.device.pool()?, &stream)?;
        let mut nap = |contents| {
            let log = calls(|| x.sleep(contents).and_then(|()| x.wake()));
            (count(&log, "cudaHostAlloc"), count(&log, "cudaMemcpy"))
        };
        assert_eq!(
            [Contents::Keep, Contents::Keep, Contents::Discard].map(&mut nap),
            [(1, 2), (0, 2), (0, 0)]
        );
        stream.queue().fill(&mut x, 1)?;
        assert_eq!(stream.download(&x.view(4 * WORDS - 1..)?)?, [1]);
        Ok(())
    });
}

#[test]
fn every_use_of_a_sleeping_buffer_is_an_error_that_names_it() {
    test(|rig| {
        let mut stream = rig.stream();
        let (mut x, mut y) = (
            cache(rig.device.pool()?, &stream)?,
            stream.zeroed::<u32>(1)?,
        );
        let (graph, fill) = Graph::record_with(&rig.device, GraphOptions::new(), |q| {
            q.fill(&mut x.view_mut(..1)?, 1)
        })?;
        let awake = Graph::record(&rig.device, |q| q.fill(&mut y, 1))?;
        let (exec, other) = (graph.instantiate()?, awake.instantiate()?);
        // Both a steady launch and a repeated eager one skip most checks.
        for _ in 0..2 {
            exec.launch(&stream)?;
            rig.add(&mut stream.queue(), &mut x, 1)?;
        }
        x.sleep(Contents::Keep)?;
        let refused =
            |result: Result<()>| drop(fails(result, Asleep, "the buffer \"keys\" is asleep"));
        for mode in Mode::ALL {
            refused(mode.run(&mut stream, |q| rig.add(q, &mut x, 1)));
            refused(mode.run(&mut stream, |q| q.copy(&x.view(..1)?, &mut y)));
            refused(mode.run(&mut stream, |q| q.child(&graph)));
        }
        refused(exec.launch(&stream));
        refused(exec.upload(&stream));
        refused(exec.profile(&stream).map(drop));
        refused(exec.set_fill(fill, &mut x.view_mut(1..2)?, 2));
        refused(other.update(&graph));
        refused(graph.instantiate().map(drop));
        refused(stream.download(&x).map(drop));
        refused(x.grow_to(5 * WORDS));
        other.launch(&stream)?;
        x.wake()?;
        exec.launch(&stream)?;
        assert_eq!(
            (stream.download(&x.view(..2)?)?, stream.download(&y)?),
            (vec![1, 9], vec![1])
        );
        assert_usable(rig, &mut stream)
    });
}

#[test]
fn an_arena_sleeps_under_a_manager_and_wakes_to_what_its_graphs_then_need() {
    test(|rig| {
        let (stream, pool) = (rig.stream(), MemoryPool::new(&rig.device)?);
        let arena = Arena::new(&pool).named("decode");
        let graphs = manager_in(&arena)?;
        let mut out = stream.zeroed(1)?;
        let mut run = |len| graphs.run(&len, &stream, |q| add_by_scratch(rig, q, &mut out, len, 1));
        for len in [64, 8 * WORDS, 32 * WORDS] {
            run(len)?;
        }
        arena.sleep()?;
        arena.sleep()?;
        assert_eq!(
            (arena.is_asleep(), arena.bytes(), pool.stats()?.in_use),
            (true, 256, 256)
        );
        // A graph in a block, one in pages, and two new ones.
        for len in [64, 8 * WORDS, 32, 40 * WORDS] {
            fails(run(len), Asleep, "the arena \"decode\" is asleep");
        }
        graphs.remove(&(32 * WORDS));
        arena.wake()?;
        assert_eq!((arena.is_asleep(), arena.bytes()), (false, 8 * MIB + 256));
        assert_eq!([run(64)?, run(8 * WORDS)?], [Outcome::Unchanged; 2]);
        assert_eq!(stream.download(&out)?, [5]);
        Ok(())
    });
}

#[test]
fn a_wake_that_finds_no_room_keeps_everything_and_can_be_tried_again() {
    let check = |rig: &crate::rig::Rig, pool: MemoryPool, hog: usize| {
        let stream = rig.stream();
        let (arena, mut x) = (Arena::new(&pool), cache(&pool, &stream)?);
        let exec = record_in(&arena, |q| {
            add_by_scratch(rig, q, &mut x.view_mut(..1)?, 16 * WORDS, 1)
        })?
        .instantiate()?;
        arena.sleep()?;
        x.sleep(Contents::Keep)?;
        let other = pool.alloc::<u32>(&stream, hog * WORDS)?;
        fails(arena.wake(), OutOfMemory, "16777216 bytes were asked for");
        fails(x.wake(), OutOfMemory, "4194304 bytes were asked for");
        fails(exec.launch(&stream), Asleep, "asleep");
        assert_eq!((arena.bytes(), pool.stats()?.in_use), (0, hog * MIB));
        drop(other);
        arena.wake()?;
        x.wake()?;
        exec.launch(&stream)?;
        assert_eq!(stream.download(&x.view(..2)?)?, [8, 7]);
        Ok(())
    };
    on_machine(Config::default().memory(64 * MIB), |rig| {
        check(rig, MemoryPool::new(&rig.device)?, 61)
    });
    in_child(cuda_graph_sim::Child::new(), |rig| {
        check(rig, limited(rig, 20)?, 18)
    });
}

#[test]
fn a_sleep_for_which_the_host_has_no_room_leaves_it_awake() {
    test(|rig| {
        let stream = rig.stream();
        let mut x = cache(rig.device.pool()?, &stream)?;
        let fault = Fault::named("cudaHostAlloc");
        let sleep = || fault.during(|| x.sleep(Contents::Keep)).0;
        fails(
            fault.skip(1).during(sleep).0,
            OutOfMemory,
            "pinned host memory",
        );
        assert_eq!(stream.download(&x.view(..1)?)?, [7]);
        Ok(())
    });
}

#[test]
fn what_is_dropped_asleep_leaves_nothing() {
    test(|rig| {
        let (stream, pool) = (rig.stream(), MemoryPool::new(&rig.device)?);
        let (arena, mut x) = (Arena::new(&pool), cache(&pool, &stream)?);
        let mut record = |len| {
            record_in(&arena, |q| {
                add_by_scratch(rig, q, &mut x.view_mut(..1)?, len, 1)
            })?
            .instantiate()
        };
        let execs = [record(128)?, record(8 * WORDS)?];
        execs[1].launch(&stream)?;
        arena.sleep()?;
        x.sleep(Contents::Keep)?;
        drop((arena, x, execs));
        rig.device.collect()?;
        assert_eq!(pool.stats()?.in_use, 0);
        // It may get the block that the arena had.
        assert_eq!(
            stream.download(&pool.zeroed::<u8>(&stream, 512)?)?,
            [0; 512]
        );
        Ok(())
    });
}

#[test]
fn launches_that_race_with_sleeping_either_run_whole_or_are_refused() {
    test(|rig| {
        let (stream, arena) = (rig.stream(), Arena::new(rig.device.pool()?));
        let mut out = stream.zeroed(1)?;
        let exec =
            record_in(&arena, |q| add_by_scratch(rig, q, &mut out, 2 * WORDS, 1))?.instantiate()?;
        let mut launched = 0;
        std::thread::scope(|scope| {
            let nap = || (0..50).try_for_each(|_| arena.sleep().and_then(|()| arena.wake()));
            let sleepers = [scope.spawn(nap), scope.spawn(nap)];
            while !sleepers.iter().all(|sleeper| sleeper.is_finished()) && launched < 500 {
                match exec.launch(&stream) {
                    Ok(()) => launched += 1,
                    refused => drop(fails(refused, Asleep, "the arena is asleep")),
                }
            }
            sleepers
                .into_iter()
                .try_for_each(|sleeper| sleeper.join().unwrap())
        })?;
        exec.launch(&stream)?;
        assert_eq!(stream.download(&out)?, [launched + 1]);
        Ok(())
    });
}
