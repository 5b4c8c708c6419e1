//! Devices, streams, events, memory and kernels.

use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use cuda_graph::prelude::*;
use cuda_graph::{PoolOptions, Priority, Result, StreamPool, indirect};
use cuda_graph_sim::kernels;

use crate::rig::Rig;
use crate::stress::trial::Trial;

/// Polls until it is ready, so that a future that a fault has stranded fails the test.
fn finish<F: Future>(future: F) -> F::Output {
    let (mut future, began) = (pin!(future), Instant::now());
    loop {
        if let Poll::Ready(output) = future
            .as_mut()
            .poll(&mut Context::from_waker(Waker::noop()))
        {
            return output;
        }
        assert!(began.elapsed() < Duration::from_secs(10), "a future hangs");
        std::thread::sleep(Duration::from_micros(50));
    }
}

pub fn streams(t: &Trial, rig: &Rig) -> Result<()> {
    let device = t.step(Device::current)?;
    t.step(|| device.make_current())?;
    assert!(t.step(|| device.memory())?.total > 0);
    let (pool, own) = (
        StreamPool::new(&device),
        t.step(|| Stream::per_thread(&device))?,
    );
    let id = t.step(|| pool.create(Priority::High))?;
    let urgent = pool.get(id).unwrap();
    let timed = || t.step(|| Event::with_timing(&device));
    let (start, end, plain) = (timed()?, timed()?, t.step(|| Event::new(&device))?);

    let mut x = t.step(|| urgent.upload(&[1]))?;
    t.step(|| urgent.record_event(&start))?;
    t.step(|| rig.add(&mut own.queue(), &mut x, 10))?;
    t.step(|| own.record_event(&plain))?;
    t.step(|| urgent.wait_event(&plain))?;
    t.step(|| rig.add(&mut urgent.queue(), &mut x, 100))?;
    t.step(|| urgent.record_event(&end))?;
    t.step(|| end.synchronize())?;
    assert!(t.step(|| end.is_complete())?);
    t.step(|| end.elapsed_since(&start))?;
    t.step(|| rig.add(&mut urgent.queue(), &mut x, 1000))?;
    t.step(|| finish(urgent.completion()))?;
    t.step(|| pool.synchronize(id))?;
    t.step(|| pool.synchronize_all())?;
    assert!(t.step(|| urgent.is_idle())?);

    // The stream goes while its work is pending.
    t.step(|| rig.add(&mut urgent.queue(), &mut x, 10_000))?;
    drop((pool.remove(id), urgent));
    t.expect(&own, &x, &[11_111])
}

pub fn memory(t: &Trial, rig: &Rig) -> Result<()> {
    let (first, second) = (t.stream(&rig.device)?, t.stream(&rig.device)?);
    for free_list in [true, false] {
        let options = || PoolOptions::new().limit(4096).free_list(free_list);
        let pool = t.step(|| MemoryPool::with_options(&rig.device, options()))?;
        let mut dropped = t.step(|| pool.zeroed::<u32>(&first, 3))?;
        t.step(|| rig.add(&mut second.queue(), &mut dropped, 9))?;
        drop(dropped);
        let canary = t.step(|| pool.upload(&first, &[1, 2, 3]))?;
        drop(t.step(|| pool.alloc::<u8>(&second, 1000))?);
        t.step(|| pool.trim())?;
        assert_eq!(t.step(|| pool.stats())?.in_use, 12);
        let mut read = [0; 3];
        t.step(|| second.download_into(&canary, &mut read))?;
        assert_eq!(read, [1, 2, 3]);
    }
    t.step(|| rig.device.collect())
}

pub fn guards(t: &Trial, rig: &Rig) -> Result<()> {
    let stream = t.stream(&rig.device)?;
    let mut x = t.step(|| PinnedBuffer::from_slice(&rig.device, &[0u32]))?;
    let graph = t.step(|| Graph::record(&rig.device, |q| rig.add(q, &mut x, 1)))?;
    let exec = t.step(|| graph.instantiate())?;
    let launch = || t.step(|| exec.launch(&stream));
    launch()?;
    assert_eq!(*t.step(|| x.read())?, [1]);
    launch()?;
    t.step(|| x.write().map(|mut x| x[0] += 10))?;
    launch()?;
    assert_eq!(*t.step(|| finish(x.read_async()))?, [13]);
    launch()?;
    t.step(|| finish(x.write_async()).map(|mut x| x[0] += 100))?;
    launch()?;
    if let Some(x) = t.step(|| x.try_read())? {
        assert_eq!(*x, [115]);
    }
    t.step(|| stream.synchronize())?;
    t.step(|| x.try_write().map(|x| x.unwrap()[0] += 1000))?;
    t.step(|| rig.add(&mut stream.queue(), &mut x, 1))?;
    assert_eq!(*t.step(|| x.read())?, [1116]);
    // Everything goes while a launch is pending.
    launch()
}

pub fn kernels(t: &Trial, rig: &Rig) -> Result<()> {
    let stream = t.stream(&rig.device)?;
    // SAFETY: the image is PTX that NVRTC wrote.
    let module = t.step(|| unsafe { Module::load(&rig.device, kernels::BASIC) })?;
    let reverse = t.step(|| module.kernel("reverse_shared"))?;
    let sum = t.step(|| module.kernel("sum_indirect"))?;
    let shape = t.step(|| sum.config_for(2, 0))?;
    let (mut row, mut sums) = (
        t.step(|| stream.upload(&[1u32, 2]))?,
        t.step(|| stream.alloc(2))?,
    );
    let table = t.step(|| stream.upload(&[row.as_raw() as u64; 3]))?;
    let roomy = LaunchConfig::new(1, 32).shared_memory(80_000);
    let q = &mut stream.queue();
    // SAFETY: the kernel reverses the two elements of `row`.
    t.step(|| unsafe { q.launch(&reverse, roomy.cooperative(true), (&mut row, 2u32)) })?;
    // SAFETY: the kernel reads `table` and `row`, and writes the two `sums`.
    t.step(|| unsafe { q.launch(&sum, shape, (&mut sums, &table, 3u32, 2u32, indirect(&row))) })?;
    drop((module, reverse, sum));
    t.step(|| rig.device.collect())?;
    t.expect(&stream, &sums, &[6, 3])?;

    // SAFETY: the image is PTX that NVRTC wrote.
    let module = t.step(|| unsafe { Module::load(&rig.device, kernels::GLOBALS) })?;
    assert_eq!(t.step(|| module.kernel_names())?.len(), 2);
    let (line, mut coefficients) = (
        t.step(|| module.kernel("line"))?,
        t.step(|| module.global("coefficients", 2))?,
    );
    t.step(|| line.occupancy(roomy))?;
    t.step(|| q.upload(&[2u32, 1], &mut coefficients))?;
    let mut x = cuda_graph::StructArg::new();
    x.push(&mut sums);
    // SAFETY: the kernel reads the coefficients, and writes the two `sums`.
    t.step(|| unsafe {
        q.launch(
            &line,
            shape.l2_window(2, 1.0),
            (&x, 2u32, indirect(&coefficients)),
        )
    })?;
    drop(x);
    t.expect(&stream, &sums, &[13, 7])
}

/// Makes the library's own pool, stream and kernels.
pub fn first_use(t: &Trial, device: &Device) -> Result<()> {
    let stream = t.stream(device)?;
    let (flag, mut wide) = (
        t.step(|| stream.upload(&[1u32]))?,
        t.step(|| stream.alloc(1))?,
    );
    t.step(|| {
        stream
            .queue()
            .if_then(&flag, |q| q.fill(&mut wide, 1u64 << 40))
    })?;
    assert_eq!(t.step(|| stream.download(&wide))?, [1 << 40]);
    Ok(())
}

pub fn between_devices(t: &Trial, from: &Device, to: &Device) -> Result<()> {
    let (here, there) = (t.stream(from)?, t.stream(to)?);
    let (mut source, mut target) = (t.step(|| here.upload(&[7]))?, t.step(|| there.zeroed(1))?);
    t.step(|| there.copy_between_devices(&source, &mut target))?;
    t.step(|| here.queue().fill(&mut source, 8))?;
    t.expect(&there, &target, &[7])
}
