//! [`Queue`], the recorded list and its edges, and foreign work.

mod capture_cursor;
mod checks;
mod compare;
mod foreign;
mod lend;
mod memory_ops;
mod queue;
mod recorder;
mod stream_capture;
mod transfer;

pub(crate) use capture_cursor::{CaptureCursor, CaptureReading};
pub use foreign::ForeignOptions;
pub use memory_ops::Strides;
pub(crate) use memory_ops::{with_copy, with_fill};
pub(crate) use queue::Destination;
pub use queue::Queue;
pub(crate) use recorder::{Recorder, RecorderMode};
pub(crate) use stream_capture::StreamCapture;
