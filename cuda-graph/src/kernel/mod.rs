//! Modules, kernels, their arguments and their launch shapes.

mod builtin;
mod config;
mod image;
mod kernel;
mod module;

pub(crate) use builtin::Builtin;
pub(crate) use config::Attributes;
pub use config::{Dim3, LaunchConfig};
pub use kernel::Kernel;
pub(crate) use kernel::KernelInfo;
pub use module::Module;
