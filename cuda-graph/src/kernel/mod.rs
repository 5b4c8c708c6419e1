//! Modules, kernels and launch shapes.
//!
//! A [`Kernel`] learns the sizes of its parameters and its limits when it is loaded, so a launch is checked
//! with no CUDA call. The library's own small kernels are in `builtin.rs`.
//!
//! # Invariants
//!
//! - A kernel keeps its module loaded, and a module is unloaded only after all work issued before its drop.
//! - `KernelInfo::accepts_quickly` accepts no launch that the full check would refuse.

mod builtin;
mod captured;
mod check;
#[cfg(feature = "nvrtc")]
mod compile;
mod config;
mod global;
mod image;
mod kernel;
mod module;
mod number;
mod occupancy;

pub(crate) use builtin::Builtin;
pub(crate) use captured::{CapturedLaunch, RawAttribute, as_attribute, l2_window_attribute};
#[cfg(feature = "nvrtc")]
pub use compile::CompileOptions;
pub(crate) use config::Attributes;
pub use config::{Dim3, LaunchConfig};
pub use kernel::Kernel;
pub(crate) use kernel::KernelInfo;
pub use module::Module;
pub(crate) use number::Number;
pub use occupancy::{KernelResources, Occupancy, OccupancyLimit};
