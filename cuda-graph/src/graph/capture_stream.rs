//! Beginning a capture, on an owned stream or a borrowed one.

use super::{CaptureSession, Graph, GraphOptions};
use crate::device::{BorrowedStream, Stream};
use crate::error::{Error, Result};
use crate::queue::Queue;

pub(crate) trait Exclusive {
    /// The result must not reach users, who could swap a borrowed stream out and keep it past its owner.
    fn exclusive(&mut self) -> &mut Stream;
}

/// The methods that capture a [`Stream`] or a [`BorrowedStream`]. The prelude imports them.
///
/// A capture needs its stream to itself, so it takes `&mut`. You cannot capture a stream that
/// threads share, such as one from a `StreamPool`. Record instead, or capture on a new stream of
/// the same priority: the graph can be launched on any stream afterwards.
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
    /// Makes a graph of what `work` issues on this stream, without running it.
    ///
    /// The nodes keep the order in which they were issued. [`Graph::record`] orders them only where
    /// their data needs it; see [record and capture](crate#terms).
    ///
    /// # Errors
    /// The error that `work` returns. [`Capture`](crate::ErrorKind::Capture) if the capture could
    /// not begin or was broken, and [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if a
    /// scratch buffer outlives the closure.
    fn capture<T>(&mut self, work: impl FnOnce(&mut Queue<'_>) -> Result<T>) -> Result<Graph> {
        self.capture_with(GraphOptions::default(), |q| work(q).map(drop))
            .map(|(graph, _)| graph)
    }

    /// [Captures](Self::capture) a graph with options. It also returns the closure's value, and
    /// lets the closure use your own error type.
    fn capture_with<T, E: From<Error>>(
        &mut self,
        options: GraphOptions,
        work: impl FnOnce(&mut Queue<'_>) -> Result<T, E>,
    ) -> Result<(Graph, T), E> {
        let mut session = self.begin_capture_with(options)?;
        let value = work(&mut session.queue())?;
        session.recorder().check_nothing_escaped()?;
        Ok((session.end()?, value))
    }

    /// Begins a [capture](Self::capture) that lasts until the returned session is ended or dropped.
    #[doc(alias = "cudaStreamBeginCapture")]
    fn begin_capture(&mut self) -> Result<CaptureSession<'_>> {
        self.begin_capture_with(GraphOptions::default())
    }

    /// [Begins a capture](Self::begin_capture), with options.
    fn begin_capture_with(&mut self, options: GraphOptions) -> Result<CaptureSession<'_>> {
        self.exclusive().begin_session(options)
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
