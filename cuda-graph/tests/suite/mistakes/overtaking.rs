//! A step that uses its own buffers at once, while its earlier operations have only been recorded.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use cuda_graph::prelude::*;
use cuda_graph::{ErrorKind, ForeignOptions, GraphBuilder, GraphOptions, Outcome, Result};

use crate::rig::{Mode, test};
use crate::support::other::{GRAPHS, N, Other, RawMemory, add_weights};
use crate::support::{fails, run_once};

#[track_caller]
fn overtakes<T>(result: Result<T>) {
    fails(result, ErrorKind::Busy, "would overtake");
}

#[test]
fn a_staging_buffer_that_is_written_twice_in_a_step_is_right_or_refused() {
    test(|rig| {
        let mut stream = rig.stream();
        for mode in Mode::ALL {
            let mut staging = PinnedBuffer::<u32>::new(&rig.device, 1)?.named("staging");
            let mut out = stream.zeroed::<u32>(2)?;
            let result = mode.run(&mut stream, |q| {
                for (at, value) in [10, 11].into_iter().enumerate() {
                    staging.write()?[0] = value;
                    q.copy(&staging, &mut out.view_mut(at..=at)?)?;
                }
                Ok(())
            });
            if mode == Mode::Eager {
                assert_eq!(result.and(stream.download(&out))?, [10, 11]);
            } else {
                fails(
                    result,
                    ErrorKind::Busy,
                    "reads the pinned buffer \"staging\"",
                );
                assert_eq!(stream.download(&out)?, [0, 0]);
            }
        }
        Ok(())
    });
}

#[test]
fn every_way_of_acting_at_once_is_refused_if_it_conflicts() {
    test(|rig| {
        let (mut stream, side, other) = (rig.stream(), rig.stream(), Other::new(rig)?);
        let (mut x, mut y) = (side.zeroed::<u32>(N)?, side.zeroed::<u32>(N)?);
        let mut pinned = PinnedBuffer::<u32>::new(&rig.device, N)?;
        let reads_x = Graph::record(&rig.device, |q| q.copy(&x, &mut y))?;
        let (exec, graphs) = (
            reads_x.instantiate()?,
            GraphManager::<u8>::new(&rig.device)?,
        );
        // The launch inside the step would be a steady one.
        exec.launch(&side)?;
        for mode in GRAPHS {
            mode.run(&mut stream, |q| {
                rig.add(q, &mut x, 1)?;
                q.copy(&x, &mut pinned)?;
                overtakes(side.download(&x));
                overtakes(side.queue().upload(&[0; N], &mut x));
                overtakes(side.queue().copy(&x, &mut y));
                overtakes(rig.add(&mut side.queue(), &mut x, 100));
                overtakes(other.mix(&mut side.queue(), &mut y, &x, 1));
                overtakes(side.queue().child(&reads_x));
                overtakes(side.queue().if_then(&x.view(..1)?, |q| q.fill(&mut y, 0)));
                overtakes(side.queue().host((&pinned,), |_| ()));
                overtakes(exec.launch(&side));
                overtakes(exec.profile(&side));
                overtakes(graphs.run(&0, &side, |q| q.copy(&x, &mut y)));
                overtakes(pinned.read());
                overtakes(pinned.try_write());
                Ok(())
            })?;
        }
        assert_eq!(*pinned.read()?, [3; N]);
        Ok(())
    });
}

#[test]
fn what_does_not_conflict_goes_ahead() {
    test(|rig| {
        let (mut stream, side, other) = (rig.stream(), rig.stream(), Other::new(rig)?);
        let (mut x, weights) = (side.zeroed::<u32>(2 * N)?, side.upload(&[1; N])?);
        let (mut out, mut warm) = (side.zeroed(N)?, side.zeroed(N)?);
        for mode in GRAPHS {
            mode.run(&mut stream, |q| {
                side.queue().fill(&mut x, 5)?;
                rig.mix(q, &mut x.view_mut(..N)?, &weights, 1, 0)?;
                other.mix(q, &mut out, &weights, 1)?;
                assert_eq!(side.download(&weights)?, [1; N]);
                let alone = ForeignOptions::new().unordered(true);
                other.mix_with(&mut side.queue(), alone, &mut warm, &weights, 1)?;
                side.synchronize()?;
                side.queue().fill(&mut x.view_mut(N..)?, 7)
            })?;
            assert_eq!(side.download(&x)?, [[6; N], [7; N]].concat());
        }
        Ok(())
    });
}

#[test]
fn a_run_that_repeats_the_last_knows_how_far_it_has_got_and_what_has_changed() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), GraphManager::<u8>::new(&rig.device)?);
        let new = || PinnedBuffer::<u32>::new(&rig.device, 1);
        let (mut pair, mut late, mut out) = ([new()?, new()?], new()?, stream.zeroed(2)?);
        for (turn, used) in (1..).zip([0, 0, 1, 0]) {
            let outcome = graphs.run(&0, &stream, |q| {
                pair[used].write()?[0] = turn;
                q.copy(&pair[used], &mut out.view_mut(..1)?)?;
                overtakes(pair[used].write());
                pair[1 - used].write()?[0] = 0;
                late.write()?[0] = 10 * turn;
                q.copy(&late, &mut out.view_mut(1..)?)?;
                overtakes(late.write());
                Ok(())
            })?;
            assert!(!matches!(outcome, Outcome::Rebuilt { .. }), "{outcome:?}");
            assert_eq!(stream.download(&out)?, [turn, 10 * turn]);
        }
        Ok(())
    });
}

#[test]
fn a_body_on_an_eager_queue_is_a_step_too() {
    test(|rig| {
        let stream = rig.stream();
        let mut x = stream.zeroed::<u32>(1)?;
        stream.queue().repeat(2, |q, _| {
            rig.add(q, &mut x, 1)?;
            overtakes(stream.download(&x));
            Ok(())
        })?;
        assert_eq!(stream.download(&x)?, [2]);
        Ok(())
    });
}

#[test]
fn another_threads_guard_is_refused_during_a_run_but_not_during_a_recording() {
    test(|rig| {
        let mut stream = rig.stream();
        let staging = Mutex::new(PinnedBuffer::<u32>::new(&rig.device, 1)?);
        let mut out = stream.zeroed(1)?;
        for mode in [Mode::Recorded, Mode::Managed] {
            mode.run(&mut stream, |q| {
                q.copy(&*staging.lock().unwrap(), &mut out)?;
                let write = || staging.lock().unwrap().write().map(drop);
                let result = thread::scope(|scope| scope.spawn(write).join().unwrap());
                assert_eq!(result.is_err(), mode == Mode::Managed);
                Ok(())
            })?;
        }
        Ok(())
    });
}

#[test]
fn a_builder_refuses_on_the_thread_that_used_it_last_unless_it_is_told_not_to() {
    test(|rig| {
        let stream = rig.stream();
        let mut x = stream.zeroed::<u32>(1)?;
        let mut builder = GraphBuilder::new(&rig.device)?;
        rig.add(&mut builder.queue(), &mut x, 1)?;
        fails(stream.download(&x), ErrorKind::Busy, "allow_eager_work");
        thread::scope(|scope| {
            scope.spawn(|| {
                builder.queue().empty().unwrap();
                overtakes(stream.download(&x));
            });
        });
        assert_eq!(stream.download(&x)?, [0]);
        drop(builder);

        let options = GraphOptions::new().allow_eager_work(true);
        let mut builder = GraphBuilder::with_options(&rig.device, options)?;
        rig.add(&mut builder.queue(), &mut x, 1)?;
        stream.queue().fill(&mut x, 10)?;
        run_once(&builder.finish()?, &stream)?;
        assert_eq!(stream.download(&x)?, [11]);
        Ok(())
    });
}

#[test]
fn a_launch_by_key_never_replays_what_an_eager_run_has_outdated() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), GraphManager::<u8>::new(&rig.device)?);
        let mut x = stream.zeroed::<u32>(1)?;
        graphs.run(&0, &stream, |q| q.fill(&mut x, 1))?;
        graphs.set_eager(true);
        graphs.run(&0, &stream, |q| q.fill(&mut x, 2))?;
        fails(
            graphs.launch(&0, &stream),
            ErrorKind::NotFound,
            "eager mode",
        );
        assert_eq!(stream.download(&x)?, [2]);
        Ok(())
    });
}

#[test]
fn another_threads_guard_stays_out_until_the_run_has_been_launched() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), GraphManager::<u32>::new(&rig.device)?);
        let staging = Mutex::new(PinnedBuffer::<u32>::new(&rig.device, 1)?);
        let (mut out, mut other) = (stream.zeroed::<u32>(1)?, stream.zeroed::<u32>(1)?);
        // Each key's graph is built, replayed, patched and rebuilt.
        for (key, (nodes, add)) in
            (0..3).flat_map(|key| [(50, 1), (50, 1), (50, 2), (51, 2)].map(|run| (key, run)))
        {
            staging.lock().unwrap().write()?[0] = 1;
            let copied = AtomicBool::new(false);
            let refill = || {
                staging
                    .lock()
                    .unwrap()
                    .write()
                    .map(|mut guard| guard[0] = 2)
            };
            thread::scope(|scope| {
                scope.spawn(|| {
                    while !copied.load(SeqCst) || refill().is_err() {
                        thread::yield_now();
                    }
                });
                graphs.run(&key, &stream, |q| {
                    let copy = q.copy(&*staging.lock().unwrap(), &mut out);
                    copied.store(true, SeqCst);
                    (0..nodes).try_fold(copy?, |_, _| rig.add(q, &mut other, add))
                })
            })?;
            assert_eq!(stream.download(&out)?, [1], "{nodes} nodes that add {add}");
        }
        Ok(())
    });
}

#[test]
fn a_foreign_closure_cannot_download_its_own_output_on_any_run() {
    test(|rig| {
        let (other, stream, side) = (Other::new(rig)?, rig.stream(), rig.stream());
        let (graphs, x) = (
            GraphManager::<u8>::new(&rig.device)?,
            stream.zeroed::<u32>(N)?,
        );
        for value in 0..2 {
            // SAFETY: the kernel writes only `x`, of which the host has no slice.
            graphs.run(&0, &stream, |q| unsafe {
                q.foreign((x.as_view().assume_mut(),), |raw, (target,)| {
                    overtakes(side.download(&x));
                    other.raw_slow_fill(raw, target, value)
                })
            })?;
        }
        Ok(())
    });
}

#[test]
fn a_wait_for_a_host_function_or_an_event_of_the_step_is_refused() {
    test(|rig| {
        let (stream, side, event) = (rig.stream(), rig.stream(), Event::new(&rig.device)?);
        let graphs = GraphManager::<u8>::new(&rig.device)?;
        for _ in 0..2 {
            graphs.run(&0, &stream, |q| {
                stream.synchronize().and(event.synchronize())?;
                q.host((), |()| {})?;
                overtakes(stream.synchronize());
                overtakes(rig.device.synchronize());
                side.synchronize().and(event.synchronize())?;
                q.record_event(&event)?;
                overtakes(event.synchronize());
                overtakes(event.is_complete());
                overtakes(side.wait_event(&event));
                Ok(())
            })?;
        }
        stream.synchronize()
    });
}

#[test]
fn foreign_work_cannot_overtake_the_steps_own() {
    test(|rig| {
        let (other, mut stream, side) = (Other::new(rig)?, rig.stream(), rig.stream());
        let (mut x, state) = (side.zeroed::<u32>(N)?, RawMemory::filled(0)?);
        let reader = Graph::record(&rig.device, |q| add_weights(&other, q, &mut x, state.ptr()))?;
        let reader = reader.instantiate()?;
        for mode in GRAPHS {
            mode.run(&mut stream, |q| {
                // SAFETY: the kernel writes only the state, which outlives the graph's launch.
                unsafe { q.foreign((), |raw, ()| other.raw_slow_fill(raw, state.ptr(), 5)) }?;
                overtakes(reader.launch(&side));
                let eager = add_weights(&other, &mut side.queue(), &mut x, state.ptr());
                fails(eager, ErrorKind::Busy, "ForeignOptions::unordered");
                Ok(())
            })?;
        }
        stream.synchronize()
    });
}
