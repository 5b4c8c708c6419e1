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
