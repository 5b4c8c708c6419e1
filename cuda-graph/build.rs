//! Checks the toolkit's version, and passes what `cuda-graph-sys` found on to our dependents.

use std::env;
use std::process::ExitCode;

/// CUDA 12.8, the first runtime that launches kernels loaded from PTX.
const MINIMUM_VERSION: u32 = 12080;

fn main() -> ExitCode {
    println!("cargo::rerun-if-changed=build.rs");
    let from_sys = |key| env::var(format!("DEP_CUDA_GRAPH_SYS_{key}")).ok();

    let version: u32 = (from_sys("VERSION").and_then(|number| number.parse().ok()))
        .expect("cuda-graph-sys exports its version");
    if version < MINIMUM_VERSION {
        eprintln!(
            "error: cuda-graph needs CUDA 12.8 or later, and the toolkit in {} is {}.{}. Set \
             CUDA_PATH to a newer toolkit, or set CUDA_GRAPH_NO_TOOLKIT=1 to build without one and \
             load CUDA 13 at run time. cuda-graph-sys alone works from CUDA 12.0.",
            from_sys("ROOT").unwrap_or_default(),
            version / 1000,
            version % 1000 / 10,
        );
        return ExitCode::FAILURE;
    }

    // Cargo shows `DEP_*` to direct dependents only. Ours see these as `DEP_CUDA_GRAPH_<key>`.
    for key in [
        "INCLUDE", "ROOT", "LIB_DIR", "VERSION", "LINK", "NVCC", "BINDINGS",
    ] {
        if let Some(value) = from_sys(key) {
            println!("cargo::metadata={key}={value}");
        }
    }
    ExitCode::SUCCESS
}
