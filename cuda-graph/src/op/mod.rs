//! One operation, and its two translations: onto a stream, and into node parameters.

mod action;
mod as_node;
mod call;
mod host;
mod launch;
mod on_stream;

pub(crate) use action::{Action, Branching, Foreign, Op, Rows};
pub(crate) use as_node::{add_node, set_attributes, with_params};
pub(crate) use call::NEAR_PATTERN;
pub(crate) use host::{HostCall, HostFn};
pub(crate) use launch::launch_plainly;
