//! Loading compiled code, and finding its kernels.

use std::ffi::{CStr, CString, c_void};
use std::path::Path;
use std::sync::{Arc, Mutex};

use cuda_graph_sys::{self as sys, CUlib_st, cudaError_t, cudaJitOption};

use rustc_hash::FxHashMap;

use super::contents::{KernelFacts, ModuleContents};
use super::global::Variables;
use super::kernel::KernelInfo;
use super::{Kernel, KindSet, image};
use crate::device::{Device, ReleaseAfter};
use crate::error::{Error, ErrorKind, Result, bail};
use crate::runtime::{Owned, RawHandle, cuda, driver, lock, out};

const LOG_BYTES: usize = 16 << 10;

/// Compiled device code, loaded on one device.
///
/// The module stays loaded for as long as any of its kernels, or any graph or launch that uses one,
/// exists. A clone refers to the same module.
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
pub struct Module(pub(super) Arc<ModuleInner>);

pub(super) struct ModuleInner {
    /// The loaded code. The variables share this and not the whole module, which keeps them.
    pub(super) code: Arc<ModuleCode>,
    pub(super) contents: ModuleContents,
    pub(super) variables: Mutex<Variables>,
    /// The mangled form of each C++ name that it was compiled with.
    symbols: FxHashMap<String, CString>,
}

pub(super) struct ModuleCode {
    device: Device,
    /// The library, which only the destructor takes out.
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
    /// Loads PTX, a cubin or a fatbin. The format is detected from the contents.
    ///
    /// # Errors
    /// [`Module`](crate::ErrorKind::Module) if the image is damaged or cannot be loaded on this
    /// device, and [`LimitExceeded`](crate::ErrorKind::LimitExceeded) if it is
    /// [too large](crate::limits::MAX_MODULE_BYTES).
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
        // SAFETY: the caller's promise.
        unsafe { Self::load_with_names(device, image.as_ref(), None, FxHashMap::default()) }
    }

    /// `ptx` is what the image was made from, if that is known.
    ///
    /// # Safety
    /// As for [`load`](Self::load).
    pub(super) unsafe fn load_with_names(
        device: &Device,
        image: &[u8],
        ptx: Option<&[u8]>,
        symbols: FxHashMap<String, CString>,
    ) -> Result<Self> {
        device.usable()?;
        let checked = image::checked(image)?;
        let (source, image) = (ptx.unwrap_or(&checked), image::terminated(&checked));
        device.load_builtins();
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
            code: Arc::new(ModuleCode {
                device: *device,
                library: Some(library),
            }),
            contents: ModuleContents::of(source),
            variables: Mutex::default(),
            symbols,
        }));
        // A lazy driver reports bad code only when asked for a kernel, even one that is not there.
        match module.compiling(|| module.find(c"cuda_graph_any")) {
            Err(error) if !error.is(cudaError_t::cudaErrorSymbolNotFound) => Err(error),
            _ => Ok(module),
        }
    }

    /// Reads a file, and [loads](Self::load) its contents.
    ///
    /// # Errors
    /// As for [`load`](Self::load), and [`Module`](crate::ErrorKind::Module) if the file cannot be
    /// read.
    ///
    /// # Safety
    /// As for [`load`](Self::load).
    pub unsafe fn load_file(device: &Device, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        // SAFETY: the caller's promise.
        let loaded = image::read(path).and_then(|image| unsafe { Self::load(device, image) });
        loaded.map_err(|error| error.context(path.display()))
    }

    /// Finds the module's kernel of this name.
    ///
    /// # Errors
    /// [`NotFound`](crate::ErrorKind::NotFound) if the module has no such kernel.
    #[doc(alias = "cudaLibraryGetKernel")]
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        let symbol = self.symbol(name)?;
        let raw = self.compiling(|| self.find(&symbol)).map_err(|error| match error {
            error if error.is(cudaError_t::cudaErrorSymbolNotFound) => error
                .with_kind(ErrorKind::NotFound)
                .context(format_args!("the module has no kernel {name:?}"))
                .advise(format_args!(
                    "a C++ kernel needs extern \"C\", its mangled name, or CompileOptions::instantiate. {}",
                    self.list_kernels()
                )),
            error => error,
        })?;
        let facts = self.facts_of(&symbol);
        let variables = self.resources_of(&facts.variables)?;
        // SAFETY: the kernel is this module's, and keeps it loaded.
        let mut info =
            self.compiling(|| unsafe { KernelInfo::describe(self.device(), raw.cast(), name) })?;
        // SAFETY: as above, and the output is a valid place.
        let function =
            || out(|function| unsafe { driver!(cuKernelGetFunction(function, raw.cast())) });
        info.function = Some(RawHandle(self.compiling(function)?));
        info._module = Some(self.clone());
        info.refused_kinds = KindSet::refused_by(&facts.parameters);
        (info.kinds, info.never_waits) = (facts.parameters, facts.never_waits);
        if !variables.is_empty() {
            (info.variables, info.quick_threads) = (variables.into(), 0);
        }
        Ok(Kernel(Arc::new(info)))
    }

    /// Lists the module's kernels in alphabetical order, by the names that [`kernel`](Self::kernel)
    /// takes.
    #[doc(alias = "cudaLibraryEnumerateKernels")]
    pub fn kernel_names(&self) -> Result<Vec<String>> {
        let readable: FxHashMap<&CStr, &str> = self
            .0
            .symbols
            .iter()
            .map(|(name, symbol)| (&**symbol, &**name))
            .collect();
        // SAFETY: the library is ours, the array has room for `count` kernels, and CUDA owns each name.
        let list = || unsafe {
            let count = out(|count| cuda!(cudaLibraryGetKernelCount(count, self.as_raw())))?;
            let mut kernels = vec![std::ptr::null_mut(); count as usize];
            if count > 0 {
                cuda!(cudaLibraryEnumerateKernels(
                    kernels.as_mut_ptr(),
                    count,
                    self.as_raw()
                ))?;
            }
            let name = |kernel: sys::cudaKernel_t| {
                let symbol =
                    CStr::from_ptr(out(|name| cuda!(cudaFuncGetName(name, kernel.cast())))?);
                Ok(readable
                    .get(symbol)
                    .map_or(symbol.to_string_lossy().into_owned(), |&name| name.into()))
            };
            kernels
                .into_iter()
                .map(name)
                .collect::<Result<Vec<String>>>()
        };
        let mut names = self.compiling(list)?;
        names.sort_unstable();
        Ok(names)
    }

    fn list_kernels(&self) -> String {
        const MOST_LISTED: usize = 20;
        match &self.kernel_names().unwrap_or_default()[..] {
            [] => "It has none; a template is compiled only if it is instantiated".into(),
            names if names.len() <= MOST_LISTED => format!("It has {}", names.join(", ")),
            names => format!(
                "It has {}, and more that Module::kernel_names lists",
                names[..MOST_LISTED].join(", ")
            ),
        }
    }

    /// What CUDA calls the kernel or the variable of this name.
    pub(super) fn symbol(&self, name: &str) -> Result<CString> {
        match (self.0.symbols.get(name), CString::new(name)) {
            (Some(symbol), _) => Ok(symbol.clone()),
            (None, Ok(symbol)) => Ok(symbol),
            (None, Err(_)) => bail!(InvalidArgument, "the name {name:?} holds a NUL"),
        }
    }

    fn facts_of(&self, kernel: &CStr) -> KernelFacts {
        match &self.0.contents {
            ModuleContents::Ptx(kernels) => {
                let facts = kernels.get(&*kernel.to_string_lossy());
                facts.cloned().unwrap_or_default()
            }
            ModuleContents::MachineCode(facts) => facts.clone(),
            ModuleContents::Unreadable => KernelFacts {
                variables: lock(&self.0.variables).close(),
                ..KernelFacts::default()
            },
        }
    }

    /// The device that the module is loaded on.
    pub fn device(&self) -> Device {
        self.0.code.device
    }

    /// Returns the raw handle, which the library still owns.
    pub fn as_raw(&self) -> sys::cudaLibrary_t {
        self.library().raw.raw()
    }

    fn library(&self) -> &LoadedLibrary {
        self.0.code.library.as_ref().expect("present until dropped")
    }

    fn find(&self, name: &CStr) -> Result<sys::cudaKernel_t> {
        // SAFETY: the library is ours, and the output is a valid place.
        out(|raw| unsafe { cuda!(cudaLibraryGetKernel(raw, self.as_raw(), name.as_ptr())) })
    }

    /// Makes calls that may compile, and so write the log.
    pub(super) fn compiling<T>(&self, calls: impl Fn() -> Result<T>) -> Result<T> {
        let attempt = || {
            let options = lock(&self.library().options);
            calls().map_err(|error| options.explain(error))
        };
        let device = self.device();
        device.with_room(|| device.run_relaxed(attempt))
    }
}

impl Drop for ModuleCode {
    fn drop(&mut self) {
        let library = self.library.as_ref();
        let bytes = library.map_or(0, |library| size_of_val(&*library.image));
        // Unloading waits for the whole device anyway, so launches need not track their module.
        self.device
            .retire_blocking(ReleaseAfter::Everything, bytes, self.library.take());
    }
}

debug_as!(Module, |this| device: this.device());
