//! Finding NVRTC, and the toolkit's headers, when the first source is compiled.

use std::env;
use std::path::{Path, PathBuf};

use cuda_graph_sys as sys;
use once_cell::sync::OnceCell;

use super::nvrtc::Nvrtc;
use crate::error::{Result, bail};

pub(super) struct Compiler {
    pub(super) nvrtc: Nvrtc,
    /// The folder of `cuda_fp16.h` and its kin, which NVRTC does not know by itself.
    pub(super) include: Option<PathBuf>,
}

/// A failure is not remembered, so that it can be tried again once NVRTC is installed.
pub(super) fn compiler() -> Result<&'static Compiler> {
    static COMPILER: OnceCell<Compiler> = OnceCell::new();
    COMPILER.get_or_try_init(|| {
        let (folders, mut attempts) = (sys::toolkit_library_dirs(), Vec::new());
        for path in candidates(&folders) {
            match Nvrtc::open(&path) {
                Ok(nvrtc) => {
                    let folders = path.parent().into_iter().chain(folders.iter().map(PathBuf::as_path));
                    let include = folders.filter_map(headers_beside).next();
                    return Ok(Compiler { nvrtc, include });
                }
                Err(why) => attempts.push(why),
            }
        }
        bail!(
            Unavailable,
            "cannot load NVRTC, which compiles CUDA C++ ({}). Install it with the CUDA toolkit, then put its \
             folder on the loader's path or set CUDA_GRAPH_NVRTC to the file {}",
            attempts.join("; "),
            file_name(sys::CUDART_VERSION / 1000)
        )
    })
}

fn candidates(folders: &[PathBuf]) -> Vec<PathBuf> {
    if let Some(file) = env::var_os("CUDA_GRAPH_NVRTC").filter(|file| !file.is_empty()) {
        return vec![file.into()];
    }
    // A driver that suits the runtime also takes the code of an older compiler.
    let names = (12..=sys::CUDART_VERSION / 1000).rev().map(file_name);
    let of_name = |name: String| {
        let files: Vec<_> = folders
            .iter()
            .map(|folder| folder.join(&name))
            .filter(|file| file.is_file())
            .collect();
        [name.into()].into_iter().chain(files)
    };
    names.flat_map(of_name).collect()
}

fn file_name(major: u32) -> String {
    if cfg!(windows) {
        format!("nvrtc64_{major}0_0.dll")
    } else {
        format!("libnvrtc.so.{major}")
    }
}

fn headers_beside(library_folder: &Path) -> Option<PathBuf> {
    let include = library_folder.parent()?.join("include");
    include.join("cuda_fp16.h").is_file().then_some(include)
}
