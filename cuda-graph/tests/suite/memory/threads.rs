//! Threads that run out of memory, sleep and wake at the same time.

use std::time::Duration;

use cuda_graph::ErrorKind::OutOfMemory;
use cuda_graph::prelude::*;
use cuda_graph::{Arena, GrowingBuffer, Result};
use cuda_graph_sim::seed;

use super::{WORDS, add_by_scratch, limited, manager_in, record_in};
use crate::rig::test;
use crate::support::*;

#[test]
fn two_threads_both_wait_for_dropped_memory() {
    test(|rig| {
        let (busy, pool) = (rig.stream(), limited(rig, 4)?);
        let mut cache = GrowingBuffer::<u32>::new(&pool, 4 * WORDS)?;
        cache.grow_to(4 * WORDS)?;
        let gate = Gate::hold(&busy)?;
        rig.add(&mut busy.queue(), &mut cache.view_mut(..1)?, 1)?;
        drop(cache);
        let results = std::thread::scope(|scope| {
            let threads = [0, 1].map(|_| {
                let thread = scope.spawn(|| pool.alloc::<u32>(&rig.stream(), WORDS).map(drop));
                std::thread::sleep(Duration::from_millis(300));
                thread
            });
            gate.open();
            threads.map(|thread| thread.join().unwrap().map_err(|error| error.to_string()))
        });
        assert_eq!(results, [Ok(()), Ok(())]);
        Ok(())
    });
}

#[test]
fn an_allocation_waits_for_what_another_thread_is_releasing_in_passing() {
    /// Says that its drop has begun, and then takes its time to give up the buffer.
    struct Slow {
        begun: std::sync::mpsc::Sender<()>,
        _buffer: DeviceBuffer<u32>,
    }
    impl Drop for Slow {
        fn drop(&mut self) {
            self.begun.send(()).unwrap();
            std::thread::sleep(Duration::from_millis(300));
        }
    }
    test(|rig| {
        let (stream, pool) = (rig.stream(), limited(rig, 1)?);
        let (begun, has_begun) = std::sync::mpsc::channel();
        let _buffer = pool.alloc(&stream, WORDS)?;
        let graph = Graph::record(&rig.device, |q| {
            q.keep_alive(Slow { begun, _buffer });
            q.empty()
        })?;
        std::thread::scope(|scope| {
            scope.spawn(|| drop(graph));
            has_begun.recv_timeout(PATIENCE).unwrap();
            pool.alloc::<u32>(&stream, WORDS).map(drop)
        })
    });
}

#[test]
fn unregister_waits_for_a_dropped_exec_while_another_thread_releases() {
    test(|rig| {
        let (busy, pool) = (rig.stream(), limited(rig, 1)?);
        let _full = pool.alloc::<u32>(&busy, WORDS)?;
        let mut column = PinnedBuffer::register(&rig.device, vec![0u32; 4]).unwrap();
        let add = |q: &mut Queue<'_>| q.host((&mut column,), |(column,)| column.fill(1));
        let exec = Graph::record(&rig.device, add)?.instantiate()?;
        let gate = Gate::hold(&busy)?;
        exec.launch(&busy)?;
        drop(exec);
        let result = std::thread::scope(|scope| {
            scope.spawn(|| drop(pool.alloc::<u32>(&rig.stream(), 1)));
            std::thread::sleep(Duration::from_millis(300));
            let thread = scope.spawn(|| column.unregister::<Vec<u32>>().map_err(|e| e.to_string()));
            std::thread::sleep(Duration::from_millis(300));
            gate.open();
            thread.join().unwrap()
        });
        assert_eq!(result, Ok(vec![1; 4]));
        Ok(())
    });
}

#[test]
fn a_second_sleep_returns_only_when_the_memory_is_back() {
    test(|rig| {
        let (stream, arena) = (rig.stream(), Arena::new(rig.device.pool()?));
        let mut sum = stream.zeroed(1)?;
        let exec =
            record_in(&arena, |q| add_by_scratch(rig, q, &mut sum, 8 * WORDS, 1))?.instantiate()?;
        let gate = Gate::hold(&stream)?;
        exec.launch(&stream)?;
        let held = std::thread::scope(|scope| {
            let threads = [0, 1].map(|_| {
                let thread = scope.spawn(|| arena.sleep().map(|()| arena.bytes()).unwrap());
                std::thread::sleep(Duration::from_millis(300));
                thread
            });
            gate.open();
            threads.map(|thread| thread.join().unwrap())
        });
        assert_eq!(held, [0, 0]);
        Ok(())
    });
}

#[test]
fn threads_that_each_use_all_of_their_share_never_run_out() {
    const THREADS: usize = 4;
    const TURNS: u32 = 150;
    test(|rig| {
        let pool = &limited(rig, 2 * THREADS)?;
        let work = |thread: usize| {
            let (stream, mut random) = (
                rig.stream(),
                fastrand::Rng::with_seed(seed() + thread as u64),
            );
            let managers = [(); 2].map(|()| manager_in(&Arena::new(pool)).unwrap());
            let mut sum = stream.zeroed(1)?;
            for _ in 0..TURNS {
                let graphs = &managers[random.usize(..2)];
                let in_scratch = |q: &mut Queue<'_>| add_by_scratch(rig, q, &mut sum, 2 * WORDS, 1);
                match random.usize(..3) {
                    0 => run_once(&record_in(&Arena::new(pool), in_scratch)?, &stream)?,
                    1 => drop(graphs.run(&0, &stream, in_scratch)?),
                    _ => drop(graphs.run(&1, &stream, |q| {
                        let mut own = pool.alloc::<u32>(&stream, 2 * WORDS)?;
                        q.fill(&mut own.view_mut(..1)?, 1)?;
                        rig.mix(q, &mut sum, &own.view(..1)?, 1, 0)
                    })?),
                }
            }
            stream.download(&sum)
        };
        let sums = std::thread::scope(|scope| {
            let threads: [_; THREADS] = std::array::from_fn(|nth| scope.spawn(move || work(nth)));
            threads.map(|thread| thread.join().unwrap().map_err(|error| error.to_string()))
        });
        assert_eq!(sums.to_vec(), vec![Ok(vec![TURNS]); THREADS]);
        Ok(())
    });
}

#[test]
fn threads_that_share_a_manager_under_a_limit_get_right_sums() {
    share_a_manager(false);
}

#[test]
fn so_do_threads_that_also_put_its_arena_to_sleep() {
    share_a_manager(true);
}

fn share_a_manager(sleeps: bool) {
    test(|rig| {
        let pool = limited(rig, 48)?;
        let graphs = manager_in(&Arena::new(&pool))?;
        let tolerated = |result: Result<()>| match result {
            Ok(()) => true,
            Err(error) if matches!(error.kind(), OutOfMemory | cuda_graph::ErrorKind::Asleep) => {
                false
            }
            // CUDA refuses a node in sleeping memory, and another thread may wake that before we ask why.
            Err(error) if sleeps && error.kind() == cuda_graph::ErrorKind::Cuda => false,
            Err(error) => panic!("{error:?}"),
        };
        std::thread::scope(|scope| {
            for thread in 0..4usize {
                let (pool, graphs) = (&pool, &graphs);
                scope.spawn(move || {
                    let stream = rig.stream();
                    let (mut sum, mut expected) = (stream.zeroed::<u32>(1).unwrap(), 0);
                    let mut random = fastrand::Rng::with_seed(seed() + thread as u64);
                    let mut next = |below: usize| random.usize(..below);
                    let add = |q: &mut Queue<'_>, sum: &mut DeviceBuffer<u32>, len: usize| {
                        let mut scratch = q.scratch::<u32>(len)?;
                        q.fill(&mut scratch.view_mut(len - 1..)?, 1)?;
                        rig.mix(q, sum, &scratch.view(len - 1..)?, 1, 0)
                    };
                    for _ in 0..250 {
                        let (len, key) = (1 + next(20 * WORDS), thread * 4 + next(4));
                        match next(12) {
                            0 if sleeps => drop(tolerated(
                                graphs.arena().sleep().and_then(|()| graphs.arena().wake()),
                            )),
                            1 => drop(tolerated(graphs.arena().wake().and_then(|()| pool.trim()))),
                            2 => drop(tolerated(pool.alloc::<u32>(&stream, 2 * len).map(drop))),
                            3 => drop(graphs.remove(&next(16))),
                            4 | 5 => {
                                let own = 1 + next(9 * WORDS);
                                let ran = record_in(graphs.arena(), |q| add(q, &mut sum, len))
                                    .and_then(|child| {
                                        graphs.run(&key, &stream, |q| {
                                            q.child(&child)?;
                                            add(q, &mut sum, own)
                                        })
                                    });
                                expected += 2 * u32::from(tolerated(ran.map(drop)));
                            }
                            _ => {
                                let ran = graphs.run(&key, &stream, |q| add(q, &mut sum, len));
                                expected += u32::from(tolerated(ran.map(drop)));
                            }
                        }
                    }
                    assert_eq!(stream.download(&sum).unwrap(), [expected]);
                    assert!(expected > 10);
                });
            }
        });
        drop(graphs);
        crate::rig::release_all(&rig.device)?;
        assert_eq!((pool.stats()?.in_use, pool.stats()?.reserved), (0, 0));
        Ok(())
    });
}
