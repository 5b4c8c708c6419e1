//! [`Graph`]: making one by recording or capturing, and looking at it.
//!
//! A graph is a plan together with a [`BuiltGraph`], which is CUDA's copy of that plan. Children and
//! conditionals are here too, because they put one graph inside another. On an eager queue those two
//! instantiate a graph and launch it, which is the only call from this folder into `exec/`.
//!
//! # Invariants
//!
//! - A graph never changes, so its clones, parents and execs share its plan.
//! - `BuiltGraph::handles` has one handle for each node of the plan, in the same order. Nodes that other code
//!   made are appended to both.
//! - CUDA's graphs are not thread-safe, so every call on one is made under that graph's lock.

mod builder;
mod capture;
mod capture_stream;
mod child;
mod conditional;
mod conditional_node;
mod dot;
mod dropped_exec;
mod graph;
mod inspect;
mod memory;
mod unknown_nodes;

pub use builder::{GraphBuilder, GraphOptions};
pub use capture::CaptureSession;
pub use capture_stream::CaptureStream;
pub use conditional::{Condition, ConditionHandle};
pub(crate) use dropped_exec::RawExec;
pub(crate) use graph::BuiltGraph;
pub use graph::Graph;
pub(crate) use inspect::title;
pub use inspect::{NodeInfo, NodeKind, Topology};
pub use memory::GraphMemory;
pub(crate) use unknown_nodes::add_unknown_nodes;
