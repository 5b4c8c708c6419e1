//! A stream in capture mode, which leaves it on drop.

use std::ptr;
use std::sync::Arc;

use cuda_graph_sys::{
    self as sys, CUgraph_st, CUstream_st, cudaGraphEdgeData, cudaStreamCaptureStatus as Status,
};

use super::CaptureMode;
use super::causes::broken;
use crate::device::Timeline;
use crate::error::{Error, ErrorKind, Result, bail};
use crate::raw::RawNode;
use crate::runtime::{
    Owned, RawHandle, cuda, first_or_null, forked, new_stream, order_streams, retry_once, unlinking,
};

pub(crate) struct StreamCapture {
    line: Arc<Timeline>,
    /// CUDA's number for the capture, if the stream is borrowed. Other code can then end our capture
    /// and begin its own, whose graph we must leave alone.
    id: Option<u64>,
    /// A second stream in the capture, kept at the same position; see [`Self::add_private_stream`].
    private: Option<Owned<CUstream_st>>,
    /// Where both streams were last put, if there are two. One that is still there has no new work.
    moved_to: Vec<RawNode>,
    ended: bool,
}

/// The graph being captured, and the nodes that the next one will follow.
pub(crate) struct CapturePosition {
    pub(super) graph: RawHandle<CUgraph_st>,
    pub(super) deps: Vec<RawNode>,
    /// Empty, or one for each of `deps`.
    pub(super) data: Vec<cudaGraphEdgeData>,
}

/// What CUDA says of one stream.
struct StreamState {
    status: Status,
    id: u64,
    /// Where the stream stands, if it is in a capture that can still succeed.
    position: Option<CapturePosition>,
}

impl CapturePosition {
    pub(super) fn extend(&mut self, nodes: impl IntoIterator<Item = RawNode>) {
        for node in nodes {
            if !self.deps.contains(&node) {
                self.deps.push(node);
            }
        }
        if !self.data.is_empty() {
            self.data
                .resize(self.deps.len(), cudaGraphEdgeData::default());
        }
    }
}

impl StreamCapture {
    /// The caller keeps the stream live, and to itself, until this is ended or dropped.
    pub(crate) fn begin(line: &Arc<Timeline>, mode: CaptureMode) -> Result<Self> {
        refuse_stream_0(line.raw())?;
        line.device().run(|| {
            line.fence()?;
            // SAFETY: the stream is live.
            unsafe { cuda!(cudaStreamBeginCapture(line.raw(), mode.raw())) }
                .inspect_err(|_| line.reopen())
        })?;
        let mut this = Self {
            line: line.clone(),
            id: None,
            private: None,
            moved_to: Vec::new(),
            ended: false,
        };
        if line.is_borrowed() {
            this.id = Some(this.state_of(this.raw())?.id);
        }
        Ok(this)
    }

    /// For a stream that any crate's safe code can reach. Raw calls that the program means to capture
    /// get a stream that nobody else knows, so whatever else turns up on the public one is a stray.
    pub(crate) fn add_private_stream(&mut self) -> Result<()> {
        let private = self.line.device().run_relaxed(|| {
            let private = new_stream(sys::cudaStreamNonBlocking)?;
            // SAFETY: both streams are live.
            unsafe { order_streams(self.raw(), private.raw()) }.map(|()| private)
        })?;
        self.private = Some(private);
        Ok(())
    }

    pub(crate) fn private_stream(&self) -> Option<sys::cudaStream_t> {
        self.private.as_ref().map(Owned::raw)
    }

    pub(crate) fn raw(&self) -> sys::cudaStream_t {
        self.line.raw()
    }

    /// Where the next node goes. Fails, with the cause, if other code has broken the capture.
    pub(super) fn position(&self) -> Result<CapturePosition> {
        let state = self.state_of(self.raw())?;
        if self.was_replaced(&state) {
            return Err(not_capturing(Status::cudaStreamCaptureStatusNone));
        }
        let mut position = state.position.ok_or_else(|| not_capturing(state.status))?;
        if let Some(private) = self.private_stream()
            && let Some(private) = self.state_of(private)?.position
            && !self.is_unmoved(&private)
        {
            if self.is_unmoved(&position) {
                return Ok(private);
            }
            position.extend(private.deps);
        }
        Ok(position)
    }

    fn is_unmoved(&self, position: &CapturePosition) -> bool {
        let is_old = |node| self.moved_to.contains(node);
        position.deps.iter().all(is_old)
    }

    /// The nodes that `stream` is past, if it is in the same capture as `position`.
    pub(super) fn last_nodes_on(
        &self,
        stream: sys::cudaStream_t,
        position: &CapturePosition,
    ) -> Result<Vec<RawNode>> {
        let theirs = self.state_of(stream)?.position;
        let shared = theirs.filter(|theirs| theirs.graph == position.graph);
        Ok(shared.map(|theirs| theirs.deps).unwrap_or_default())
    }

    /// Whether other code has ended the capture, and so holds its graph.
    pub(super) fn was_taken(&self) -> bool {
        // A capture that the other code began next may be broken, and then has no id to tell it from
        // ours. The private stream was only ever in ours.
        let stream = self.private_stream().unwrap_or(self.raw());
        !forked()
            && self.state_of(stream).is_ok_and(|state| {
                state.status == Status::cudaStreamCaptureStatusNone || self.was_replaced(&state)
            })
    }

    fn was_replaced(&self, state: &StreamState) -> bool {
        state.position.is_some() && self.id.is_some_and(|id| id != state.id)
    }

    fn state_of(&self, stream: sys::cudaStream_t) -> Result<StreamState> {
        let (mut status, mut id) = (Status::cudaStreamCaptureStatusNone, 0);
        let (mut graph, mut deps, mut data, mut count) =
            (ptr::null_mut(), ptr::null(), ptr::null(), 0);
        // SAFETY: the stream is live and the outputs are valid places. CUDA's arrays hold `count`
        // entries until the next call on the stream.
        self.line.device().run(|| unsafe {
            cuda!(compat::cudaStreamGetCaptureInfo(
                stream,
                &mut status,
                &mut id,
                &mut graph,
                &mut deps,
                &mut data,
                &mut count
            ))?;
            let position =
                (status == Status::cudaStreamCaptureStatusActive).then(|| CapturePosition {
                    graph: RawHandle(graph),
                    deps: copied(deps.cast(), count),
                    data: copied(data, count),
                });
            Ok(StreamState {
                status,
                id,
                position,
            })
        })
    }

    pub(super) fn move_to(&mut self, deps: &[RawNode], data: &[cudaGraphEdgeData]) -> Result<()> {
        if self.private.is_some() {
            deps.clone_into(&mut self.moved_to);
        }
        let (first, data) = (first_or_null(deps).cast_mut().cast(), first_or_null(data));
        let flags =
            sys::cudaStreamUpdateCaptureDependenciesFlags::cudaStreamSetCaptureDependencies.0 as _;
        for stream in [self.raw()].into_iter().chain(self.private_stream()) {
            // SAFETY: the stream is live, and CUDA only reads the arrays.
            self.line.device().run(|| unsafe {
                cuda!(compat::cudaStreamUpdateCaptureDependencies(
                    stream,
                    first,
                    data,
                    deps.len(),
                    flags
                ))
            })?;
        }
        Ok(())
    }

    /// Whether the capture can still succeed. Unlike [`check`](Self::check), this leaves the cause for later.
    pub(super) fn is_intact(&self) -> bool {
        (self.state_of(self.raw())).is_ok_and(|state| state.position.is_some())
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.position().map(drop)
    }

    pub(crate) fn end(mut self) -> Result<Owned<CUgraph_st>> {
        self.check()?;
        let graph = self.line.device().run(|| {
            if let Some(private) = self.private_stream() {
                // SAFETY: both streams are live.
                unsafe { order_streams(private, self.raw()) }?;
            }
            self.end_capture()
        })?;
        self.ended = true;
        Ok(graph)
    }

    fn end_capture(&self) -> Result<Owned<CUgraph_st>> {
        // Ending a broken capture destroys its graph.
        // SAFETY: the stream is live, and the output takes a new graph.
        unsafe {
            Owned::create(|graph| unlinking(|| cuda!(cudaStreamEndCapture(self.raw(), graph))))
        }
    }
}

impl Drop for StreamCapture {
    fn drop(&mut self) {
        if forked() {
            return;
        }
        if !self.ended && (self.id.is_none() || !self.was_taken()) {
            // Ending a broken capture fails, but ends it; the second try then finds nothing to end.
            let _ = retry_once(|| {
                self.line
                    .device()
                    .run_even_if_lost(|| self.end_capture().map(drop))
            });
        }
        self.line.reopen();
    }
}

pub(super) fn refuse_stream_0(stream: sys::cudaStream_t) -> Result<()> {
    if stream.is_null() || stream == sys::cudaStreamLegacy {
        bail!(
            Capture,
            "CUDA cannot capture stream 0, the legacy default stream. Give the work another stream, or compile it \
             with `--default-stream per-thread` and use cudaStreamPerThread"
        );
    }
    Ok(())
}

/// # Safety
/// `first` is null, or points to `count` values.
unsafe fn copied<T: Copy>(first: *const T, count: usize) -> Vec<T> {
    if first.is_null() {
        Vec::new()
    } else {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(first, count) }.to_vec()
    }
}

fn not_capturing(status: Status) -> Error {
    if status == Status::cudaStreamCaptureStatusNone {
        return Error::new(ErrorKind::Capture, "other code ended the capture");
    }
    broken()
}
