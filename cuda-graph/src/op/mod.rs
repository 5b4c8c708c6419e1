//! One operation, and its two translations: onto a stream, and into node parameters.

mod action;
mod arg;
mod as_node;
mod host;
mod kernel_args;
mod kernel_call;
mod launch;
mod on_stream;
mod operands;
pub(crate) mod sealed;

pub(crate) use action::{Action, ConditionalKind, CopyRows, ForeignGraph, Op};
pub(crate) use arg::{Arg, ValueBytes, regions};
pub(crate) use as_node::{add_node, set_attributes, with_params};
pub(crate) use host::{HostCall, HostFn};
pub use kernel_args::{ArgList, Indirect, KernelArg, KernelArgs, Optional, indirect, optional};
pub(crate) use kernel_call::NEAR_PATTERN;
pub(crate) use launch::launch_quickly;
pub(crate) use operands::for_tuples;
pub use operands::{Operand, Operands, Pointers, Slices};
