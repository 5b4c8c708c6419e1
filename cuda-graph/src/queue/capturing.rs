//! A stream in capture mode, which leaves it on drop.

use std::ptr;
use std::sync::Arc;

use cuda_graph_sys::{
    self as sys, CUgraph_st, cudaGraphEdgeData, cudaStreamCaptureStatus as Status,
};

use crate::device::Timeline;
use crate::error::{Error, ErrorKind, Result};
use crate::op::RawNode;
use crate::runtime::{Handle, Owned, cuda, forked, pending_error, retry_release, unlinking};

pub(crate) struct Capturing {
    line: Arc<Timeline>,
    ended: bool,
}

/// The graph being captured, and the nodes that the next one will follow.
pub(super) struct Position {
    pub(super) graph: Handle<CUgraph_st>,
    pub(super) deps: Vec<RawNode>,
    /// Empty, or one for each of `deps`.
    pub(super) data: Vec<cudaGraphEdgeData>,
}

impl Position {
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

impl Capturing {
    /// The caller keeps the stream live, and to itself, until this is ended or dropped.
    pub(crate) fn begin(line: &Arc<Timeline>, mode: sys::cudaStreamCaptureMode) -> Result<Self> {
        line.device().run(|| {
            line.fence()?;
            // SAFETY: the stream is live.
            unsafe { cuda!(cudaStreamBeginCapture(line.raw(), mode)) }
                .inspect_err(|_| line.reopen())
        })?;
        Ok(Self {
            line: line.clone(),
            ended: false,
        })
    }

    pub(crate) fn raw(&self) -> sys::cudaStream_t {
        self.line.raw()
    }

    /// Lets other code issue work. A launch of a bad shape breaks the capture in CUDA 13, but 12 only
    /// leaves it out, and the graph must not quietly lack a kernel.
    pub(super) fn lend(&self, work: impl FnOnce(sys::cudaStream_t) -> Result<()>) -> Result<()> {
        let refusal = || {
            // SAFETY: takes no arguments.
            let pending = unsafe { sys::cudaPeekAtLastError() };
            (pending == sys::cudaError_t::cudaErrorInvalidConfiguration).then(pending_error)?
        };
        if let Some(earlier) = refusal() {
            log::warn!("an error that nobody had taken was cleared before a capture: {earlier}");
        }
        work(self.raw())?;
        match refusal() {
            Some(cause) => Err(cause
                .with_kind(ErrorKind::Capture)
                .context("a launch was left out of the capture")),
            None => Ok(()),
        }
    }

    /// Fails, with the cause, if other code has broken the capture.
    pub(super) fn position(&self) -> Result<Position> {
        let (mut status, mut graph, mut count) =
            (Status::cudaStreamCaptureStatusNone, ptr::null_mut(), 0);
        let (mut deps, mut data) = (ptr::null(), ptr::null());
        // SAFETY: the stream is live and the outputs are valid places. CUDA's arrays hold `count`
        // entries until the next call on the stream.
        self.line.device().run(|| unsafe {
            cuda!(compat::cudaStreamGetCaptureInfo(
                self.raw(),
                &mut status,
                ptr::null_mut(),
                &mut graph,
                &mut deps,
                &mut data,
                &mut count
            ))?;
            if status != Status::cudaStreamCaptureStatusActive {
                return Err(broken(status));
            }
            Ok(Position {
                graph: Handle(graph),
                deps: copied(deps.cast(), count),
                data: copied(data, count),
            })
        })
    }

    pub(super) fn move_to(&self, deps: &[RawNode], data: &[cudaGraphEdgeData]) -> Result<()> {
        let first = if deps.is_empty() {
            ptr::null_mut()
        } else {
            deps.as_ptr().cast_mut().cast()
        };
        let data = if data.is_empty() {
            ptr::null()
        } else {
            data.as_ptr()
        };
        let flags =
            sys::cudaStreamUpdateCaptureDependenciesFlags::cudaStreamSetCaptureDependencies.0 as _;
        // SAFETY: the stream is live, and CUDA only reads the arrays.
        self.line.device().run(|| unsafe {
            cuda!(compat::cudaStreamUpdateCaptureDependencies(
                self.raw(),
                first,
                data,
                deps.len(),
                flags
            ))
        })
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.position().map(drop)
    }

    pub(crate) fn end(mut self) -> Result<Owned<CUgraph_st>> {
        self.check()?;
        let graph = self.line.device().run(|| self.end_capture())?;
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

impl Drop for Capturing {
    fn drop(&mut self) {
        if forked() {
            return;
        }
        if !self.ended {
            // Ending a broken capture fails, but ends it; the second try then finds nothing to end.
            let _ = retry_release(|| {
                self.line
                    .device()
                    .run_even_if_lost(|| self.end_capture().map(drop))
            });
        }
        self.line.reopen();
    }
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

fn broken(status: Status) -> Error {
    if status == Status::cudaStreamCaptureStatusNone {
        return Error::new(ErrorKind::Capture, "other code ended the capture");
    }
    match pending_error() {
        Some(cause) => cause
            .with_kind(ErrorKind::Capture)
            .context("the capture was broken"),
        None => Error::new(
            ErrorKind::Capture,
            "the capture was broken by a call whose error was already taken, or that another thread made; \
             cudaDeviceSynchronize breaks any capture, and in global mode so does cudaMalloc",
        ),
    }
}
