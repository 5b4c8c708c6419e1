//! A capture from its beginning to its end, which comes however the program leaves it.

use std::any::Any;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cuda_graph_sys as sys;

use super::unknown_nodes::add_unknown_nodes;
use super::{BuiltGraph, Graph, GraphOptions};
use crate::device::Stream;
use crate::error::Result;
use crate::kernel::l2_window_attribute;
use crate::queue::Queue;
use crate::record::{CaptureCursor, Recorder, RecorderMode, StreamCapture};
use crate::runtime::forked;

/// A capture in progress. CUDA turns the work that is issued on the stream into nodes, in the order
/// issued, and does not run it.
///
/// The stream is never left stuck. The capture ends at [`end`](Self::end), when the session is
/// dropped, or, if the session is leaked with `mem::forget`, at the stream's next use.
///
/// If other code calls `cudaDeviceSynchronize`, or `cudaMalloc` where the capture mode forbids it,
/// the capture fails, but still ends. The error gives the cause as far as this thread's
/// `cudaGetLastError` or the driver's log still tells it.
///
/// ```
/// # use cuda_graph::prelude::*;
/// # cuda_graph_sim::init();
/// # let mut stream = Stream::new(&Device::new(0)?)?;
/// let mut values = stream.zeroed::<u32>(2)?;
/// let mut session = stream.begin_capture()?;
/// session.queue().fill(&mut values, 3)?;
/// let graph = session.end()?;
/// assert_eq!(stream.download(&values)?, [0, 0]);
/// graph.instantiate()?.launch(&stream)?;
/// assert_eq!(stream.download(&values)?, [3, 3]);
/// # Ok::<(), cuda_graph::Error>(())
/// ```
#[must_use = "dropping the session discards the capture"]
pub struct CaptureSession<'a> {
    stream: &'a mut Stream,
    /// The stream for raw calls. As a pointer it also keeps the session on its thread, which is where
    /// CUDA ends a capture.
    raw: sys::cudaStream_t,
    began: Instant,
}

impl Stream {
    pub(super) fn begin_session(&mut self, options: GraphOptions) -> Result<CaptureSession<'_>> {
        let rules = options.rules;
        let mut recorder = Box::new(options.recorder(self.device())?);
        let line = self.ready()?;
        recorder.plan.stream_window = self.l2_window()?.map(l2_window_attribute);
        let mut capture = StreamCapture::begin(line, rules.mode)?;
        if self.is_open_to_safe_code() {
            capture.add_private_stream()?;
        }
        let raw = capture.private_stream().unwrap_or(capture.raw());
        let mut cursor = CaptureCursor::new(self.device(), capture, self.priority_level(), rules);
        if self.is_shared() {
            cursor.expect_raw_calls()?;
        }
        recorder.mode = RecorderMode::Capture(Box::new(cursor));
        self.keep_capture(recorder);
        Ok(CaptureSession {
            stream: self,
            raw,
            began: Instant::now(),
        })
    }
}

impl CaptureSession<'_> {
    /// Returns the queue whose operations are captured.
    pub fn queue(&mut self) -> Queue<'_> {
        self.recorder().queue()
    }

    /// Returns the raw stream. Work that other code issues on it is captured too, and is checked as
    /// [foreign work](Queue::foreign) with default options is. Each of the library's buffers that
    /// it points at counts as written by the graph.
    ///
    /// For a capture of [`Stream::per_thread`], the result is a private stream that is part of the
    /// same capture.
    ///
    /// The graph's launches keep their order with all other foreign work.
    pub fn as_raw(&self) -> sys::cudaStream_t {
        if !forked() {
            // If this fails, so does the capture, and its end says why.
            let _ = recorder_in(&mut self.stream.lock_capture())
                .with_cursor(|cursor, _| cursor.expect_raw_calls());
        }
        self.raw
    }

    /// Whether the capture can still succeed. If not, [`end`](Self::end) says why.
    #[doc(alias = "cudaStreamIsCapturing")]
    pub fn is_capturing(&self) -> bool {
        !forked()
            && recorder_in(&mut self.stream.lock_capture())
                .with_cursor(|cursor, _| cursor.position())
                .is_ok()
    }

    /// How long ago the capture began.
    pub fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    /// Joins any [forked](Queue::fork) branches, ends the capture, and returns its graph. The
    /// stream is usable again even if this fails.
    ///
    /// # Errors
    /// [`Capture`](crate::ErrorKind::Capture) if the capture was broken, for example by a call that
    /// CUDA forbids during one.
    #[doc(alias = "cudaStreamEndCapture")]
    pub fn end(mut self) -> Result<Graph> {
        let recorder = self.recorder();
        recorder.with_cursor(|cursor, _| cursor.join().and_then(|()| cursor.position()))?;
        let mut plan = recorder.finish()?;
        let RecorderMode::Capture(cursor) = mem::replace(&mut recorder.mode, RecorderMode::RECORD)
        else {
            unreachable!("a session's recorder captures");
        };
        let (raw, mut handles) = (cursor.capture.end()?, cursor.handles);
        // SAFETY: the graph is ours alone, and the handles were made in it.
        let summary =
            unsafe { add_unknown_nodes(raw.raw(), &mut plan, &mut handles, cursor.reading, None) }?;
        Ok(Graph {
            built: BuiltGraph::new(raw, summary, handles),
            plan: Arc::new(plan),
        })
    }

    pub(super) fn recorder(&mut self) -> &mut Recorder {
        recorder_in(self.stream.capture_state())
    }
}

fn recorder_in(state: &mut Option<Box<dyn Any + Send>>) -> &mut Recorder {
    let recorder = state.as_mut().and_then(|state| state.downcast_mut());
    recorder.expect("the stream keeps its session's recorder")
}

impl Drop for CaptureSession<'_> {
    fn drop(&mut self) {
        drop(self.stream.take_capture());
    }
}

debug_as!(CaptureSession<'_>, |this| stream: this.stream);
