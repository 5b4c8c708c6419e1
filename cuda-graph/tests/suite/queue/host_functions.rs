//! Host functions, and who hears of their panics.

use std::sync::{Arc, mpsc};

use cuda_graph::ErrorKind::{HostPanic, WrongContext};
use cuda_graph::Result;
use cuda_graph::prelude::*;

use crate::rig::{Mode, test};
use crate::support::*;

#[test]
fn it_keeps_its_state_and_takes_its_turn_on_every_launch() {
    test(|rig| {
        let (mut a, b) = (rig.stream(), rig.stream());
        let (mut digits, mut pinned) = (a.zeroed(1)?, PinnedBuffer::new(&rig.device, 2)?);
        let mut runs = 0;
        let graph = a.capture(|q| {
            q.host((pinned.view_mut(1..)?,), move |(slot,): (&mut [u32],)| {
                runs += 1;
                slot.copy_from_slice(&[runs]);
            })?;
            rig.mix(q, &mut digits, &pinned.view(1..)?, 10, 0)
        })?;
        let (first, second) = (graph.instantiate()?, graph.instantiate()?);
        for (exec, stream) in [(&first, &a), (&second, &b), (&first, &b), (&second, &a)] {
            exec.launch(stream)?;
        }
        assert_eq!(a.download(&digits)?, [1234]);
        assert_eq!(*pinned.read()?, [0, 4]);
        Ok(())
    });
}

#[test]
fn device_memory_is_not_handed_to_the_host() {
    test(|rig| {
        let mut stream = rig.stream();
        let (pinned, x) = (
            PinnedBuffer::<u8>::new(&rig.device, 1)?,
            stream.alloc::<u8>(1)?,
        );
        for mode in Mode::ALL {
            mode.run(&mut stream, |q| {
                invalid(q.host((&pinned, &x), |_| ()), "operand 1");
                let scratch = q.scratch::<u8>(1)?;
                invalid(q.host((&scratch,), |_| ()), "operand 0");
                Ok(())
            })?;
        }
        Ok(())
    });
}

#[test]
fn library_calls_inside_one_are_errors() {
    test(|rig| {
        let (mut stream, device) = (rig.stream(), rig.device);
        let (other, (report, reports)) = (Arc::new(rig.stream()), mpsc::channel());
        let (exec, pinned) = (
            stream.capture(|q| q.empty())?.instantiate()?,
            PinnedBuffer::<u8>::new(&device, 1)?,
        );
        stream.queue().host((), move |()| {
            let results = [
                other.synchronize(),
                other.alloc::<u8>(1).map(drop),
                block_on(other.completion()),
                exec.launch(&other),
                pinned.read().map(drop),
                Graph::record(&device, |q| q.empty()).map(drop),
                device.synchronize(),
                device.collect(),
            ];
            report.send(results).unwrap();
        })?;
        stream.synchronize()?;
        for result in reports.try_recv().unwrap() {
            fails(result, WrongContext, "inside a host function");
        }
        assert_usable(rig, &mut stream)
    });
}

type Wait = fn(&Stream, &mut PinnedBuffer<u32>) -> Result<()>;

/// Asserts that `wait` reports the panic of a host function that writes the buffer, and that all is
/// well afterwards.
#[track_caller]
fn assert_reports(wait: Wait) {
    test(|rig| {
        for mode in [Mode::Eager, Mode::Captured] {
            let (mut stream, mut out) = (rig.stream(), PinnedBuffer::new(&rig.device, 1)?);
            mode.run(&mut stream, |q| {
                q.host((&mut out,), |_| panic!("out of {}", "luck"))
            })?;
            let result = wait(&stream, &mut out);
            // The device hears of it once, so this comes first to spare later tests.
            let on_device = rig.device.synchronize();
            fails(result, HostPanic, "out of luck");
            fails(on_device, HostPanic, "out of luck");
            assert_usable(rig, &mut stream)?;
            stream.queue().fill(&mut out, 1)?;
            assert_eq!(*out.read()?, [1]);
        }
        Ok(())
    });
}

#[test]
fn a_panic_is_reported_by_stream_synchronize_and_completion() {
    assert_reports(|stream, _| stream.synchronize());
    assert_reports(|stream, _| block_on(stream.completion()));
}

#[test]
fn a_panic_is_reported_by_each_kind_of_guard() {
    assert_reports(|_, out| out.read().map(drop));
    assert_reports(|_, out| out.write().map(drop));
    assert_reports(|_, out| block_on(out.read_async()).map(drop));
    assert_reports(|stream, out| {
        while !stream.is_idle()? {}
        out.try_read().map(drop)
    });
}

#[test]
fn a_panic_is_reported_by_a_download_on_any_stream() {
    assert_reports(|stream, out| stream.download(out).map(drop));
    assert_reports(|stream, out| Stream::new(&stream.device())?.download(out).map(drop));
}

#[test]
fn a_panic_is_reported_through_an_event() {
    assert_reports(|stream, _| {
        let event = Event::new(&stream.device())?;
        stream.record_event(&event)?;
        event.synchronize()
    });
    assert_reports(|stream, _| {
        let (event, other) = (
            Event::new(&stream.device())?,
            Stream::new(&stream.device())?,
        );
        stream.record_event(&event)?;
        other.wait_event(&event)?;
        other.synchronize()
    });
}

#[test]
fn a_panic_is_reported_through_an_event_that_a_queue_recorded() {
    assert_reports(|stream, _| {
        let event = Event::new(&stream.device())?;
        stream.queue().record_event(&event)?;
        event.synchronize()
    });
}

#[test]
fn a_panic_is_reported_through_an_event_that_a_graph_recorded() {
    assert_reports(|stream, _| {
        let event = Event::new(&stream.device())?;
        run_once(
            &Graph::record(&stream.device(), |q| q.record_event(&event))?,
            stream,
        )?;
        event.synchronize()
    });
}

#[test]
fn a_panic_is_reported_by_every_wait_that_covers_it_and_no_other() {
    test(|rig| {
        let (stream, bystander) = (rig.stream(), rig.stream());
        let (before, after) = (Event::new(&rig.device)?, Event::new(&rig.device)?);
        stream.record_event(&before)?;
        stream.queue().host((), |()| std::panic::panic_any(7))?;
        stream.record_event(&after)?;
        let completion = stream.completion();
        let covering = [
            stream.synchronize(),
            after.synchronize(),
            block_on(completion),
            rig.device.synchronize(),
        ];
        for result in covering {
            fails(result, HostPanic, "panicked");
        }
        before.synchronize()?;
        bystander.synchronize()?;
        rig.device.synchronize()
    });
}

#[test]
fn an_exec_whose_host_function_panicked_runs_it_again() {
    test(|rig| {
        let (mut stream, mut runs) = (rig.stream(), PinnedBuffer::<u32>::new(&rig.device, 1)?);
        let graph = stream.capture(|q| {
            q.host((&mut runs,), |(runs,)| {
                runs[0] += 1;
                assert!(runs[0] % 2 == 0, "run {}", runs[0]);
            })
        })?;
        let exec = graph.instantiate()?;
        let heard = [(); 4].map(|()| exec.launch(&stream).and_then(|()| stream.synchronize()));
        fails(rig.device.synchronize(), HostPanic, "run 1");
        let [first, second, third, fourth] = heard;
        fails(first, HostPanic, "run 1");
        fails(third, HostPanic, "run 3");
        assert_eq!(*runs.read()?, [4]);
        second.and(fourth)
    });
}

#[test]
fn a_buffers_guards_report_each_panic_once() {
    test(|rig| {
        let (stream, mut out) = (rig.stream(), PinnedBuffer::<u8>::new(&rig.device, 1)?);
        for cause in ["first", "second"] {
            stream
                .queue()
                .host((&mut out,), move |_| panic!("{cause}"))?;
            let [told, told_again] = [(); 2].map(|()| out.read().map(drop));
            fails(rig.device.synchronize(), HostPanic, cause);
            fails(told, HostPanic, cause);
            told_again?;
        }
        Ok(())
    });
}
