//! [`Module`].

use std::ffi::{CStr, CString, c_void};
use std::fmt;
use std::io::Read;
use std::path::Path;
use std::sync::{Arc, Mutex};

use cuda_graph_sys::{self as sys, CUlib_st, cudaError_t, cudaJitOption};

use super::{Kernel, image};
use crate::device::{Device, ReleaseAfter};
use crate::error::{Error, ErrorKind, Result, bail};
use crate::limits::MAX_MODULE_BYTES;
use crate::runtime::{Owned, cuda, lock, out};

const LOG_BYTES: usize = 16 << 10;

/// Compiled device code, loaded on one device.
///
/// Its kernels, and the graphs and launches that use them, keep it loaded. Clones are the same module.
///
/// ```
/// # use cuda_graph::prelude::*;
/// # cuda_graph_sim::init();
/// # let device = Device::new(0)?;
/// const PTX: &str = ".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry idle() { ret; }";
/// // SAFETY: the image is valid PTX.
/// let module = unsafe { Module::load(&device, PTX) }?;
/// assert_eq!(module.kernel("idle")?.name(), "idle");
/// # Ok::<(), cuda_graph::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "cudaLibrary_t")]
pub struct Module(Arc<ModuleInner>);

struct ModuleInner {
    device: Device,
    /// None only while dropping.
    library: Option<LoadedLibrary>,
}

/// CUDA may compile lazily, so what it was handed lives as long as the handle.
struct LoadedLibrary {
    raw: Owned<CUlib_st>,
    image: Vec<u64>,
    options: Mutex<Box<JitOptions>>,
}

struct JitOptions {
    names: [cudaJitOption; 2],
    values: [usize; 2],
    log: [u8; LOG_BYTES],
}

impl JitOptions {
    fn explain(&self, error: Error) -> Error {
        let log = self.log.split(|&byte| byte == 0).next().unwrap_or_default();
        match String::from_utf8_lossy(log).trim() {
            "" => error,
            log => error.advise(format_args!("the compiler says:\n{log}")),
        }
    }
}

impl Module {
    /// Loads PTX, a cubin or a fatbin; the contents say which.
    ///
    /// # Safety
    /// The image is what a CUDA compiler wrote, or PTX. Truncation is caught, but the driver trusts
    /// the rest of a binary image.
    #[doc(
        alias = "cudaLibraryLoadData",
        alias = "from_ptx",
        alias = "from_cubin"
    )]
    pub unsafe fn load(device: &Device, image: impl AsRef<[u8]>) -> Result<Self> {
        device.usable()?;
        let image = image::prepare(image.as_ref())?;
        device.collect_if_due()?;
        let names = [
            cudaJitOption::cudaJitErrorLogBuffer,
            cudaJitOption::cudaJitErrorLogBufferSizeBytes,
        ];
        let mut options = Box::new(JitOptions {
            names,
            values: [0, LOG_BYTES],
            log: [0; LOG_BYTES],
        });
        options.values[0] = options.log.as_mut_ptr() as usize;
        let names = options.names.as_mut_ptr();
        let values = options.values.as_mut_ptr().cast::<*mut c_void>();
        let none = std::ptr::null_mut();
        // SAFETY: the caller vouches for the image, which is terminated and outlives the library, as
        // the options do. The output takes a new library.
        let load = || unsafe {
            Owned::create(|raw| {
                cuda!(cudaLibraryLoadData(
                    raw,
                    image.as_ptr().cast(),
                    names,
                    values,
                    2,
                    none,
                    none.cast(),
                    0
                ))
            })
        };
        let loaded = device.with_room(|| device.run_relaxed(load));
        let raw = loaded.map_err(|error| options.explain(error))?;
        let library = LoadedLibrary {
            raw,
            image,
            options: Mutex::new(options),
        };
        let module = Self(Arc::new(ModuleInner {
            device: *device,
            library: Some(library),
        }));
        // A lazy driver reports bad code only when asked for a kernel, even one that is not there.
        match module.compiling(|| module.find(c"cuda_graph_any")) {
            Err(error) if !error.is(cudaError_t::cudaErrorSymbolNotFound) => Err(error),
            _ => Ok(module),
        }
    }

    /// [Loads](Self::load) a file.
    ///
    /// # Safety
    /// As for [`load`](Self::load).
    pub unsafe fn load_file(device: &Device, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let unreadable = |error: std::io::Error| Error::new(ErrorKind::Module, error.to_string());
        let load = || {
            let file = std::fs::File::open(path).map_err(unreadable)?;
            image::check_size(file.metadata().map_err(unreadable)?.len())?;
            let mut image = Vec::new();
            file.take(MAX_MODULE_BYTES as u64 + 1)
                .read_to_end(&mut image)
                .map_err(unreadable)?;
            // SAFETY: the caller's promise.
            unsafe { Self::load(device, image) }
        };
        load().map_err(|error| error.context(path.display()))
    }

    /// The kernel of this name.
    #[doc(alias = "cudaLibraryGetKernel")]
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        let Ok(symbol) = CString::new(name) else {
            bail!(InvalidArgument, "the kernel name {name:?} holds a NUL");
        };
        let find = || {
            let raw = self.find(&symbol)?;
            // SAFETY: the kernel is this module's, and keeps it loaded.
            unsafe { Kernel::describe(self.0.device, raw.cast(), name.into(), Some(self.clone())) }
        };
        self.compiling(find).map_err(|error| match error {
            error if error.is(cudaError_t::cudaErrorSymbolNotFound) => error
                .with_kind(ErrorKind::NotFound)
                .context(format_args!("the module has no kernel {name:?}"))
                .advise("a C++ kernel needs extern \"C\" or its mangled name"),
            error => error,
        })
    }

    /// Its device.
    pub fn device(&self) -> Device {
        self.0.device
    }

    /// The raw handle, which stays ours.
    pub fn as_raw(&self) -> sys::cudaLibrary_t {
        self.library().raw.raw()
    }

    fn library(&self) -> &LoadedLibrary {
        self.0.library.as_ref().expect("present until dropped")
    }

    fn find(&self, name: &CStr) -> Result<sys::cudaKernel_t> {
        // SAFETY: the library is ours, and the output is a valid place.
        out(|raw| unsafe { cuda!(cudaLibraryGetKernel(raw, self.as_raw(), name.as_ptr())) })
    }

    /// Makes calls that may compile, and so write the log.
    fn compiling<T>(&self, calls: impl Fn() -> Result<T>) -> Result<T> {
        let attempt = || {
            let options = lock(&self.library().options);
            calls().map_err(|error| options.explain(error))
        };
        self.0
            .device
            .with_room(|| self.0.device.run_relaxed(attempt))
    }
}

impl Drop for ModuleInner {
    fn drop(&mut self) {
        let library = self.library.as_ref();
        let bytes = library.map_or(0, |library| size_of_val(&*library.image));
        // Unloading waits for the whole device anyway, so launches need not track their module.
        self.device
            .retire_blocking(ReleaseAfter::Everything, bytes, self.library.take());
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Module")
            .field("device", &self.0.device)
            .finish_non_exhaustive()
    }
}
