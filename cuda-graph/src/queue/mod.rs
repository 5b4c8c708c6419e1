//! [`Queue`], whose public methods each build one operation.
//!
//! The operation goes to a [`Destination`]: a stream, which runs it now, or a recorder, which makes it a node.
//!
//! # Invariant
//!
//! A refused operation changes nothing. `Queue::operation` clears its `after` and `label`, and is the only way to
//! a recorder, apart from the short way for a launch that matches the last recording, which cannot fail.

mod foreign;
mod memory_ops;
mod queue;
mod transfer;

pub(crate) use foreign::issue_foreign;
pub use memory_ops::Strides;
pub(crate) use memory_ops::{FillElement, with_copy, with_fill};
pub(crate) use queue::Destination;
pub use queue::Queue;
