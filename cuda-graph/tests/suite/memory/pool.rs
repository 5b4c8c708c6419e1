//! The memory pool: its limit, its cache and its figures.

use cuda_graph::ErrorKind::OutOfMemory;
use cuda_graph::prelude::*;
use cuda_graph::{PoolOptions, Result, sys};
use cuda_graph_sim::Config;
use sys::cudaMemPoolAttr as Attribute;

use crate::rig::{Rig, release_all, test};
use crate::support::*;

/// A pool that caches, whatever the environment says.
pub fn caching(rig: &Rig, options: PoolOptions) -> Result<MemoryPool> {
    MemoryPool::with_options(&rig.device, options.free_list(true))
}

fn attribute(pool: sys::cudaMemPool_t, attribute: Attribute) -> u64 {
    let mut value = 0u64;
    // SAFETY: the pool is live, and each attribute used here is a `u64`.
    ok(unsafe { sys::cudaMemPoolGetAttribute(pool, attribute, (&raw mut value).cast()) });
    value
}

#[test]
fn the_figures_follow_each_allocation() {
    test(|rig| {
        let (stream, pool) = (rig.stream(), caching(rig, PoolOptions::new())?);
        let figures = || {
            pool.stats().map(|s| {
                (
                    s.in_use,
                    s.peak,
                    s.free_blocks,
                    s.free_bytes,
                    s.hits,
                    s.misses,
                )
            })
        };
        let (small, large) = (
            pool.alloc::<u8>(&stream, 1001)?,
            pool.alloc::<u32>(&stream, 1024)?,
        );
        assert_eq!(figures()?, (5097, 5097, 0, 0, 0, 2));
        drop(large);
        assert_eq!(figures()?, (1001, 5097, 1, 4096, 0, 2));
        let again = pool.alloc::<u64>(&stream, 512)?;
        assert_eq!(figures()?, (5097, 5097, 0, 0, 1, 2));
        let reserved = attribute(
            pool.as_raw().unwrap(),
            Attribute::cudaMemPoolAttrReservedMemCurrent,
        );
        assert!(reserved >= 5097 && pool.stats()?.reserved as u64 == reserved);
        drop((small, again));
        stream.synchronize()?;
        pool.trim()?;
        assert_eq!(
            (figures()?, pool.stats()?.reserved),
            ((0, 5097, 0, 0, 1, 2), 0)
        );
        Ok(())
    });
}

#[test]
fn a_cached_block_costs_no_call_and_can_come_back_zeroed() {
    test(|rig| {
        let (stream, pool) = (rig.stream(), caching(rig, PoolOptions::new())?);
        let mut dirty = pool.alloc(&stream, 64)?;
        rig.slow_fill(&mut stream.queue(), &mut dirty, 9, SLOW)?;
        let address = dirty.as_raw();
        drop(dirty);
        assert_eq!(calls(|| pool.alloc::<u32>(&stream, 64).map(drop)), [""; 0]);
        let clean = pool.zeroed::<u32>(&stream, 64)?;
        assert_eq!(
            (clean.as_raw(), rig.stream().download(&clean)?),
            (address, vec![0; 64])
        );
        Ok(())
    });
}

#[test]
fn a_block_goes_to_another_stream_only_once_it_is_idle() {
    test(|rig| {
        let (a, b, pool) = (
            rig.stream(),
            rig.stream(),
            caching(rig, PoolOptions::new())?,
        );
        let mut busy = pool.alloc::<u8>(&a, 64)?;
        let (address, gate) = (busy.as_raw(), Gate::hold(&a)?);
        a.queue().fill(&mut busy, 1)?;
        drop(busy);
        let fresh = pool.alloc::<u8>(&b, 64)?;
        assert_ne!(fresh.as_raw(), address);
        gate.open();
        a.synchronize()?;
        assert_eq!(pool.alloc::<u8>(&b, 64)?.as_raw(), address);
        Ok(())
    });
}

#[test]
fn the_limit_is_exact_and_the_pool_survives_it() {
    test(|rig| {
        let stream = rig.stream();
        for on in [true, false] {
            let pool = MemoryPool::with_options(
                &rig.device,
                PoolOptions::new().limit(1000).free_list(on),
            )?;
            fails(pool.alloc::<u8>(&stream, 1001), OutOfMemory, "1001 bytes");
            let first = pool.alloc::<u8>(&stream, 601)?;
            let cause = "400 bytes were asked for, but 601 are in use and 399 are free";
            fails(pool.alloc::<u8>(&stream, 400), OutOfMemory, cause);
            let rest = pool.alloc::<u8>(&stream, 399)?;
            fails(pool.alloc::<u8>(&stream, 1), OutOfMemory, "limit of 1000");
            assert!(pool.alloc::<u8>(&stream, 0)?.is_empty());
            drop((first, rest));
            assert_eq!(
                stream.download(&pool.zeroed::<u8>(&stream, 1000)?)?,
                [0; 1000]
            );
            assert_eq!(pool.stats()?.peak, 1000);
        }
        Ok(())
    });
}

#[test]
fn at_its_limit_a_pool_waits_for_what_a_dropped_exec_holds() {
    test(|rig| {
        let (mut stream, pool) = (rig.stream(), caching(rig, PoolOptions::new().limit(1024))?);
        let mut all = pool.alloc(&stream, 256)?;
        let graph = stream.capture(|q| {
            q.host((), |()| ())?;
            rig.slow_fill(q, &mut all, 9, SLOW)
        })?;
        run_once(&graph, &stream)?;
        drop((all, graph));
        let other = rig.stream();
        let next = pool.zeroed::<u32>(&other, 256)?;
        rig.device.synchronize()?;
        assert_eq!(other.download(&next)?, [0; 256]);
        Ok(())
    });
}

#[test]
fn the_release_threshold_bounds_the_cache_and_reaches_the_driver() {
    test(|rig| {
        let stream = rig.stream();
        let pool = caching(rig, PoolOptions::new().release_threshold(2 * MIB))?;
        let threshold = attribute(
            pool.as_raw().unwrap(),
            Attribute::cudaMemPoolAttrReleaseThreshold,
        );
        assert_eq!(threshold, 2 << 20);
        drop(
            (0..5)
                .map(|_| pool.alloc::<u8>(&stream, MIB))
                .collect::<Result<Vec<_>>>()?,
        );
        assert!((1..=2 * MIB).contains(&pool.stats()?.free_bytes));
        Ok(())
    });
}

#[test]
fn a_trim_spares_live_buffers_and_other_pools() {
    test(|rig| {
        let stream = rig.stream();
        let (pool, other) = (
            caching(rig, PoolOptions::new())?,
            caching(rig, PoolOptions::new())?,
        );
        let kept = pool.upload(&stream, &[1u32, 2])?;
        drop((
            pool.alloc::<u8>(&stream, 128 * MIB)?,
            other.alloc::<u8>(&stream, MIB)?,
        ));
        stream.synchronize()?;
        let before = pool.stats()?.reserved;
        pool.trim()?;
        assert!(pool.stats()?.reserved <= before - 64 * MIB);
        assert_eq!(
            (pool.stats()?.free_bytes, other.stats()?.free_bytes),
            (0, MIB)
        );
        assert_eq!(stream.download(&kept)?, [1, 2]);
        Ok(())
    });
}

#[test]
fn without_the_free_list_each_buffer_is_one_driver_allocation() {
    test(|rig| {
        let stream = rig.stream();
        let pool = MemoryPool::with_options(&rig.device, PoolOptions::new().free_list(false))?;
        let log = calls(|| {
            (0..5).try_for_each(|_| pool.zeroed::<u8>(&stream, 100).map(drop))?;
            stream.synchronize()?;
            rig.device.collect()
        });
        assert_eq!(
            (
                count(&log, "cudaMallocFromPoolAsync"),
                count(&log, "cudaFreeAsync")
            ),
            (5, 5)
        );
        let stats = pool.stats()?;
        assert_eq!((stats.hits, stats.misses, stats.free_blocks), (0, 5, 0));
        Ok(())
    });
}

#[test]
fn mixed_sizes_do_not_grow_the_cache_without_bound() {
    test(|rig| {
        let (stream, pool) = (rig.stream(), caching(rig, PoolOptions::new())?);
        for step in 1..=500 {
            drop(pool.alloc::<u8>(&stream, step * 7919 % 500 * 16_411 + 1)?);
            assert!(pool.stats()?.free_bytes <= 16 * MIB);
            if step % 10 == 0 {
                stream.synchronize()?;
            }
        }
        let stats = pool.stats()?;
        assert!(
            stats.peak <= 8 * MIB && stats.reserved <= 256 * MIB,
            "{stats:?}"
        );
        Ok(())
    });
}

#[test]
fn cudas_default_pool_is_left_as_it_was() {
    test(|rig| {
        let mut default = std::ptr::null_mut();
        // SAFETY: the output is a valid place.
        ok(unsafe { sys::cudaDeviceGetDefaultMemPool(&mut default, 0) });
        let state = || {
            [
                Attribute::cudaMemPoolAttrReleaseThreshold,
                Attribute::cudaMemPoolAttrUsedMemCurrent,
            ]
            .map(|which| attribute(default, which))
        };
        let (stream, before) = (rig.stream(), state());
        let pool = caching(rig, PoolOptions::new().release_threshold(MIB))?;
        let _buffers = (pool.zeroed::<u8>(&stream, MIB)?, stream.zeroed::<u8>(MIB)?);
        assert_eq!((state(), before[0]), (before, 0));
        assert!(![pool.as_raw(), rig.device.pool()?.as_raw()].contains(&Some(default)));
        Ok(())
    });
}

#[test]
fn asking_for_more_than_the_device_has_reports_the_sizes() {
    test(|rig| {
        let (mut stream, pool) = (rig.stream(), caching(rig, PoolOptions::new())?);
        let (_held, too_much) = (
            pool.alloc::<u8>(&stream, 123)?,
            rig.device.memory()?.total * 16,
        );
        let cause = format!("{too_much} bytes were asked for, with 123 in use");
        let error = fails(pool.alloc::<u8>(&stream, too_much), OutOfMemory, &cause);
        assert_eq!(error.call(), Some("cudaMallocFromPoolAsync"));
        assert_eq!((pool.stats()?.in_use, pool.stats()?.peak), (123, 123));
        assert_usable(rig, &mut stream)
    });
}

#[test]
fn a_full_device_takes_back_every_pools_cache_before_failing() {
    let small = Config::default().memory(256 * MIB);
    for config in [small, small.without_memory_pools()] {
        on_machine(config, |rig| {
            let (a, b) = (rig.stream(), rig.stream());
            let (hoarder, pool) = (
                caching(rig, PoolOptions::new())?,
                caching(rig, PoolOptions::new())?,
            );
            let free = rig.device.memory()?.free;
            let mut hoard = hoarder.alloc(&a, 40 * MIB)?;
            assert!(rig.device.memory()?.free <= free - 160 * MIB);
            fails(
                pool.alloc::<u8>(&b, 150 * MIB),
                OutOfMemory,
                "free on the device",
            );
            rig.slow_fill(&mut a.queue(), &mut hoard.view_mut(..1)?, 1, SLOW)?;
            drop(hoard);
            drop(pool.alloc::<u8>(&b, 150 * MIB)?);
            assert_eq!(hoarder.stats()?.reserved, 0);
            release_all(&rig.device)?;
            assert_eq!(rig.device.memory()?.free, free);
            Ok(())
        });
    }
}

#[test]
fn memory_shows_its_size_and_device_when_debugged() {
    test(|rig| {
        let (pool, device) = (MemoryPool::new(&rig.device)?, format!("{:?}", rig.device));
        for (text, part) in [
            (
                format!("{:?}", pool.alloc::<u32>(&rig.stream(), 3)?),
                "DeviceBuffer { len: 3",
            ),
            (
                format!("{:?}", PinnedBuffer::<u32>::new(&rig.device, 5)?),
                "PinnedBuffer { len: 5",
            ),
            (format!("{:?}", cuda_graph::Arena::new(&pool)), "bytes: 0"),
            (format!("{pool:?}"), "MemoryPool"),
        ] {
            assert!(text.contains(part) && text.contains(&device), "{text}");
        }
        Ok(())
    });
}

#[test]
fn a_device_counts_the_buffers_of_every_pool_even_a_dropped_one() {
    test(|rig| {
        let (stream, before) = (rig.stream(), rig.device.allocated()?);
        let buffers = [
            stream.alloc::<u8>(100)?,
            MemoryPool::new(&rig.device)?.alloc(&stream, 20)?,
        ];
        assert_eq!(rig.device.allocated()?, before + 120);
        // It takes over nothing of the dropped pool's while that has a buffer.
        assert_eq!(MemoryPool::new(&rig.device)?.stats()?.in_use, 0);
        drop(buffers);
        assert_eq!(rig.device.allocated()?, before);
        Ok(())
    });
}
