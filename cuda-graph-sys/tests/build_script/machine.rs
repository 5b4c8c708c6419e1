//! An imaginary machine in a temporary folder.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;

use tempfile::TempDir;

use crate::build::find::{Found, Search};
use crate::build::target::Target;
use crate::build::toolkit::Toolkit;

pub const X86: &str = "x86_64-unknown-linux-gnu";
pub const ARM: &str = "aarch64-unknown-linux-gnu";
pub const WINDOWS: &str = "x86_64-pc-windows-msvc";

pub struct Machine {
    root: TempDir,
    pub target: Target,
    pub variables: HashMap<&'static str, OsString>,
    /// The variables that searches have read.
    pub consulted: RefCell<Vec<String>>,
}

impl Machine {
    /// Every path on it has a space in it.
    pub fn new(triple: &str) -> Self {
        Self {
            root: TempDir::with_prefix_in(
                "a machine ",
                std::env::temp_dir().canonicalize().unwrap(),
            )
            .unwrap(),
            target: Target::from_triple(triple),
            variables: HashMap::new(),
            consulted: RefCell::default(),
        }
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.root.path().join(path)
    }

    fn with_parent(&self, path: &str) -> PathBuf {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    pub fn write(&self, path: &str, text: &str) {
        fs::write(self.with_parent(path), text).unwrap();
    }

    pub fn touch(&self, path: &str) {
        self.write(path, "");
    }

    pub fn symlink(&self, link: &str, to: &str) {
        std::os::unix::fs::symlink(self.path(to), self.with_parent(link)).unwrap();
    }

    /// Writes `base/include/cuda_runtime_api.h` alone.
    pub fn runtime_header(&self, base: &str, version: u32) {
        let text = format!("#if CUDART_VERSION > 1\n#endif\n#define CUDART_VERSION  {version}\r\n");
        self.write(&format!("{base}/include/cuda_runtime_api.h"), &text);
    }

    /// Writes a complete `base/include`.
    pub fn headers(&self, base: &str, version: u32) {
        self.runtime_header(base, version);
        self.touch(&format!("{base}/include/crt/host_defines.h"));
    }

    pub fn set_path(&mut self, variable: &'static str, path: &str) {
        self.variables.insert(variable, self.path(path).into());
    }

    pub fn search(&self) -> Result<Found, String> {
        let variable = |name: &str| {
            self.consulted.borrow_mut().push(name.to_owned());
            self.variables.get(name).cloned()
        };
        Search {
            variable: &variable,
            system_root: self.root.path(),
            target: &self.target,
        }
        .run()
    }

    #[track_caller]
    pub fn toolkit(&self) -> Toolkit {
        match self.search() {
            Ok(Found::Toolkit(toolkit)) => toolkit,
            other => panic!("no toolkit: {other:?}"),
        }
    }
}

#[track_caller]
pub fn assert_mentions(message: &str, parts: &[&str]) {
    for part in parts {
        assert!(message.contains(part), "`{part}` is not in: {message}");
    }
}
