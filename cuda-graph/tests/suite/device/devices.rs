//! Finding devices, asking about them, and machines of other kinds.

use cuda_graph::prelude::*;
use cuda_graph::{ErrorKind, PoolOptions, Result, sys};
use cuda_graph_sim::{Child, Config};

use crate::rig::{Mode, Rig, release_all, test};
use crate::support::*;

fn assert_unavailable(config: Config, cause: &str) {
    Child::simulated(config).run(|| {
        assert!(!cuda_graph::is_available() && cuda_graph::devices().is_empty());
        fails(cuda_graph::availability(), ErrorKind::Unavailable, cause);
        fails(Device::new(0), ErrorKind::Unavailable, cause);
        fails(Device::current(), ErrorKind::Unavailable, cause);
        assert!(cuda_graph::versions().to_string().starts_with("toolkit 1"));
    });
}

#[test]
fn without_a_driver_there_are_no_devices_and_a_reason() {
    assert_unavailable(Config::default().without_driver(), "no NVIDIA driver");
}

#[test]
fn an_old_driver_is_named_with_its_version() {
    assert_unavailable(
        Config::default().driver_version(11040),
        "supports CUDA 11.4",
    );
}

#[test]
fn a_driver_without_a_gpu_says_what_to_check() {
    assert_unavailable(Config::default().devices(0), "CUDA_VISIBLE_DEVICES");
}

#[test]
fn a_device_describes_itself_as_the_runtime_does() {
    test(|rig| {
        let (device, all) = (rig.device, cuda_graph::devices());
        assert!(cuda_graph::is_available());
        assert_eq!(
            (all[0], device.ordinal(), Device::current()?),
            (device, 0, device)
        );
        invalid(Device::new(all.len()), "there is no device");
        let mut raw = sys::cudaDeviceProp::default();
        // SAFETY: the output is a valid place, and the runtime writes a C string for the name.
        let name = unsafe {
            ok(sys::compat::cudaGetDeviceProperties(&mut raw, 0));
            std::ffi::CStr::from_ptr(raw.name.as_ptr())
        };
        assert_eq!(name.to_str(), Ok(device.name()));
        assert_eq!(
            device.compute_capability(),
            (raw.major as u32, raw.minor as u32)
        );
        assert_eq!(device.multiprocessors(), raw.multiProcessorCount as u32);
        let memory = device.memory()?;
        assert!(0 < memory.free && memory.free <= memory.total);
        let versions = cuda_graph::versions();
        assert!(versions.driver.unwrap().0 >= versions.runtime.unwrap().0);
        Ok(())
    });
}

#[test]
fn synchronize_covers_live_dropped_and_borrowed_streams() {
    test(|rig| {
        let (live, dropped) = (rig.stream(), rig.stream());
        let borrowed = Stream::per_thread(&rig.device)?;
        let mut flags = Vec::new();
        for stream in [&live, &dropped, &borrowed] {
            rig.slow_fill(&mut stream.queue(), &mut stream.alloc(1)?, 1, SLOW)?;
            let flag = Flag::default();
            flag.raise_on(stream)?;
            flags.push(flag);
        }
        drop(dropped);
        let log = calls(|| rig.device.synchronize());
        assert!(flags.iter().all(Flag::is_raised));
        assert_eq!(count(&log, "cudaDeviceSynchronize"), 0);
        Ok(())
    });
}

#[test]
fn a_device_without_memory_pools_has_buffers_and_graphs() {
    on_machine(Config::default().without_memory_pools(), |rig| {
        let mut stream = rig.stream();
        let pool = MemoryPool::with_options(&rig.device, PoolOptions::new().free_list(false))?;
        assert!(pool.as_raw().is_none());
        for mode in Mode::ALL {
            let mut x = pool.upload(&stream, &[1, 2])?;
            let mut doomed = Some(pool.zeroed::<u32>(&stream, 2)?);
            mode.run(&mut stream, |q| {
                doomed = None;
                let mut sevens = q.scratch(2)?;
                q.fill(&mut sevens, 7)?;
                rig.mix(q, &mut x, &sevens, 10, 0)
            })?;
            assert_eq!(stream.download(&x)?, [17, 27], "{mode:?}");
        }
        assert!(pool.stats()?.reserved > 0);
        release_all(&rig.device)?;
        assert_eq!(pool.stats()?.reserved, 0);
        Ok(())
    });
}

#[track_caller]
fn on_two_devices(body: impl FnOnce(&Rig, &Rig) -> Result<()>) {
    on_machine(Config::default().devices(2), |first| {
        body(first, &Rig::new(&Device::new(1)?)?)
    });
}

#[test]
fn things_of_another_device_are_refused() {
    on_two_devices(|here, there| {
        let (mut stream, far_stream) = (here.stream(), there.stream());
        let (mut near, mut far) = (stream.upload(&[1u32])?, far_stream.upload(&[2u32])?);
        let far_event = Event::new(&there.device)?;
        let far_graph = Graph::record(&there.device, |q| q.fill(&mut far, 3))?;
        let wrong = |result: Result<()>| {
            fails(result, ErrorKind::WrongDevice, "device 1");
            assert_eq!(Device::current().unwrap(), here.device);
        };
        for mode in Mode::ALL {
            wrong(mode.run(&mut stream, |q| q.fill(&mut far, 9)));
            wrong(mode.run(&mut stream, |q| q.copy(&far, &mut near)));
            wrong(mode.run(&mut stream, |q| here.add(q, &mut far, 9)));
            wrong(mode.run(&mut stream, |q| there.add(q, &mut near, 9)));
            wrong(mode.run(&mut stream, |q| q.record_event(&far_event)));
            wrong(mode.run(&mut stream, |q| q.child(&far_graph)));
        }
        wrong(stream.download(&far).map(drop));
        wrong(stream.record_event(&far_event));
        wrong(run_once(&far_graph, &stream));
        wrong(there.device.pool()?.alloc::<u8>(&stream, 1).map(drop));
        wrong(
            stream
                .capture(|_| Ok(()))?
                .instantiate()?
                .update(&far_graph),
        );
        assert_eq!(
            (stream.download(&near)?, far_stream.download(&far)?),
            (vec![1], vec![2])
        );
        Ok(())
    });
}

#[test]
fn each_device_works_from_any_thread_and_leaves_the_current_one_alone() {
    on_two_devices(|first, second| {
        for (current, rig) in [(first.device, second), (second.device, first)] {
            let work = move || {
                current.make_current()?;
                assert_usable(rig, &mut rig.stream())?;
                release_all(&rig.device)?;
                Device::current()
            };
            assert_eq!(on_another_thread(work)?, current);
        }
        Ok(())
    });
}

#[test]
fn copies_between_devices_keep_program_order_on_both() {
    on_two_devices(|first, second| {
        let (a, b) = (first.stream(), second.stream());
        for copier in [first.stream(), second.stream()] {
            let (mut source, mut target) = (a.alloc(4)?, b.alloc(4)?);
            first.slow_fill(&mut a.queue(), &mut source, 5, SLOW)?;
            second.slow_fill(&mut b.queue(), &mut target, 1, SLOW)?;
            copier.copy_between_devices(&source.view(..2)?, &mut target.view_mut(2..)?)?;
            a.queue().fill(&mut source, 9)?;
            second.add(&mut b.queue(), &mut target, 10)?;
            assert_eq!(b.download(&target)?, [11, 11, 15, 15]);
            invalid(
                copier.copy_between_devices(&source.view(1..)?, &mut target),
                "3 elements",
            );
        }
        Ok(())
    });
}

#[test]
fn faults_on_one_device_leave_the_other_working() {
    on_two_devices(|healthy, doomed| {
        let stream = doomed.stream();
        trap(doomed, &mut stream.queue())?;
        fails(stream.synchronize(), ErrorKind::DeviceLost, "device 1 lost");
        drop(stream);
        assert_usable(healthy, &mut healthy.stream())
    });
}
