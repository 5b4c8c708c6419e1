//! [`Queue`], the recorded list and its edges, and foreign work.

mod capturing;
mod emit;
mod follow;
mod foreign;
mod handle;
mod lend;
mod live;
mod memory_ops;
mod placement;
mod plan;
mod planner;
mod recorder;
mod transfer;

pub(crate) use capturing::Capturing;
pub(crate) use emit::{Handles, Probe, emit};
pub(crate) use follow::Change;
pub use foreign::ForeignOptions;
pub use handle::Queue;
pub(crate) use handle::Sink;
pub(crate) use live::{CaptureReading, Live};
pub use memory_ops::Strides;
pub(crate) use memory_ops::{with_copy, with_fill};
pub(crate) use plan::{Listeners, Node, Plan, Work};
pub(crate) use recorder::Recorder;
