//! Makes the manual's snippets doctests.

#[doc = include_str!("../README.md")]
mod readme {}

#[doc = include_str!("../docs/guide.md")]
mod guide {}

#[doc = include_str!("../docs/interop.md")]
mod interop {}

#[doc = include_str!("../docs/import.md")]
mod import {}

#[doc = include_str!("../docs/memory.md")]
mod memory {}

#[doc = include_str!("../docs/first-kernel.md")]
mod first_kernel {}

#[doc = include_str!("../docs/kernels.md")]
mod kernels {}

#[doc = include_str!("../cuda-graph-sys/README.md")]
mod sys_readme {}

#[doc = include_str!("../cuda-graph-sim/README.md")]
mod sim_readme {}
