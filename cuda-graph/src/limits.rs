//! The sizes past which the library refuses, with
//! [`ErrorKind::LimitExceeded`](crate::ErrorKind::LimitExceeded). They may rise in later releases.

/// The most nodes in one graph, those of its children included.
pub const MAX_NODES: usize = 1_000_000;

/// The most levels of child graphs and conditional bodies inside one another.
pub const MAX_NESTING: usize = 32;

/// The most bytes in the arguments of one kernel launch.
pub const MAX_ARGUMENT_BYTES: usize = 32_764;

/// The most bytes in a module's compiled code, or in its source.
pub const MAX_MODULE_BYTES: usize = 1 << 30;

/// The most parallel branches in a capture that is [imported](crate::Graph::import).
pub const MAX_IMPORTED_BRANCHES: usize = 256;
