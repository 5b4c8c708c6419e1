//! Nodes on memory that is asleep. The driver accepts such a copy, and crashes when it is launched.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use cuda_graph::prelude::*;
use cuda_graph::{
    Arena, Contents, ErrorKind, GraphBuilder, GraphOptions, GrowingBuffer, ManagerOptions, Result,
};

use crate::rig::{Rig, test};
use crate::support::other::{N, raw_copy};
use crate::support::{MIB, fails, run_once};

#[track_caller]
fn asleep<T>(result: Result<T>) {
    fails(result, ErrorKind::Asleep, "is asleep");
}

fn growing(rig: &Rig) -> Result<GrowingBuffer<u32>> {
    let mut buffer = GrowingBuffer::new(rig.device.pool()?, N)?;
    buffer.grow_to(N).map(|()| buffer)
}

#[test]
fn a_run_that_grows_while_its_buffer_sleeps_builds_nothing() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), GraphManager::<u8>::new(&rig.device)?);
        let (mut cache, x, mut y) = (growing(rig)?, stream.upload(&[1; N])?, stream.alloc(N)?);
        let mut run = |cache: &mut GrowingBuffer<u32>, more: Option<u32>| {
            graphs.run(&0, &stream, |q| {
                q.copy(&x, cache)?;
                q.copy(cache, &mut y)?;
                more.map(|more| rig.add(q, &mut y, more)).transpose()
            })
        };
        run(&mut cache, None)?;
        cache.sleep(Contents::Discard)?;
        asleep(run(&mut cache, Some(10)));
        cache.wake()?;
        run(&mut cache, Some(10))?;
        assert_eq!(stream.download(&y)?, [11; N]);
        Ok(())
    });
}

#[test]
fn no_route_makes_or_sets_a_node_on_a_sleeping_buffer() {
    test(|rig| {
        let stream = rig.stream();
        let (mut cache, x, mut y) = (growing(rig)?, stream.upload(&[1; N])?, stream.alloc(N)?);
        let options = || GraphOptions::new().allow_eager_work(true);
        let mut builder = GraphBuilder::with_options(&rig.device, options())?;
        builder.queue().copy(&x, &mut cache)?;
        let mut record = |source: &DeviceBuffer<u32>| {
            Graph::record_with(&rig.device, options(), |q| {
                let copy = q.copy(source, &mut cache)?;
                q.copy(&cache, &mut y)?;
                rig.add(q, &mut y, 10).map(|_| copy)
            })
        };
        let ((graph, copy), (next, _)) = (record(&x)?, record(&stream.zeroed(N)?)?);
        let (exec, turned_off) = (graph.instantiate()?, graph.instantiate()?);
        turned_off.set_enabled(copy, false)?;

        cache.sleep(Contents::Discard)?;
        asleep(builder.finish());
        asleep(graph.instantiate());
        asleep(graph.clone().into_raw());
        asleep(Graph::record(&rig.device, |q| q.child(&graph)));
        asleep(exec.update(&next));
        asleep(exec.set_copy(copy, &x, &mut cache));
        asleep(exec.upload(&stream));
        asleep(exec.profile(&stream));
        asleep(turned_off.set_enabled(copy, true));
        cache.wake()?;

        turned_off.set_enabled(copy, true)?;
        for exec in [exec, turned_off] {
            stream.queue().fill(&mut cache, 0)?;
            exec.launch(&stream)?;
            assert_eq!(stream.download(&y)?, [11; N]);
        }
        Ok(())
    });
}

#[test]
fn a_capture_adds_no_node_on_scratch_whose_arena_has_gone_to_sleep() {
    test(|rig| {
        let (mut stream, arena) = (rig.stream(), Arena::new(rig.device.pool()?));
        let mut y = stream.alloc::<u32>(N)?;
        asleep(stream.capture_with(GraphOptions::new().arena(&arena), |q| {
            let mut large = q.scratch::<u32>(2 * MIB)?;
            q.fill(&mut large, 1)?;
            arena.sleep()?;
            let copy = q.copy(&large.view(..N)?, &mut y);
            arena.wake().and(copy)
        }));
        Ok(())
    });
}

#[test]
fn a_foreign_closure_cannot_put_its_own_scratch_to_sleep() {
    test(|rig| {
        let (stream, arena) = (rig.stream(), Arena::new(rig.device.pool()?));
        let mut y = stream.alloc::<u32>(N)?;
        let options = GraphOptions::new().arena(&arena);
        let (graph, _) = Graph::record_with(&rig.device, options, |q| {
            let mut large = q.scratch::<u32>(2 * MIB)?;
            q.fill(&mut large, 1)?;
            // SAFETY: the copy touches only the two buffers.
            unsafe {
                q.foreign((&large, &mut y), |raw, (large, y)| {
                    fails(arena.sleep(), ErrorKind::Busy, "cannot go to sleep");
                    raw_copy(raw, y, large)
                })
            }
        })?;
        run_once(&graph, &stream)?;
        assert_eq!(stream.download(&y)?, [1; N]);
        Ok(())
    });
}

#[test]
fn runs_that_keep_rebuilding_are_right_while_another_thread_sleeps_and_wakes() {
    test(|rig| {
        let (stream, arena) = (rig.stream(), Arena::new(rig.device.pool()?));
        let options = ManagerOptions::new().arena(&arena);
        let graphs = GraphManager::<u8>::with_options(&rig.device, options)?;
        let (x, mut y) = (stream.upload(&[1u32; N])?, stream.alloc(N)?);
        let is_done = AtomicBool::new(false);
        let mut run = |turn: u32| {
            graphs.run(&0, &stream, |q| {
                let mut large = q.scratch::<u32>(2 * MIB)?;
                q.copy(&x, &mut large.view_mut(..N)?)?;
                q.copy(&large.view(..N)?, &mut y)?;
                (0..turn % 3).try_for_each(|_| rig.add(q, &mut y, 1).map(drop))
            })?;
            stream.download(&y)
        };
        thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    arena.sleep().and_then(|()| arena.wake()).unwrap();
                    thread::sleep(std::time::Duration::from_micros(300));
                }
            });
            let results: Vec<_> = (0..200).map(|turn| (turn, run(turn))).collect();
            is_done.store(true, Ordering::Relaxed);
            for (turn, result) in results {
                match result {
                    Ok(values) => assert_eq!(values, [1 + turn % 3; N]),
                    refused => asleep(refused),
                }
            }
        });
        assert_eq!(run(2)?, [3; N]);
        Ok(())
    });
}
