//! A capture records stream order, and always ends.

use std::panic::{AssertUnwindSafe, catch_unwind};

use cuda_graph::prelude::*;
use cuda_graph::{Error, ErrorKind, GraphOptions, Result, sys};
use cuda_graph_sim::{Child, kernels};

use crate::rig::{Rig, release_all, test};
use crate::support::*;

#[test]
fn guard_and_closure_run_nothing_until_launched_in_every_mode() {
    test(|rig| {
        let mut stream = rig.stream();
        for options in capture_modes() {
            let mut x = stream.zeroed(1)?;
            let mut session = stream.begin_capture_with(options.clone())?;
            let age = session.elapsed();
            rig.add(&mut session.queue(), &mut x, 1)?;
            assert!(session.is_capturing() && !session.queue().is_eager());
            assert!(session.elapsed() > age);
            let by_guard = session.end()?;
            let (by_closure, node) = stream.capture_with(options, |q| rig.add(q, &mut x, 10))?;
            assert_eq!(by_closure.inspect()?.roots(), [node]);
            assert_eq!(stream.download(&x)?, [0]);
            for graph in [&by_guard, &by_closure, &by_closure] {
                run_once(graph, &stream)?;
            }
            assert_eq!(stream.download(&x)?, [21]);
        }
        Ok(())
    });
}

#[test]
fn the_mode_reaches_the_driver() {
    /// Whether CUDA allows a call that a capture may forbid.
    fn may_query(event: &Event) -> bool {
        // SAFETY: the event is live. The second call clears what the first left.
        unsafe {
            let status = sys::cudaEventQuery(event.as_raw());
            let _ = sys::cudaGetLastError();
            status != sys::cudaError_t::cudaErrorStreamCaptureUnsupported
        }
    }
    test(|rig| {
        let (mut stream, event) = (rig.stream(), Event::new(&rig.device)?);
        stream.record_event(&event)?;
        event.synchronize()?;
        let expected = [(false, false), (true, false), (true, true)];
        for (options, expected) in capture_modes().into_iter().zip(expected) {
            let session = stream.begin_capture_with(options.clone())?;
            let elsewhere = on_another_thread(|| may_query(&event));
            drop(session);
            let _session = stream.begin_capture_with(options)?;
            assert_eq!((elsewhere, may_query(&event)), expected);
        }
        Ok(())
    });
}

#[test]
fn independent_work_is_captured_as_a_chain() {
    test(|rig| {
        let mut stream = rig.stream();
        let (mut a, mut b) = (stream.alloc(1)?, stream.alloc(1)?);
        let (graph, edge) = stream.capture_with(GraphOptions::new(), |q| {
            Ok::<_, Error>((q.fill(&mut a, 1u32)?, q.fill(&mut b, 2u32)?))
        })?;
        assert_eq!(graph.inspect()?.edges(), [edge]);
        Ok(())
    });
}

#[test]
fn fork_and_join_make_a_diamond() {
    test(|rig| {
        let mut stream = rig.stream();
        let [mut top, mut left, mut right, mut bottom] =
            [(); 4].map(|()| stream.zeroed(1).unwrap());
        let (graph, [a, b, c, d]) = stream.capture_with(GraphOptions::new(), |q| {
            let a = q.fill(&mut top, 1)?;
            let b = q.fork(|q| rig.slow_fill(q, &mut left, 2, SLOW))?;
            let c = q.fill(&mut right, 3)?;
            q.join()?;
            Ok::<_, Error>([a, b, c, q.fill(&mut bottom, 4)?])
        })?;
        let topology = graph.inspect()?;
        let followed: Vec<_> = topology
            .nodes()
            .iter()
            .map(|node| &node.dependencies[..])
            .collect();
        assert_eq!(followed, [&[][..], &[a], &[a], &[b, c]], "the last is {d}");
        run_once(&graph, &stream)?;
        for (buffer, value) in [top, left, right, bottom].iter().zip(1..) {
            assert_eq!(stream.download(buffer)?, [value]);
        }
        Ok(())
    });
}

#[test]
fn forks_that_are_never_joined_still_keep_program_order() {
    test(|rig| {
        let mut stream = rig.stream();
        let (mut x, mut y) = (stream.zeroed(1)?, stream.zeroed(1)?);
        let graph = stream.capture(|q| {
            q.fork(|q| q.fork(|q| rig.slow_fill(q, &mut x, 5, SLOW)))?;
            rig.mix(q, &mut y, &x, 1, 0)?;
            q.fork(|q| rig.add(q, &mut x, 1))?;
            q.fork(|q| rig.mix(q, &mut y, &x, 10, 0))
        })?;
        run_once(&graph, &stream)?;
        assert_eq!(stream.download(&y)?, [56]);
        assert_usable(rig, &mut stream)
    });
}

type Work<'a> = &'a mut dyn FnMut(&mut Queue<'_>);

/// Asserts that a capture which `abandon` starts with some work, and leaves, has no effect.
#[track_caller]
fn assert_recovers(abandon: fn(&mut Stream, GraphOptions, Work<'_>)) {
    test(|rig| {
        let (mut stream, pool) = (rig.stream(), rig.device.pool()?);
        let mut kept = stream.upload(&[1u32])?;
        let baseline = pool.stats()?.in_use;
        for options in capture_modes() {
            let mut temporary = Some(stream.zeroed::<u32>(1000)?);
            abandon(&mut stream, options, &mut |q| {
                let (mut scratch, source) = (q.scratch(1000).unwrap(), temporary.take().unwrap());
                q.fork(|q| q.copy(&source, &mut scratch)).unwrap();
                q.fill(&mut kept, 2).unwrap();
            });
            assert_usable(rig, &mut stream)?;
            assert_eq!(stream.download(&kept)?, [1]);
            release_all(&rig.device)?;
            assert_eq!(pool.stats()?.in_use, baseline);
        }
        Ok(())
    });
}

#[test]
fn a_panic_ends_the_capture() {
    assert_recovers(|stream, options, work| {
        let panics = |q: &mut Queue<'_>| -> Result<()> {
            work(q);
            q.fork(|_| panic!("on purpose"))
        };
        assert!(catch_unwind(AssertUnwindSafe(|| stream.capture_with(options, panics))).is_err());
    });
}

#[test]
fn an_early_return_ends_the_capture_with_the_callers_error() {
    assert_recovers(|stream, options, work| {
        let result = stream.capture_with(options, |q| -> Result<(), Box<dyn std::error::Error>> {
            work(q);
            Err(std::fmt::Error.into())
        });
        assert!(result.unwrap_err().is::<std::fmt::Error>());
    });
}

#[test]
fn dropping_the_session_ends_the_capture() {
    assert_recovers(|stream, options, work| {
        let mut session = stream.begin_capture_with(options).unwrap();
        work(&mut session.queue());
        drop(session);
    });
}

fn forget_a_session(stream: &mut Stream, options: GraphOptions, work: Work<'_>) {
    let mut session = stream.begin_capture_with(options).unwrap();
    work(&mut session.queue());
    std::mem::forget(session);
}

#[test]
fn a_forgotten_session_ends_at_the_streams_next_use() {
    assert_recovers(forget_a_session);
}

#[test]
fn a_forgotten_session_ends_when_another_thread_uses_the_stream() {
    assert_recovers(|stream, options, work| {
        forget_a_session(stream, options, work);
        on_another_thread(|| stream.synchronize()).unwrap();
    });
}

#[test]
fn a_forgotten_session_ends_when_its_stream_is_dropped() {
    assert_recovers(|stream, options, work| {
        forget_a_session(stream, options, work);
        *stream = Stream::new(&stream.device()).unwrap();
    });
}

#[test]
fn a_refused_operation_leaves_the_capture_going() {
    test(|rig| {
        let mut stream = rig.stream();
        let (mut x, longer) = (stream.zeroed(1)?, stream.zeroed(2)?);
        let graph = stream.capture(|q| {
            invalid(q.copy(&longer, &mut x), "2 elements");
            rig.add(q, &mut x, 1)
        })?;
        run_once(&graph, &stream)?;
        assert_eq!((graph.len(), stream.download(&x)?), (1, vec![1]));
        Ok(())
    });
}

#[test]
fn a_panic_caught_inside_a_fork_fails_the_capture() {
    test(|rig| {
        let mut stream = rig.stream();
        let mut session = stream.begin_capture()?;
        let fork = || session.queue().fork::<()>(|_| panic!("on purpose"));
        assert!(catch_unwind(AssertUnwindSafe(fork)).is_err());
        assert!(!session.is_capturing());
        fails(session.end(), ErrorKind::Capture, "panicked");
        assert_usable(rig, &mut stream)
    });
}

/// Calls that would ruin a capture if made directly, on a buffer that the captured stream wrote.
fn use_the_library(device: Device, written: &DeviceBuffer<u32>) -> Result<()> {
    let rig = Rig::new(&device)?;
    let (mut stream, pool) = (rig.stream(), MemoryPool::new(&device)?);
    let mut pinned = PinnedBuffer::new(&device, 1)?;
    let (start, end) = (Event::with_timing(&device)?, Event::with_timing(&device)?);
    stream.record_event(&start)?;
    stream.queue().copy(written, &mut pinned)?;
    pinned.try_read()?;
    assert_eq!(*pinned.read()?, [7]);
    assert_eq!(
        stream.download(&pool.upload(&stream, &vec![1u8; 2 * MIB])?)?[MIB],
        1
    );
    stream.record_event(&end)?;
    end.is_complete()?;
    end.synchronize()?;
    end.elapsed_since(&start)?;
    stream.is_idle()?;
    block_on(stream.completion())?;
    assert_usable(&rig, &mut stream)?;
    device.memory()?;
    pool.stats()?;
    drop((rig, stream, pool, pinned));
    release_all(&device)
}

#[test]
fn no_library_call_breaks_a_capture_on_this_thread_or_another() {
    test(|rig| {
        let mut stream = rig.stream();
        for options in capture_modes() {
            let mut x = stream.alloc(1)?;
            rig.slow_fill(&mut stream.queue(), &mut x, 7, SLOW)?;
            let (graph, _) = stream.capture_with(options.allow_eager_work(true), |q| {
                rig.add(q, &mut x, 1)?;
                use_the_library(rig.device, &x)?;
                on_another_thread(|| use_the_library(rig.device, &x))?;
                rig.add(q, &mut x, 2)
            })?;
            run_once(&graph, &stream)?;
            assert_eq!(stream.download(&x)?, [10]);
        }
        Ok(())
    });
}

#[test]
fn device_synchronize_in_a_capture_waits_for_the_streams_earlier_work() {
    test(|rig| {
        let mut stream = rig.stream();
        for options in capture_modes() {
            let (mut x, done) = (stream.alloc(1)?, Flag::default());
            rig.slow_fill(&mut stream.queue(), &mut x, 1, SLOW)?;
            done.raise_on(&stream)?;
            let session = stream.begin_capture_with(options)?;
            rig.device.synchronize()?;
            assert!(done.is_raised());
            assert!(session.end()?.is_empty());
        }
        Ok(())
    });
}

#[test]
fn the_first_launch_of_a_process_can_be_captured() {
    Child::new().run(|| {
        let run = || -> Result<_> {
            let device = Device::new(0)?;
            let mut stream = Stream::new(&device)?;
            let mut x = stream.alloc::<u64>(2)?;
            let [global, ..] = capture_modes();
            let (graph, _) = stream.capture_with(global, |q| {
                // A fill this wide is a kernel of the library's own.
                q.fill(&mut x, 3)?;
                let by = kernels::Affine {
                    offset: 1,
                    scale: 2,
                    n: 2,
                };
                // SAFETY: the image is PTX that NVRTC wrote, and the kernel writes the two elements.
                unsafe {
                    let affine = Module::load(&device, kernels::BASIC)?.kernel("affine")?;
                    q.launch(&affine, LaunchConfig::new(1, 2), (&mut x, by))
                }
            })?;
            run_once(&graph, &stream)?;
            stream.download(&x)
        };
        assert_eq!(run().unwrap(), [7, 7]);
    });
}

#[test]
fn eight_threads_capture_allocate_launch_and_drop_at_once() {
    fn work(rig: &Rig, options: &GraphOptions, shared: &GraphExec) -> Result<()> {
        for round in 0..10 {
            let mut stream = rig.stream();
            let mut x = stream.zeroed(100 + 300 * round as usize)?;
            let (graph, _) = stream.capture_with(options.clone(), |q| {
                let mut on_host = PinnedBuffer::new(&rig.device, x.len())?;
                let mut scratch = q.scratch(x.len())?;
                on_host.write()?.fill(round);
                q.copy(&on_host, &mut scratch)?;
                rig.mix(q, &mut x, &scratch, 1, 1)
            })?;
            run_once(&graph, &stream)?;
            shared.launch(&stream)?;
            drop((graph, stream));
            assert_eq!(rig.stream().download(&x)?, vec![round + 1; x.len()]);
            rig.device.collect()?;
        }
        Ok(())
    }
    test(|rig| {
        let mut stream = rig.stream();
        let mut total = stream.zeroed(1)?;
        let shared = &stream
            .capture(|q| rig.add(q, &mut total, 1))?
            .instantiate()?;
        std::thread::scope(|scope| {
            for options in capture_modes().into_iter().cycle().take(8) {
                scope.spawn(move || work(rig, &options, shared).unwrap());
            }
        });
        assert_eq!(
            (stream.download(&total)?, shared.launch_count()),
            (vec![80], 80)
        );
        Ok(())
    });
}
