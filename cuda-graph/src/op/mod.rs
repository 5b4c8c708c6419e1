//! One operation, and its two translations: onto a stream, and into the parameters of a node.
//!
//! An [`Op`] is an [`Action`], such as a launch or a copy, and a list of [`Arg`]s. `on_stream.rs` enqueues
//! one, and `as_node.rs` describes one to CUDA's graph calls. `launch.rs` has the short way for an ordinary
//! eager launch, which builds no `Op`.
//!
//! # Invariants
//!
//! - An operation's arguments name all of the library's memory that it uses. Ordering and keeping alive look
//!   at nothing else, apart from a host function's token.
//! - An operation is checked before it is translated, and a failed check has changed nothing.

mod action;
mod arg;
mod as_node;
mod by_address;
mod host;
mod kernel_args;
mod kernel_call;
mod launch;
mod on_stream;
mod operands;
pub(crate) mod sealed;
mod struct_arg;
mod watch;

pub(crate) use action::{Action, ConditionalKind, ForeignGraph, Op};
pub(crate) use arg::{Arg, ValueBytes, given, positions_of, regions};
pub(crate) use as_node::{NodeParams, set_attribute, set_attributes, with_params};
pub(crate) use by_address::{UndeclaredBuffers, may_hold_address, words_among};
pub(crate) use host::{HostCall, HostFn};
pub use kernel_args::{
    ArgList, Indirect, KernelArg, KernelArgs, Optional, PackedArgs, indirect, optional,
};
pub(crate) use kernel_call::NEAR_PATTERN;
pub(crate) use launch::launch_quickly;
pub(crate) use operands::for_tuples;
pub use operands::{Operand, Operands, Pointers, Slices};
pub use struct_arg::StructArg;
pub(crate) use watch::{InputWatch, WatchStep};
