//! Streams and events.

use std::ptr;

use anyhow::Result;
use cuda_graph_sys::*;

use super::{Call, Graph, Owned};

pub(super) const THREAD_LOCAL: cudaStreamCaptureMode =
    cudaStreamCaptureMode::cudaStreamCaptureModeThreadLocal;

pub struct Event(Owned<CUevent_st>);

impl Event {
    pub fn new() -> Result<Self> {
        // SAFETY: the event is destroyed once.
        unsafe {
            create!(
                cudaEventDestroy,
                cudaEventCreateWithFlags,
                cudaEventDisableTiming
            )
        }
        .map(Self)
    }
}

pub struct Stream(pub(super) Owned<CUstream_st>);

impl Stream {
    pub fn new() -> Result<Self> {
        // SAFETY: the stream is destroyed once.
        unsafe {
            create!(
                cudaStreamDestroy,
                cudaStreamCreateWithFlags,
                cudaStreamNonBlocking
            )
        }
        .map(Self)
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { call!(cudaStreamSynchronize, self.0.raw) }
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both are live.
        unsafe { call!(cudaEventRecord, event.0.raw, self.0.raw) }
    }

    pub fn wait(&self, event: &Event) -> Result<()> {
        // SAFETY: both are live.
        unsafe { call!(cudaStreamWaitEvent, self.0.raw, event.0.raw, 0) }
    }

    /// Launches a kernel `count` times.
    ///
    /// # Safety
    ///
    /// The kernel and the memory that it is given live until it is done.
    pub unsafe fn launch(&self, mut call: Call, count: usize) -> Result<()> {
        let mut args = call.pointers();
        for _ in 0..count {
            // SAFETY: the caller upholds the contract, and `args` points into `call`.
            unsafe {
                call!(
                    cudaLaunchKernel,
                    call.kernel,
                    call.grid,
                    call.block,
                    args.as_mut_ptr(),
                    0,
                    self.0.raw
                )
            }?;
        }
        Ok(())
    }

    /// # Safety
    ///
    /// Both pointers are to `len` elements, of the kinds given, that live until the copy is done.
    pub unsafe fn copy<T>(
        &self,
        to: *mut T,
        from: *const T,
        len: usize,
        kind: cudaMemcpyKind,
    ) -> Result<()> {
        let bytes = len * size_of::<T>();
        // SAFETY: the caller upholds the contract.
        unsafe {
            call!(
                cudaMemcpyAsync,
                to.cast(),
                from.cast(),
                bytes,
                kind,
                self.0.raw
            )
        }
    }

    /// Allocates from the default pool, lends the memory to `work`, and frees it in stream order.
    pub fn with_block(&self, len: usize, work: impl FnOnce(*mut f32) -> Result<()>) -> Result<()> {
        let mut block = ptr::null_mut();
        // SAFETY: `block` is valid for writes.
        unsafe {
            call!(
                cudaMallocAsync,
                &mut block,
                len * size_of::<f32>(),
                self.0.raw
            )
        }?;
        let outcome = work(block.cast());
        // SAFETY: it is freed once.
        outcome.and(unsafe { call!(cudaFreeAsync, block, self.0.raw) })
    }

    pub fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        // SAFETY: the stream is live.
        unsafe { call!(cudaStreamBeginCapture, self.0.raw, THREAD_LOCAL) }?;
        let issued = work();
        let end = |graph| {
            // SAFETY: the stream is live, and `create!` passes a pointer that is valid for writes.
            unsafe { cudaStreamEndCapture(self.0.raw, graph) }
        };
        // SAFETY: the graph is destroyed once.
        issued.and(unsafe { create!(cudaGraphDestroy, end) }.map(Graph))
    }
}
