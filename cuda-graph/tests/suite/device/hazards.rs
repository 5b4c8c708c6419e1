//! Uses that the tracker's shortcuts must neither lose nor invent.

use cuda_graph::ErrorKind::Busy;
use cuda_graph::Result;
use cuda_graph::prelude::*;

use crate::heap;
use crate::rig::test;
use crate::support::*;

#[track_caller]
fn waits<T>(body: impl FnOnce() -> Result<T>) -> usize {
    count(&calls(body), WAIT)
}

/// Device bytes that no work is pending on.
fn idle<const N: usize>(stream: &Stream, len: usize) -> [DeviceBuffer<u8>; N] {
    let buffers = [(); N].map(|()| stream.zeroed(len).unwrap());
    stream.device().synchronize().unwrap();
    buffers
}

#[test]
fn every_reader_waits_for_the_writer_and_a_reader_that_then_writes_waits_for_the_others() {
    test(|rig| {
        let (writer, a, b) = (rig.stream(), rig.stream(), rig.stream());
        let [mut x, mut y, mut z] = idle(&writer, 1);
        writer.queue().fill(&mut x, 1)?;
        assert_eq!(waits(|| a.queue().copy(&x, &mut y)), 1);
        assert_eq!(waits(|| b.queue().copy(&x, &mut z)), 1);
        assert_eq!(waits(|| b.queue().fill(&mut x, 2)), 1);
        assert_eq!([b.download(&y)?, b.download(&z)?], [[1], [1]]);
        Ok(())
    });
}

#[test]
fn both_ranges_of_a_copy_within_a_buffer_are_ordered() {
    test(|rig| {
        let (a, b) = (rig.stream(), rig.stream());
        let ([mut x], [mut out]) = (idle(&a, 2), idle(&a, 1));
        let (mut front, mut back) = x.split_at_mut(1)?;
        a.queue().fill(&mut front, 7)?;
        a.queue().copy(&front, &mut back)?;
        assert_eq!(waits(|| b.queue().copy(&back, &mut out)), 1);
        assert_eq!(b.download(&out)?, [7]);
        Ok(())
    });
}

#[test]
fn a_pending_write_is_remembered_among_hundreds_of_ranges() {
    test(|rig| {
        let (a, b) = (rig.stream(), rig.stream());
        let ([mut x], [mut out]) = (idle(&a, 200), idle(&a, 1));
        for at in 0..x.len() {
            a.queue().fill(&mut x.view_mut(at..=at)?, 7)?;
        }
        assert_eq!(waits(|| b.queue().copy(&x.view(..1)?, &mut out)), 1);
        assert_eq!(b.download(&out)?, [7]);
        Ok(())
    });
}

#[test]
fn no_launch_writes_what_foreign_work_is_still_issuing_reads_of() {
    test(|rig| {
        let mut stream = rig.stream();
        let [mut x, mut y] = idle(&stream, 1);
        let writes = stream.capture(|q| q.fill(&mut x, 1))?.instantiate()?;
        let reads = stream.capture(|q| q.copy(&x, &mut y))?.instantiate()?;
        // From here on, a launch on this stream would not look at `x` again.
        writes.launch(&stream)?;
        let inside = |_, _| {
            fails(writes.launch(&stream), Busy, "foreign");
            reads.launch(&stream)
        };
        // SAFETY: the closure issues only a read of `x`, on its own stream, through the library.
        unsafe { stream.queue().foreign((&x,), inside) }?;
        assert_eq!(stream.download(&y)?, [1]);
        Ok(())
    });
}

#[test]
fn reads_that_are_issued_at_once_on_two_streams_are_both_waited_for() {
    test(|rig| {
        let (a, b) = (rig.stream(), rig.stream());
        let [mut x, mut y] = idle(&a, 1);
        // SAFETY: the closure makes no raw call.
        unsafe {
            a.queue()
                .foreign((&x,), |_, _| b.queue().copy(&x, &mut y).map(drop))
        }?;
        assert_eq!(waits(|| b.queue().fill(&mut x, 1)), 1);
        Ok(())
    });
}

#[test]
fn a_buffer_that_an_exec_no_longer_uses_waits_only_for_the_launches_that_did() {
    test(|rig| {
        let (mut a, b) = (rig.stream(), rig.stream());
        let [mut old, new, mut out] = idle(&a, 1);
        let exec = a.capture(|q| q.copy(&old, &mut out))?.instantiate()?;
        exec.launch(&a)?;
        exec.rebind_input(&old, &new)?;
        assert_eq!(waits(|| b.queue().fill(&mut old, 1)), 1);
        exec.launch(&a)?;
        assert_eq!(waits(|| b.queue().fill(&mut old, 2)), 0);
        Ok(())
    });
}

#[test]
fn a_launch_does_not_wait_for_its_readers_later_work() {
    test(|rig| {
        let (mut producer, consumer) = (rig.stream(), rig.stream());
        let [mut slot, mut out] = idle(&producer, 1);
        let exec = producer.capture(|q| q.fill(&mut slot, 1))?.instantiate()?;
        exec.launch(&producer)?;
        consumer.queue().copy(&slot, &mut out)?;
        let gate = Gate::hold(&consumer)?;
        exec.launch(&producer)?;
        producer.synchronize()?;
        gate.open();
        Ok(())
    });
}

#[test]
fn a_rebuilt_exec_follows_its_earlier_launch_on_another_stream() {
    test(|rig| {
        let (a, b) = (rig.stream(), rig.stream());
        let mut x = a.upload(&[0u32])?;
        let exec =
            Graph::record(&rig.device, |q| rig.slow_fill(q, &mut x, 1, SLOW))?.instantiate()?;
        exec.launch(&a)?;
        // CUDA orders the launches of one instance, but not those of two.
        exec.update_or_rebuild(&Graph::record(&rig.device, |q| {
            rig.add(q, &mut x, 10)?;
            rig.add(q, &mut x, 100)
        })?)?;
        exec.launch(&b)?;
        assert_eq!(b.download(&x)?, [111]);
        Ok(())
    });
}

#[test]
fn finished_uses_of_ever_new_ranges_are_forgotten() {
    test(|rig| {
        let stream = rig.stream();
        let ([mut x], [mut out]) = (idle(&stream, 2000), idle(&stream, 1));
        let (result, heap) = heap::measure(|| {
            (0..x.len()).try_for_each(|at| {
                let mut byte = x.view_mut(at..=at)?;
                stream.queue().fill(&mut byte, 7)?;
                // So that the count of ranges rises in uneven steps.
                if at % 100 > 0 {
                    stream.queue().copy(&byte, &mut out)?;
                }
                stream.synchronize()
            })
        });
        assert!(heap.net_bytes < 50_000, "{heap:?}");
        result
    });
}

#[test]
fn patches_among_many_buffers_with_no_launch_leave_the_heap_flat() {
    test(|rig| {
        let mut stream = rig.stream();
        let mut buffers: [_; 1100] = idle(&stream, 1);
        let (graph, fill) =
            stream.capture_with(Default::default(), |q| q.fill(&mut buffers[0], 1))?;
        let exec = graph.instantiate()?;
        let mut rounds = || {
            (0..3).try_for_each(|_| {
                buffers
                    .iter_mut()
                    .try_for_each(|x| exec.set_fill(fill, x, 2))
            })
        };
        rounds()?;
        let (result, heap) = heap::measure(rounds);
        assert!(heap.net_bytes < 10_000, "{heap:?}");
        result
    });
}
