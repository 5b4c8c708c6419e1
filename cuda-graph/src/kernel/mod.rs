//! Modules, kernels, their arguments and their launch shapes.

mod args;
mod builtin;
mod config;
mod function;
mod image;
mod module;

pub(crate) use args::sealed;
pub use args::{ArgList, Indirect, KernelArg, KernelArgs, Optional, indirect, optional};
pub(crate) use builtin::Builtin;
pub(crate) use config::Attributes;
pub use config::{Dim3, LaunchConfig};
pub(crate) use function::Function;
pub use function::Kernel;
pub use module::Module;
