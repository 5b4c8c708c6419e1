//! Calling NVRTC, NVIDIA's compiler as a library. It needs neither a GPU nor a host compiler.
//!
//! `xtask` compiles this file too, so it uses nothing of the crate's.

use std::error::Error;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;
use std::ptr;

use libloading::Library;

type Program = *mut c_void;
type Text = *const c_char;
type Status = c_int;
type Getter = (
    unsafe extern "C" fn(Program, *mut usize) -> Status,
    unsafe extern "C" fn(Program, *mut u8) -> Status,
);

/// The library, which stays loaded. The signatures are those of `nvrtc.h`, and the same in CUDA 12 and 13.
pub struct Nvrtc {
    pub version: (u32, u32),
    /// The compute capabilities that it knows, such as 120 for 12.0.
    pub architectures: Vec<u32>,
    describe: unsafe extern "C" fn(Status) -> Text,
    create:
        unsafe extern "C" fn(*mut Program, Text, Text, c_int, *const Text, *const Text) -> Status,
    destroy: unsafe extern "C" fn(*mut Program) -> Status,
    add_name: unsafe extern "C" fn(Program, Text) -> Status,
    compile: unsafe extern "C" fn(Program, c_int, *const Text) -> Status,
    lowered_name: unsafe extern "C" fn(Program, Text, *mut Text) -> Status,
    log: Getter,
    ptx: Getter,
    cubin: Getter,
}

/// One source file and all that goes with it.
#[derive(Clone, Debug, Default)]
pub struct SourceFile {
    /// What the compiler's messages call it.
    pub name: CString,
    pub text: CString,
    pub flags: Vec<CString>,
    /// Each name that it may include, with its text.
    pub headers: Vec<(CString, CString)>,
    /// C++ names of kernels and variables. Naming a template instantiates it.
    pub names: Vec<CString>,
}

pub struct Compiled {
    /// Machine code if the flags name a real architecture, and otherwise PTX with no NUL at its end.
    pub image: Vec<u8>,
    /// The PTX, even where the image is machine code.
    pub ptx: Vec<u8>,
    /// The mangled form of each of the source's `names`.
    pub symbols: Vec<CString>,
    pub warnings: String,
}

impl Nvrtc {
    /// Loads `path`, which may be a bare file name. The error says why that failed.
    pub fn open(path: &Path) -> Result<Self, String> {
        let explain = |error: libloading::Error| error.source().unwrap_or(&error).to_string();
        // SAFETY: NVRTC's initialisers have no preconditions. The library is never closed, so its functions last.
        unsafe {
            let library: &Library =
                Box::leak(Box::new(Library::new(path.as_os_str()).map_err(explain)?));
            macro_rules! get {
                ($name:literal) => {
                    *library.get($name).map_err(explain)?
                };
            }
            let version: unsafe extern "C" fn(*mut u32, *mut u32) -> Status = get!("nvrtcVersion");
            let (mut major, mut minor) = (0, 0);
            version(&mut major, &mut minor);
            type Fill = unsafe extern "C" fn(*mut u32) -> Status;
            let (count, list): (Fill, Fill) = (
                get!("nvrtcGetNumSupportedArchs"),
                get!("nvrtcGetSupportedArchs"),
            );
            let mut len = 0;
            count(&mut len);
            let mut architectures = vec![0; len as usize];
            list(architectures.as_mut_ptr());
            // NVRTC opens this by name. Outside the loader's path, that works only if it is loaded already.
            let builtins = if cfg!(windows) {
                format!("nvrtc-builtins64_{major}{minor}.dll")
            } else {
                format!("libnvrtc-builtins.so.{major}.{minor}")
            };
            std::mem::forget(Library::new(path.with_file_name(builtins).as_os_str()));
            Ok(Self {
                version: (major, minor),
                architectures,
                describe: get!("nvrtcGetErrorString"),
                create: get!("nvrtcCreateProgram"),
                destroy: get!("nvrtcDestroyProgram"),
                add_name: get!("nvrtcAddNameExpression"),
                compile: get!("nvrtcCompileProgram"),
                lowered_name: get!("nvrtcGetLoweredName"),
                log: (get!("nvrtcGetProgramLogSize"), get!("nvrtcGetProgramLog")),
                ptx: (get!("nvrtcGetPTXSize"), get!("nvrtcGetPTX")),
                cubin: (get!("nvrtcGetCUBINSize"), get!("nvrtcGetCUBIN")),
            })
        }
    }

    /// The error is the compiler's log, which gives the line of each mistake.
    pub fn compile(&self, source: &SourceFile) -> Result<Compiled, String> {
        let (names, texts): (Vec<Text>, Vec<Text>) = source
            .headers
            .iter()
            .map(|(name, text)| (name.as_ptr(), text.as_ptr()))
            .unzip();
        let (mut program, headers) = (ptr::null_mut(), names.len() as c_int);
        // SAFETY: the strings and the lists outlive the call, and the program is used only until it is destroyed.
        unsafe {
            let (text, name) = (source.text.as_ptr(), source.name.as_ptr());
            self.check((self.create)(
                &mut program,
                text,
                name,
                headers,
                texts.as_ptr(),
                names.as_ptr(),
            ))?;
            let compiled = self.compile_program(program, source);
            (self.destroy)(&mut program);
            compiled
        }
    }

    /// # Safety
    /// `program` is live, and has not been compiled.
    unsafe fn compile_program(
        &self,
        program: Program,
        source: &SourceFile,
    ) -> Result<Compiled, String> {
        let flags: Vec<Text> = source.flags.iter().map(|flag| flag.as_ptr()).collect();
        // SAFETY: the caller's promise. The strings outlive the calls, and a lowered name lives as the program does.
        unsafe {
            for name in &source.names {
                self.check((self.add_name)(program, name.as_ptr()))?;
            }
            let status = (self.compile)(program, flags.len() as c_int, flags.as_ptr());
            let log = self.read(program, self.log)?;
            let log = String::from_utf8_lossy(&log)
                .trim_end_matches(['\0', '\n'])
                .to_owned();
            self.check(status)
                .map_err(|status| if log.is_empty() { status } else { log.clone() })?;
            let mut ptx = self.read(program, self.ptx)?;
            ptx.pop();
            let mut image = self.read(program, self.cubin)?;
            if image.is_empty() {
                image.clone_from(&ptx);
            }
            let lower = |name: &CString| {
                let mut symbol = ptr::null();
                self.check((self.lowered_name)(program, name.as_ptr(), &mut symbol))?;
                Ok(CStr::from_ptr(symbol).to_owned())
            };
            Ok(Compiled {
                image,
                ptx,
                symbols: source
                    .names
                    .iter()
                    .map(lower)
                    .collect::<Result<_, String>>()?,
                warnings: log,
            })
        }
    }

    /// # Safety
    /// `program` is live.
    unsafe fn read(&self, program: Program, (get_size, get): Getter) -> Result<Vec<u8>, String> {
        let mut size = 0;
        // SAFETY: the caller's promise; the buffer has the size that NVRTC asked for.
        unsafe {
            self.check(get_size(program, &mut size))?;
            let mut bytes = vec![0; size];
            if size > 0 {
                self.check(get(program, bytes.as_mut_ptr()))?;
            }
            Ok(bytes)
        }
    }

    fn check(&self, status: Status) -> Result<(), String> {
        match status {
            0 => Ok(()),
            // SAFETY: it accepts any number, and returns a static C string.
            _ => Err(unsafe { CStr::from_ptr((self.describe)(status)) }
                .to_string_lossy()
                .into_owned()),
        }
    }
}
