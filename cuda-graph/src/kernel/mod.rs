//! Modules, kernels and launch shapes.
//!
//! A [`Kernel`] learns the sizes of its parameters and its limits when it is loaded, so a launch is checked
//! with no CUDA call. From its module's image (`contents.rs`) it also learns which parameters are floats or outputs, and which
//! variables it uses. Each launch has those variables as its last arguments. The library's own small kernels are in `builtin.rs`.
//!
//! # Invariants
//!
//! - A kernel keeps its module loaded, and a module is unloaded only after all work issued before its drop.
//! - `KernelInfo::accepts_quickly` accepts no launch that the full check would refuse.

mod builtin;
mod check;
#[cfg(feature = "nvrtc")]
mod compile;
mod config;
mod contents;
mod driver_function;
mod global;
mod image;
mod kernel;
mod module;
mod name;
mod occupancy;
mod parameter;
mod ptx;
mod ptx_syntax;
mod raw_attribute;

pub(crate) use builtin::Builtin;
#[cfg(feature = "nvrtc")]
pub use compile::CompileOptions;
pub(crate) use config::Attributes;
pub use config::{Dim3, LaunchConfig};
pub(crate) use driver_function::DriverFunction;
pub use kernel::Kernel;
pub(crate) use kernel::KernelInfo;
pub use module::Module;
pub(crate) use name::readable_name;
pub use occupancy::{KernelResources, Occupancy, OccupancyLimit};
pub(crate) use parameter::{ArgKind, KindSet};
pub(crate) use raw_attribute::{RawAttribute, as_attribute, has_priority, l2_window_attribute};
