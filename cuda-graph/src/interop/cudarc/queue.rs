//! cudarc's work as foreign work, or as an imported graph.

use std::sync::Arc;

use ::cudarc::driver::{CudaStream, DriverError};
use cuda_graph_sys as sys;
use smallvec::SmallVec;

use super::lend::Lend;
use super::{CudaSlices, CudarcOperands, CudarcStream, device_of, from_driver, stream};
use crate::error::{Error, Result};
use crate::graph::Graph;
use crate::interop::{ImportOptions, ImportReport};
use crate::node_id::NodeId;
use crate::op::{Pointers, regions};
use crate::queue::Queue;
use crate::record::ForeignOptions;

type AnyError = Box<dyn std::error::Error + Send + Sync>;

impl Queue<'_> {
    /// Runs unmodified cudarc code as [foreign work](Self::foreign), on an eager, capturing or
    /// recording queue. Needs the feature `cudarc`.
    ///
    /// The closure is given the stream that `on` [stands for](CudarcStream), and `buffers` as a tuple
    /// of `&CudaSlice<T>` and `&mut CudaSlice<T>`. Nothing is copied. Its error comes back as a CUDA
    /// error if it is a `DriverError`, and otherwise as [`Error::other`].
    ///
    /// If the context has made a stream, call its `disable_event_tracking` first. The stream must not be the
    /// default one. A closure that allocates can be eager or captured, but not recorded. In a capture,
    /// cudarc's stream stays captured until the session ends, and other work on it until then fails the capture.
    /// So does using it in a conditional's body. A recording has neither limit.
    ///
    /// # Which promises reach cudarc
    ///
    /// | cudarc's access | Kept alive | Ordered with the library's work |
    /// |---|---|---|
    /// | in the closure, to `buffers` | yes | yes, on every stream |
    /// | in the closure, to its own slices | by [`keep_alive`](Self::keep_alive) only | with other foreign work only |
    /// | outside the closure | no | only by sharing a [stream](crate::Stream::borrow_cudarc) |
    ///
    /// An error, a panic or a drop never leaves the stream stuck in a capture, and a replay calls
    /// nothing in cudarc. But cudarc's own destructors can break other work: a `CudaSlice` frees
    /// itself on its stream, even while that stream is being captured, and even when `keep_alive`
    /// is what drops the slice. If the slice is older than the capture, CUDA refuses that free, and
    /// the capture fails. [`DeviceBuffer::from_cudarc`](crate::DeviceBuffer::from_cudarc)
    /// avoids that.
    ///
    /// # Safety
    /// As for [`foreign`](Self::foreign); what must live as long as the graph includes each
    /// `CudaFunction`. The closure does not replace a lent slice. If `on` is a context, the closure
    /// keeps neither the lent stream nor a slice allocated on it. If `on` is a stream, no
    /// [`Stream`](crate::Stream) owns it, and no other thread uses it until the call, or the
    /// capture session that it is part of, has ended.
    ///
    /// ```no_run
    /// # use cuda_graph::prelude::*;
    /// let context = cudarc::driver::CudaContext::new(0)?;
    /// let theirs = context.per_thread_stream();
    /// let source = DeviceBuffer::from_cudarc(theirs.clone_htod(&[1u32, 2, 3])?)?;
    /// let stream = Stream::new(&source.device())?;
    /// let mut target = stream.alloc::<u32>(3)?;
    /// // SAFETY: the copy touches only the two buffers.
    /// let graph = Graph::record(&stream.device(), |q| unsafe {
    ///     q.cudarc(&theirs, (&source, &mut target), |theirs, (source, target)| {
    ///         Ok(theirs.memcpy_dtod(source, target)?)
    ///     })
    /// })?;
    /// graph.instantiate()?.launch(&stream)?;
    /// assert_eq!(stream.download(&target)?, [1, 2, 3]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub unsafe fn cudarc<B: CudarcOperands>(
        &mut self,
        on: &impl CudarcStream,
        buffers: B,
        work: impl FnOnce(&Arc<CudaStream>, CudaSlices<'_, B>) -> Result<(), AnyError>,
    ) -> Result<NodeId> {
        // SAFETY: the caller's promise.
        unsafe { self.cudarc_with(ForeignOptions::default(), on, buffers, work) }
    }

    /// Runs cudarc code as [`cudarc`](Self::cudarc) does, with options.
    ///
    /// # Safety
    /// As for [`cudarc`](Self::cudarc), and what the options say is true.
    pub unsafe fn cudarc_with<B: CudarcOperands>(
        &mut self,
        mut options: ForeignOptions,
        on: &impl CudarcStream,
        buffers: B,
        work: impl FnOnce(&Arc<CudaStream>, CudaSlices<'_, B>) -> Result<(), AnyError>,
    ) -> Result<NodeId> {
        let bytes = lengths(&buffers);
        let shared = self.operation(|destination| stream::check(destination.device(), on))?;
        options.shared_stream = shared.map(|raw| raw as usize);
        // SAFETY: the caller's promise. The pointers and the lengths are those of the same operands.
        unsafe {
            self.foreign_with(options, buffers, |ours, pointers| {
                run::<B>(on, ours, pointers, &bytes, work)
            })
        }
    }
}

impl Graph {
    /// [Imports](Self::import) cudarc code as a graph. The closure is given its stream and slices
    /// as by [`Queue::cudarc`], and may allocate. Needs the feature `cudarc`.
    ///
    /// # Safety
    /// As for both [`import`](Self::import) and [`Queue::cudarc`].
    ///
    /// ```no_run
    /// # use cuda_graph::{prelude::*, ImportOptions};
    /// let context = cudarc::driver::CudaContext::new(0)?;
    /// let theirs = context.per_thread_stream();
    /// let stream = Stream::new(&Device::new(0)?)?;
    /// let (source, mut target) = (stream.upload(&[1u32, 2, 3])?, stream.alloc::<u32>(3)?);
    /// // SAFETY: the copies touch only the two buffers and the temporary.
    /// let (graph, report) = unsafe {
    ///     Graph::import_cudarc(ImportOptions::new(), &theirs, (&source, &mut target), |theirs, (source, target)| {
    ///         let temporary = theirs.clone_dtod(source)?;
    ///         Ok(theirs.memcpy_dtod(&temporary, target)?)
    ///     })?
    /// };
    /// assert_eq!(report.temporaries, 1);
    /// graph.instantiate()?.launch(&stream)?;
    /// assert_eq!(stream.download(&target)?, [1, 2, 3]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub unsafe fn import_cudarc<B: CudarcOperands>(
        options: ImportOptions,
        on: &impl CudarcStream,
        buffers: B,
        mut work: impl FnMut(&Arc<CudaStream>, CudaSlices<'_, B>) -> Result<(), AnyError>,
    ) -> Result<(Self, ImportReport)> {
        let (device, bytes) = (device_of(on.parts().0)?, lengths(&buffers));
        stream::check(device, on)?;
        // SAFETY: the caller's promise. The pointers and the lengths are those of the same operands.
        unsafe {
            Self::import(&device, options, buffers, |ours, pointers| {
                run::<B>(on, ours, pointers, &bytes, &mut work)
            })
        }
    }
}

/// The bytes of each slice that the closure is lent.
fn lengths(buffers: &impl CudarcOperands) -> SmallVec<[usize; 16]> {
    buffers.with_args(|args| regions(args).map(|one| one.0.usable_len()).collect())
}

/// Calls the user's closure, so that its work falls into place on `ours`.
///
/// # Safety
/// As for [`Queue::cudarc`]. `ours` and `pointers` are what foreign work was given, for operands of these lengths.
unsafe fn run<B: CudarcOperands>(
    on: &impl CudarcStream,
    ours: sys::cudaStream_t,
    pointers: Pointers<B>,
    bytes: &[usize],
    work: impl FnOnce(&Arc<CudaStream>, CudaSlices<'_, B>) -> Result<(), AnyError>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        stream::run_on(on, ours, |stream| {
            let mut loans = B::ClosureArgs::lend(pointers, &mut bytes.iter().copied(), stream);
            let result = work(stream, B::ClosureArgs::lent(&mut loans)).map_err(unbox);
            // cudarc's destructors leave their errors in the context. One is taken even
            // after a failure, so that it does not fail an unrelated call later.
            result.and(stream.context().check_err().map_err(from_driver))
        })
    }
}

fn unbox(error: AnyError) -> Error {
    match error.downcast::<DriverError>() {
        Ok(driver) => from_driver(*driver),
        Err(error) => Error::other(error),
    }
}
