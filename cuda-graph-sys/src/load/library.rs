//! Finds and opens the shared runtime, and resolves its symbols.

use std::error::Error;
use std::ffi::{c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering};

use libloading::Library;

use super::LoadError;
use super::search::{toolkit_library_dirs, variable};
use crate::{CUDART_VERSION, cudaError_t};

const SONAME: &str = env!("CUDA_GRAPH_SYS_SONAME");

/// The runtime, opened once and never closed.
pub(super) fn runtime() -> Result<&'static Library, &'static LoadError> {
    static RUNTIME: OnceLock<Result<Library, LoadError>> = OnceLock::new();
    RUNTIME.get_or_init(open_best).as_ref()
}

/// The cached address of one function.
pub(super) struct Symbol(AtomicPtr<c_void>);

impl Symbol {
    pub(super) const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    /// The address, never null, of the function whose NUL-terminated name is `name`.
    #[inline]
    pub(super) fn address(&self, name: &str) -> Result<*mut c_void, cudaError_t> {
        let address = self.0.load(Ordering::Acquire);
        if address.is_null() {
            self.resolve(name)
        } else {
            Ok(address)
        }
    }

    #[cold]
    fn resolve(&self, name: &str) -> Result<*mut c_void, cudaError_t> {
        let library = runtime().map_err(|_| cudaError_t::cudaErrorSharedObjectInitFailed)?;
        // SAFETY: any symbol can be read as an untyped address.
        let address = (unsafe { library.get::<*mut c_void>(name.as_bytes()) }.ok())
            .map(|symbol| *symbol)
            .filter(|address| !address.is_null())
            .ok_or(cudaError_t::cudaErrorSharedObjectSymbolNotFound)?;
        self.0.store(address, Ordering::Release);
        Ok(address)
    }
}

/// The first runtime that is as new as the bindings, or else the first of their major version.
fn open_best() -> Result<Library, LoadError> {
    let mut attempts = Vec::new();
    let mut older = None;
    for path in candidates() {
        match open(&path) {
            Ok((library, version)) if version >= CUDART_VERSION => return Ok(library),
            Ok((library, _)) => older = older.or(Some(library)),
            Err(why) => attempts.push(why),
        }
    }
    older.ok_or(LoadError { attempts })
}

fn candidates() -> Vec<PathBuf> {
    if let Some(file) = variable("CUDA_GRAPH_RUNTIME") {
        return vec![file];
    }
    // The bare name comes first: it gives the copy that other code in the process already uses.
    let mut files = vec![PathBuf::from(SONAME)];
    files.extend(option_env!("CUDA_GRAPH_SYS_SHARED_LIBRARY").map(PathBuf::from));

    for file in toolkit_library_dirs()
        .iter()
        .map(|folder| folder.join(SONAME))
    {
        if file.is_file() && !files.contains(&file) {
            files.push(file);
        }
    }
    files
}

/// Opens `path` and gives its version. Signatures change between major versions while the names
/// stay, so another major version is refused.
fn open(path: &Path) -> Result<(Library, u32), String> {
    let shown = path.display().to_string();
    // SAFETY: the path is the runtime's name or the user's choice of runtime, whose initialisers
    // have no preconditions.
    let library = unsafe { Library::new(path.as_os_str()) }.map_err(|error| {
        let cause = error.source().unwrap_or(&error).to_string();
        if cause.contains(&shown) {
            cause
        } else {
            format!("{shown}: {cause}")
        }
    })?;
    type GetVersion = unsafe extern "C" fn(*mut c_int) -> cudaError_t;
    // SAFETY: the function has had this signature in every release.
    let get_version = unsafe { library.get::<GetVersion>(b"cudaRuntimeGetVersion\0") }
        .map_err(|_| format!("{shown} is not a CUDA runtime: it lacks cudaRuntimeGetVersion"))?;
    let mut version = 0;
    // SAFETY: `version` is valid for writes.
    let status = unsafe { get_version(&mut version) };
    if status != cudaError_t::cudaSuccess {
        return Err(format!(
            "{shown} does not tell its version: error {}",
            status.0
        ));
    }
    let version = version.unsigned_abs();
    if version / 1000 != CUDART_VERSION / 1000 {
        return Err(format!(
            "{shown} is CUDA {}.{}",
            version / 1000,
            version % 1000 / 10
        ));
    }
    Ok((library, version))
}
