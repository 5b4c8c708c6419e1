//! Machines and processes that are not as the library would like them. Real contexts of other code's are in
//! `interop/tests/guest.rs`.

use cuda_graph::prelude::*;
use cuda_graph::{Error, ErrorKind, Priority, StreamPool, sys};
use cuda_graph_sim::{Child, Config, Fault, devices_with_a_context};

use crate::rig::{Mode, Rig, release_all, test};
use crate::support::graphs::{cells, read};
use crate::support::{Gate, fails, on_machine};

#[test]
fn a_job_on_another_gpu_makes_no_context_on_the_first() {
    Child::simulated(Config::default().devices(2)).run(|| {
        let rig = Rig::new(&Device::new(1).unwrap()).unwrap();
        let mut stream = rig.stream();
        let ([mut x], mut pinned) = (
            cells(&stream, [1]),
            PinnedBuffer::<u32>::new(&rig.device, 1).unwrap(),
        );
        let graph = stream
            .capture(|q| rig.add(q, &mut x, 1).and(q.copy(&x, &mut pinned)))
            .unwrap();
        let (exec, event) = (
            graph.instantiate().unwrap(),
            Event::new(&rig.device).unwrap(),
        );
        std::thread::scope(|scope| {
            scope
                .spawn(|| exec.launch(&stream).unwrap())
                .join()
                .unwrap();
            scope.spawn(|| assert_eq!(*pinned.read().unwrap(), [2]));
            // SAFETY: the stream is live, and is not captured meanwhile.
            scope.spawn(|| drop(unsafe { Stream::borrow_raw(stream.as_raw()) }.unwrap()));
        });
        let device = rig.device;
        let objects: [Box<dyn Send>; 7] = [
            Box::new(exec),
            Box::new(graph),
            Box::new(event),
            Box::new(x),
            Box::new(pinned),
            Box::new(stream),
            Box::new(rig),
        ];
        objects
            .into_iter()
            .for_each(|object| std::thread::spawn(|| drop(object)).join().unwrap());
        release_all(&device).unwrap();
        assert_eq!(devices_with_a_context(), [1]);
    });
}

#[test]
fn a_driver_that_is_too_old_is_refused_at_once_with_both_versions() {
    // A driver of an earlier major version does not even start a later runtime.
    let needed = if sys::CUDART_VERSION < 13000 {
        "driver 570"
    } else {
        "CUDA 13."
    };
    Child::simulated(Config::default().driver_version(12040)).run(|| {
        let error = cuda_graph::availability().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(
            ["CUDA 12.4", needed]
                .iter()
                .all(|words| error.to_string().contains(words)),
            "{error}"
        );
    });
}

#[test]
fn each_fault_of_the_installation_names_its_cause() {
    Child::simulated(Config::default()).run(|| {
        for (code, words) in [(34, "`stubs` folder"), (3, "forked")] {
            let fault = Fault::named("cudaGetDeviceCount").code(sys::cudaError_t(code));
            fails(
                fault.during(cuda_graph::availability).0,
                ErrorKind::Unavailable,
                words,
            );
        }
        for (code, kind, words) in [
            (810, ErrorKind::DeviceLost, "MPS"),
            (221, ErrorKind::Module, "ptxjitcompiler"),
            (223, ErrorKind::Module, "CUDA_DISABLE_PTX_JIT"),
        ] {
            fails(Error::check_cuda("a call", code), kind, words);
        }
        fails(
            Error::check_status("cublasSgemm", 7),
            ErrorKind::Other,
            "cublasSgemm failed with status 7",
        );
        Error::check_cuda("a call", 0)
            .and(Error::check_status("a call", 0u32))
            .unwrap();
    });
}

#[test]
fn an_opened_pool_serves_another_devices_eager_work_in_order() {
    on_machine(Config::default().devices(2), |first| {
        let second = Rig::new(&Device::new(1)?)?;
        let (here, mut there, pool) = (
            first.stream(),
            second.stream(),
            MemoryPool::new(&first.device)?,
        );
        let (mut shared, [mut own], [closed]) = (
            pool.zeroed::<u32>(&here, 1)?,
            cells(&there, [100]),
            cells(&here, [0]),
        );
        fails(
            second.mix(&mut there.queue(), &mut own, &shared, 1, 0),
            ErrorKind::WrongDevice,
            "device 0",
        );
        assert!(second.device.can_access(&first.device)?);
        pool.open_to(&second.device)?;

        first.slow_fill(&mut here.queue(), &mut shared, 5, 5)?;
        second.mix(&mut there.queue(), &mut own, &shared, 1, 0)?;
        first.add(&mut here.queue(), &mut shared, 1)?;
        second.mix(&mut there.queue(), &mut shared, &own, 10, 0)?;
        assert_eq!(read(&here, [&shared]), [165]);
        there.queue().copy(&own, &mut shared)?;
        assert_eq!(read(&here, [&shared]), [105]);
        first.slow_fill(&mut here.queue(), &mut shared, 6, 5)?;
        assert_eq!(read(&there, [&shared]), [6]);

        // The memory is not used again while the other device's work on it is still to run.
        second.slow_fill(&mut there.queue(), &mut shared, 9, 5)?;
        fails(
            Mode::Recorded.run(&mut there, |q| q.copy(&shared, &mut own)),
            ErrorKind::WrongDevice,
            "device 0",
        );
        drop(shared);
        assert_eq!(read(&here, [&pool.zeroed(&here, 1)?]), [0]);
        fails(
            there.queue().copy(&closed, &mut own),
            ErrorKind::WrongDevice,
            "device 0",
        );
        there.synchronize()
    });
}

#[test]
fn devices_that_cannot_reach_each_other_say_so() {
    on_machine(Config::default().devices(2).without_peer_access(), |rig| {
        let (other, pool) = (Device::new(1)?, MemoryPool::new(&rig.device)?);
        assert!(!other.can_access(&rig.device)? && other.can_access(&other)?);
        fails(
            pool.open_to(&other),
            ErrorKind::Unsupported,
            "copy_between_devices",
        );
        pool.open_to(&rig.device)
    });
}

#[test]
fn a_pool_hands_out_its_least_busy_stream_of_a_priority() {
    test(|rig| {
        let streams = StreamPool::new(&rig.device);
        let [long, short, urgent] =
            [Priority::Normal, Priority::Normal, Priority::High].map(|priority| {
                fails(
                    StreamPool::new(&rig.device).least_busy(priority),
                    ErrorKind::NotFound,
                    "create one",
                );
                streams.get(streams.create(priority).unwrap()).unwrap()
            });
        let picks = |priority| [(); 2].map(|()| streams.least_busy(priority).unwrap().as_raw());
        assert_eq!(picks(Priority::High), [urgent.as_raw(); 2]);
        let idle = picks(Priority::Normal);
        assert_ne!(idle[0], idle[1]);

        let [mut a, mut b] = cells(&urgent, [0, 0]);
        urgent.synchronize()?;
        // One gate holds both streams still.
        let gate = Gate::hold(&long)?;
        (0..5).try_for_each(|_| rig.add(&mut long.queue(), &mut a, 1).map(drop))?;
        short.queue().copy(&a, &mut b)?;
        assert_eq!(picks(Priority::Normal), [short.as_raw(); 2]);
        (0..20).try_for_each(|_| rig.add(&mut short.queue(), &mut b, 1).map(drop))?;
        assert_eq!(picks(Priority::Normal), [long.as_raw(); 2]);
        gate.open();
        streams.synchronize_all()
    });
}
