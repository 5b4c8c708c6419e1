//! [`CaptureStream`].

use super::{CaptureSession, Graph, GraphOptions};
use crate::device::{BorrowedStream, Stream};
use crate::error::{Error, Result};
use crate::queue::Queue;

pub(crate) trait Exclusive {
    /// It must not reach users, who could swap a borrowed stream out and keep it past its owner.
    fn exclusive(&mut self) -> &mut Stream;
}

/// A [`Stream`] or a [`BorrowedStream`], either of which can be captured.
///
/// ```
/// # use cuda_graph::prelude::*;
/// # cuda_graph_sim::init();
/// let mut stream = Stream::per_thread(&Device::new(0)?)?;
/// let mut values = stream.alloc::<u32>(2)?;
/// stream.capture(|q| q.fill(&mut values, 3))?.instantiate()?.launch(&stream)?;
/// assert_eq!(stream.download(&values)?, [3, 3]);
/// # Ok::<(), cuda_graph::Error>(())
/// ```
#[expect(private_bounds, reason = "it is sealed")]
pub trait CaptureStream: AsRef<Stream> + Exclusive {
    /// See [`Stream::capture`].
    fn capture<T>(&mut self, work: impl FnOnce(&mut Queue<'_>) -> Result<T>) -> Result<Graph> {
        self.exclusive().capture(work)
    }

    /// See [`Stream::capture_with`].
    fn capture_with<T, E: From<Error>>(
        &mut self,
        options: GraphOptions,
        work: impl FnOnce(&mut Queue<'_>) -> Result<T, E>,
    ) -> Result<(Graph, T), E> {
        self.exclusive().capture_with(options, work)
    }

    /// See [`Stream::begin_capture`].
    fn begin_capture(&mut self) -> Result<CaptureSession<'_>> {
        self.exclusive().begin_capture()
    }

    /// See [`Stream::begin_capture_with`].
    fn begin_capture_with(&mut self, options: GraphOptions) -> Result<CaptureSession<'_>> {
        self.exclusive().begin_capture_with(options)
    }
}

impl CaptureStream for Stream {}
impl CaptureStream for BorrowedStream<'_> {}

impl Exclusive for Stream {
    fn exclusive(&mut self) -> &mut Stream {
        self
    }
}

impl Exclusive for BorrowedStream<'_> {
    fn exclusive(&mut self) -> &mut Stream {
        &mut self.0
    }
}
