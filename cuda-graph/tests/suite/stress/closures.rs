//! Host closures misbehave while other threads issue work.

use std::panic::resume_unwind;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use cuda_graph::prelude::*;
use cuda_graph::{CaptureMode, ErrorKind, GraphOptions, Result};

use super::test_with_deadline;
use crate::rig::Rig;

const PATIENCE: Duration = Duration::from_secs(20);

/// Allocates, captures, launches, patches and drops, and checks the result. Its capture is global, so
/// a forbidden call on any thread breaks it.
fn ordinary_work(rig: &Rig, stream: &mut Stream) -> Result<()> {
    let mut x = stream.alloc(4)?;
    let global = GraphOptions::new().capture_mode(CaptureMode::Global);
    let (graph, fill) = stream.capture_with(global, |q| {
        let fill = q.fill(&mut x, 1)?;
        thread::yield_now();
        rig.add(q, &mut x, 10).map(|_| fill)
    })?;
    let exec = graph.instantiate()?;
    exec.launch(stream)?;
    exec.set_fill(fill, &mut x, 2)?;
    exec.launch(stream)?;
    drop((graph, exec));
    assert_eq!(stream.download(&x)?, [12; 4]);
    Ok(())
}

/// Runs `body` while two other threads do ordinary work, which must all succeed.
fn amid_work(rig: &Rig, body: impl FnOnce() -> Result<()>) -> Result<()> {
    thread::scope(|scope| {
        let _until_dropped = [(); 2].map(|()| {
            let (running, stop) = mpsc::sync_channel(0);
            scope.spawn(move || {
                let stream = &mut rig.stream();
                ordinary_work(rig, stream).unwrap();
                running.send(()).unwrap();
                while running.try_send(()) != Err(mpsc::TrySendError::Disconnected(())) {
                    ordinary_work(rig, stream).unwrap();
                }
            });
            stop.recv_timeout(PATIENCE).unwrap();
            stop
        });
        body()
    })
}

#[test]
fn a_closure_that_blocks_holds_up_only_the_work_behind_it() {
    test_with_deadline(|rig| {
        let (held, mut free) = (rig.stream(), [rig.stream(), rig.stream()]);
        // Loading a kernel can wait for the whole device, so it is done first.
        free.iter_mut()
            .try_for_each(|stream| ordinary_work(rig, stream))?;
        let mut out = PinnedBuffer::<u32>::new(&rig.device, 1)?;
        let ((entered, inside), (key, lock)) = (mpsc::channel(), mpsc::channel());
        let exec = Graph::record(&rig.device, |q| {
            q.host((&mut out,), move |(out,): (&mut [u32],)| {
                entered.send(()).unwrap();
                out[0] = lock.recv_timeout(PATIENCE).unwrap();
            })
        })?
        .instantiate()?;
        exec.launch(&held)?;
        thread::scope(|scope| {
            let waiters = [
                scope.spawn(|| assert_eq!(*out.read().unwrap(), [7])),
                scope.spawn(|| held.synchronize().unwrap()),
            ];
            inside.recv_timeout(PATIENCE).unwrap();
            let workers = free.each_mut().map(|stream| {
                scope.spawn(|| {
                    (0..20)
                        .try_for_each(|_| ordinary_work(rig, stream))
                        .unwrap()
                })
            });
            assert_eq!(exec.stats()?.launches, 1);
            drop(exec);
            workers
                .into_iter()
                .for_each(|worker| worker.join().unwrap());
            assert!(waiters.iter().all(|waiter| !waiter.is_finished()));
            key.send(7).unwrap();
            Ok(())
        })
    });
}

#[test]
fn a_closure_that_panics_fails_only_the_waits_that_cover_it() {
    test_with_deadline(|rig| {
        let stream = rig.stream();
        let mut runs = 0;
        let exec = Graph::record(&rig.device, |q| {
            q.host((), move |()| {
                runs += 1;
                if runs % 2 == 1 {
                    resume_unwind(Box::new(format!("run {runs}")));
                }
            })
        })?
        .instantiate()?;
        amid_work(rig, || {
            for run in (1..100).step_by(2) {
                exec.launch(&stream)?;
                let error = stream.synchronize().unwrap_err();
                assert_eq!(error.kind(), ErrorKind::HostPanic);
                assert!(
                    error.to_string().ends_with(&format!("run {run}")),
                    "{error}"
                );
                exec.launch(&stream)?;
                stream.synchronize()?;
            }
            Ok(())
        })?;
        assert_eq!(
            rig.device.synchronize().unwrap_err().kind(),
            ErrorKind::HostPanic
        );
        Ok(())
    });
}

#[test]
fn a_closure_drops_objects_that_are_in_use_and_even_its_own_exec() {
    test_with_deadline(|rig| {
        let (stream, device) = (rig.stream(), rig.device);
        let mut total = stream.zeroed(1)?;
        amid_work(rig, || {
            for _ in 0..20 {
                let (other, own_rig) = (rig.stream(), Rig::new(&device)?);
                let (pool, graphs) = (MemoryPool::new(&device)?, GraphManager::<u8>::new(&device)?);
                let (one, ten) = (
                    pool.upload(&other, &[1])?,
                    PinnedBuffer::from_slice(&device, &[10])?,
                );
                let (hand_over, handed) = mpsc::channel::<Box<dyn Send>>();
                let graph = Graph::record(&device, |q| {
                    q.host((), move |()| drop(handed.recv_timeout(PATIENCE).unwrap()))?;
                    own_rig.mix(q, &mut total, &one, 1, 0)
                })?;
                graphs.run(&0, &other, |q| own_rig.mix(q, &mut total, &ten, 1, 0))?;
                let (exec, event) = (graph.instantiate()?, Event::new(&device)?);
                let pending = other.completion();
                exec.launch(&stream)?;
                let all = (
                    other, own_rig, pool, graphs, one, ten, graph, exec, event, pending,
                );
                hand_over.send(Box::new(all)).unwrap();
                stream.synchronize()?;
            }
            Ok(())
        })?;
        assert_eq!(stream.download(&total)?, [220]);
        Ok(())
    });
}

#[test]
fn a_closure_that_calls_the_library_is_refused_even_while_its_exec_is_busy() {
    test_with_deadline(|rig| {
        let (stream, device) = (rig.stream(), rig.device);
        let (other, event, graphs) = (
            rig.stream(),
            Event::new(&device)?,
            GraphManager::<u8>::new(&device)?,
        );
        let (pinned, mut x) = (
            PinnedBuffer::<u32>::new(&device, 1)?,
            other.zeroed::<u32>(1)?,
        );
        let (hand_over, handed) = mpsc::channel::<GraphExec>();
        let (tell, told) = mpsc::channel();
        let graph = Graph::record(&device, |q| {
            q.host((), move |()| {
                let itself = handed.recv_timeout(PATIENCE).unwrap();
                let results = [
                    itself.launch(&other),
                    itself.stats().map(drop),
                    other.synchronize(),
                    other.queue().fill(&mut x, 1).map(drop),
                    other.alloc::<u32>(1).map(drop),
                    other.download(&x).map(drop),
                    other.record_event(&event),
                    event.synchronize(),
                    pinned.read().map(drop),
                    graphs.run(&0, &other, |q| q.empty()).map(drop),
                    Graph::record(&device, |q| q.empty()).map(drop),
                    Stream::new(&device).map(drop),
                    device.synchronize(),
                    device.trim(),
                ];
                tell.send(results.map(|result| result.map_err(|error| error.kind())))
                    .unwrap();
            })
        })?;
        let exec = graph.instantiate()?;
        amid_work(rig, || {
            for turn in 0..30 {
                hand_over.send(exec.clone()).unwrap();
                // A profile waits for its launch.
                if turn % 2 == 0 {
                    exec.profile(&stream)?;
                } else {
                    exec.launch(&stream)?;
                    stream.synchronize()?;
                }
                assert_eq!(told.try_recv().unwrap(), [Err(ErrorKind::WrongContext); 14]);
            }
            Ok(())
        })
    });
}

#[test]
fn a_closures_destructor_may_call_the_library_on_whichever_thread_releases_it() {
    struct Worker(Device, mpsc::Sender<Result<Vec<u32>>>);

    impl Drop for Worker {
        fn drop(&mut self) {
            let work = || {
                let stream = Stream::new(&self.0)?;
                let mut x = stream.alloc(1)?;
                Graph::record(&self.0, |q| q.fill(&mut x, 5))?
                    .instantiate()?
                    .launch(&stream)?;
                stream.download(&x)
            };
            self.1.send(work()).unwrap();
        }
    }

    test_with_deadline(|rig| {
        let (stream, graphs) = (rig.stream(), GraphManager::<u8>::new(&rig.device)?);
        let (tell, told) = mpsc::channel();
        // Each run replaces the closure of the one before.
        amid_work(rig, || {
            (0..40).try_for_each(|_| {
                let worker = Worker(rig.device, tell.clone());
                graphs.run(&0, &stream, |q| {
                    q.host((), move |()| _ = std::hint::black_box(&worker))
                })?;
                stream.synchronize()
            })
        })?;
        drop(graphs);
        rig.device.collect()?;
        assert_eq!(told.try_iter().collect::<Result<Vec<_>>>()?, vec![[5]; 40]);
        Ok(())
    });
}
