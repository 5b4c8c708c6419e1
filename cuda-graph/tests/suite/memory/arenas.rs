//! How much an arena holds as its graphs come and go.

use cuda_graph::prelude::*;
use cuda_graph::{Arena, ErrorKind, ForeignOptions, GraphOptions, Result, sys};
use cuda_graph_sim::{Config, hold_back, log_calls};

use super::{WORDS, add_by_scratch, limited, manager_in, record_in};
use crate::rig::{Rig, release_all, test};
use crate::support::*;

/// Two layers whose temporaries, of one and two units, are both live at the peak.
fn layers(rig: &Rig, q: &mut Queue<'_>, out: &mut DeviceBuffer<u32>, unit: usize) -> Result<()> {
    for _ in 0..2 {
        let mut narrow = q.scratch(unit)?;
        rig.mix(q, &mut narrow.view_mut(..1)?, out, 0, 0)?;
        add_by_scratch(rig, q, &mut narrow.view_mut(..1)?, 2 * unit, 1)?;
        q.copy(&narrow.view(..1)?, out)?;
    }
    Ok(())
}

#[test]
fn graphs_hold_about_what_the_largest_needs_in_any_order_and_mode() {
    const SIZES: usize = 16;
    test(|rig| {
        let mut streams = [rig.stream(), rig.stream()];
        // Rising, falling, and scattered.
        for (step, captured) in [
            (1, false),
            (1, true),
            (SIZES - 1, true),
            (7, false),
            (11, true),
        ] {
            let pool = MemoryPool::new(&rig.device)?;
            let (arena, mut all) = (Arena::new(&pool), Vec::new());
            let mut need = 0;
            for turn in 1..=SIZES {
                let (unit, stream) = (
                    ((turn * step - 1) % SIZES + 1) * WORDS / 2,
                    &mut streams[turn % 2],
                );
                let mut out = stream.zeroed(1)?;
                let mut make = |options| {
                    let work = |q: &mut Queue<'_>| layers(rig, q, &mut out, unit);
                    match captured {
                        true => stream.capture_with(options, work),
                        false => Graph::record_with(&rig.device, options, work),
                    }
                };
                need = need.max(make(GraphOptions::new())?.0.memory().scratch);
                all.push((
                    make(GraphOptions::new().arena(&arena))?.0.instantiate()?,
                    out,
                ));
            }
            for ((exec, _), stream) in all.iter().zip(streams.iter().cycle()) {
                exec.launch(stream)?;
            }
            for (_, out) in &all {
                assert_eq!(streams[0].download(out)?, [2]);
            }
            let held = arena.bytes();
            assert!(
                need >= 24 * MIB && held <= need + 4 * MIB,
                "{held} for {need}, by {step}"
            );
        }
        Ok(())
    });
}

#[test]
fn a_manager_that_sees_batches_grow_holds_the_largest_and_then_nothing() {
    test(|rig| {
        let (stream, pool) = (rig.stream(), MemoryPool::new(&rig.device)?);
        let graphs = manager_in(&Arena::new(&pool))?;
        let mut out = stream.zeroed(1)?;
        for batch in 1..=48 {
            graphs.run(&batch, &stream, |q| {
                add_by_scratch(rig, q, &mut out, batch * WORDS / 4, 1)
            })?;
        }
        assert_eq!(stream.download(&out)?, [48]);
        assert!(
            (12 * MIB..=14 * MIB).contains(&graphs.arena().bytes()),
            "{:?}",
            graphs.arena()
        );
        assert_eq!(graphs.stats()?.memory.scratch, graphs.arena().bytes());
        graphs.clear();
        stream.synchronize()?;
        pool.trim()?;
        let stats = pool.stats()?;
        assert_eq!(
            (graphs.arena().bytes(), stats.in_use, stats.reserved),
            (0, 0, 0)
        );
        Ok(())
    });
}

#[test]
fn a_trim_takes_a_small_arenas_last_block() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), GraphManager::<u8>::new(&rig.device)?);
        let mut out = stream.zeroed(1)?;
        let (run, log) =
            log_calls(|| graphs.run(&0, &stream, |q| add_by_scratch(rig, q, &mut out, 64, 1)));
        run?;
        assert_eq!(
            (graphs.arena().bytes(), count(&log, "cuMemAddressReserve")),
            (256, 0)
        );
        graphs.clear();
        release_all(&rig.device)?;
        assert_eq!(graphs.arena().bytes(), 0);
        Ok(())
    });
}

#[test]
fn it_shrinks_when_its_large_graph_goes_but_not_under_a_running_launch() {
    test(|rig| {
        let (stream, pool) = (rig.stream(), MemoryPool::new(&rig.device)?);
        let (arena, mut out) = (Arena::new(&pool), stream.zeroed(1)?);
        let mut exec =
            |len| record_in(&arena, |q| add_by_scratch(rig, q, &mut out, len, 1))?.instantiate();
        let (large, small) = (exec(64 * WORDS)?, exec(19 * WORDS)?);
        large.launch(&stream)?;
        let gate = Gate::hold(&stream)?;
        large.launch(&stream)?;
        drop(large);
        rig.device.collect()?;
        assert_eq!(arena.bytes(), 64 * MIB);
        gate.open();
        stream.synchronize()?;
        small.launch(&stream)?;
        rig.device.synchronize()?;
        rig.device.collect()?;
        assert_eq!((arena.bytes(), pool.stats()?.in_use), (20 * MIB, 19 * MIB));
        small.launch(&stream)?;
        exec(40 * WORDS)?.launch(&stream)?;
        assert_eq!(stream.download(&out)?, [5]);
        Ok(())
    });
}

#[test]
fn a_host_far_ahead_can_drop_and_make_large_graphs_without_holding_more() {
    test(|rig| {
        let (stream, arena) = (rig.stream(), Arena::new(rig.device.pool()?));
        let mut out = stream.zeroed(1)?;
        hold_back(|| {
            (0..40).try_for_each(|turn| {
                let len = (2 + turn * 7 % 15) * WORDS;
                run_once(
                    &record_in(&arena, |q| add_by_scratch(rig, q, &mut out, len, 1))?,
                    &stream,
                )?;
                assert!(arena.bytes() <= 16 * MIB, "{arena:?}");
                Ok(())
            })
        })?;
        assert_eq!(stream.download(&out)?, [40]);
        Ok(())
    });
}

#[test]
fn foreign_work_keeps_its_addresses_while_the_step_after_it_grows() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), GraphManager::<u8>::new(&rig.device)?);
        let (mut out, mut captures) = (stream.zeroed(1)?, 0);
        for mebibytes in [1, 8, 2, 24] {
            graphs.run(&0, &stream, |q| {
                let (mut small, mut large) = (q.scratch::<u32>(64)?, q.scratch::<u32>(4 * WORDS)?);
                for target in [&mut small, &mut large] {
                    let bytes = target.len() * 4;
                    // SAFETY: it writes the buffer that it is given, and depends on nothing else.
                    unsafe {
                        q.foreign_with(
                            ForeignOptions::new().key(1),
                            (target,),
                            |stream, (target,)| {
                                captures += 1;
                                ok(sys::cudaMemsetAsync(target.cast(), 1, bytes, stream));
                                Ok(())
                            },
                        )
                    }?;
                }
                add_by_scratch(rig, q, &mut out, mebibytes * WORDS, 0)?;
                rig.mix(q, &mut out, &small.view(63..)?, 1, 0)?;
                rig.mix(q, &mut out, &large.view(large.len() - 1..)?, 1, 0)
            })?;
        }
        assert_eq!(stream.download(&out)?, [8 * 0x0101_0101]);
        assert!(
            captures == 2 && graphs.arena().bytes() <= 29 * MIB,
            "{captures} {:?}",
            graphs.arena()
        );
        Ok(())
    });
}

#[test]
fn a_parent_lays_its_scratch_above_that_of_a_child_in_the_same_arena() {
    test(|rig| {
        let (mut stream, arena) = (rig.stream(), Arena::new(rig.device.pool()?));
        let mut out = stream.zeroed(1)?;
        let child = record_in(&arena, |q| add_by_scratch(rig, q, &mut out, 8 * WORDS, 1))?;
        let mut parent = |q: &mut Queue<'_>| {
            let mut lasting = q.scratch(8 * WORDS)?;
            q.fill(&mut lasting, 100)?;
            q.child(&child)?;
            rig.mix(q, &mut out, &lasting.view(..1)?, 1, 0)
        };
        let too_late = stream.capture_with(GraphOptions::new().arena(&arena), &mut parent);
        fails(too_late, ErrorKind::Unsupported, "an arena of its own");
        let exec = record_in(&arena, parent)?.instantiate()?;
        drop(child);
        assert_eq!(arena.bytes(), 16 * MIB);
        exec.launch(&stream)?;
        assert_eq!(stream.download(&out)?, [101]);
        Ok(())
    });
}

#[test]
fn pages_count_against_the_limit_by_the_byte() {
    test(|rig| {
        let (stream, pool) = (rig.stream(), limited(rig, 10)?);
        let (arena, mut out) = (Arena::new(&pool), stream.zeroed(1)?);
        let _other = pool.alloc::<u32>(&stream, WORDS)?;
        let mut record = |len| record_in(&arena, |q| add_by_scratch(rig, q, &mut out, len, 1));
        let fitting = record(9 * WORDS)?;
        for too_long in [9 * WORDS + 1, 1 << 40] {
            fails(
                record(too_long),
                ErrorKind::OutOfMemory,
                "9437184 are scratch in arenas",
            );
        }
        assert_eq!(
            (pool.stats()?.in_use, pool.stats()?.peak),
            (10 * MIB, 10 * MIB)
        );
        run_once(&fitting, &stream)?;
        assert_eq!(stream.download(&out)?, [1]);
        Ok(())
    });
}

#[test]
fn an_unused_block_gives_way_to_the_graph_that_has_outgrown_it() {
    test(|rig| {
        let (stream, arena) = (rig.stream(), Arena::new(&limited(rig, 4)?));
        let mut out = stream.zeroed(1)?;
        for len in [WORDS, 4 * WORDS] {
            run_once(
                &record_in(&arena, |q| add_by_scratch(rig, q, &mut out, len, 1))?,
                &stream,
            )?;
        }
        assert_eq!(stream.download(&out)?, [2]);
        Ok(())
    });
}

#[test]
fn without_virtual_memory_it_grows_by_blocks_and_cannot_sleep() {
    on_machine(Config::default().without_virtual_memory(), |rig| {
        let (stream, pool) = (rig.stream(), rig.device.pool()?);
        let (arena, mut out) = (Arena::new(pool), stream.zeroed(1)?);
        let graphs = [8, 16].map(|size| {
            record_in(&arena, |q| {
                add_by_scratch(rig, q, &mut out, size * WORDS, 1)
            })
        });
        assert_eq!(arena.bytes(), 24 * MIB);
        fails(arena.sleep(), ErrorKind::Unsupported, "no virtual memory");
        fails(
            cuda_graph::GrowingBuffer::<u8>::new(pool, 1),
            ErrorKind::Unsupported,
            "no virtual memory",
        );
        for graph in graphs {
            run_once(&graph?, &stream)?;
        }
        assert_eq!(stream.download(&out)?, [2]);
        Ok(())
    });
}

#[test]
fn arenas_past_their_share_of_addresses_take_blocks() {
    on_machine(Config::default().memory(8 << 40), |rig| {
        let (stream, pool) = (rig.stream(), rig.device.pool()?);
        let (arenas, mut out) = ([(); 5].map(|()| Arena::new(pool)), stream.zeroed(1)?);
        for arena in &arenas {
            run_once(
                &record_in(arena, |q| add_by_scratch(rig, q, &mut out, 8 * WORDS, 1))?,
                &stream,
            )?;
        }
        assert_eq!(stream.download(&out)?, [5]);
        arenas[3].sleep()?;
        fails(arenas[4].sleep(), ErrorKind::Unsupported, "address space");
        Ok(())
    });
}

#[test]
fn small_batches_in_rising_order_hold_one_page() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), manager_in(&Arena::new(rig.device.pool()?))?);
        let mut out = stream.zeroed(1)?;
        for batch in 1..=32 {
            graphs.run(&batch, &stream, |q| {
                add_by_scratch(rig, q, &mut out, batch * WORDS / 32, 1)
            })?;
        }
        assert_eq!(
            (graphs.arena().bytes(), stream.download(&out)?),
            (2 * MIB, vec![32])
        );
        Ok(())
    });
}

#[test]
fn where_addresses_are_short_arenas_take_a_part_of_them_and_can_outgrow_it() {
    on_machine(Config::default().address_space(1024 * MIB), |rig| {
        let (stream, mut out) = (rig.stream(), rig.stream().zeroed(1)?);
        let arenas = [(); 4].map(|()| Arena::new(rig.device.pool().unwrap()));
        let mut graphs = Vec::new();
        for size in [8, 16, 1100] {
            for arena in &arenas {
                graphs.push(record_in(arena, |q| {
                    add_by_scratch(rig, q, &mut out, size * WORDS, 1)
                })?);
                let in_block = if size > 16 { size } else { 0 };
                assert_eq!(arena.bytes(), (size.min(16) + in_block) * MIB);
            }
        }
        let _room_for_others = cuda_graph::GrowingBuffer::<u8>::new(rig.device.pool()?, 256 * MIB)?;
        graphs
            .iter()
            .try_for_each(|graph| run_once(graph, &stream))?;
        assert_eq!(stream.download(&out)?, [12]);
        Ok(())
    });
}

#[test]
fn with_no_addresses_at_all_scratch_lies_in_blocks() {
    on_machine(Config::default().address_space(0), |rig| {
        let (stream, graphs) = (rig.stream(), GraphManager::<u8>::new(&rig.device)?);
        let mut out = stream.zeroed(1)?;
        graphs.run(&0, &stream, |q| {
            add_by_scratch(rig, q, &mut out, 8 * WORDS, 1)
        })?;
        assert_eq!(
            (graphs.arena().bytes(), stream.download(&out)?),
            (8 * MIB, vec![1])
        );
        Ok(())
    });
}
