//! Compiles CUDA C to PTX with NVRTC, which needs neither a GPU nor a host compiler.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;

use anyhow::{Context, Result, ensure};
use libloading::Library;

use crate::wheels;

type Program = *mut c_void;
type Strings = *const *const c_char;
type Create = unsafe extern "C" fn(
    *mut Program,
    *const c_char,
    *const c_char,
    c_int,
    Strings,
    Strings,
) -> c_int;
type Compile = unsafe extern "C" fn(Program, c_int, Strings) -> c_int;
type GetSize = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type GetText = unsafe extern "C" fn(Program, *mut u8) -> c_int;
type Destroy = unsafe extern "C" fn(*mut Program) -> c_int;

pub struct Nvrtc {
    library: Library,
    /// NVRTC opens this by name, which succeeds only if it is already loaded.
    _builtins: Library,
}

impl Nvrtc {
    pub fn fetch() -> Result<Self> {
        let folder = wheels::NVRTC.fetch()?.join("nvidia/cuda_nvrtc");
        let open = |name| {
            let path = folder.join(name);
            // SAFETY: NVRTC's initialisers have no preconditions.
            unsafe { Library::new(path.as_os_str()) }
                .with_context(|| format!("cannot load {}", path.display()))
        };
        let [builtins, library] = if cfg!(windows) {
            ["bin/nvrtc-builtins64_128.dll", "bin/nvrtc64_120_0.dll"]
        } else {
            ["lib/libnvrtc-builtins.so.12.8", "lib/libnvrtc.so.12"]
        };
        Ok(Self {
            _builtins: open(builtins)?,
            library: open(library)?,
        })
    }

    /// The PTX for `source`, which the compiler's messages call `name`.
    pub fn compile(&self, name: &str, source: &str, arch: &str) -> Result<String> {
        let (name, source) = (CString::new(name)?, CString::new(source)?);
        let option = CString::new(format!("--gpu-architecture={arch}"))?;
        let mut program = ptr::null_mut();
        // SAFETY: the signatures are those of nvrtc.h, the strings outlive the calls, and the
        // program is used only between its creation and its destruction.
        let (status, log, ptx) = unsafe {
            let create = self.library.get::<Create>("nvrtcCreateProgram")?;
            let compile = self.library.get::<Compile>("nvrtcCompileProgram")?;
            let destroy = self.library.get::<Destroy>("nvrtcDestroyProgram")?;
            let status = create(
                &mut program,
                source.as_ptr(),
                name.as_ptr(),
                0,
                ptr::null(),
                ptr::null(),
            );
            ensure!(status == 0, "nvrtcCreateProgram failed with code {status}");
            let status = compile(program, 1, &option.as_ptr());
            let (log, ptx) = (
                self.text(program, "nvrtcGetProgramLog"),
                self.text(program, "nvrtcGetPTX"),
            );
            destroy(&mut program);
            (status, log?, ptx)
        };
        ensure!(status == 0, "NVRTC failed with code {status}:\n{log}");
        eprint!("{log}");
        ptx
    }

    /// Calls `<getter>Size` and then `<getter>`.
    ///
    /// # Safety
    ///
    /// `program` must be live, and `getter` a function of NVRTC's that fills in a string.
    unsafe fn text(&self, program: Program, getter: &str) -> Result<String> {
        let mut size = 0;
        // SAFETY: by the caller's promise; `size` is valid for writes.
        let status = unsafe {
            self.library
                .get::<GetSize>(format!("{getter}Size").as_str())?(program, &mut size)
        };
        ensure!(status == 0, "{getter}Size failed with code {status}");
        let mut bytes = vec![0; size + 1];
        // SAFETY: by the caller's promise; `bytes` has the size that NVRTC asked for.
        let status = unsafe { self.library.get::<GetText>(getter)?(program, bytes.as_mut_ptr()) };
        ensure!(status == 0, "{getter} failed with code {status}");
        Ok(CStr::from_bytes_until_nul(&bytes)?
            .to_string_lossy()
            .into_owned())
    }
}
