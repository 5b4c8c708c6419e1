//! Which graphs give way when memory runs out, and which stay because losing them would not help.

use cuda_graph::ErrorKind::OutOfMemory;
use cuda_graph::prelude::*;
use cuda_graph::{Arena, ManagedBuffer, Result};
use cuda_graph_sim::Config;

use super::{WORDS, add_by_scratch, limited, manager_in, record_in};
use crate::rig::{Rig, test};
use crate::support::*;

/// Runs one key for each size, with that many mebibytes of scratch.
fn warm(
    rig: &Rig,
    graphs: &GraphManager<usize>,
    stream: &Stream,
    sum: &mut DeviceBuffer<u32>,
    sizes: &[usize],
) -> Result<()> {
    sizes.iter().try_for_each(|size| {
        let step = |q: &mut Queue<'_>| add_by_scratch(rig, q, sum, size * WORDS, 1);
        graphs.run(size, stream, step).map(drop)
    })
}

fn small_machine() -> Config {
    Config::default().memory(256 * MIB)
}

#[test]
fn graphs_in_a_sleeping_arena_are_not_evicted() {
    test(|rig| {
        let (stream, pool) = (rig.stream(), limited(rig, 32)?);
        let (asleep, awake) = (
            manager_in(&Arena::new(&pool))?,
            manager_in(&Arena::new(&pool))?,
        );
        let mut sum = stream.zeroed(1)?;
        warm(rig, &asleep, &stream, &mut sum, &[8, 12, 16])?;
        asleep.arena().sleep()?;
        warm(rig, &awake, &stream, &mut sum, &[20])?;
        let _buffer = pool.alloc::<u32>(&stream, 20 * WORDS)?;
        assert_eq!((asleep.len(), awake.len()), (3, 0));
        Ok(())
    });
}

#[test]
fn a_wake_that_finds_no_room_loses_no_graph() {
    on_machine(small_machine(), |rig| {
        let stream = rig.stream();
        let graphs = manager_in(&Arena::new(rig.device.pool()?))?;
        let mut sum = stream.zeroed(1)?;
        warm(rig, &graphs, &stream, &mut sum, &[100, 110, 120])?;
        graphs.arena().sleep()?;
        let _other_model = MemoryPool::new(&rig.device)?.alloc::<u8>(&stream, 192 * MIB)?;
        let woken = graphs.arena().wake().map_err(|error| error.kind());
        assert_eq!((woken, graphs.len()), (Err(OutOfMemory), 3));
        Ok(())
    });
}

#[test]
fn a_request_that_another_pools_live_data_rules_out_evicts_nothing() {
    on_machine(small_machine(), |rig| {
        let (stream, graphs) = (rig.stream(), GraphManager::new(&rig.device)?);
        let mut sum = stream.zeroed(1)?;
        warm(rig, &graphs, &stream, &mut sum, &[1, 2, 3])?;
        let _weights = MemoryPool::new(&rig.device)?.alloc::<u8>(&stream, 160 * MIB)?;
        fails(stream.alloc::<u8>(200 * MIB), OutOfMemory, "");
        assert_eq!(graphs.len(), 3);
        Ok(())
    });
}

#[test]
fn an_absurd_managed_request_evicts_nothing() {
    on_machine(small_machine(), |rig| {
        let (stream, graphs) = (rig.stream(), GraphManager::new(&rig.device)?);
        let mut sum = stream.zeroed(1)?;
        warm(rig, &graphs, &stream, &mut sum, &[1, 2, 3])?;
        fails(
            ManagedBuffer::<u8>::alloc(&rig.device, 1 << 55),
            OutOfMemory,
            "",
        );
        assert_eq!(graphs.len(), 3);
        Ok(())
    });
}

#[test]
fn graphs_under_a_larger_one_that_stays_are_not_evicted() {
    test(|rig| {
        let (stream, pool) = (rig.stream(), limited(rig, 32)?);
        let (graphs, mut sum) = (manager_in(&Arena::new(&pool))?, stream.zeroed(1)?);
        graphs.record(&0, |q| add_by_scratch(rig, q, &mut sum, 30 * WORDS, 1))?;
        warm(rig, &graphs, &stream, &mut sum, &[8, 12, 16])?;
        fails(pool.alloc::<u32>(&stream, 8 * WORDS), OutOfMemory, "");
        assert_eq!(graphs.len(), 4);
        Ok(())
    });
}

#[test]
fn dropped_buffers_go_first_across_managers() {
    test(|rig| {
        let (stream, pool) = (rig.stream(), limited(rig, 32)?);
        let (first, second) = (
            manager_in(&Arena::new(&pool))?,
            manager_in(&Arena::new(&pool))?,
        );
        let mut sum = stream.zeroed(1)?;
        warm(rig, &first, &stream, &mut sum, &[6, 7, 8])?;
        let input = pool.zeroed::<u32>(&stream, 20 * WORDS)?;
        second.run(&0, &stream, |q| {
            rig.mix(q, &mut sum, &input.view(..1)?, 1, 0)
        })?;
        drop(input);
        let _buffer = pool.alloc::<u32>(&stream, 20 * WORDS)?;
        assert_eq!((first.len(), second.len()), (3, 0));
        Ok(())
    });
}

#[test]
fn a_graph_that_the_user_updated_a_key_to_stays() {
    test(|rig| {
        let (stream, pool) = (rig.stream(), limited(rig, 16)?);
        let (graphs, mut sum) = (manager_in(&Arena::new(&pool))?, stream.zeroed(1)?);
        warm(rig, &graphs, &stream, &mut sum, &[8])?;
        let own = record_in(graphs.arena(), |q| {
            add_by_scratch(rig, q, &mut sum, 12 * WORDS, 5)
        })?;
        graphs.update(&8, &own)?;
        drop(own);
        drop(pool.alloc::<u32>(&stream, 10 * WORDS));
        graphs.launch(&8, &stream)
    });
}

#[test]
fn two_managers_that_fit_side_by_side_evict_nothing() {
    // Eagerly each needs 20 parts of the 60, and with room to spare it would take 40.
    let both_run = |rig: &Rig, pool: &MemoryPool, part: usize| {
        let (stream, mut sum) = (rig.stream(), rig.stream().zeroed(1)?);
        let managers = [
            manager_in(&Arena::new(pool))?,
            manager_in(&Arena::new(pool))?,
        ];
        for graphs in managers.iter().cycle().take(6) {
            graphs.run(&0, &stream, |q| {
                (0..3).try_for_each(|_| add_by_scratch(rig, q, &mut sum, 20 * part, 1).map(drop))
            })?;
        }
        for graphs in &managers {
            assert_eq!((graphs.stats()?.builds, graphs.stats()?.evictions), (1, 0));
        }
        assert_eq!(stream.download(&sum)?, [18]);
        Ok(())
    };
    on_machine(small_machine(), |rig| {
        both_run(rig, &limited(rig, 60)?, WORDS)?;
        both_run(rig, rig.device.pool()?, 3 * WORDS + WORDS / 2)
    });
}

#[test]
fn a_graph_that_was_evicted_for_its_scratch_comes_back_with_the_least() {
    on_machine(small_machine(), |rig| {
        let (stream, graphs) = (rig.stream(), GraphManager::<u8>::new(&rig.device)?);
        let mut sum = stream.zeroed(1)?;
        for _ in 0..4 {
            graphs.run(&0, &stream, |q| {
                (0..3).try_for_each(|_| add_by_scratch(rig, q, &mut sum, 64 * WORDS, 1).map(drop))
            })?;
            drop(stream.alloc::<u8>(128 * MIB)?);
        }
        assert_eq!(
            (graphs.stats()?.evictions, stream.download(&sum)?),
            (1, vec![12])
        );
        Ok(())
    });
}

#[test]
fn nothing_is_evicted_if_all_that_can_go_would_not_be_enough() {
    test(|rig| {
        let (stream, pool) = (rig.stream(), limited(rig, 32)?);
        let (graphs, mut sum) = (manager_in(&Arena::new(&pool))?, stream.zeroed(1)?);
        let _stays = record_in(&Arena::new(&pool), |q| {
            add_by_scratch(rig, q, &mut sum, 20 * WORDS, 1)
        })?;
        warm(rig, &graphs, &stream, &mut sum, &[4, 8])?;
        fails(pool.alloc::<u32>(&stream, 13 * WORDS), OutOfMemory, "");
        // An arena gains nothing from losing its own graphs.
        fails(
            warm(rig, &graphs, &stream, &mut sum, &[13]),
            OutOfMemory,
            "",
        );
        assert_eq!(graphs.len(), 2);
        let _fits = pool.alloc::<u32>(&stream, 12 * WORDS)?;
        assert_eq!(graphs.len(), 0);
        Ok(())
    });
}
