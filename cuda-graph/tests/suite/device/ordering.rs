//! Program order holds across streams, and costs a wait only where data is shared.

use cuda_graph::Result;
use cuda_graph::prelude::*;

use crate::rig::{Mode, test};
use crate::support::*;

#[test]
fn reads_and_writes_follow_each_other_across_streams_and_modes() {
    test(|rig| {
        let (mut a, mut b) = (rig.stream(), rig.stream());
        for (first, second) in Mode::ALL
            .into_iter()
            .flat_map(|mode| Mode::ALL.map(|other| (mode, other)))
        {
            let (mut x, mut y, mut delay) = (a.zeroed(1)?, a.zeroed(1)?, a.zeroed(1)?);
            first.run(&mut a, |q| rig.slow_fill(q, &mut x, 1, 2))?;
            second.run(&mut b, |q| {
                rig.slow_fill(q, &mut delay, 0, 2)?;
                rig.mix(q, &mut delay, &x, 1, 0)?;
                q.copy(&delay, &mut y)
            })?;
            first.run(&mut a, |q| rig.slow_fill(q, &mut x, 2, 1))?;
            second.run(&mut b, |q| q.fill(&mut x, 3))?;
            assert_eq!(
                [a.download(&x)?, a.download(&y)?],
                [[3], [1]],
                "{first:?}, {second:?}"
            );
        }
        Ok(())
    });
}

#[test]
fn a_reader_on_another_stream_sees_the_latest_launch() {
    test(|rig| {
        let (mut a, b) = (rig.stream(), rig.stream());
        let (mut x, mut delay) = (a.zeroed(1)?, a.alloc(1)?);
        let graph = a.capture(|q| {
            rig.slow_fill(q, &mut delay, 0, 2)?;
            rig.add(q, &mut x, 1)
        })?;
        let exec = graph.instantiate()?;
        for round in 1..=3 {
            exec.launch(&a)?;
            exec.launch(&a)?;
            assert_eq!(b.download(&x)?, [2 * round]);
        }
        Ok(())
    });
}

#[test]
fn a_launch_sees_input_refilled_on_any_stream_wherever_it_runs() {
    test(|rig| {
        let streams = [rig.stream(), rig.stream(), rig.stream()];
        let (mut input, mut digits) = (streams[0].alloc(1)?, streams[0].zeroed(1)?);
        let exec = Graph::record(&rig.device, |q| rig.mix(q, &mut digits, &input, 10, 0))?
            .instantiate()?;
        for digit in 0..9 {
            rig.slow_fill(
                &mut streams[digit % 3].queue(),
                &mut input,
                digit as u32 + 1,
                1,
            )?;
            exec.launch(&streams[digit / 3])?;
        }
        assert_eq!(streams[0].download(&digits)?, [123_456_789]);
        Ok(())
    });
}

#[test]
fn a_graph_is_issued_when_launched_and_not_when_captured() {
    test(|rig| {
        let (mut a, b) = (rig.stream(), rig.stream());
        let (mut x, mut y) = (a.upload(&[1])?, a.zeroed(1)?);
        let options = cuda_graph::GraphOptions::new().allow_eager_work(true);
        let mut session = a.begin_capture_with(options)?;
        session.queue().copy(&x, &mut y)?;
        rig.slow_fill(&mut b.queue(), &mut x, 2, SLOW)?;
        run_once(&session.end()?, &a)?;
        assert_eq!(a.download(&y)?, [2]);
        Ok(())
    });
}

#[test]
fn order_holds_when_a_buffer_moves_between_threads() {
    test(|rig| {
        let (mut digits, mut digit) = (rig.stream().zeroed(1)?, rig.stream().alloc(1)?);
        for value in 1..=4 {
            on_another_thread(|| {
                let stream = rig.stream();
                rig.slow_fill(&mut stream.queue(), &mut digit, value, 5 - value)?;
                rig.mix(&mut stream.queue(), &mut digits, &digit, 10, 0)
            })?;
        }
        assert_eq!(rig.stream().download(&digits)?, [1234]);
        Ok(())
    });
}

#[test]
fn work_that_shares_nothing_or_only_reads_gets_no_wait() {
    test(|rig| {
        let (mut a, mut b) = (rig.stream(), rig.stream());
        let (mut weights, mut x, mut y) = (a.upload(&[1])?, a.zeroed(1)?, b.zeroed(1)?);
        rig.device.synchronize()?;
        let log = calls(|| {
            Mode::ALL.into_iter().try_for_each(|mode| {
                mode.run(&mut a, |q| rig.mix(q, &mut x, &weights, 1, 0))?;
                mode.run(&mut b, |q| rig.mix(q, &mut y, &weights, 1, 1))
            })
        });
        assert_eq!(count(&log, WAIT), 0, "{log:?}");
        let gate = Gate::hold(&b)?;
        b.queue().copy(&weights, &mut y)?;
        assert_eq!(count(&calls(|| a.queue().fill(&mut weights, 0)), WAIT), 1);
        gate.open();
        assert_eq!([a.download(&x)?, a.download(&y)?], [[4], [1]]);
        Ok(())
    });
}

#[test]
fn only_views_that_overlap_are_ordered() {
    test(|rig| {
        let (a, b) = (rig.stream(), rig.stream());
        let (mut x, mut out) = (a.zeroed::<u8>(8)?, b.zeroed(2)?);
        rig.device.synchronize()?;
        let gate = Gate::hold(&a)?;
        let (mut front, mut back) = x.split_at_mut(3)?;
        a.queue().fill(&mut front, 1)?;
        assert_eq!(count(&calls(|| b.queue().fill(&mut back, 2)), WAIT), 0);
        assert_eq!(
            count(&calls(|| b.queue().copy(&x.view(3..5)?, &mut out)), WAIT),
            0
        );
        assert_eq!(
            count(&calls(|| b.queue().copy(&x.view(2..4)?, &mut out)), WAIT),
            1
        );
        gate.open();
        assert_eq!(b.download(&out)?, [1, 2]);
        assert_eq!(b.download(&x)?, [1, 1, 1, 2, 2, 2, 2, 2]);
        Ok(())
    });
}

#[test]
fn execs_that_write_disjoint_halves_get_no_wait() {
    test(|rig| {
        let (mut a, mut b) = (rig.stream(), rig.stream());
        let mut x = a.zeroed(2)?;
        let front = a
            .capture(|q| rig.add(q, &mut x.view_mut(..1)?, 1))?
            .instantiate()?;
        let back = b
            .capture(|q| rig.add(q, &mut x.view_mut(1..)?, 10))?
            .instantiate()?;
        rig.device.synchronize()?;
        let log =
            calls(|| (0..3).try_for_each(|_| front.launch(&a).and_then(|()| back.launch(&b))));
        assert_eq!(count(&log, WAIT), 0, "{log:?}");
        assert_eq!(a.download(&x)?, [3, 30]);
        Ok(())
    });
}

#[test]
fn a_hand_over_does_not_wait_for_the_producers_later_work() {
    test(|rig| {
        let (producer, consumer) = (rig.stream(), rig.stream());
        let (mut slot, mut out) = (producer.alloc::<u8>(1)?, PinnedBuffer::new(&rig.device, 1)?);
        // The first hand-over tells the library that this buffer crosses streams.
        producer.queue().fill(&mut slot, 1)?;
        consumer.queue().copy(&slot, &mut out)?;
        producer.queue().fill(&mut slot, 2)?;
        let gate = Gate::hold(&producer)?;
        consumer.queue().copy(&slot, &mut out)?;
        assert_eq!(*out.read()?, [2]);
        gate.open();
        Ok(())
    });
}

#[test]
fn uploads_take_their_bytes_at_the_call_whatever_their_size() {
    test(|rig| {
        let (a, b) = (rig.stream(), rig.stream());
        for len in [1, MIB / 4, MIB / 4 + 1, MIB] {
            let mut x = a.alloc(len)?;
            rig.slow_fill(&mut a.queue(), &mut x.view_mut(len - 1..)?, 9, SLOW)?;
            let mut data = vec![1u32; len];
            data[len / 2] = 2;
            let expected = data.clone();
            b.queue().upload(&data, &mut x)?;
            data.fill(0);
            assert!(a.download(&x)? == expected, "{len}");
        }
        Ok(())
    });
}

#[test]
fn transfers_with_a_guards_slice_finish_before_the_borrow_ends() {
    test(|rig| {
        let stream = rig.stream();
        for len in [4, MIB] {
            let (mut x, mut pinned) = (
                stream.alloc(len)?,
                PinnedBuffer::from_slice(&rig.device, &vec![1; len])?,
            );
            let mut guard = pinned.write()?;
            let delay = |x: &mut DeviceBuffer<u32>| -> Result<_> {
                rig.slow_fill(&mut stream.queue(), &mut x.view_mut(..1)?, 5, SLOW)
            };
            delay(&mut x)?;
            stream.queue().upload(&guard, &mut x)?;
            guard[len - 1] = 2;
            delay(&mut x)?;
            stream.download_into(&x, &mut guard)?;
            assert_eq!((guard[0], guard[len - 1]), (5, 1), "{len}");
        }
        Ok(())
    });
}
