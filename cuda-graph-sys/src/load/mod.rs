//! Loading the runtime when it is first called.

#[cfg(load)]
pub(crate) mod functions;
#[cfg(load)]
mod library;
mod search;

pub use search::toolkit_library_dirs;

use crate::CUDART_VERSION;

/// Why the CUDA runtime could not be loaded: what was tried, and what was wrong with each.
#[derive(Debug, thiserror::Error)]
#[error(
    "cannot load the CUDA {major} runtime ({}). Install it, then put its folder on the loader's \
     path or set CUDA_GRAPH_RUNTIME to the file {soname}",
    .attempts.join("; "),
    major = CUDART_VERSION / 1000,
    soname = env!("CUDA_GRAPH_SYS_SONAME"),
)]
pub struct LoadError {
    attempts: Vec<String>,
}

/// Loads the runtime if that is still to be done, and says why it failed.
///
/// While this is `Some`, functions return `cudaErrorSharedObjectInitFailed`. It is always `None`
/// when the runtime is linked, or when test equipment has replaced it entirely.
///
/// # Where the runtime is looked for
///
/// 1. Wherever the system's loader looks, such as `LD_LIBRARY_PATH`.
/// 2. In the toolkit that the program was built with.
/// 3. In the toolkits named by `CUDA_PATH`, `CUDA_HOME`, `CUDA_ROOT`, `CUDA_TOOLKIT_ROOT_DIR` and `CONDA_PREFIX`.
/// 4. In `/usr/local/cuda`, `/usr/local/cuda-<major>` and `/opt/cuda`.
///
/// The first runtime that is at least as new as the bindings is taken, or else the first one with the same major
/// version. If that one lacks a function, only that function fails, with `cudaErrorSharedObjectSymbolNotFound`.
/// Another major version is refused, because functions keep their names there but change their signatures.
///
/// To skip the search, set `CUDA_GRAPH_RUNTIME` to the library's file.
pub fn load_error() -> Option<&'static LoadError> {
    #[cfg(feature = "intercept")]
    if crate::intercept::is_exclusive() {
        return None;
    }
    #[cfg(load)]
    return library::runtime().err();
    #[cfg(not(load))]
    None
}
