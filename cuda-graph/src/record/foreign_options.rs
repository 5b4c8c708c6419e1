//! How foreign work is called, ordered and captured.

use std::sync::Arc;

use cuda_graph_sys as sys;
use smallvec::SmallVec;

use super::OwnStream;
use crate::device::{Device, PerDevice, Resource, Stream};
use crate::error::{Result, bail};
use crate::memory::Region;
use crate::op::Arg;
use crate::track::Access;

/// An address and a length in bytes for each operand.
pub(crate) type OperandSpans = SmallVec<[(usize, usize); 16]>;
/// The caller's closure, which takes a stream and those spans.
pub(crate) type ForeignCall<'a> =
    &'a mut dyn FnMut(sys::cudaStream_t, &[(usize, usize)]) -> Result<()>;

/// Options for [`Queue::foreign_with`](crate::Queue::foreign_with), which set how [foreign](crate#terms) work is ordered and
/// when it is captured again.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ForeignOptions {
    pub(super) key: Option<u64>,
    pub(crate) unordered: bool,
    pub(crate) may_be_empty: bool,
    forbids_capture: bool,
    pub(crate) allows_pageable: bool,
    pub(crate) own_stream: Option<OwnStream>,
    /// Another stream that the closure issues work on, and that safe code can reach.
    pub(crate) shared_stream: Option<usize>,
}

impl ForeignOptions {
    /// Returns the defaults: the work is ordered with all other foreign work, and a manager
    /// captures it again on every run.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets a [`GraphManager`](crate::GraphManager) skip the closure, and replay what it captured
    /// last time, while this key and the buffers are unchanged. Hash into it everything else that
    /// the work depends on: scalars, shapes, and which function it is.
    ///
    /// The manager finds the key even if the call was at another position in the last run. Scratch
    /// counts as unchanged only while it keeps its address, which a change earlier in the step may
    /// move.
    pub fn key(mut self, key: u64) -> Self {
        self.key = Some(key);
        self
    }

    /// Gives the closure this stream, for code that is bound to one: it has the stream in a handle,
    /// uses the [per-thread stream](Stream::per_thread), or keeps a workspace for each stream that it
    /// has seen. The work still takes its place in the step, on whichever stream that runs.
    ///
    /// `stream` must still exist at the call, and nothing but the closure may use it meanwhile. In a
    /// capture of another stream the work becomes a child graph, and so may not allocate.
    pub fn stream(mut self, stream: &Stream) -> Self {
        self.own_stream = Some(OwnStream::of(stream));
        self
    }

    /// With `false`, the call fails with [`Capture`](crate::ErrorKind::Capture) if the closure
    /// would have to be captured, and the closure is not called. An eager queue still calls it.
    ///
    /// This is for collective operations, such as NCCL's. If one rank captures a collective again
    /// and the others do not, they can all hang. So give the work a [key](Self::key), and pass
    /// `true` only in the steps in which every rank captures.
    pub fn may_capture(mut self, on: bool) -> Self {
        self.forbids_capture = !on;
        self
    }

    /// Orders the work only by its declared buffers, and not with all other foreign work. The work
    /// must then share no workspace or handle with other work.
    pub fn unordered(mut self, on: bool) -> Self {
        self.unordered = on;
        self
    }

    /// Allows the work to copy from or to pageable host memory, such as a `Vec` or a local array.
    /// That memory must then stay allocated for as long as the graph can be launched. By default
    /// such a copy is a [`Check`](crate::ErrorKind::Check) error when it is captured, because every
    /// launch uses the same address again.
    pub fn allow_pageable(mut self, on: bool) -> Self {
        self.allows_pageable = on;
        self
    }

    /// Allows the closure to issue no work while it is captured. By default that is a
    /// [`Capture`](crate::ErrorKind::Capture) error, because it usually means that the work went to
    /// another stream. It is never an error if every buffer that the closure writes is empty.
    pub fn may_be_empty(mut self, on: bool) -> Self {
        self.may_be_empty = on;
        self
    }

    pub(super) fn check_may_capture(&self) -> Result<()> {
        if self.forbids_capture {
            bail!(
                Capture,
                "the foreign work would have to be captured, which ForeignOptions::may_capture forbids. Its key or \
                 its buffers have changed, or the graph is new or was evicted"
            );
        }
        Ok(())
    }

    pub(super) fn check_not_empty(&self, added_nodes: bool) -> Result<()> {
        if !added_nodes && !self.may_be_empty {
            bail!(
                Capture,
                "the foreign closure captured nothing; it must issue its work on the stream that it \
                 is given. If it is bound to another stream, name that with ForeignOptions::stream. If it can have nothing to do, say so with ForeignOptions::may_be_empty"
            );
        }
        Ok(())
    }
}

/// A write of the token that all ordered foreign work on a device writes.
pub(crate) fn foreign_order(device: Device) -> Arg<'static> {
    static TOKENS: PerDevice<Arc<Resource>> = PerDevice::new();
    let token = TOKENS.get(device, |device| {
        let token = Resource::token(device);
        token.set_name("foreign order");
        token
    });
    Arg::Indirect(Region::whole(token), Access::Write)
}
