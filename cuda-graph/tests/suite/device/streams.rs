//! Priorities, the stream pool and events.

use std::time::Duration;

use cuda_graph::prelude::*;
use cuda_graph::{ErrorKind, Priority, StreamPool, sys};

use crate::rig::test;
use crate::support::other::RawMemory;
use crate::support::*;

fn highest_priority() -> i32 {
    let (mut least, mut greatest) = (0, 0);
    // SAFETY: the outputs are valid places.
    ok(unsafe { sys::cudaDeviceGetStreamPriorityRange(&mut least, &mut greatest) });
    greatest
}

#[test]
fn priorities_reach_the_driver_clamped_to_its_range() {
    test(|rig| {
        let highest = highest_priority();
        assert!(highest < 0);
        for (priority, level) in [
            (Priority::Normal, 0),
            (Priority::High, highest),
            (Priority::Level(-1), -1),
            (Priority::Level(i32::MIN), highest),
            (Priority::Level(i32::MAX), 0),
        ] {
            let (stream, mut in_driver) = (Stream::with_priority(&rig.device, priority)?, 1);
            // SAFETY: the stream is live, and the output is a valid place.
            ok(unsafe { sys::cudaStreamGetPriority(stream.as_raw(), &mut in_driver) });
            assert_eq!(
                (stream.priority_level(), in_driver),
                (level, level),
                "{priority:?}"
            );
        }
        Ok(())
    });
}

/// The priority that the driver has for a graph's only node.
fn node_priority(graph: &Graph) -> i32 {
    let (mut node, mut count) = (std::ptr::null_mut(), 1);
    let mut value = sys::cudaLaunchAttributeValue::default();
    // SAFETY: the graph is live, the outputs are valid places, and the attribute is a priority.
    unsafe {
        ok(sys::cudaGraphGetNodes(
            graph.as_raw(),
            &mut node,
            &mut count,
        ));
        ok(sys::cudaGraphKernelNodeGetAttribute(
            node,
            sys::cudaLaunchAttributeID::cudaLaunchAttributePriority,
            &mut value,
        ));
        value.priority
    }
}

#[test]
fn captured_kernels_keep_their_streams_priority() {
    test(|rig| {
        for priority in [Priority::Normal, Priority::Level(-1), Priority::High] {
            let mut stream = Stream::with_priority(&rig.device, priority)?;
            let mut x = stream.zeroed(1)?;
            let graph = stream.capture(|q| rig.add(q, &mut x, 1))?;
            assert_eq!(node_priority(&graph), stream.priority_level());
            run_once(&graph, &rig.stream())?;
            assert_eq!(stream.download(&x)?, [1]);
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_captured_at_high_priority_overtakes_other_work_even_after_an_update() {
    const WAVES: usize = 10;
    test(|rig| {
        let (busy, mut normal) = (rig.stream(), rig.stream());
        let mut high = Stream::with_priority(&rig.device, Priority::High)?;
        let len = WAVES * 2048 * rig.device.multiprocessors() as usize;
        // The library would order the two kernels if this were one of its buffers.
        let (long, mut seen) = (RawMemory::of_bytes(4 * len)?, busy.zeroed::<u32>(1)?);
        let (mix, slow_fill) = (rig.module.kernel("mix")?, rig.module.kernel("slow_fill")?);
        let mut peek = |stream: &mut Stream| {
            let args = (&mut seen, long.ptr().addr() + 2 * len, 0u32, 0u32, 1u32);
            // SAFETY: `long` outlives every use. The race is on purpose, and gives one of two values.
            stream.capture(|q| unsafe { q.launch(&mix, LaunchConfig::new(1, 1), args) })
        };
        let fill = |value: u32, ms: u32| {
            let args = (long.ptr().addr(), value, len as u32, ms);
            // SAFETY: the kernel writes the `len` elements of `long`.
            unsafe {
                busy.queue()
                    .launch(&slow_fill, LaunchConfig::for_elements(len), args)
            }
        };
        let (exec, urgent) = (peek(&mut normal)?.instantiate()?, peek(&mut high)?);
        let overtakes = |exec: &GraphExec| {
            fill(0, 0)?;
            exec.upload(&busy)?;
            busy.synchronize()?;
            fill(1, 2 * SLOW)?;
            std::thread::sleep(Duration::from_millis(SLOW.into()));
            exec.launch(&normal)?;
            rig.device.synchronize()?;
            normal.download(&seen).map(|seen| seen == [0])
        };
        assert!(overtakes(&urgent.instantiate()?)? && !overtakes(&exec)?);
        exec.update(&urgent)?;
        assert!(overtakes(&exec)?);
        Ok(())
    });
}

#[test]
fn a_stream_pool_finds_its_streams_by_ids_that_are_never_reused() {
    test(|rig| {
        let (pool, other) = (StreamPool::new(&rig.device), StreamPool::new(&rig.device));
        assert!(pool.is_empty());
        let (normal, high) = (pool.create(Priority::Normal)?, pool.create(Priority::High)?);
        assert_eq!(
            (
                pool.len(),
                pool.get(normal).unwrap().priority(),
                pool.get(high).unwrap().priority()
            ),
            (2, Priority::Normal, Priority::High)
        );
        assert!(pool.get(other.create(Priority::Normal)?).is_none());
        let mut x = pool.get(high).unwrap().alloc(1)?;
        rig.slow_fill(&mut pool.get(high).unwrap().queue(), &mut x, 3, SLOW)?;
        assert!(pool.remove(high).is_some() && pool.remove(high).is_none());
        assert_eq!(pool.len(), 1);
        assert_ne!(on_another_thread(|| pool.create(Priority::High))?, high);
        fails(pool.synchronize(high), ErrorKind::NotFound, "removed");
        assert_eq!(pool.get(normal).unwrap().download(&x)?, [3]);
        Ok(())
    });
}

#[test]
fn a_stream_pool_synchronizes_one_stream_or_all() {
    test(|rig| {
        let pool = StreamPool::new(&rig.device);
        let ids = [(); 3].map(|()| pool.create(Priority::Normal).unwrap());
        let done = [(); 3].map(|()| Flag::default());
        for (&id, done) in ids.iter().zip(&done) {
            let stream = pool.get(id).unwrap();
            rig.slow_fill(&mut stream.queue(), &mut stream.alloc(1)?, 1, SLOW)?;
            done.raise_on(&stream)?;
        }
        assert_eq!(
            count(&calls(|| pool.synchronize(ids[1])), "cudaStreamSynchronize"),
            1
        );
        assert!(done[1].is_raised());
        pool.synchronize_all()?;
        assert!(done.iter().all(Flag::is_raised));
        Ok(())
    });
}

#[test]
fn an_event_orders_streams_that_share_no_buffer() {
    test(|rig| {
        let (a, b, event, done) = (
            rig.stream(),
            rig.stream(),
            Event::new(&rig.device)?,
            Flag::default(),
        );
        assert!(event.is_complete()? && a.is_idle()?);
        b.wait_event(&event)?;
        event.synchronize()?;
        let gate = Gate::hold(&a)?;
        done.raise_on(&a)?;
        a.record_event(&event.clone())?;
        b.wait_event(&event)?;
        b.record_event(&event)?;
        for _ in 0..5 {
            assert!(!event.is_complete()? && !a.is_idle()? && !b.is_idle()?);
        }
        gate.open();
        event.synchronize()?;
        assert!(done.is_raised() && event.is_complete()?);
        assert_no_pending_error();
        Ok(())
    });
}

#[test]
fn elapsed_time_covers_a_kernel_that_sleeps() {
    test(|rig| {
        let (mut stream, untimed) = (rig.stream(), Event::new(&rig.device)?);
        let (start, end) = (
            Event::with_timing(&rig.device)?,
            Event::with_timing(&rig.device)?,
        );
        assert!(
            end.elapsed_since(&start)
                .unwrap_err()
                .to_string()
                .contains("must be recorded")
        );
        let mut x = stream.alloc(1)?;
        stream.record_event(&start)?;
        rig.slow_fill(&mut stream.queue(), &mut x, 1, SLOW)?;
        stream.record_event(&end)?;
        end.synchronize()?;
        assert!(end.elapsed_since(&start)? >= Duration::from_millis(SLOW.into()) / 2);
        assert_eq!(start.elapsed_since(&end)?, Duration::ZERO);
        invalid(untimed.elapsed_since(&start), "with_timing");
        assert_usable(rig, &mut stream)
    });
}
