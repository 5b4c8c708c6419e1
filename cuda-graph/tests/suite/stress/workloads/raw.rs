//! Foreign work and raw handles.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cuda_graph::prelude::*;
use cuda_graph::{Error, ExecOptions, ForeignOptions, Result, sys};

use crate::rig::Rig;
use crate::stress::trial::Trial;

/// Checks a call of the test's own, which can be struck too, and clears its error as good code does.
fn checked(call: &'static str, status: sys::cudaError_t) -> Result<()> {
    if status.0 == 0 {
        return Ok(());
    }
    // SAFETY: takes no arguments.
    let _ = unsafe { sys::cudaGetLastError() };
    Err(Error::from_cuda(call, status.0))
}

/// Sets `x`, which has one element, to `byte`, in foreign work and a kernel.
fn set(rig: &Rig, q: &mut Queue<'_>, x: &mut DeviceBuffer<u32>, byte: u8) -> Result<NodeId> {
    assert_eq!(x.len(), 1);
    let options = ForeignOptions::new().key(byte.into());
    q.fill(x, 0)?;
    // SAFETY: the call writes the first byte of `x`, on the given stream, and depends only on the key.
    unsafe {
        q.foreign_with(options, (&mut *x,), |stream, (x,)| {
            checked(
                "cudaMemsetAsync",
                sys::cudaMemsetAsync(x.cast(), i32::from(byte) - 1, 1, stream),
            )
        })
    }?;
    rig.add(q, x, 1)
}

/// Makes a call of the test's own that another thread's capture would otherwise forbid.
fn relaxed(
    t: &Trial,
    name: &'static str,
    mut call: impl FnMut() -> sys::cudaError_t,
) -> Result<()> {
    let mut mode = sys::cudaStreamCaptureMode::cudaStreamCaptureModeRelaxed;
    let mut exchange = || {
        // SAFETY: the mode is a valid place.
        let status = unsafe { sys::cudaThreadExchangeStreamCaptureMode(&mut mode) };
        checked("cudaThreadExchangeStreamCaptureMode", status)
    };
    t.step(&mut exchange)?;
    let result = t.step(|| checked(name, call()));
    result.and(t.step(exchange))
}

pub fn foreign(t: &Trial, rig: &Rig) -> Result<()> {
    let mut memory = std::ptr::null_mut();
    // SAFETY: the output is a valid place.
    relaxed(t, "cudaMalloc", || unsafe {
        sys::cudaMalloc(&mut memory, 4)
    })?;
    // SAFETY: the memory holds one element, and is freed only after all work on it has finished.
    let x = t.step(|| unsafe { DeviceBuffer::from_raw(&rig.device, memory.cast(), 1, ()) })?;
    foreign_work_on(t, rig, x)?;
    // SAFETY: as above.
    relaxed(t, "cudaFree", || unsafe { sys::cudaFree(memory) })
}

fn foreign_work_on(t: &Trial, rig: &Rig, mut x: DeviceBuffer<u32>) -> Result<()> {
    let mut stream = t.stream(&rig.device)?;
    t.step(|| set(rig, &mut stream.queue(), &mut x, 1))?;
    t.expect(&stream, &x, &[1])?;

    let mut capture = |byte| t.step(|| stream.capture(|q| set(rig, q, &mut x, byte)));
    let (first, second) = (capture(2)?, capture(3)?);
    assert_eq!(t.step(|| first.audit())?.findings, []);
    let exec = t.step(|| first.instantiate())?;
    t.step(|| exec.launch(&stream))?;
    t.step(|| exec.update(&second))?;
    t.step(|| exec.launch(&stream))?;
    t.expect(&stream, &x, &[3])?;

    let graphs = t.step(|| GraphManager::<u8>::new(&rig.device))?;
    for byte in [4, 4, 5] {
        t.step(|| graphs.run(&0, &stream, |q| set(rig, q, &mut x, byte)))?;
    }
    t.expect(&stream, &x, &[5])?;

    let mut shared = t.step(|| Stream::per_thread(&rig.device))?;
    let graph = t.step(|| shared.capture(|q| set(rig, q, &mut x, 6)))?;
    t.step(|| graph.instantiate()?.launch(&stream))?;
    t.expect(&stream, &x, &[6])
}

pub fn allocations(t: &Trial, rig: &Rig) -> Result<()> {
    let mut stream = t.stream(&rig.device)?;
    let mut x = t.step(|| stream.zeroed(1))?;
    let graph = t.step(|| {
        stream.capture(|q| {
            // SAFETY: both calls are on the given stream, and nothing uses the memory.
            unsafe {
                q.foreign((), |stream, ()| {
                    let mut memory = std::ptr::null_mut();
                    checked(
                        "cudaMallocAsync",
                        sys::cudaMallocAsync(&mut memory, 64, stream),
                    )?;
                    let free = || checked("cudaFreeAsync", sys::cudaFreeAsync(memory, stream));
                    free().or_else(|_| free())
                })
            }?;
            rig.add(q, &mut x, 1)
        })
    })?;
    assert!(graph.has_allocation_nodes());
    t.step(|| graph.validate())?;
    let exec =
        t.step(|| graph.instantiate_with(ExecOptions::new().auto_free(true).caller_frees(false)))?;
    t.step(|| exec.launch(&stream))?;
    t.expect(&stream, &x, &[1])?;
    drop((exec, graph));
    t.step(|| rig.device.allocation_node_bytes())?;
    t.step(|| rig.device.trim())
}

pub fn raw_graphs(t: &Trial, rig: &Rig) -> Result<()> {
    let kept = Arc::new(());
    hand_over_and_adopt(t, rig, &kept)?;
    // CUDA lets go of a graph that was handed over in its own time, on its own thread.
    let began = Instant::now();
    while Arc::strong_count(&kept) > 1 {
        assert!(
            began.elapsed() < Duration::from_secs(10),
            "the graph leaked"
        );
        std::thread::sleep(Duration::from_micros(200));
        t.step(|| rig.device.synchronize())?;
        t.step(|| rig.device.collect())?;
    }
    Ok(())
}

fn hand_over_and_adopt(t: &Trial, rig: &Rig, kept: &Arc<()>) -> Result<()> {
    // `into_raw` takes its object even when it fails, so the retry starts from a new one.
    let raw = t.step(|| Stream::new(&rig.device)?.into_raw())?;
    // SAFETY: the stream was given up just now.
    let stream = t.step(|| unsafe { Stream::from_raw(raw) })?;
    // SAFETY: `stream` outlives the borrow, and nothing captures.
    let borrowed = t.step(|| unsafe { Stream::borrow_raw(stream.as_raw()) })?;
    let mut x = t.step(|| stream.zeroed(1))?;
    let child = t.step(|| Graph::record(&rig.device, |q| rig.add(q, &mut x, 10)))?;
    let graph = t.step(|| {
        Graph::record(&rig.device, |q| {
            q.keep_alive(kept.clone());
            q.child(&child)?;
            rig.add(q, &mut x, 1)
        })
    })?;
    let raw = t.step(|| graph.clone().into_raw())?;
    // SAFETY: the graph is ours, and writes only `x`.
    let (copy, adopted) = unsafe {
        (
            t.step(|| Graph::copy_of_raw(&rig.device, raw, (&mut x,)))?,
            t.step(|| Graph::from_raw(&rig.device, raw, (&mut x,)))?,
        )
    };
    assert!(t.step(|| adopted.to_dot())?.contains("add_scalar"));
    let exec = t.step(|| copy.instantiate())?;
    t.step(|| exec.launch(&borrowed))?;
    t.step(|| exec.update(&adopted))?;
    t.step(|| exec.launch(&stream))?;
    t.expect(&borrowed, &x, &[22])
}

pub fn import(t: &Trial, rig: &Rig) -> Result<()> {
    let stream = t.stream(&rig.device)?;
    let (mut x, mut next) = (
        t.step(|| stream.zeroed::<u32>(1))?,
        t.step(|| stream.zeroed::<u32>(1))?,
    );
    let kernel = t.step(|| rig.module.kernel("add_scalar"))?;
    // SAFETY: the work uses one element of `x` and of its temporary, on the given stream.
    let (graph, _) = t.step(|| unsafe {
        let options = cuda_graph::ImportOptions::new()
            .overlap(true)
            .check_overlap(true);
        Graph::import(
            &rig.device,
            options.stream(&stream),
            (&mut x,),
            |raw, (x,)| {
                let (mut temporary, one) = (std::ptr::null_mut(), sys::dim3 { x: 1, y: 1, z: 1 });
                checked(
                    "cudaMallocAsync",
                    sys::cudaMallocAsync(&mut temporary, 4, raw),
                )?;
                checked(
                    "cudaMemsetAsync",
                    sys::cudaMemsetAsync(temporary, 0, 4, raw),
                )?;
                let mut words = [temporary as u64, 7, 1];
                let mut args = words.each_mut().map(|word| std::ptr::from_mut(word).cast());
                checked(
                    "cudaLaunchKernel",
                    sys::cudaLaunchKernel(kernel.as_raw(), one, one, args.as_mut_ptr(), 0, raw),
                )?;
                let kind = sys::cudaMemcpyKind::cudaMemcpyDeviceToDevice;
                checked(
                    "cudaMemcpyAsync",
                    sys::cudaMemcpyAsync(x.cast(), temporary, 4, kind, raw),
                )?;
                checked("cudaFreeAsync", sys::cudaFreeAsync(temporary, raw))
            },
        )
    })?;
    let exec = t.step(|| graph.instantiate())?;
    t.step(|| exec.rebind(&x, &mut next))?;
    t.step(|| exec.launch(&stream))?;
    t.expect(&stream, &next, &[7])
}
