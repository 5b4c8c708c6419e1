//! Slow kernels among fast ones, which lanes would make take turns.

use cuda_graph::prelude::*;
use cuda_graph::{Arena, ErrorKind, ExecOptions, GraphOptions, Result};

use crate::rig::{Rig, test};
use crate::support::graphs::record;
use crate::support::{calls, count};

const STEPS: usize = 64;
/// More than any exec here needs to try its other shape, and to go back.
const LAUNCHES: u32 = 16;
const INSTANTIATE: &str = "cudaGraphInstantiate";

/// A chain that counts in `sum`, with a side output at each step. Every fourth of those is slow.
fn side_outputs(
    rig: &Rig,
    q: &mut Queue<'_>,
    sum: &mut DeviceBuffer<u32>,
    outputs: &mut DeviceBuffer<u32>,
    value: u32,
) -> Result<()> {
    for step in 0..STEPS {
        let link = rig.add(q, sum, 1)?;
        let (mut output, milliseconds) =
            (outputs.view_mut(step..=step)?, 2 * u32::from(step % 4 == 0));
        rig.slow_fill(q.after(&[link]), &mut output, value, milliseconds)?;
    }
    Ok(())
}

/// How many instances it takes to call `launch` many times, with a wait after each.
fn instances(stream: &Stream, mut launch: impl FnMut() -> Result<()>) -> usize {
    let all = || (0..LAUNCHES).try_for_each(|_| launch().and_then(|()| stream.synchronize()));
    count(&calls(all), INSTANTIATE)
}

#[test]
fn an_exec_leaves_its_lanes_at_the_top_level_in_a_child_and_in_a_body() {
    test(|rig| {
        let stream = rig.stream();
        let yes = stream.upload(&[1u32])?;
        for (place, timed) in [
            ("top", false),
            ("top", true),
            ("child", false),
            ("body", false),
        ] {
            let (mut sum, mut outputs) = (stream.zeroed(1)?, stream.zeroed(STEPS)?);
            let mut work = |q: &mut Queue<'_>| side_outputs(rig, q, &mut sum, &mut outputs, 7);
            let (graph, ()) = record(rig, |q| match place {
                "top" => work(q),
                "child" => q.child(&record(rig, work)?.0).map(drop),
                _ => q.if_then(&yes, work).map(drop),
            })?;
            let exec = graph.instantiate_with(ExecOptions::new().timed(timed))?;
            assert_eq!(instances(&stream, || exec.launch(&stream)), 1, "{place}");
            assert_eq!(stream.download(&sum)?, [LAUNCHES * STEPS as u32]);
            assert_eq!(stream.download(&outputs)?, [7; STEPS]);
            let stats = exec.stats()?;
            assert_eq!((stats.rebuilds, stats.replays + 1), (0, LAUNCHES.into()));
        }
        Ok(())
    });
}

#[test]
fn an_exec_goes_back_to_its_lanes_if_they_were_not_at_fault() {
    test(|rig| {
        let stream = rig.stream();
        let (mut sum, mut outputs) = (stream.zeroed(1)?, stream.zeroed::<u32>(STEPS)?);
        let (graph, ()) = record(rig, |q| {
            let slow = rig.slow_fill(q, &mut sum, 1, 50)?;
            (0..STEPS).try_for_each(|at| {
                let mut output = outputs.view_mut(at..=at)?;
                rig.add(q.after(&[slow]), &mut output, 1).map(drop)
            })
        })?;
        let exec = graph.instantiate()?;
        assert_eq!(instances(&stream, || exec.launch(&stream)), 2);
        assert_eq!(instances(&stream, || exec.launch(&stream)), 0);
        assert_eq!(stream.download(&outputs)?, [2 * LAUNCHES; STEPS]);
        Ok(())
    });
}

#[test]
fn a_manager_goes_on_patching_an_exec_that_has_left_its_lanes() {
    test(|rig| {
        let stream = rig.stream();
        for is_child in [false, true] {
            let graphs = GraphManager::<u8>::new(&rig.device)?;
            let (mut sum, mut outputs, mut value) = (stream.zeroed(1)?, stream.zeroed(STEPS)?, 0);
            let made = instances(&stream, || {
                value += 1;
                let mut work =
                    |q: &mut Queue<'_>| side_outputs(rig, q, &mut sum, &mut outputs, value);
                let step = |q: &mut Queue<'_>| {
                    if is_child {
                        q.child(&record(rig, work)?.0).map(drop)
                    } else {
                        work(q)
                    }
                };
                graphs.run(&0, &stream, step).map(drop)
            });
            assert_eq!((made, graphs.stats()?.rebuilds), (2, 0));
            assert_eq!(stream.download(&outputs)?, [LAUNCHES; STEPS]);
        }
        Ok(())
    });
}

#[test]
fn an_exec_that_has_left_its_lanes_is_replaced_after_a_failed_run_has_freed_its_output() {
    test(|rig| {
        let (mut stream, graphs) = (rig.stream(), GraphManager::<u8>::new(&rig.device)?);
        let mut sum = stream.zeroed(1)?;
        let made = instances(&stream, || {
            let step =
                |q: &mut Queue<'_>| side_outputs(rig, q, &mut sum, &mut stream.alloc(STEPS)?, 7);
            graphs.run(&0, &stream, step).map(drop)
        });
        assert_eq!(made, 2);
        assert!(
            graphs
                .run(&0, &stream, |_| sum.view(2..).map(drop))
                .is_err()
        );
        graphs.update(&0, &stream.capture(|q| q.fill(&mut sum, 5))?)?;
        graphs.launch(&0, &stream)?;
        assert_eq!(stream.download(&sum)?, [5]);
        Ok(())
    });
}

#[test]
fn a_launch_that_fails_because_the_arena_sleeps_does_not_end_the_search() {
    test(|rig| {
        let (stream, arena) = (rig.stream(), Arena::new(rig.device.pool()?));
        let (mut sum, mut outputs) = (stream.zeroed(1)?, stream.zeroed(STEPS)?);
        let (graph, ()) =
            Graph::record_with(&rig.device, GraphOptions::new().arena(&arena), |q| {
                let mut temporary = q.scratch::<u32>(1 << 20)?;
                q.fill(&mut temporary, 0)?;
                side_outputs(rig, q, &mut sum, &mut outputs, 7)
            })?;
        let exec = graph.instantiate()?;
        // The fifth launch is the first that can change the shape.
        for _ in 0..4 {
            exec.launch(&stream)?;
        }
        stream.synchronize()?;
        arena.sleep()?;
        assert_eq!(exec.launch(&stream).unwrap_err().kind(), ErrorKind::Asleep);
        arena.wake()?;
        assert_eq!(instances(&stream, || exec.launch(&stream)), 1);
        Ok(())
    });
}

#[test]
fn a_raw_handle_outlasts_any_number_of_launches() {
    test(|rig| {
        let stream = rig.stream();
        let (mut sum, mut outputs) = (stream.zeroed(1)?, stream.zeroed(STEPS)?);
        let (graph, ()) = record(rig, |q| side_outputs(rig, q, &mut sum, &mut outputs, 7))?;
        let exec = graph.instantiate()?;
        let raw = exec.as_raw()?;
        assert_eq!(instances(&stream, || exec.launch(&stream)), 0);
        assert_eq!(exec.as_raw()?, raw);
        Ok(())
    });
}
