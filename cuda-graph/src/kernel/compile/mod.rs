//! Compiling CUDA C++ while the program runs.

mod device_functions;
mod find;
mod nvrtc;

use std::ffi::{CString, OsStr};
use std::panic::resume_unwind;
use std::path::Path;
use std::thread;

use self::find::{Compiler, compiler};
use self::nvrtc::SourceFile;
use super::{Module, image};
use crate::device::{Device, versions};
use crate::error::{Error, ErrorKind, Result, bail};

/// Options for [compiling](Module::compile_with) CUDA C++. Needs the feature `nvrtc`.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CompileOptions {
    flags: Vec<Vec<u8>>,
    headers: Vec<(String, String)>,
    names: Vec<String>,
}

impl CompileOptions {
    /// Returns the defaults: compile for the device that will load the module, with the toolkit's
    /// headers if there are any.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds one of
    /// [NVRTC's options](https://docs.nvidia.com/cuda/nvrtc/#supported-compile-options), such as
    /// `-DTILE=64`, `--use_fast_math` or `-I/some/folder`. A flag such as `-arch=sm_90a` replaces
    /// the library's choice of architecture.
    pub fn flag(mut self, flag: impl AsRef<OsStr>) -> Self {
        self.flags.push(flag.as_ref().as_encoded_bytes().to_vec());
        self
    }

    /// Adds a header with the contents `text`, which the source can `#include` as `name`.
    pub fn header(mut self, name: &str, text: &str) -> Self {
        self.headers.push((name.into(), text.into()));
        self
    }

    /// Lets [`Module::kernel`] find a kernel by this C++ name, such as `ops::scale<float, 4>`, and compiles that
    /// instance if it is a template. For [`Module::global`], put `&` before the variable's name here.
    pub fn instantiate(mut self, name: &str) -> Self {
        self.names.push(name.into());
        self
    }
}

impl Module {
    /// Compiles CUDA C++ for `device`, and loads it. Needs the feature `nvrtc`.
    ///
    /// The first call loads NVRTC, the toolkit's compiler library. The library looks for NVRTC in
    /// the same places as for the CUDA runtime, unless `CUDA_GRAPH_NVRTC` names its file. The
    /// compiler's warnings are logged.
    ///
    /// `cudaGridDependencySynchronize`, `cudaTriggerProgrammaticLaunchCompletion` and
    /// `cudaGraphSetConditional` need no header.
    ///
    /// NVRTC has no standard headers, so include `<cuda/std/cstdint>` in place of `<stdint.h>` or
    /// `<cstdint>`. That header and the toolkit's others, such as `cuda_fp16.h`, are found if they
    /// are installed beside NVRTC or beside the CUDA runtime. With no toolkit, the `cuda/std` headers
    /// come from the wheel `nvidia-cuda-cccl`.
    ///
    /// ```
    /// # use cuda_graph::prelude::*;
    /// # cuda_graph_sim::init();
    /// # let device = Device::new(0)?;
    /// let module = Module::compile(&device, r#"extern "C" __global__ void one(float* x) { *x = 1; }"#)?;
    /// assert_eq!(module.kernel_names()?, ["one"]);
    /// # Ok::<(), cuda_graph::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Unavailable`](crate::ErrorKind::Unavailable) if there is no NVRTC.
    /// [`Module`](crate::ErrorKind::Module) if the source does not compile; the message has the
    /// compiler's log, which gives the line of each mistake.
    #[doc(alias = "nvrtcCompileProgram", alias = "compile_ptx")]
    pub fn compile(device: &Device, source: &str) -> Result<Self> {
        Self::compile_with(device, source, CompileOptions::default())
    }

    /// [Compiles](Self::compile) and loads CUDA C++, with options.
    ///
    /// ```
    /// # use cuda_graph::{prelude::*, CompileOptions};
    /// # cuda_graph_sim::init();
    /// # let device = Device::new(0)?;
    /// let source = "template <class T> __global__ void set(T* x) { *x = VALUE; }";
    /// let options = CompileOptions::new().flag("-DVALUE=7").instantiate("set<double>");
    /// let kernel = Module::compile_with(&device, source, options)?.kernel("set<double>")?;
    /// # Ok::<(), cuda_graph::Error>(())
    /// ```
    pub fn compile_with(device: &Device, source: &str, options: CompileOptions) -> Result<Self> {
        compile(device, "source.cu", source.as_bytes(), options)
    }

    /// [Compiles](Self::compile) a file, which may include others from its own folder.
    ///
    /// The file may have any line ends and a byte-order mark, but must not be UTF-16. The files
    /// that it includes must have no byte-order mark, since NVRTC reads those itself.
    pub fn compile_file(
        device: &Device,
        path: impl AsRef<Path>,
        options: CompileOptions,
    ) -> Result<Self> {
        let path = path.as_ref();
        let folder = path
            .parent()
            .filter(|folder| !folder.as_os_str().is_empty());
        let options = options.flag(include_flag(folder.unwrap_or(Path::new("."))));
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        (image::read(path).and_then(|text| compile(device, &name, &text, options)))
            .map_err(|error| error.context(path.display()))
    }
}

fn compile(
    device: &Device,
    name: &str,
    text: &[u8],
    mut options: CompileOptions,
) -> Result<Module> {
    device.usable()?;
    image::check_size(text.len() as u64)?;
    let compiler = compiler()?;
    let names_architecture =
        |flag: &Vec<u8>| flag.starts_with(b"-arch") || flag.starts_with(b"--gpu-architecture");
    if !options.flags.iter().any(names_architecture) {
        options = options.flag(architecture_flag(device, compiler));
    }
    if let Some(include) = &compiler.include {
        options = options
            .flag(include_flag(include))
            .flag(include_flag(&include.join("cccl")));
    }
    let header = |(name, text): &(String, String)| {
        let text = image::text(text.as_bytes(), name)?;
        Ok((
            c_string(name.as_bytes(), "a header's name")?,
            c_string(&text, name)?,
        ))
    };
    let source = SourceFile {
        name: c_string(name.as_bytes(), "the file's name")?,
        text: c_string(&image::text(text, "the source")?, "the source")?,
        flags: options
            .flags
            .iter()
            .map(|flag| c_string(flag, "a flag"))
            .collect::<Result<_>>()?,
        headers: options.headers.iter().map(header).collect::<Result<_>>()?,
        names: options
            .names
            .iter()
            .map(|name| c_string(name.as_bytes(), "a C++ name"))
            .collect::<Result<_>>()?,
    };
    let compile = || {
        let first_try = compiler.nvrtc.compile(&source);
        first_try.or_else(|log| match device_functions::supply(&source, &log) {
            Some(source) => compiler.nvrtc.compile(&source),
            None => Err(log),
        })
    };
    let compiled = on_a_large_stack(compile)?.map_err(explain)?;
    if compiled.image.is_empty() {
        bail!(
            InvalidArgument,
            "the flags ask for neither PTX nor machine code, as -dlto and --optix-ir do"
        );
    }
    if !compiled.warnings.is_empty() {
        log::warn!("{}", compiled.warnings);
    }
    let names = options
        .names
        .iter()
        .map(|name| name.trim_start_matches('&').into());
    // SAFETY: the image is what a CUDA compiler wrote.
    unsafe {
        Module::load_with_names(
            device,
            &compiled.image,
            Some(&compiled.ptx[..]).filter(|ptx| !ptx.is_empty()),
            names.zip(compiled.symbols).collect(),
        )
    }
}

/// Runs `work` on a thread of its own. NVRTC recurses once for each term of an expression, so generated code
/// overflows an ordinary stack, which ends the process.
fn on_a_large_stack<T: Send>(work: impl Fn() -> T + Sync) -> Result<T> {
    // A stack takes memory only as it is used, but a process may have a limit on its addresses.
    const LARGEST: usize = 1 << 30;
    const SMALLEST: usize = 16 << 20;
    thread::scope(|scope| {
        let mut bytes = LARGEST;
        loop {
            let builder = thread::Builder::new().name("nvrtc".into());
            match builder.stack_size(bytes).spawn_scoped(scope, &work) {
                Ok(thread) => {
                    return Ok(thread.join().unwrap_or_else(|panic| resume_unwind(panic)));
                }
                Err(_) if bytes > SMALLEST => bytes /= 2,
                Err(error) => bail!(
                    OutOfMemory,
                    "no thread could be started for the compiler: {error}"
                ),
            }
        }
    })
}

fn explain(log: String) -> Error {
    let error = Error::new(
        ErrorKind::Module,
        format!("the source does not compile:\n{log}"),
    );
    if log.contains('\u{feff}') {
        error.context(
            "an included file has a byte-order mark, which NVRTC cannot read; save it without one",
        )
    } else if log.contains("open source file") {
        error.advise(
            "NVRTC has no standard headers: for <stdint.h> and its like, include <cuda/std/cstdint>. \
             Give a header of your own to CompileOptions::header",
        )
    } else {
        error
    }
}

/// PTX where the driver can take it, since the driver caches what it makes of that and it says more about a
/// kernel's parameters. A driver that is older than the compiler takes only machine code.
fn architecture_flag(device: &Device, compiler: &Compiler) -> String {
    let (major, minor) = device.compute_capability();
    let takes_ptx = versions()
        .driver
        .is_some_and(|driver| driver >= compiler.nvrtc.version);
    let architecture = nearest_architecture(&compiler.nvrtc.architectures, 10 * major + minor);
    format!(
        "--gpu-architecture={}_{architecture}",
        if takes_ptx { "compute" } else { "sm" }
    )
}

/// PTX for an older GPU also runs on one that the compiler does not know, which need not be newer than all that it does.
fn nearest_architecture(known: &[u32], own: u32) -> u32 {
    let not_newer = known.iter().copied().filter(|&known| known <= own);
    not_newer.max().unwrap_or(own)
}

fn include_flag(folder: &Path) -> std::ffi::OsString {
    [OsStr::new("--include-path="), folder.as_os_str()]
        .into_iter()
        .collect()
}

fn c_string(bytes: &[u8], what: &str) -> Result<CString> {
    match CString::new(bytes) {
        Ok(string) => Ok(string),
        Err(error) => bail!(
            InvalidArgument,
            "{what} has a NUL at byte {}",
            error.nul_position()
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::nearest_architecture;

    #[test]
    fn a_device_gets_the_newest_architecture_that_it_can_run_and_the_compiler_knows() {
        let of_12_8 = [75, 80, 86, 87, 89, 90, 100, 101, 120];
        let chosen = [90, 103, 110, 121].map(|own| nearest_architecture(&of_12_8, own));
        assert_eq!(chosen, [90, 101, 101, 120]);
    }
}
