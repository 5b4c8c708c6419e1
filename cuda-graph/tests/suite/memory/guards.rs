//! The host reaches pinned memory only through guards.

use std::task::Waker;

use cuda_graph::ErrorKind::Busy;
use cuda_graph::prelude::*;

use crate::rig::{Mode, test};
use crate::support::*;

#[test]
fn a_guard_waits_for_the_work_that_it_conflicts_with() {
    test(|rig| {
        let mut stream = rig.stream();
        for mode in Mode::ALL {
            let (mut x, mut pinned) = (stream.alloc(1)?, PinnedBuffer::new(&rig.device, 1)?);
            mode.run(&mut stream, |q| rig.slow_fill(q, &mut pinned, 3, SLOW))?;
            assert_eq!(*pinned.read()?, [3], "{mode:?}");
            mode.run(&mut stream, |q| {
                rig.slow_fill(q, &mut x, 0, SLOW)?;
                q.copy(&pinned, &mut x)
            })?;
            pinned.write()?[0] = 4;
            assert_eq!(stream.download(&x)?, [3], "{mode:?}");
        }
        Ok(())
    });
}

#[test]
fn trying_gives_nothing_until_the_work_is_done() {
    test(|rig| {
        let (stream, mut x) = (rig.stream(), rig.stream().alloc::<u8>(1)?);
        let (mut input, mut output) = (
            PinnedBuffer::from_slice(&rig.device, &[6])?,
            PinnedBuffer::new(&rig.device, 1)?,
        );
        let gate = Gate::hold(&stream)?;
        stream.queue().copy(&input, &mut x)?;
        stream.queue().copy(&x, &mut output)?;
        assert!(output.try_read()?.is_none() && output.try_write()?.is_none());
        assert!(input.try_write()?.is_none());
        assert_eq!(*input.try_read()?.expect("readers share"), [6]);
        // A try that gave nothing holds nothing.
        stream.queue().copy(&x, &mut output)?;
        gate.open();
        stream.synchronize()?;
        assert_eq!(*output.try_write()?.expect("the work is done"), [6]);
        Ok(())
    });
}

#[test]
fn a_guard_does_not_wait_for_later_work_on_the_stream() {
    test(|rig| {
        let mut stream = rig.stream();
        let (x, mut out) = (stream.upload(&[8u32])?, PinnedBuffer::new(&rig.device, 1)?);
        let exec = stream.capture(|q| q.copy(&x, &mut out))?.instantiate()?;
        for in_a_graph in [false, true] {
            out.write()?[0] = 0;
            if in_a_graph {
                exec.launch(&stream)?;
            } else {
                stream.queue().copy(&x, &mut out)?;
            }
            let gate = Gate::hold(&stream)?;
            assert_eq!(*out.read()?, [8]);
            gate.open();
        }
        Ok(())
    });
}

#[test]
fn no_exec_writes_under_a_guard() {
    test(|rig| {
        let (mut stream, other) = (rig.stream(), rig.stream());
        let (mut x, mut spare) = (stream.upload(&[1u32])?, PinnedBuffer::new(&rig.device, 1)?);
        let mut out = PinnedBuffer::new(&rig.device, 1)?.named("logits");
        let graph = stream.capture(|q| q.copy(&x, &mut out))?;
        let (steady, updated) = (
            graph.instantiate()?,
            stream.capture(|q| q.copy(&x, &mut spare))?.instantiate()?,
        );
        for exec in [&steady, &steady, &updated] {
            exec.launch(&stream)?;
        }
        stream.queue().fill(&mut x, 2)?;

        let guard = out.read()?;
        updated.update(&graph)?;
        let parent = Graph::record(&rig.device, |q| q.child(&graph))?;
        for exec in [
            &steady,
            &updated,
            &graph.instantiate()?,
            &parent.instantiate()?,
        ] {
            for stream in [&stream, &stream, &other] {
                fails(exec.launch(stream), Busy, "logits");
            }
        }
        fails(stream.queue().child(&graph), Busy, "logits");
        rig.device.synchronize()?;
        assert_eq!((guard[0], steady.launch_count()), (1, 2));
        drop(guard);
        steady.launch(&stream)?;
        assert_eq!(*out.read()?, [2]);
        Ok(())
    });
}

#[test]
fn work_may_read_under_read_guards_but_not_under_a_write_guard() {
    test(|rig| {
        let mut stream = rig.stream();
        let (mut input, mut x) = (
            PinnedBuffer::from_slice(&rig.device, &[5u32])?,
            stream.alloc(1)?,
        );
        let reader = stream.capture(|q| q.copy(&input, &mut x))?.instantiate()?;
        let writer = stream.capture(|q| q.copy(&x, &mut input))?.instantiate()?;
        let (first, second) = (input.read()?, input.read()?);
        reader.launch(&stream)?;
        assert_eq!(stream.download(&x)?, *first);
        drop(first);
        fails(writer.launch(&stream), Busy, "guard");
        drop(second);
        let _guard = input.write()?;
        fails(reader.launch(&stream), Busy, "guard");
        Ok(())
    });
}

#[test]
fn a_forgotten_guard_or_future_keeps_work_out_until_the_next_write_guard() {
    let forgetters: [fn(&mut PinnedBuffer<u8>); 3] = [
        |pinned| std::mem::forget(pinned.read().unwrap()),
        |pinned| std::mem::forget(pinned.write().unwrap()),
        |pinned| {
            let mut future = Box::pin(pinned.read_async());
            assert!(is_pending(&mut future, Waker::noop()));
            std::mem::forget(future);
        },
    ];
    test(|rig| {
        let mut stream = rig.stream();
        let (x, mut out) = (stream.upload(&[1])?, PinnedBuffer::new(&rig.device, 1)?);
        let exec = stream.capture(|q| q.copy(&x, &mut out))?.instantiate()?;
        for (index, forget) in forgetters.into_iter().enumerate() {
            let gate = (index == 2).then(|| Gate::hold(&stream)).transpose()?;
            exec.launch(&stream)?;
            forget(&mut out);
            drop(gate);
            fails(exec.launch(&stream), Busy, "guard");
            fails(stream.queue().fill(&mut out, 2), Busy, "guard");
            assert_eq!(*out.write()?, [1]);
        }
        exec.launch(&stream)
    });
}

#[test]
fn a_pinned_buffer_can_be_awaited() {
    test(|rig| {
        let stream = rig.stream();
        let (mut x, mut pinned) = (stream.alloc(1)?, PinnedBuffer::new(&rig.device, 1)?);
        assert_eq!(*block_on(pinned.read_async())?, [0]);
        rig.slow_fill(&mut stream.queue(), &mut pinned, 3, SLOW)?;
        assert_eq!(*block_on(pinned.read_async())?, [3]);
        rig.slow_fill(&mut stream.queue(), &mut x, 0, SLOW)?;
        stream.queue().copy(&pinned, &mut x)?;
        block_on(pinned.write_async())?[0] = 4;
        assert_eq!(stream.download(&x)?, [3]);
        Ok(())
    });
}

#[test]
fn a_pending_future_is_a_guard_until_it_is_cancelled() {
    test(|rig| {
        let mut stream = rig.stream();
        let (x, mut out) = (stream.upload(&[1u8])?, PinnedBuffer::new(&rig.device, 1)?);
        let exec = stream.capture(|q| q.copy(&x, &mut out))?.instantiate()?;
        exec.upload(&stream)?;
        let gate = Gate::hold(&stream)?;
        exec.launch(&stream)?;
        let mut future = Box::pin(out.read_async());
        assert!(is_pending(&mut future, Waker::noop()));
        fails(exec.launch(&stream), Busy, "guard");
        drop(future);
        gate.open();
        exec.launch(&stream)?;
        assert_eq!(*out.read()?, [1]);
        Ok(())
    });
}

#[test]
fn pinned_blocks_are_reused_zeroed_and_freed_by_a_trim() {
    test(|rig| {
        let mut first = PinnedBuffer::<u32>::new(&rig.device, 1000)?;
        first.write()?.fill(9);
        std::mem::forget(first.write()?);
        let reuse = calls(|| {
            drop(first);
            let mut second = PinnedBuffer::<u8>::new(&rig.device, 4000)?;
            assert_eq!(*second.read()?, [0; 4000]);
            rig.stream()
                .queue()
                .host((&mut second,), |(bytes,)| bytes[0] = 1)
        });
        assert_eq!(
            count(&reuse, "cudaHostAlloc") + count(&reuse, "cudaFreeHost"),
            0
        );
        rig.device.synchronize()?;
        assert_eq!(count(&calls(|| rig.device.trim()), "cudaFreeHost"), 1);
        Ok(())
    });
}
