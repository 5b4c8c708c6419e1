//! Managed memory.

use cuda_graph::ErrorKind::{Busy, Unsupported};
use cuda_graph::prelude::*;
use cuda_graph::{Advice, Location, ManagedBuffer, sys};
use cuda_graph_sim::Config;

use super::WORDS;
use crate::rig::{Mode, test};
use crate::support::*;

#[test]
fn kernels_copies_fills_and_host_functions_take_it_in_every_mode() {
    test(|rig| {
        for mode in Mode::ALL {
            let mut stream = rig.stream();
            let mut x = ManagedBuffer::from_slice(&rig.device, &[1u32, 2, 3, 4])?;
            let (mut on_device, mut pinned) =
                (stream.zeroed(4)?, PinnedBuffer::new(&rig.device, 4)?);
            mode.run(&mut stream, |q| {
                rig.slow_fill(q, &mut x.view_mut(..1)?, 5, SLOW)?;
                q.fill(&mut x.view_mut(3..)?, 0)?;
                q.host((&mut x,), |(x,)| x.reverse())?;
                q.copy(&x, &mut on_device)?;
                rig.add(q, &mut on_device, 10)?;
                q.copy(&on_device, &mut x)?;
                q.copy(&x, &mut pinned)
            })?;
            assert_eq!(*x.read()?, [10, 13, 12, 15], "{mode:?}");
            drop(x);
            rig.device.collect()?;
            assert_eq!(*pinned.read()?, [10, 13, 12, 15], "{mode:?}");
        }
        Ok(())
    });
}

#[test]
fn a_guard_waits_for_a_launch_and_keeps_the_next_out() {
    test(|rig| {
        let stream = rig.stream();
        let mut x = ManagedBuffer::<u32>::alloc(&rig.device, 1)?.named("table");
        let graph = Graph::record(&rig.device, |q| rig.slow_fill(q, &mut x, 1, SLOW))?;
        let exec = graph.instantiate()?;
        exec.launch(&stream)?;
        let mut guard = x.write()?;
        guard[0] += 1;
        fails(exec.launch(&stream), Busy, "the managed buffer \"table\"");
        drop(guard);
        assert_eq!((stream.download(&x)?, graph.memory().buffers), (vec![2], 4));
        exec.launch(&stream)?;
        assert_eq!(*block_on(x.read_async())?, [1]);
        drop((x, graph));
        rig.device.collect()?;
        exec.launch(&stream)
    });
}

fn advise_and_prefetch(
    rig: &crate::rig::Rig,
    x: &mut ManagedBuffer<u32>,
    undo: bool,
) -> cuda_graph::Result<()> {
    let stream = rig.stream();
    x.advise(..2 * WORDS, Advice::ReadMostly(!undo))?;
    x.advise(
        2 * WORDS..,
        Advice::Prefer((!undo).then_some(Location::Host)),
    )?;
    x.advise(.., Advice::AccessInPlace(Location::Device, !undo))?;
    x.advise(..0, Advice::ReadMostly(true))?;
    rig.add(&mut rig.stream().queue(), x, 1)?;
    stream.prefetch(
        x,
        if undo {
            Location::Host
        } else {
            Location::Device
        },
    )?;
    stream.prefetch(&x.view(..0)?, Location::Host)?;
    stream.synchronize()
}

#[test]
fn advice_and_prefetches_change_no_result() {
    test(|rig| {
        let mut x = ManagedBuffer::from_slice(&rig.device, &vec![1u32; 4 * WORDS])?;
        let log = calls(|| {
            [false, true]
                .into_iter()
                .try_for_each(|undo| advise_and_prefetch(rig, &mut x, undo))
        });
        assert_eq!(
            (count(&log, "cudaMemAdvise"), count(&log, "cudaMemPrefetch")),
            (6, 2)
        );
        assert!(x.read()?.iter().all(|&one| one == 3));
        let stream = rig.stream();
        fails(
            stream.prefetch(&stream.zeroed::<u8>(1)?, Location::Host),
            Unsupported,
            "ManagedBuffer",
        );
        invalid(
            x.advise(..=4 * WORDS, Advice::ReadMostly(true)),
            "out of bounds",
        );
        assert!(
            ManagedBuffer::<u8>::alloc(&rig.device, 0)?
                .read()?
                .is_empty()
        );
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU: the simulator does not model where pages lie"]
fn advice_and_prefetches_reach_the_driver() {
    use sys::cudaMemRangeAttribute as Attribute;
    test(|rig| {
        let mut x = ManagedBuffer::from_slice(&rig.device, &vec![1u32; 4 * WORDS])?;
        for (undo, expected) in [
            (false, [1, sys::cudaCpuDeviceId, 0]),
            (true, [0, sys::cudaInvalidDeviceId, sys::cudaCpuDeviceId]),
        ] {
            advise_and_prefetch(rig, &mut x, undo)?;
            let ask = |(attribute, start): (Attribute, usize)| {
                let (mut value, at) = (0i32, x.as_raw().wrapping_add(start));
                // SAFETY: these attributes are an `int`, and the range is managed memory.
                ok(unsafe {
                    sys::cudaMemRangeGetAttribute(
                        (&raw mut value).cast(),
                        4,
                        attribute,
                        at.cast(),
                        MIB,
                    )
                });
                value
            };
            let questions = [
                (Attribute::cudaMemRangeAttributeReadMostly, 0),
                (Attribute::cudaMemRangeAttributePreferredLocation, 3 * WORDS),
                (Attribute::cudaMemRangeAttributeLastPrefetchLocation, 0),
            ];
            assert_eq!(questions.map(ask), expected);
        }
        Ok(())
    });
}

#[test]
fn where_a_guard_could_not_be_safe_it_is_refused_and_the_device_can_still_use_it() {
    on_machine(
        Config::default().without_concurrent_managed_access(),
        |rig| {
            let (stream, mut x) = (rig.stream(), ManagedBuffer::<u32>::alloc(&rig.device, 1)?);
            fails(x.read(), Unsupported, "no guard would be safe");
            fails(x.try_write(), Unsupported, "no guard would be safe");
            fails(
                stream.prefetch(&x, Location::Device),
                Unsupported,
                "while kernels run",
            );
            invalid(stream.queue().host((&x,), |_| ()), "device memory");
            stream.queue().upload(&[1], &mut x)?;
            rig.add(&mut stream.queue(), &mut x, 1)?;
            assert_eq!(stream.download(&x)?, [2]);
            let filled = ManagedBuffer::from_slice(&rig.device, &[3u32, 4])?;
            assert_eq!(stream.download(&filled)?, [3, 4]);
            Ok(())
        },
    );
}
