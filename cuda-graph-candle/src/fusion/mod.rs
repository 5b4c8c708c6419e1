//! A small compiler, which replaces candle's generic kernels with ones for a program's exact sizes, and fuses those.
//!
//! | File | Job |
//! |---|---|
//! | `terms` | expressions for one element |
//! | `lift/` | a launch as a term; `program/kernels.rs` lists the kernels that it knows |
//! | `group` | fuses operations |
//! | `row_store` | gives the threads of a reduction their rows |
//! | `print`, `products` | CUDA C++ |
//! | `nodes`, `plan` | run those passes over a program |
//! | `compiler` | NVRTC, in the background |
//! | `trial` | tries each kernel before it is used |
//! | `report` | says what was done |
//! | `single` | replaces one launch at a time, for `Traced` |
//!
//! The passes work on plain data, with no CUDA call. Every rounding and every order of addition stays candle's, so the
//! bits stay the same. Whatever cannot be lifted, compiled or verified stays as it is.

mod compiler;
mod group;
mod lift;
mod nodes;
mod plan;
mod print;
mod products;
mod report;
mod row_store;
mod single;
mod terms;
#[cfg(test)]
mod tests;
mod trial;

pub(crate) use compiler::{PRELUDE, cancel_unneeded};
pub(crate) use plan::{Plan, Wishes};
pub(crate) use report::Report;
pub(crate) use single::{Advice, Singles};
