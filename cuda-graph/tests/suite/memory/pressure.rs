//! What gives way when memory runs out.

use std::time::Duration;

use cuda_graph::ErrorKind::{NotFound, OutOfMemory};
use cuda_graph::prelude::*;
use cuda_graph::{Arena, ExecOptions, Outcome, PoolOptions, Result};
use cuda_graph_sim::{Child, Config, Fault, hold_back, kernels};

use super::{WORDS, add_by_scratch, limited, manager_in, record_in};
use crate::rig::{Rig, test};
use crate::support::graphs::build;
use crate::support::other::RawMemory;
use crate::support::*;

/// Runs a key on a fresh mebibyte of ones, which it then drops.
fn run_on_fresh_input(
    rig: &Rig,
    graphs: &GraphManager<u32>,
    key: u32,
    pool: &MemoryPool,
    stream: &Stream,
    sum: &mut DeviceBuffer<u32>,
) -> Result<Outcome> {
    let mut input = pool.alloc(stream, WORDS)?;
    stream.queue().fill(&mut input, 1)?;
    graphs.run(&key, stream, |q| rig.mix(q, sum, &input.view(..1)?, 1, 0))
}

#[test]
fn graphs_that_hold_dropped_buffers_give_way_oldest_first() {
    test(|rig| {
        let (stream, pool, graphs) = (
            rig.stream(),
            limited(rig, 4)?,
            GraphManager::new(&rig.device)?,
        );
        let mut sum = stream.zeroed(1)?;
        // It holds nothing of the pool's, so evicting it would not help.
        graphs.run(&100, &stream, |q| add_by_scratch(rig, q, &mut sum, 1, 100))?;
        hold_back(|| {
            (0..8).try_for_each(|key| {
                run_on_fresh_input(rig, &graphs, key, &pool, &stream, &mut sum).map(drop)
            })
        })?;
        assert_eq!(
            (stream.download(&sum)?, graphs.keys()),
            (vec![108], vec![7, 6, 5, 4, 100])
        );
        let stats = graphs.stats()?;
        assert_eq!((stats.evictions, stats.launches, graphs.len()), (4, 9, 5));
        fails(graphs.launch(&0, &stream), NotFound, "more memory");
        assert_eq!(
            run_on_fresh_input(rig, &graphs, 0, &pool, &stream, &mut sum)?,
            Outcome::Built
        );
        Ok(())
    });
}

#[test]
fn graphs_that_the_user_made_or_holds_stay_and_the_error_says_so() {
    test(|rig| {
        let (stream, pool, graphs) = (
            rig.stream(),
            limited(rig, 2)?,
            GraphManager::new(&rig.device)?,
        );
        let mut sum = stream.zeroed(1)?;
        graphs.record(&0, |q| q.fill(&mut pool.alloc::<u32>(&stream, WORDS)?, 0))?;
        run_on_fresh_input(rig, &graphs, 1, &pool, &stream, &mut sum)?;
        let held = graphs.get(&1);
        fails(
            pool.alloc::<u8>(&stream, 1),
            OutOfMemory,
            "2097152 are in dropped buffers that graphs keep alive",
        );
        drop(held);
        let _fits = pool.alloc::<u8>(&stream, 1)?;
        assert_eq!(graphs.keys(), [0]);
        Ok(())
    });
}

#[test]
fn a_request_that_could_never_fit_evicts_nothing() {
    test(|rig| {
        let (stream, pool, graphs) = (
            rig.stream(),
            limited(rig, 4)?,
            GraphManager::new(&rig.device)?,
        );
        let (mut sum, _live) = (stream.zeroed(1)?, pool.alloc::<u32>(&stream, 2 * WORDS)?);
        run_on_fresh_input(rig, &graphs, 0, &pool, &stream, &mut sum)?;
        fails(pool.alloc::<u32>(&stream, 3 * WORDS), OutOfMemory, "limit");
        assert_eq!(graphs.len(), 1);
        Ok(())
    });
}

#[test]
fn the_graph_with_most_scratch_gives_way_to_a_buffer() {
    test(|rig| {
        let (stream, pool) = (rig.stream(), limited(rig, 32)?);
        let graphs = manager_in(&Arena::new(&pool))?;
        let mut sum = stream.zeroed(1)?;
        for size in [8, 30, 12] {
            graphs.run(&size, &stream, |q| {
                add_by_scratch(rig, q, &mut sum, size * WORDS, 1)
            })?;
        }
        let _buffer = on_another_thread(|| pool.alloc::<u32>(&stream, 20 * WORDS))?;
        assert_eq!(
            (graphs.keys(), stream.download(&sum)?),
            (vec![12, 8], vec![3])
        );
        Ok(())
    });
}

#[test]
fn a_keys_own_graph_gives_way_to_its_next_recording() {
    test(|rig| {
        let (stream, pool) = (rig.stream(), limited(rig, 16)?);
        let graphs = manager_in(&Arena::new(&pool))?;
        let mut sum = stream.zeroed(1)?;
        for (input, scratch) in [(6, 8), (2, 14)] {
            let input = pool.zeroed(&stream, input * WORDS)?;
            graphs.run(&0, &stream, |q| {
                rig.mix(q, &mut sum, &input.view(..1)?, 1, 0)?;
                add_by_scratch(rig, q, &mut sum, scratch * WORDS, 1)
            })?;
        }
        assert_eq!(
            (stream.download(&sum)?, graphs.stats()?.launches),
            (vec![2], 2)
        );
        Ok(())
    });
}

#[test]
fn a_call_that_finds_the_device_full_empties_the_caches_and_tries_again() {
    test(|rig| {
        let stream = rig.stream();
        let pool = MemoryPool::with_options(&rig.device, PoolOptions::new().free_list(true))?;
        let mut x = stream.zeroed(1)?;
        let graph = Graph::record(&rig.device, |q| rig.add(q, &mut x, 1))?;
        let (exec, x) = (graph.instantiate()?, std::cell::RefCell::new(x));
        let add = |q: &mut Queue<'_>| rig.add(q, &mut *x.borrow_mut(), 10);
        // SAFETY: the image is PTX that NVRTC wrote.
        let load = || unsafe { Module::load(&rig.device, kernels::BASIC) }.map(drop);
        let attempts: [(_, &dyn Fn() -> Result<()>); 9] = [
            ("cudaGraphInstantiateWithParams", &|| {
                graph.instantiate().map(drop)
            }),
            ("cudaGraphUpload", &|| exec.upload(&stream)),
            ("cudaGraphLaunch", &|| exec.launch(&stream)),
            ("cudaGraphAddNode", &|| {
                Graph::record(&rig.device, add).map(drop)
            }),
            ("cudaLibraryLoadData", &load),
            ("cudaLibraryGetKernel", &|| {
                rig.module.kernel("mix").map(drop)
            }),
            ("cudaStreamCreateWithPriority", &|| {
                Stream::new(&rig.device).map(drop)
            }),
            ("cudaEventCreateWithFlags", &|| {
                Event::new(&rig.device).map(drop)
            }),
            // The short way of launching fails first, and the general way after it.
            ("cudaLaunchKernel", &|| {
                Fault::named("cudaLaunchKernel")
                    .skip(1)
                    .during(|| add(&mut stream.queue()))
                    .0
                    .map(drop)
            }),
        ];
        for (call, attempt) in attempts {
            drop(pool.alloc::<u8>(&stream, MIB)?);
            let (result, struck) = Fault::named(call).during(attempt);
            result?;
            assert_eq!((struck, pool.stats()?.free_bytes), (Some(call), 0));
        }
        assert_eq!(stream.download(&*x.borrow())?, [11]);
        Ok(())
    });
}

#[test]
fn a_host_whose_polls_never_see_work_end_reserves_no_more_than_a_few_buffers() {
    test(|rig| {
        let owned = rig.stream();
        // SAFETY: `owned` outlives it, and captures nothing.
        let borrowed = unsafe { Stream::borrow_raw(owned.as_raw()) }?;
        for stream in [&owned, &borrowed] {
            let (pool, mut sum) = (MemoryPool::new(&rig.device)?, stream.zeroed(1)?);
            hold_back(|| {
                (0..100).try_for_each(|turn| {
                    let mut buffer = pool.alloc(stream, (1 + turn * 37 % 64) * WORDS)?;
                    rig.slow_fill(&mut stream.queue(), &mut buffer.view_mut(..1)?, 1, 1)?;
                    rig.mix(&mut stream.queue(), &mut sum, &buffer.view(..1)?, 1, 0)
                        .map(drop)
                })
            })?;
            let reserved = pool.stats()?.reserved;
            assert!(reserved <= 160 * MIB, "{} MiB", reserved / MIB);
            assert_eq!(stream.download(&sum)?, [100]);
        }
        Ok(())
    });
}

#[test]
fn a_block_that_is_evicted_while_its_stream_is_captured_leaves_the_capture_whole() {
    test(|rig| {
        let mut stream = rig.stream();
        let pool = MemoryPool::with_options(&rig.device, PoolOptions::new().free_list(false))?;
        let (mut busy, mut x) = (pool.alloc(&stream, 1)?, stream.zeroed(1)?);
        rig.slow_fill(&mut stream.queue(), &mut busy, 1, SLOW)?;
        let graph = hold_back(|| {
            stream.capture(|q| {
                drop(busy);
                rig.add(q, &mut x, 1)
            })
        })?;
        assert_eq!(graph.len(), 1);
        assert_usable(rig, &mut stream)
    });
}

#[test]
fn a_timed_launch_that_finds_no_room_does_not_deadlock() {
    let child = Child::simulated(Config::default()).timeout(Duration::from_secs(60));
    in_child(child, |rig| {
        let (stream, arena) = (rig.stream(), Arena::new(rig.device.pool()?));
        let mut sum = stream.zeroed(1)?;
        // With a host node, a dropped exec keeps its plan and its lease until its launch has finished.
        let mut graph = || {
            record_in(&arena, |q| {
                q.host((), |()| {})?;
                add_by_scratch(rig, q, &mut sum, 8 * WORDS, 1)
            })
        };
        let old = graph()?.instantiate()?;
        let timed = graph()?.instantiate_with(ExecOptions::new().timed(true))?;
        hold_back(|| old.launch(&stream).map(|()| drop(old)))?;
        stream.synchronize()?;
        let (result, struck) =
            Fault::named("cudaEventCreateWithFlags").during(|| timed.launch(&stream));
        assert!(struck.is_some());
        result
    });
}

#[test]
fn a_timed_launch_runs_no_destructor_under_its_lock() {
    struct Asks(GraphExec);
    impl Drop for Asks {
        fn drop(&mut self) {
            drop(self.0.stats());
        }
    }
    let child = Child::simulated(Config::default()).timeout(Duration::from_secs(60));
    in_child(child, |rig| {
        let stream = rig.stream();
        let mut x = stream.zeroed::<u32>(1)?;
        let timed = Graph::record(&rig.device, |q| q.fill(&mut x, 1))?
            .instantiate_with(ExecOptions::new().timed(true))?;
        hold_back(|| {
            let mut q = stream.queue();
            q.keep_alive(Asks(timed.clone()));
            rig.slow_fill(&mut q, &mut x, 1, SLOW)
        })?;
        stream.synchronize()?;
        Fault::named("cudaEventCreateWithFlags")
            .during(|| timed.launch(&stream))
            .0
    });
}

#[test]
fn a_steady_run_that_finds_the_device_full_tries_again() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), GraphManager::<u8>::new(&rig.device)?);
        let mut x = stream.zeroed(1)?;
        let mut run = || graphs.run(&0, &stream, |q| rig.add(q, &mut x, 1));
        run()?;
        assert_eq!(
            Fault::named("cudaGraphLaunch").during(run).0?,
            Outcome::Unchanged
        );
        Ok(())
    });
}

#[test]
fn a_patch_that_turns_into_a_rebuild_on_a_full_device_tries_again() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), GraphManager::<u8>::new(&rig.device)?);
        // CUDA cannot set a copy from a pool's memory to other memory.
        let (source, mut pooled) = (stream.upload(&[7u32])?, stream.zeroed::<u32>(1)?);
        let (mut plain, _) = RawMemory::buffer(&rig.device)?;
        let mut plain = plain.view_mut(..1)?;
        let (exec, copy) = build(rig, |q| q.copy(&source, &mut pooled))?;
        graphs.run(&0, &stream, |q| q.copy(&source, &mut pooled))?;
        let no_room = || Fault::named("cudaGraphInstantiateWithParams");

        fn never_room(tries: usize, call: &mut dyn FnMut() -> Result<()>) -> Result<()> {
            let fault = Fault::named("cudaGraphInstantiateWithParams").skip(tries);
            let inner = || {
                if tries == 0 {
                    call()
                } else {
                    never_room(tries - 1, call)
                }
            };
            fault.during(inner).0
        }
        fails(
            never_room(8, &mut || exec.set_copy(copy, &source, &mut plain)),
            OutOfMemory,
            "",
        );
        let (set, struck) = no_room().during(|| exec.set_copy(copy, &source, &mut plain));
        assert_eq!((set?, struck.is_some()), ((), true));
        let (ran, struck) =
            no_room().during(|| graphs.run(&0, &stream, |q| q.copy(&source, &mut plain)));
        assert!(matches!((ran?, struck), (Outcome::Rebuilt { .. }, Some(_))));
        assert_eq!(stream.download(&plain)?, [7]);
        Ok(())
    });
}
