//! Graphs and execs: making, running, changing and looking at them.

mod audit;
mod builder;
mod capture;
mod capture_stream;
mod child;
mod conditional;
mod dot;
mod dropped_exec;
mod graph;
mod inspect;
mod memory;
mod raw;
mod unknown_nodes;

pub use builder::{GraphBuilder, GraphOptions};
pub use capture::{CaptureMode, CaptureSession};
pub use capture_stream::CaptureStream;
pub use conditional::{Condition, ConditionHandle};
pub(crate) use dropped_exec::RawExec;
pub(crate) use graph::BuiltGraph;
pub use graph::Graph;
pub(crate) use inspect::title;
pub use inspect::{NodeInfo, NodeKind, Topology};
pub use memory::GraphMemory;
