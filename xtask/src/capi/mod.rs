//! The C library: installing it, and testing it as C, CUDA C++ and Python programs use it.

mod check;
mod install;
mod manual;
mod package;
mod programs;

pub use check::{bundle, test};
pub use install::run as install;
pub use package::test as test_package;
