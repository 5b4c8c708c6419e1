//! Dropping is harmless: in a capture, in a callback, after a fault, after a fork and at exit.

use std::cell::RefCell;

use cuda_graph::prelude::*;
use cuda_graph::{Arena, ErrorKind, GraphOptions, PoolOptions, Priority, Result, StreamPool};
use cuda_graph_sim::Child;

use crate::heap;
use crate::memory::pool::caching;
use crate::rig::{Rig, release_all, test};
use crate::support::*;

/// One of every kind of resource, some of it still in use by the device.
fn one_of_everything(device: Device) -> Result<Box<dyn Send>> {
    let rig = Rig::new(&device)?;
    let (mut stream, streams, event) =
        (rig.stream(), StreamPool::new(&device), Event::new(&device)?);
    streams.create(Priority::High)?;
    let pool = MemoryPool::with_options(&device, PoolOptions::new().free_list(false))?;
    let (arena, mut pinned) = (Arena::new(&pool), PinnedBuffer::new(&device, 1)?);
    let (mut uncached, cached) = (pool.alloc(&stream, 1)?, stream.zeroed(1)?);
    let (graph, _) = stream.capture_with(GraphOptions::new().arena(&arena), |q| {
        let mut scratch = q.scratch(1)?;
        q.upload(&[1], &mut scratch)?;
        rig.slow_fill(q, &mut uncached, 1, 2)?;
        q.copy(&cached, &mut pinned)?;
        q.host((&mut pinned,), |(values,): (&mut [u32],)| values[0] += 1)
    })?;
    let (exec, manager) = (graph.instantiate()?, GraphManager::<u8>::new(&device)?);
    exec.launch(&stream)?;
    manager.run(&0, &stream, |q| rig.add(q, &mut uncached, 1))?;
    stream.record_event(&event)?;
    let completion = stream.completion();
    Ok(Box::new((
        rig, stream, streams, event, pool, arena, pinned, uncached, cached, graph, exec, manager,
        completion,
    )))
}

#[test]
fn dropping_anything_on_any_thread_spares_a_capture() {
    test(|rig| {
        let mut stream = rig.stream();
        for options in capture_modes() {
            for idle in [false, true] {
                let mut x = stream.zeroed(1)?;
                let (here, there) = (
                    one_of_everything(rig.device)?,
                    one_of_everything(rig.device)?,
                );
                if idle {
                    rig.device.synchronize()?;
                }
                let (graph, _) = stream.capture_with(options.clone(), |q| {
                    rig.add(q, &mut x, 1)?;
                    drop(here);
                    on_another_thread(move || drop(there));
                    rig.add(q, &mut x, 2)
                })?;
                assert_no_pending_error();
                run_once(&graph, &stream)?;
                assert_eq!(stream.download(&x)?, [3]);
            }
        }
        Ok(())
    });
}

#[test]
fn dropping_anything_in_a_host_function_only_queues_it() {
    test(|rig| {
        let (mut stream, mut things) = (rig.stream(), Some(one_of_everything(rig.device)?));
        rig.device.synchronize()?;
        stream.queue().host((), move |()| drop(things.take()))?;
        stream.synchronize()?;
        release_all(&rig.device)?;
        assert_eq!(rig.device.pool()?.stats()?.in_use, 0);
        assert_usable(rig, &mut stream)
    });
}

#[test]
fn a_host_function_can_drop_the_exec_that_runs_it() {
    test(|rig| {
        let mut stream = rig.stream();
        let (mut x, (give, take)) = (stream.zeroed(1)?, std::sync::mpsc::channel());
        let graph = stream.capture(|q| {
            q.host((), move |()| {
                drop::<GraphExec>(take.recv_timeout(PATIENCE).unwrap())
            })?;
            rig.add(q, &mut x, 1)
        })?;
        let exec = graph.instantiate()?;
        drop(graph);
        exec.launch(&stream)?;
        give.send(exec).unwrap();
        assert_eq!(stream.download(&x)?, [1]);
        Ok(())
    });
}

#[test]
fn a_destructor_that_panics_in_a_release_harms_nothing() {
    struct Bomb(Flag);
    impl Drop for Bomb {
        fn drop(&mut self) {
            self.0.raise();
            panic!("on purpose");
        }
    }
    test(|rig| {
        let (mut stream, went_off) = (rig.stream(), Flag::default());
        stream.queue().keep_alive(Bomb(went_off.clone()));
        release_all(&rig.device)?;
        assert!(went_off.is_raised());
        assert_usable(rig, &mut stream)
    });
}

#[test]
fn faults_give_one_error_from_every_call_and_then_everything_drops() {
    in_child(Child::trapping(), |rig| {
        let things = one_of_everything(rig.device)?;
        let (mut stream, mut idle, event) = (rig.stream(), rig.stream(), Event::new(&rig.device)?);
        let (mut x, mut pinned) = (stream.zeroed(1)?, PinnedBuffer::<u32>::new(&rig.device, 1)?);
        let graph = stream.capture(|q| {
            rig.slow_fill(q, &mut x, 1, 100)?;
            trap(rig, q)
        })?;
        let exec = graph.instantiate()?;
        exec.launch(&stream)?;
        let first = fails(
            block_on(stream.completion()),
            ErrorKind::DeviceLost,
            "device 0 lost",
        );
        let results = [
            stream.synchronize(),
            idle.synchronize(),
            idle.capture(|_| Ok(())).map(drop),
            idle.alloc::<u8>(1).map(drop),
            idle.download(&x).map(drop),
            idle.queue().fill(&mut x, 0).map(drop),
            idle.record_event(&event),
            block_on(idle.completion()),
            event.synchronize(),
            pinned.write().map(drop),
            block_on(pinned.read_async()).map(drop),
            graph.instantiate().map(drop),
            exec.launch(&idle),
            Stream::new(&rig.device).map(drop),
            rig.module.kernel("mix").map(drop),
            rig.device.synchronize(),
            rig.device.collect(),
        ];
        for (index, result) in results.into_iter().enumerate() {
            assert_eq!(
                result.map_err(|error| error.to_string()),
                Err(first.to_string()),
                "call {index}"
            );
        }
        drop(things);
        Ok(())
    });
}

#[test]
fn faults_that_nobody_has_seen_do_not_trouble_drop() {
    in_child(Child::trapping(), |rig| {
        let (things, stream) = (one_of_everything(rig.device)?, rig.stream());
        trap(rig, &mut stream.queue())?;
        // SAFETY: the stream is live.
        let status = unsafe { cuda_graph::sys::cudaStreamSynchronize(stream.as_raw()) };
        assert_ne!(status.0, 0);
        drop((things, stream));
        fails(
            Stream::new(&rig.device).and_then(|stream| stream.synchronize()),
            ErrorKind::DeviceLost,
            "lost",
        );
        Ok(())
    });
}

/// Runs `check` in a fork of this process, and fails if it panics there.
#[cfg(unix)]
fn in_forked_child(check: impl FnOnce()) {
    // SAFETY: the child takes no lock that another thread may hold, and leaves by `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let failed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(check)).is_err();
        // SAFETY: ends the process.
        unsafe { libc::_exit(failed.into()) }
    }
    let mut status = -1;
    // SAFETY: the output is a valid place.
    let ended = unsafe { libc::waitpid(child, &mut status, 0) };
    assert_eq!((ended, status), (child, 0));
}

#[cfg(unix)]
#[test]
fn faults_of_a_forked_child_are_errors_and_its_drops_make_no_call() {
    in_child(Child::new(), |rig| {
        let (things, stream) = (one_of_everything(rig.device)?, rig.stream());
        let (x, pinned) = (
            stream.upload(&[1u32])?,
            PinnedBuffer::<u8>::new(&rig.device, 1)?,
        );
        rig.device.synchronize()?;
        let graph = Graph::record(&rig.device, |q| q.empty())?;
        let mut inherited = Some((things, x, pinned, stream));
        in_forked_child(|| {
            let (things, x, pinned, stream) = inherited.take().unwrap();
            let log = calls(|| {
                fails(stream.download(&x), ErrorKind::WrongContext, "forked");
                fails(pinned.read(), ErrorKind::WrongContext, "forked");
                fails(Device::new(0), ErrorKind::WrongContext, "forked");
                fails(graph.into_raw(), ErrorKind::WrongContext, "forked");
                drop((things, x, pinned, stream));
                Ok(())
            });
            assert_eq!(log, [""; 0]);
        });
        let (_things, x, _pinned, mut stream) = inherited.unwrap();
        assert_eq!(stream.download(&x)?, [1]);
        assert_usable(rig, &mut stream)
    });
}

#[cfg(unix)]
#[test]
fn faults_a_forked_child_returns_no_block_to_its_pool() {
    in_child(Child::new(), |rig| {
        let (stream, pool) = (rig.stream(), caching(rig, PoolOptions::new())?);
        let x = pool.alloc::<u8>(&stream, 1)?;
        // Filing a pool's first free block allocates, under a lock whose holder may be gone.
        in_forked_child(|| assert_eq!(heap::measure(|| drop(x)).1.allocations, 0));
        Ok(())
    });
}

#[test]
fn drops_at_thread_and_process_exit_are_silent() {
    thread_local! {
        static KEPT: RefCell<Vec<Box<dyn std::any::Any>>> = const { RefCell::new(Vec::new()) };
    }
    fn keep() {
        // Registered before the library's and the runtime's thread-locals, so destroyed after them.
        KEPT.with_borrow_mut(|kept| {
            let device = Device::new(0).unwrap();
            let per_thread = Stream::per_thread(&device).unwrap();
            kept.push(Box::new(per_thread.zeroed::<u8>(1).unwrap()));
            kept.push(Box::new((per_thread, one_of_everything(device).unwrap())));
        });
    }
    Child::new().inspect(
        || {
            std::thread::spawn(keep).join().unwrap();
            keep();
            std::process::exit(0);
        },
        |output| {
            assert_eq!(
                (
                    output.status.code(),
                    &*String::from_utf8_lossy(&output.stderr)
                ),
                (Some(0), "")
            )
        },
    );
}
