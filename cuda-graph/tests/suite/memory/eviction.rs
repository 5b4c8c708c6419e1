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
