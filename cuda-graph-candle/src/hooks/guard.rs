//! Notices work that passes no hook.
//!
//! Such work would go straight onto the stream, ahead of the chunk that should come before it. So while a chunk
//! holds work, its stream is kept in a capture that should stay empty, and whatever lands there is found.

use std::ptr;

use cuda_graph::sys::{self, cudaStreamCaptureMode as Mode, cudaStreamCaptureStatus};
use cuda_graph::{Device, ExecOptions, Graph, Launch, Result, Stream};

use super::cuda;

/// A capture of a stream, on the thread that began it.
pub(super) struct Capture(sys::cudaStream_t);

impl Capture {
    /// Begins a guard. In its mode CUDA refuses a `cudaFree` that passes no hook, which could otherwise free memory
    /// that the chunk is yet to use.
    ///
    /// # Safety
    /// The stream is live until the capture has ended, and the caller holds a permit of the gate until then.
    pub(super) unsafe fn guard(stream: sys::cudaStream_t) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            cuda!(cudaStreamBeginCapture(
                stream,
                Mode::cudaStreamCaptureModeThreadLocal
            ))
        }?;
        Ok(Self(stream))
    }

    /// Captures what `work` puts on `stream`. It may make any call, even while this thread has a guard.
    ///
    /// # Safety
    /// As for [`guard`](Self::guard).
    pub(super) unsafe fn of<T>(
        stream: sys::cudaStream_t,
        work: impl FnOnce() -> T,
    ) -> Result<(Captured, T)> {
        let relaxed = Mode::cudaStreamCaptureModeRelaxed;
        let mut mode = relaxed;
        // SAFETY: the caller's promise, and `mode` is a valid place.
        unsafe {
            cuda!(cudaThreadExchangeStreamCaptureMode(&mut mode))?;
            let captured = cuda!(cudaStreamBeginCapture(stream, relaxed)).and_then(|()| {
                let value = work();
                Ok((Self(stream).end()?, value))
            });
            cuda!(cudaThreadExchangeStreamCaptureMode(&mut mode)).and(captured)
        }
    }

    /// Whether nothing has been captured, and nothing has broken the capture.
    pub(super) fn is_untouched(&self) -> bool {
        let mut status = cudaStreamCaptureStatus::cudaStreamCaptureStatusNone;
        let (mut last_nodes, mut edges, mut count) = (ptr::null(), ptr::null(), 0);
        let (no_id, no_graph) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the stream is live, and each output is a valid place or optional.
        let asked = unsafe {
            cuda!(compat::cudaStreamGetCaptureInfo(
                self.0,
                &mut status,
                no_id,
                no_graph,
                &mut last_nodes,
                &mut edges,
                &mut count
            ))
        };
        asked.is_ok()
            && status == cudaStreamCaptureStatus::cudaStreamCaptureStatusActive
            && count == 0
    }

    pub(super) fn end(self) -> Result<Captured> {
        let mut graph = ptr::null_mut();
        // SAFETY: the stream is live, and the output is a valid place.
        unsafe { cuda!(cudaStreamEndCapture(self.0, &mut graph)) }?;
        Ok(Captured(graph))
    }
}

/// The graph of a finished capture.
pub(super) struct Captured(sys::cudaGraph_t);

impl Captured {
    /// Its launches, if it has no other work.
    pub(super) fn launches(&self, device: &Device) -> Result<Option<Vec<Launch>>> {
        // SAFETY: the graph is ours. `forget_functions` drops the launches before a module is unloaded.
        unsafe { Graph::launches_of_raw(device, self.0) }
    }

    /// The size of each allocation that it makes.
    pub(super) fn allocations(&self) -> Result<Vec<usize>> {
        let (mut count, mut sizes) = (0, Vec::new());
        // SAFETY: the graph is ours, each output is a valid place, and zeros are valid for CUDA's structs.
        unsafe {
            cuda!(cudaGraphGetNodes(self.0, ptr::null_mut(), &mut count))?;
            let mut nodes = vec![ptr::null_mut(); count];
            if count > 0 {
                cuda!(cudaGraphGetNodes(self.0, nodes.as_mut_ptr(), &mut count))?;
            }
            for node in nodes {
                let (mut kind, mut parameters) = (std::mem::zeroed(), std::mem::zeroed());
                cuda!(cudaGraphNodeGetType(node, &mut kind))?;
                if kind == sys::cudaGraphNodeType::cudaGraphNodeTypeMemAlloc {
                    cuda!(cudaGraphMemAllocNodeGetParams(node, &mut parameters))?;
                    sizes.push(parameters.bytesize);
                }
            }
        }
        Ok(sizes)
    }

    /// Runs it once. The core refuses it if it copies pageable memory, which its owner may have reused by now.
    pub(super) fn launch(self, stream: &Stream) -> Result<()> {
        // SAFETY: the graph is ours, and is launched where the code that was captured meant its work to go.
        let graph = unsafe { Graph::from_raw(&stream.device(), self.0, ()) }?;
        std::mem::forget(self);
        let options = ExecOptions::new().caller_frees(true);
        graph.instantiate_with(options)?.launch(stream)
    }
}

impl Drop for Captured {
    fn drop(&mut self) {
        // SAFETY: the graph is ours.
        let _ = unsafe { cuda!(cudaGraphDestroy(self.0)) };
    }
}
