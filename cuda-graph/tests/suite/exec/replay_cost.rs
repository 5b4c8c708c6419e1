//! A steady launch is one CUDA call and no allocation.

use cuda_graph::Result;
use cuda_graph::prelude::*;

use crate::heap;
use crate::rig::test;
use crate::support::*;

const LAUNCH: &str = "cudaGraphLaunch";
const RECORD: &str = "cudaEventRecord";

/// Asserts that, once warm, `round` makes the `expected` calls and allocates nothing.
#[track_caller]
fn assert_steady(expected: &[&str], mut round: impl FnMut() -> Result<()>) {
    let mut rounds = |count| (0..count).try_for_each(|_| round());
    rounds(2).unwrap();
    assert_eq!(calls(|| rounds(3)), expected.repeat(3));
    let (result, heap) = heap::measure(|| rounds(5));
    assert_eq!((result.unwrap(), heap.allocations), ((), 0));
}

#[test]
fn a_steady_launch_is_one_call() {
    test(|rig| {
        let mut stream = rig.stream();
        let mut x = stream.zeroed(1)?;
        let mut step = |q: &mut Queue<'_>| {
            let mut one = q.scratch(1)?;
            q.upload(&[1], &mut one)?;
            rig.mix(q, &mut x, &one, 1, 0)
        };
        for graph in [
            stream.capture(&mut step)?,
            Graph::record(&rig.device, step)?,
        ] {
            let exec = graph.instantiate()?;
            assert_steady(&[LAUNCH], || exec.launch(&stream));
        }
        assert_eq!(stream.download(&x)?, [20]);
        Ok(())
    });
}

#[test]
fn soak_a_thousand_buffers_that_another_stream_also_reads_cost_nothing() {
    test(|rig| {
        let (mut stream, other) = (rig.stream(), rig.stream());
        let weights = (0..1000)
            .map(|_| stream.upload(&[1u32]))
            .collect::<Result<Vec<_>>>()?;
        let (mut sum, mut copy) = (stream.zeroed(1)?, other.alloc(1)?);
        let exec = stream
            .capture(|q| {
                weights
                    .iter()
                    .try_for_each(|weight| rig.mix(q, &mut sum, weight, 1, 0).map(drop))
            })?
            .instantiate()?;
        exec.launch(&stream)?;
        let mut read_all = || {
            weights
                .iter()
                .try_for_each(|weight| other.queue().copy(weight, &mut copy).map(drop))
        };
        read_all()?;
        assert_eq!(calls(|| exec.launch(&stream)), [LAUNCH]);
        read_all()?;
        let (result, heap) = heap::measure(|| exec.launch(&stream));
        assert_eq!((result?, heap.allocations), ((), 0));
        assert_eq!(stream.download(&sum)?, [3000]);
        Ok(())
    });
}

#[test]
fn two_execs_that_share_a_buffer_alternate_on_a_stream_at_no_cost() {
    test(|rig| {
        let mut stream = rig.stream();
        let mut x = stream.zeroed(1)?;
        let first = stream.capture(|q| rig.add(q, &mut x, 1))?.instantiate()?;
        let second = stream.capture(|q| rig.add(q, &mut x, 100))?.instantiate()?;
        assert_steady(&[LAUNCH; 2], || {
            first.launch(&stream).and_then(|()| second.launch(&stream))
        });
        assert_eq!(stream.download(&x)?, [1010]);
        Ok(())
    });
}

#[test]
fn eager_work_between_launches_on_one_stream_needs_no_event() {
    test(|rig| {
        let mut stream = rig.stream();
        let (mut input, mut sum) = (stream.alloc(1)?, stream.zeroed(1)?);
        let exec = stream
            .capture(|q| rig.mix(q, &mut sum, &input, 1, 1))?
            .instantiate()?;
        assert_steady(&["cudaMemsetAsync", LAUNCH], || {
            stream.queue().fill(&mut input, 0)?;
            exec.launch(&stream)
        });
        assert_eq!(stream.download(&sum)?, [10]);
        Ok(())
    });
}

#[test]
fn pinned_memory_costs_one_event_record() {
    test(|rig| {
        let mut stream = rig.stream();
        let (x, mut out) = (stream.upload(&[4u32])?, PinnedBuffer::new(&rig.device, 1)?);
        let exec = stream.capture(|q| q.copy(&x, &mut out))?.instantiate()?;
        let read = || out.read().map(|guard| assert_eq!(*guard, [4]));
        for _ in 0..4 {
            exec.launch(&stream).and_then(|()| read())?;
        }
        assert_eq!(calls(|| exec.launch(&stream)), [LAUNCH, RECORD]);
        read()?;
        let (result, heap) = heap::measure(|| exec.launch(&stream));
        assert_eq!((result?, heap.allocations), ((), 0));
        Ok(())
    });
}

#[test]
fn events_stop_when_another_stream_stops_needing_them() {
    test(|rig| {
        let (mut stream, other) = (rig.stream(), rig.stream());
        let mut x = stream.zeroed::<u8>(1)?;
        let mut copy = other.alloc(1)?;
        let exec = stream.capture(|q| q.fill(&mut x, 1))?.instantiate()?;
        exec.launch(&stream)?;
        other.queue().copy(&x, &mut copy)?;
        let log = calls(|| exec.launch(&stream));
        assert_eq!(log.last(), Some(&RECORD), "{log:?}");
        (0..100).try_for_each(|_| exec.launch(&stream))?;
        assert_steady(&[LAUNCH], || exec.launch(&stream));
        Ok(())
    });
}

#[test]
fn a_launch_releases_nothing() {
    test(|rig| {
        let (mut stream, released) = (rig.stream(), Flag::default());
        let mut x = stream.zeroed(1)?;
        let exec = stream.capture(|q| rig.add(q, &mut x, 1))?.instantiate()?;
        let gate = Gate::hold(&stream)?;
        stream.queue().keep_alive(released.on_drop());
        gate.open();
        stream.synchronize()?;
        assert_steady(&[LAUNCH], || exec.launch(&stream));
        assert!(!released.is_raised());
        rig.device.collect()?;
        assert!(released.is_raised());
        Ok(())
    });
}

#[test]
fn a_reader_that_never_had_to_wait_costs_a_launch_no_event() {
    test(|rig| {
        let (mut stream, other) = (rig.stream(), rig.stream());
        let mut x = stream.zeroed(1)?;
        let exec = stream.capture(|q| rig.add(q, &mut x, 1))?.instantiate()?;
        exec.launch(&stream)?;
        stream.synchronize()?;
        assert_eq!(other.download(&x)?, [1]);
        assert_eq!(calls(|| exec.launch(&stream)), [LAUNCH]);
        Ok(())
    });
}

#[test]
fn the_event_for_pinned_memory_goes_when_a_patch_takes_that_away() {
    test(|rig| {
        let mut stream = rig.stream();
        let (mut x, mut pinned) = (stream.zeroed::<u32>(1)?, PinnedBuffer::new(&rig.device, 1)?);
        let (graph, node) =
            stream.capture_with(Default::default(), |q| rig.add(q, &mut pinned, 1))?;
        let exec = graph.instantiate()?;
        // SAFETY: the new buffer has one element too.
        unsafe { exec.set_arg(node, 0, &mut x) }?;
        assert_steady(&[LAUNCH], || exec.launch(&stream));
        Ok(())
    });
}

#[test]
fn eager_work_on_one_stream_records_an_event_only_once_in_thousands_of_operations() {
    test(|rig| {
        let (mut x, stream) = (rig.stream().alloc::<u8>(1)?, rig.stream());
        rig.device.synchronize()?;
        let mut events_in = |fills| {
            count(
                &calls(|| (0..fills).try_for_each(|_| stream.queue().fill(&mut x, 1).map(drop))),
                RECORD,
            )
        };
        assert_eq!([events_in(4000), events_in(200)], [0, 1]);
        Ok(())
    });
}

#[test]
fn streams_that_read_what_another_loaded_record_no_event_once_steady() {
    test(|rig| {
        let (loader, streams) = (rig.stream(), [rig.stream(), rig.stream()]);
        let mut weights = loader.alloc::<u32>(1)?;
        let mut sums = [streams[0].zeroed(1)?, streams[1].zeroed(1)?];
        let log = cuda_graph_sim::hold_back(|| {
            loader.queue().fill(&mut weights, 1).unwrap();
            let mut turns = || {
                (0..200).try_for_each(|turn| {
                    rig.mix(
                        &mut streams[turn % 2].queue(),
                        &mut sums[turn % 2],
                        &weights,
                        1,
                        0,
                    )
                    .map(drop)
                })
            };
            turns().unwrap();
            calls(turns)
        });
        assert_eq!(count(&log, "cudaLaunchKernel"), log.len(), "{log:?}");
        assert_eq!(streams[0].download(&sums[1])?, [200]);
        Ok(())
    });
}

#[test]
fn an_exec_that_takes_turns_on_two_streams_follows_what_touched_its_buffers_on_either() {
    test(|rig| {
        let streams = [rig.stream(), rig.stream()];
        let mut all = (0..50)
            .map(|_| streams[0].zeroed(1))
            .collect::<Result<Vec<_>>>()?;
        let exec = Graph::record(&rig.device, |q| {
            all.iter_mut().try_for_each(|x| rig.add(q, x, 1).map(drop))
        })?
        .instantiate()?;
        for turn in 0..12 {
            exec.launch(&streams[turn % 2])?;
            rig.add(&mut streams[turn / 2 % 2].queue(), &mut all[turn % 3], 100)?;
        }
        let totals = [0, 2, 3].map(|at| streams[0].download(&all[at]).unwrap());
        assert_eq!(totals, [[412], [412], [12]]);
        Ok(())
    });
}
