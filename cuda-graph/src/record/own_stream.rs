//! The stream that other code is bound to, which its caller has named.

use std::sync::Arc;

use super::stream_capture::refuse_stream_0;
use crate::device::{Device, Stream, Timeline};
use crate::error::{Result, bail};

/// A stream that options refer to, and do not keep alive.
#[derive(Clone)]
pub(crate) struct OwnStream(Arc<Timeline>);

impl OwnStream {
    pub(crate) fn of(stream: &Stream) -> Self {
        Self(stream.timeline().clone())
    }

    pub(super) fn is(&self, raw: cuda_graph_sys::cudaStream_t) -> bool {
        self.0.raw() == raw
    }

    /// The stream's timeline, once it is certain that work for `device` can be issued or captured there.
    pub(crate) fn ready(&self, device: Device) -> Result<&Arc<Timeline>> {
        device.expect(self.0.device(), "stream")?;
        refuse_stream_0(self.0.raw())?;
        if !self.0.is_open() {
            bail!(
                InvalidArgument,
                "the stream that the work is bound to no longer exists, or is being captured for other work"
            );
        }
        Ok(&self.0)
    }
}

debug_as!(OwnStream, |this| id: this.0.id());
