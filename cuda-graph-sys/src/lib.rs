//! Bindings to the CUDA runtime API, under its C names.
//!
//! They are generated at build time from the toolkit's headers (CUDA 12.0 or later; `CUDA_PATH`
//! names the toolkit). With no toolkit, bundled bindings for CUDA 13.0 are used and the runtime is
//! loaded when it is first called. NVIDIA's [reference] documents every item.
//!
//! - C enums are newtypes, so a value from a newer runtime is no undefined behaviour.
//! - Structs implement [`Default`] as all zeroes. Start from that and assign fields, as releases
//!   add new ones.
//! - [`compat`] gives one spelling to what differs between releases.
//!
//! ```
//! use cuda_graph_sys::{cudaError_t, cudaGetDeviceCount, cudaGetErrorString, load_error};
//!
//! let mut count = 0;
//! // SAFETY: `count` is valid for writes.
//! let status = unsafe { cudaGetDeviceCount(&mut count) };
//! if status == cudaError_t::cudaSuccess {
//!     println!("{count} devices");
//! } else if let Some(error) = load_error() {
//!     println!("{error}");
//! } else {
//!     // SAFETY: the result is a static C string, whatever the code.
//!     println!("{:?}", unsafe { std::ffi::CStr::from_ptr(cudaGetErrorString(status)) });
//! }
//! ```
//!
//! [reference]: https://docs.nvidia.com/cuda/cuda-runtime-api/

#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals)]

/// Expands the module's own `runtime_functions!` over the list of every function.
macro_rules! include_functions {
    () => {
        include!(concat!(env!("OUT_DIR"), "/functions.rs"));
    };
}

#[cfg(any(load, feature = "intercept"))]
#[macro_use]
mod fallback;

pub mod build_info;
pub mod compat;
mod defines;
#[cfg(feature = "intercept")]
pub mod intercept;
#[cfg(not(load))]
mod linked;
mod load;

#[allow(
    missing_docs,
    unsafe_op_in_unsafe_fn,
    clippy::all,
    clippy::undocumented_unsafe_blocks
)]
mod types {
    include!(concat!(env!("OUT_DIR"), "/types.rs"));
}

/// Types of the few driver functions that the runtime has no equivalent of.
///
/// Nothing links the driver. Ask `cudaGetDriverEntryPointByVersion` for a function, giving the
/// version that ends its type's name. A toolkit older than that version lacks the type.
#[allow(
    missing_docs,
    unsafe_op_in_unsafe_fn,
    unused_imports,
    clippy::all,
    clippy::undocumented_unsafe_blocks
)]
pub mod driver {
    use crate::types::*;

    include!(concat!(env!("OUT_DIR"), "/driver.rs"));
}

#[cfg(not(load))]
use linked as real;
#[cfg(load)]
use load::functions as real;

pub use defines::*;
#[cfg(feature = "intercept")]
pub use intercept::functions::*;
pub use load::{LoadError, load_error, toolkit_library_dirs};
#[cfg(not(feature = "intercept"))]
pub use real::*;
pub use types::*;
