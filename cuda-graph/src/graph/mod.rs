//! Graphs and execs: making, running, changing and looking at them.

mod builder;
mod capture;
mod capture_stream;
mod child;
mod conditional;
mod disable;
mod dot;
mod exec;
mod handle;
mod inspect;
mod instance;
mod lingering;
mod order;
mod patch;
mod profile;
mod raw;
mod rebind;
mod samples;
mod setters;
mod stats;
mod timer;
mod update;

pub use builder::{GraphBuilder, GraphOptions};
pub use capture::{CaptureMode, CaptureSession};
pub use capture_stream::CaptureStream;
pub use conditional::{Condition, ConditionHandle};
pub use exec::GraphExec;
pub use handle::Graph;
pub use inspect::{NodeInfo, NodeKind, Topology};
pub use instance::ExecOptions;
pub use profile::{NodeTime, Profile};
pub(crate) use samples::Samples;
pub use samples::{Timings, Trend};
pub use stats::{ExecStats, GraphMemory};
pub use update::Outcome;
