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
//! # How the toolkit is found
//!
//! The build looks in these places, and takes the first toolkit that it finds.
//!
//! 1. The variables `CUDA_PATH`, `CUDA_HOME`, `CUDA_ROOT` and `CUDA_TOOLKIT_ROOT_DIR`. Give an absolute path, of the
//!    folder that holds `include` or `targets`, or of one that holds wheels. If the path is wrong, the build fails
//!    and lists the files that it looked for.
//! 2. The toolkit of the `nvcc` on `PATH`, through symlinks.
//! 3. The active conda environment, `CONDA_PREFIX`.
//! 4. NVIDIA's wheels (`nvidia/cu13` or `nvidia/cuda_runtime`) in `PYTHONPATH`, `VIRTUAL_ENV`, `CONDA_PREFIX`, then
//!    `python3`'s `sys.path`.
//! 5. `/usr/local/cuda`, `/usr/local/cuda-*` newest first, `/opt/cuda`, then distribution packages in `/usr`.
//!    On Windows, `%ProgramFiles%\NVIDIA GPU Computing Toolkit\CUDA\v*` newest first.
//!
//! Steps 2 to 5 skip a toolkit that is older than 12.0 or has no headers. If no other is found, the build's warning
//! says why it was skipped. To build without a toolkit and without the warning, set `CUDA_GRAPH_NO_TOOLKIT=1`.
//! `DOCS_RS=1` has the same effect.
//!
//! Cargo rebuilds when one of these variables changes, when the headers are upgraded, and when the toolkit's folder
//! is a symlink that now points elsewhere. If libclang has no `stddef.h` of its own, the build uses the C compiler's.
//!
//! # Variables for build scripts
//!
//! A build script learns from environment variables which toolkit is in use. They are called
//! `DEP_CUDA_GRAPH_SYS_<key>` in a crate that depends directly on this one, and `DEP_CUDA_GRAPH_<key>` in one that
//! depends on `cuda-graph`.
//!
//! | Key | Value | Set |
//! |---|---|---|
//! | `VERSION` | `CUDART_VERSION` of the bindings, such as `12080` | always |
//! | `LINK` | `static`, `shared` or `load` | always |
//! | `BINDINGS` | `generated`, or `snapshot` for the bundled ones | always |
//! | `ROOT` | the toolkit's folder | with a toolkit |
//! | `INCLUDE` | header folders, to be read with `std::env::split_paths` | with a toolkit |
//! | `LIB_DIR` | the folder of the runtime library | if the toolkit has one |
//! | `NVCC` | the compiler | if the toolkit has one |
//!
//! # Features
//!
//! `load` makes loading the runtime at its first call the default link mode. It is for a crate that defines some
//! of the runtime's symbols itself, as `cuda-graph-candle` does.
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

    /// Makes a `call` of the driver that does the work of the runtime's function `name`. The
    /// observer of the feature `intercept` sees it under that name, and may answer in its place.
    #[inline(always)]
    #[cfg_attr(not(feature = "intercept"), expect(unused_variables))]
    pub fn in_place_of(name: &'static str, call: impl FnOnce() -> CUresult) -> cudaError_t {
        #[cfg(feature = "intercept")]
        if let Some(answer) = crate::intercept::functions::observe(name) {
            return answer;
        }
        // The driver and the runtime give the same number to the same error.
        cudaError_t(call().0 as _)
    }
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
