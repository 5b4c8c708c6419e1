//! Makes the manual's snippets doctests.

#[cfg(feature = "nvrtc")]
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

#[cfg(feature = "nvrtc")]
#[doc = include_str!("../docs/first-kernel.md")]
mod first_kernel {}

#[cfg(feature = "nvrtc")]
#[doc = include_str!("../docs/kernels.md")]
mod kernels {}

#[doc = include_str!("../cuda-graph-sys/README.md")]
mod sys_readme {}

#[doc = include_str!("../cuda-graph-sim/README.md")]
mod sim_readme {}

/// ```ignore (needs NVRTC, and the feature `nvrtc`)
/// panic!("the pages that compile a kernel were left out");
/// ```
#[cfg(not(feature = "nvrtc"))]
mod not_built {}
