//! Where a toolkit's shared libraries may lie on the machine that runs the program.

use std::env;
use std::path::{Path, PathBuf};

use crate::CUDART_VERSION;

/// The folders in which to look for one of CUDA's shared libraries that the system's loader does not find, best
/// first. They need not exist.
///
/// They are those of the file that `CUDA_GRAPH_RUNTIME` names, of the toolkit that the program was built with, of
/// the toolkits that `CUDA_PATH` and its kin name, and of the usual places to install one.
pub fn toolkit_library_dirs() -> Vec<PathBuf> {
    let runtimes = [
        variable("CUDA_GRAPH_RUNTIME"),
        option_env!("CUDA_GRAPH_SYS_SHARED_LIBRARY").map(PathBuf::from),
    ];
    let beside_runtimes = runtimes
        .iter()
        .flatten()
        .filter_map(|file| file.parent())
        .map(Path::to_owned);
    let variables = [
        "CUDA_PATH",
        "CUDA_HOME",
        "CUDA_ROOT",
        "CUDA_TOOLKIT_ROOT_DIR",
        "CONDA_PREFIX",
    ];
    let mut roots: Vec<_> = variables.into_iter().filter_map(variable).collect();
    if cfg!(unix) {
        let versioned = format!("/usr/local/cuda-{}", CUDART_VERSION / 1000);
        roots.extend(["/usr/local/cuda", &versioned, "/opt/cuda"].map(PathBuf::from));
    }
    let folders = if cfg!(windows) {
        ["bin", "bin/x64"]
    } else {
        ["lib64", "lib"]
    };
    let in_roots = roots
        .iter()
        .flat_map(|root| folders.map(|folder| root.join(folder)));
    beside_runtimes.chain(in_roots).collect()
}

pub(super) fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name)
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
}
