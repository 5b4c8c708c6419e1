//! Pages, sleep, pressure, and the kinds of memory beyond plain buffers.

use cuda_graph::prelude::*;
use cuda_graph::{
    Advice, Arena, Contents, GrowingBuffer, Location, ManagedBuffer, ManagerOptions, PoolOptions,
    Result,
};

use crate::rig::Rig;
use crate::stress::trial::Trial;

/// The `u32`s in a page.
const PAGE: usize = 1 << 19;

pub fn pages(t: &Trial, rig: &Rig) -> Result<()> {
    let stream = t.stream(&rig.device)?;
    let pool =
        t.step(|| MemoryPool::with_options(&rig.device, PoolOptions::new().limit(16 * PAGE)))?;
    let arena = Arena::new(&pool);
    let graphs =
        GraphManager::<usize>::with_options(&rig.device, ManagerOptions::new().arena(&arena))?;
    let mut cache = t.step(|| GrowingBuffer::<u32>::new(&pool, 2 * PAGE))?;
    t.step(|| cache.grow_to(1))?;
    t.step(|| stream.queue().fill(&mut cache, 1))?;
    let run = |cache: &mut GrowingBuffer<u32>, pages: usize| {
        t.step(|| {
            graphs.run(&pages, &stream, |q| {
                let mut scratch = q.scratch(pages * PAGE)?;
                let mut last = scratch.view_mut(pages * PAGE - 1..)?;
                q.fill(&mut last, 10)?;
                rig.mix(q, &mut cache.view_mut(..1)?, &last, 1, 0)
            })
        })
    };
    run(&mut cache, 1)?;
    run(&mut cache, 3)?;
    // The larger graph must give way to this.
    t.step(|| cache.grow_to(PAGE + 1))?;
    t.step(|| arena.sleep())?;
    t.step(|| cache.sleep(Contents::Keep))?;
    t.step(|| cache.wake())?;
    t.step(|| arena.wake())?;
    run(&mut cache, 1)?;
    assert_eq!(t.step(|| stream.download(&cache.view(..1)?))?, [31]);
    // Everything goes while a launch is pending.
    run(&mut cache, 1).map(drop)
}

/// A step with an output of its own and temporaries that must be packed, in a pool that has no byte to spare.
pub fn tight(t: &Trial, rig: &Rig) -> Result<()> {
    let stream = t.stream(&rig.device)?;
    let limit = PoolOptions::new().limit(4 * (7 * PAGE + 1));
    let pool = t.step(|| MemoryPool::with_options(&rig.device, limit.clone()))?;
    let options = ManagerOptions::new().arena(&Arena::new(&pool));
    let graphs = GraphManager::<u8>::with_options(&rig.device, options)?;
    for value in [1, 2] {
        let (_, output) = t.step(|| {
            graphs.run_with(&0, &stream, |q| {
                let (mut output, mut last) = (pool.alloc(&stream, 1)?, q.scratch(2 * PAGE)?);
                q.fill(&mut last.view_mut(..1)?, value)?;
                for pages in [3, 4, 3] {
                    let mut next = q.scratch(pages * PAGE)?;
                    q.copy(&last.view(..1)?, &mut next.view_mut(..1)?)?;
                    last = next;
                }
                q.copy(&last.view(..1)?, &mut output).map(|_| output)
            })
        })?;
        t.expect(&stream, &output, &[value])?;
    }
    Ok(())
}

pub fn host_memory(t: &Trial, rig: &Rig) -> Result<()> {
    let stream = t.stream(&rig.device)?;
    let mut managed = t.step(|| ManagedBuffer::from_slice(&rig.device, &[1u32]))?;
    t.step(|| managed.advise(.., Advice::Prefer(Some(Location::Device))))?;
    t.step(|| stream.prefetch(&managed, Location::Device))?;
    let mut owner = Some(vec![10u32]);
    let mut registered = t.step(|| {
        PinnedBuffer::register(&rig.device, owner.take().unwrap()).map_err(|rejected| {
            let error = rejected.error().clone();
            owner = Some(rejected.into_inner());
            error
        })
    })?;
    let constant = t.step(|| {
        PinnedBuffer::register_read_only(&rig.device, [100u32])
            .map_err(|rejected| rejected.into_error())
    })?;
    t.step(|| rig.mix(&mut stream.queue(), &mut managed, &constant, 1, 0))?;
    t.step(|| rig.mix(&mut stream.queue(), &mut registered, &managed, 1, 0))?;
    assert_eq!(*t.step(|| managed.read())?, [101]);
    let mut registered = Some(registered);
    let values = t.step(|| {
        registered
            .take()
            .unwrap()
            .unregister::<Vec<u32>>()
            .map_err(|rejected| {
                let error = rejected.error().clone();
                registered = Some(rejected.into_inner());
                error
            })
    })?;
    assert_eq!(values, [111]);
    t.step(|| rig.mix(&mut stream.queue(), &mut managed, &constant, 1, 0))
        .map(drop)
}

/// Only the simulator lets a process import its own pool.
#[cfg(unix)]
pub fn sharing(t: &Trial, rig: &Rig) -> Result<()> {
    let stream = t.stream(&rig.device)?;
    let pool =
        t.step(|| MemoryPool::with_options(&rig.device, PoolOptions::new().shareable(true)))?;
    let x = t.step(|| pool.upload(&stream, &[1u32]))?;
    let (descriptor, ticket) = (
        t.step(|| pool.export())?,
        t.step(|| pool.export_buffer(&x))?,
    );
    // SAFETY: `x` is left alone until the import has been released.
    let imported = t.step(|| unsafe { cuda_graph::ImportedPool::new(&rig.device, &descriptor) })?;
    // SAFETY: as above.
    let mut mapped = t.step(|| unsafe { imported.buffer::<u32>(&ticket) })?;
    t.step(|| rig.add(&mut stream.queue(), &mut mapped, 1))?;
    drop((imported, mapped));
    t.step(|| rig.device.synchronize())?;
    t.step(|| rig.device.collect())?;
    t.expect(&stream, &x, &[2])
}
