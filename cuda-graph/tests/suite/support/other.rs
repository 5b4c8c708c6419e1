//! The other code: C-style calls on raw handles, and safe wrappers that run them as foreign work.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};

use cuda_graph::prelude::*;
use cuda_graph::sys::{self, cudaGraph_t, cudaStream_t};
use cuda_graph::{ForeignOptions, Result};

use crate::rig::{Mode, Rig};

/// The length of every buffer.
pub const N: usize = 4;
pub const BYTES: usize = 4 * N;
pub const GRAPHS: [Mode; 3] = [Mode::Captured, Mode::Recorded, Mode::Managed];

/// Calls a runtime function and checks its status, leaving any error pending as C code would.
macro_rules! call {
    ($name:ident($($arg:expr),*)) => {
        cuda_graph::Error::check_cuda(stringify!($name), cuda_graph::sys::$name($($arg),*).0 as _)
    };
}
pub(crate) use call;

/// A library with its own ways to launch kernels.
pub struct Other {
    mix: Kernel,
    slow_fill: Kernel,
    mixes: AtomicU32,
}

impl Other {
    pub fn new(rig: &Rig) -> Result<Self> {
        Ok(Self {
            mix: rig.module.kernel("mix")?,
            slow_fill: rig.module.kernel("slow_fill")?,
            mixes: AtomicU32::new(0),
        })
    }

    /// How often `raw_mix` has been called since this was last asked.
    pub fn take_mixes(&self) -> u32 {
        self.mixes.swap(0, Ordering::Relaxed)
    }

    /// `dst[i] = dst[i] * a + src[i]`.
    ///
    /// # Safety
    /// The stream is live, and both pointers are to `N` elements.
    pub unsafe fn raw_mix(
        &self,
        stream: cudaStream_t,
        dst: *mut u32,
        src: *const u32,
        a: u32,
    ) -> Result<()> {
        self.mixes.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe {
            launch(
                &self.mix,
                stream,
                32,
                &[dst as u64, src as u64, a.into(), 0, N as u64],
            )
        }
    }

    /// Sleeps, then sets `dst[i] = value`.
    ///
    /// # Safety
    /// As for `raw_mix`.
    pub unsafe fn raw_slow_fill(
        &self,
        stream: cudaStream_t,
        dst: *mut u32,
        value: u32,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            launch(
                &self.slow_fill,
                stream,
                32,
                &[dst as u64, value.into(), N as u64, 10],
            )
        }
    }

    /// A launch with more threads than a block can have.
    ///
    /// # Safety
    /// The stream is live.
    pub unsafe fn bad_launch(&self, stream: cudaStream_t) -> Result<()> {
        // SAFETY: the caller's promise; over no elements the kernel would touch nothing.
        unsafe { launch(&self.mix, stream, 4096, &[0; 5]) }
    }

    pub fn mix(
        &self,
        q: &mut Queue<'_>,
        dst: &mut DeviceBuffer<u32>,
        src: &DeviceBuffer<u32>,
        a: u32,
    ) -> Result<NodeId> {
        self.mix_with(q, ForeignOptions::new(), dst, src, a)
    }

    pub fn mix_with(
        &self,
        q: &mut Queue<'_>,
        options: ForeignOptions,
        dst: &mut DeviceBuffer<u32>,
        src: &DeviceBuffer<u32>,
        a: u32,
    ) -> Result<NodeId> {
        assert_eq!((dst.len(), src.len()), (N, N));
        // SAFETY: the kernel touches only the two buffers, and the rig keeps its module.
        unsafe {
            q.foreign_with(options, (dst, src), |stream, (dst, src)| {
                self.raw_mix(stream, dst, src, a)
            })
        }
    }

    pub fn slow_fill(
        &self,
        q: &mut Queue<'_>,
        dst: &mut DeviceBuffer<u32>,
        value: u32,
    ) -> Result<NodeId> {
        assert_eq!(dst.len(), N);
        // SAFETY: as in `mix_with`.
        unsafe {
            q.foreign((dst,), |stream, (dst,)| {
                self.raw_slow_fill(stream, dst, value)
            })
        }
    }
}

/// Each argument is the low bytes of its word.
///
/// # Safety
/// The stream is live, and the arguments suit the kernel.
pub unsafe fn launch(
    kernel: &Kernel,
    stream: cudaStream_t,
    threads: u32,
    words: &[u64],
) -> Result<()> {
    let mut args: Vec<*mut c_void> = words
        .iter()
        .map(|word| ptr::from_ref(word).cast_mut().cast())
        .collect();
    let along_x = |x| sys::dim3 { x, y: 1, z: 1 };
    // SAFETY: the caller's promise.
    unsafe {
        call!(cudaLaunchKernel(
            kernel.as_raw(),
            along_x(1),
            along_x(threads),
            args.as_mut_ptr(),
            0,
            stream
        ))
    }
}

/// # Safety
/// The stream is live, and both pointers are to `N` elements.
pub unsafe fn raw_copy(stream: cudaStream_t, dst: *mut u32, src: *const u32) -> Result<()> {
    let kind = sys::cudaMemcpyKind::cudaMemcpyDefault;
    // SAFETY: the caller's promise.
    unsafe { call!(cudaMemcpyAsync(dst.cast(), src.cast(), BYTES, kind, stream)) }
}

/// Gives a call its output parameter.
pub fn made<T>(make: impl FnOnce(&mut *mut T) -> Result<()>) -> Result<*mut T> {
    let mut raw = ptr::null_mut();
    make(&mut raw).map(|()| raw)
}

/// A stream that the other code owns.
pub struct RawStream(pub cudaStream_t);

impl RawStream {
    pub fn new() -> Result<Self> {
        // SAFETY: the output is a valid place.
        made(|raw| unsafe { call!(cudaStreamCreateWithFlags(raw, sys::cudaStreamNonBlocking)) })
            .map(Self)
    }

    pub fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<cudaGraph_t> {
        let mode = sys::cudaStreamCaptureMode::cudaStreamCaptureModeThreadLocal;
        // SAFETY: the stream is live, and the output is a valid place.
        unsafe {
            call!(cudaStreamBeginCapture(self.0, mode))?;
            work().and(made(|graph| call!(cudaStreamEndCapture(self.0, graph))))
        }
    }
}

impl Drop for RawStream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours.
        let _ = unsafe { sys::cudaStreamDestroy(self.0) };
    }
}

/// Makes `to` wait for the work on `from`.
///
/// # Safety
/// Both streams are live.
pub unsafe fn hand_over(from: cudaStream_t, to: cudaStream_t) -> Result<()> {
    // SAFETY: the caller's promise; the event is ours.
    unsafe {
        let event =
            made(|event| call!(cudaEventCreateWithFlags(event, sys::cudaEventDisableTiming)))?;
        call!(cudaEventRecord(event, from))
            .and_then(|()| call!(cudaStreamWaitEvent(to, event, 0)))
            .and(call!(cudaEventDestroy(event)))
    }
}

/// Memory, usually of `N` elements, that the other code allocated, and frees on drop.
pub struct RawMemory(usize);

impl RawMemory {
    pub fn new() -> Result<Arc<Self>> {
        Self::of_bytes(BYTES)
    }

    pub fn of_bytes(bytes: usize) -> Result<Arc<Self>> {
        // SAFETY: the output is a valid place.
        made(|raw| unsafe { call!(cudaMalloc(raw, bytes)) }).map(|raw| Arc::new(Self(raw as usize)))
    }

    /// New memory in which every element is `value`.
    pub fn filled(value: u32) -> Result<Arc<Self>> {
        let memory = Self::new()?;
        // SAFETY: both sides hold `N` elements, and the wait ends the copy.
        unsafe {
            raw_copy(sys::cudaStreamPerThread, memory.ptr(), [value; N].as_ptr())?;
            call!(cudaStreamSynchronize(sys::cudaStreamPerThread))?;
        }
        Ok(memory)
    }

    pub fn ptr(&self) -> *mut u32 {
        self.0 as *mut u32
    }

    /// New memory as a buffer, and a way to see whether it has been freed.
    pub fn buffer(device: &Device) -> Result<(DeviceBuffer<u32>, Weak<Self>)> {
        let memory = Self::new()?;
        let watch = Arc::downgrade(&memory);
        // SAFETY: the owner holds `N` elements, which nothing else accesses.
        Ok((
            unsafe { DeviceBuffer::from_raw(device, memory.ptr(), N, memory) }?,
            watch,
        ))
    }
}

impl Drop for RawMemory {
    fn drop(&mut self) {
        // SAFETY: the memory is ours.
        let _ = unsafe { sys::cudaFree(self.ptr().cast()) };
    }
}

/// Whether something is still alive once all work is done and collected.
pub fn survives<T>(device: &Device, watch: &Weak<T>) -> Result<bool> {
    device.synchronize()?;
    device.collect()?;
    Ok(watch.strong_count() > 0)
}

/// Foreign work that adds `weights` to `x`, as a model does whose weights the library knows nothing of.
pub fn add_weights(
    other: &Other,
    q: &mut Queue<'_>,
    x: &mut DeviceBuffer<u32>,
    weights: *const u32,
) -> Result<NodeId> {
    // SAFETY: the kernel touches `x` and the weights, and the rig keeps its module.
    unsafe { q.foreign((x,), |raw, (x,)| other.raw_mix(raw, x, weights, 1)) }
}

/// Foreign work that uploads `values`, which must outlive every launch.
pub fn upload_pageable(
    q: &mut Queue<'_>,
    x: &mut DeviceBuffer<u32>,
    values: &[u32; N],
) -> Result<NodeId> {
    let options = ForeignOptions::new().allow_pageable(true);
    // SAFETY: the copy writes only `x`.
    unsafe { q.foreign_with(options, (x,), |raw, (x,)| raw_copy(raw, x, values.as_ptr())) }
}

/// Foreign work that allocates `bytes`, and frees them or not. Gives its node and their address.
pub fn allocate(q: &mut Queue<'_>, bytes: usize, frees: bool) -> Result<(NodeId, *mut c_void)> {
    let mut address = ptr::null_mut();
    // SAFETY: the calls touch only their own allocation.
    let node = unsafe {
        q.foreign((), |raw, ()| {
            call!(cudaMallocAsync(&mut address, bytes, raw))?;
            call!(cudaMemsetAsync(address, 0, bytes, raw))?;
            if frees {
                call!(cudaFreeAsync(address, raw))?;
            }
            Ok(())
        })
    }?;
    Ok((node, address))
}
