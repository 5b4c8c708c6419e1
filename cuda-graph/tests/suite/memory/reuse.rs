//! Which freed blocks are kept, and who gets them.

use cuda_graph::prelude::*;
use cuda_graph::{Arena, ErrorKind, GraphOptions, PoolOptions, Result, sys};
use cuda_graph_sim::{Child, Config, Fault};

use crate::heap;
use crate::memory::pool::caching;
use crate::rig::{release_all, test};
use crate::support::*;

/// A buffer that `stream` has work on.
fn used(pool: &MemoryPool, stream: &Stream) -> DeviceBuffer<u8> {
    pool.zeroed(stream, 64).unwrap()
}

#[test]
fn a_stream_gets_its_own_newest_block_without_a_call() {
    test(|rig| {
        let (a, b, pool) = (
            rig.stream(),
            rig.stream(),
            caching(rig, PoolOptions::new())?,
        );
        let buffers = [&a, &a, &a, &b, &b].map(|stream| used(&pool, stream));
        let addresses = buffers.each_ref().map(DeviceBuffer::as_raw);
        drop(buffers);
        let mut again = Vec::new();
        let log = calls(|| {
            (0..3).try_for_each(|_| pool.alloc::<u8>(&a, 64).map(|buffer| again.push(buffer)))
        });
        assert_eq!(log, [""; 0]);
        assert!(
            again
                .iter()
                .rev()
                .map(DeviceBuffer::as_raw)
                .eq(addresses[..3].iter().copied())
        );
        Ok(())
    });
}

#[test]
fn a_block_that_two_streams_used_is_reused_once_the_other_has_finished() {
    test(|rig| {
        let (a, b, pool) = (
            rig.stream(),
            rig.stream(),
            caching(rig, PoolOptions::new())?,
        );
        let mut shared = used(&pool, &a);
        let (address, gate) = (shared.as_raw(), Gate::hold(&b)?);
        b.queue().fill(&mut shared, 1)?;
        drop(shared);
        let fresh = pool.alloc::<u8>(&a, 64)?;
        assert_ne!(fresh.as_raw(), address);
        a.synchronize()?;
        assert_eq!(pool.alloc::<u8>(&b, 64)?.as_raw(), address);
        gate.open();
        Ok(())
    });
}

#[test]
fn buffers_are_rounded_up_for_reuse_and_arenas_are_not() {
    test(|rig| {
        let (stream, pool) = (rig.stream(), caching(rig, PoolOptions::new())?);
        let arena = Arena::new(&pool);
        Graph::record_with(&rig.device, GraphOptions::new().arena(&arena), |q| {
            let mut scratch = q.scratch::<u8>(1280)?;
            q.fill(&mut scratch, 0)
        })?;
        drop(arena);
        rig.device.synchronize()?;
        rig.device.collect()?;
        assert_eq!(pool.stats()?.free_bytes, 1280);
        drop(pool.alloc::<u8>(&stream, 1281)?);
        assert_eq!(pool.stats()?.free_bytes, 1280 + 1536);
        Ok(())
    });
}

#[test]
fn a_full_cache_gives_up_its_oldest_blocks_and_no_more_than_it_must() {
    test(|rig| {
        let (stream, pool) = (
            rig.stream(),
            caching(rig, PoolOptions::new().release_threshold(3 * MIB))?,
        );
        drop([2, 1, 2].map(|size| pool.alloc::<u8>(&stream, size * MIB).unwrap()));
        assert_eq!(pool.stats()?.free_bytes, 3 * MIB);
        Ok(())
    });
}

#[test]
fn a_small_cache_may_hold_more_than_was_ever_in_use() {
    test(|rig| {
        let (stream, pool) = (rig.stream(), caching(rig, PoolOptions::new())?);
        for size in [1, 2] {
            drop(pool.alloc::<u8>(&stream, size * MIB)?);
        }
        assert_eq!(pool.stats()?.free_bytes, 3 * MIB);
        Ok(())
    });
}

#[test]
fn cached_blocks_make_way_for_buffers_under_the_limit() {
    test(|rig| {
        let (stream, pool) = (rig.stream(), caching(rig, PoolOptions::new().limit(4096))?);
        let _first = pool.alloc::<u8>(&stream, 2048)?;
        drop(pool.alloc::<u8>(&stream, 1024)?);
        assert_eq!(pool.stats()?.free_bytes, 1024);
        let _second = pool.alloc::<u8>(&stream, 2048)?;
        assert_eq!(pool.stats()?.free_bytes, 0);
        Ok(())
    });
}

#[test]
fn the_environment_can_turn_the_free_list_off() {
    in_child(Child::simulated(Config::default()), |rig| {
        for (value, cached) in [("0", 0), ("1", 1)] {
            // SAFETY: this process runs one test, and no other thread of it reads the environment.
            unsafe { std::env::set_var("CUDA_GRAPH_FREE_LIST", value) };
            let pool = MemoryPool::new(&rig.device)?;
            drop(used(&pool, &rig.stream()));
            assert_eq!(pool.stats()?.free_blocks, cached, "{value}");
        }
        Ok(())
    });
}

#[test]
fn dropped_pools_leave_nothing_on_the_heap() {
    on_machine(Config::default(), |rig| {
        let churn = || -> Result<()> {
            (0..200).try_for_each(|_| MemoryPool::new(&rig.device).map(drop))?;
            release_all(&rig.device)
        };
        churn()?;
        let (result, heap) = heap::measure(churn);
        assert!(heap.net_bytes < 2000, "{heap:?}");
        result?;
        Ok(())
    });
}

#[test]
fn when_pinned_memory_runs_out_the_cache_is_freed_and_it_is_asked_for_again() {
    test(|rig| {
        let allocate = || PinnedBuffer::<u8>::new(&rig.device, MIB).map(drop);
        let fault = Fault::named("cudaHostAlloc");
        drop(PinnedBuffer::<u8>::new(&rig.device, 1)?);
        let (other_error, _) = fault
            .code(sys::cudaError_t::cudaErrorNotSupported)
            .during(allocate);
        assert_ne!(other_error.unwrap_err().kind(), ErrorKind::OutOfMemory);
        let (log, _) = fault.during(|| calls(allocate));
        assert_eq!(
            (count(&log, "cudaHostAlloc"), count(&log, "cudaFreeHost")),
            (2, 1)
        );
        Ok(())
    });
}

#[test]
fn soak_a_pinned_block_too_large_to_cache_evicts_no_other() {
    test(|rig| {
        let allocate = |bytes| PinnedBuffer::<u8>::new(&rig.device, bytes).map(drop);
        allocate(1)?;
        allocate(257 * MIB)?;
        assert_eq!(count(&calls(|| allocate(1)), "cudaHostAlloc"), 0);
        Ok(())
    });
}

#[test]
fn a_recycled_argument_list_lets_go_of_its_buffers_and_takes_values_of_any_size() {
    test(|rig| {
        let (stream, pool) = (rig.stream(), MemoryPool::new(&rig.device)?);
        let (mut x, mut args) = (pool.alloc::<u32>(&stream, 1)?, cuda_graph::ArgList::new());
        args.push_bytes(&[0; 40]).push(&mut x);
        let mut args = args.recycle();
        drop(x);
        assert_eq!(pool.stats()?.in_use, 0);
        args.push_bytes(&[0; 30]).push(1u32).push(0u32);
        let add = rig.module.kernel("add_scalar")?;
        // SAFETY: it is refused, and would touch no element if it were not.
        invalid(
            unsafe { stream.queue().launch(&add, LaunchConfig::new(1, 1), &args) },
            "30 bytes",
        );
        Ok(())
    });
}

#[test]
fn a_reused_block_has_neither_the_length_nor_the_name_of_its_last_buffer() {
    test(|rig| {
        let (stream, pool) = (rig.stream(), caching(rig, PoolOptions::new())?);
        let address = pool.alloc::<u8>(&stream, 10)?.as_raw();
        let longer = pool.alloc::<u8>(&stream, 20)?.named("earlier");
        assert_eq!((longer.as_raw(), longer.len()), (address, 20));
        drop(longer);
        let mut again = pool.alloc::<u8>(&stream, 20)?;
        let dot = Graph::record(&rig.device, |q| q.fill(&mut again, 0))?.to_dot()?;
        assert!(
            again.as_raw() == address && !dot.contains("earlier"),
            "{dot}"
        );
        Ok(())
    });
}

#[test]
fn a_host_far_ahead_of_its_stream_reserves_no_more_than_a_few_buffers() {
    const MIB: usize = 1 << 20;
    test(|rig| {
        for options in [
            PoolOptions::new(),
            PoolOptions::new().limit(64 * MIB),
            PoolOptions::new().free_list(false),
        ] {
            let (stream, pool) = (
                rig.stream(),
                MemoryPool::with_options(&rig.device, options)?,
            );
            let mut sum = stream.zeroed::<u32>(1)?;
            // The first launch of a kernel may load it, and wait for the device to do so.
            rig.add(&mut stream.queue(), &mut sum, 0)?;
            let gate = Gate::hold(&stream)?;
            for turn in 0..100 {
                let mut buffer = pool.alloc::<u32>(&stream, (1 + turn * 37 % 64) * MIB / 4)?;
                stream.queue().copy(&sum, &mut buffer.view_mut(..1)?)?;
                rig.add(&mut stream.queue(), &mut buffer.view_mut(..1)?, 1)?;
                stream.queue().copy(&buffer.view(..1)?, &mut sum)?;
            }
            // The buffers add up to more than 3 GiB.
            let reserved = pool.stats()?.reserved;
            gate.open();
            assert!(reserved <= 144 * MIB, "{} MiB", reserved / MIB);
            assert_eq!(stream.download(&sum)?, [100]);
            pool.trim()?;
            assert_eq!(pool.stats()?.reserved, 0);
        }
        Ok(())
    });
}

#[test]
fn an_evicted_block_is_not_freed_on_a_stream_while_another_still_uses_it() {
    test(|rig| {
        let pool = MemoryPool::with_options(&rig.device, PoolOptions::new().free_list(false))?;
        let (a, b) = (rig.stream(), rig.stream());
        let (shared, mut copy) = (pool.upload(&a, &[7u32; 64])?, b.zeroed(64)?);
        let gate = Gate::hold(&b)?;
        b.queue().copy(&shared, &mut copy)?;
        drop(shared);
        let next = pool.upload(&a, &[9u32; 64])?;
        assert_eq!(a.download(&next)?, [9; 64]);
        gate.open();
        assert_eq!(b.download(&copy)?, [7; 64]);
        Ok(())
    });
}

#[test]
fn memory_freed_behind_a_held_stream_makes_no_other_stream_wait() {
    const LARGE: usize = 64 << 20;
    test(|rig| {
        let pool = MemoryPool::with_options(&rig.device, PoolOptions::new().free_list(false))?;
        let (a, b) = (rig.stream(), rig.stream());
        let gate = Gate::hold(&a)?;
        drop(pool.alloc::<u8>(&a, LARGE)?);
        let _frees_it = pool.alloc::<u8>(&a, 1)?;
        let mut other = pool.alloc::<u8>(&b, LARGE / 2)?;
        b.queue().fill(&mut other.view_mut(..1)?, 5)?;
        assert_eq!(b.download(&other.view(..1)?)?, [5]);
        gate.open();
        Ok(())
    });
}
