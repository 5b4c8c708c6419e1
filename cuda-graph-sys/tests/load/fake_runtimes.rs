//! The runtime is loaded once, so each test runs again in a process of its own.

use std::ffi::CStr;
use std::process::Command;
use std::{env, fs, thread};

use cuda_graph_sys::*;

use crate::common::{c_compiler, output};

const IN_CHILD: &str = "CUDA_GRAPH_SYS_TEST_CHILD";
const SONAME: &str = env!("CUDA_GRAPH_SYS_SONAME");
const MAJOR: u32 = CUDART_VERSION / 1000;

/// Builds `source`, if any, as the runtime, and runs `check` where `variable` leads to it.
fn with_runtime(variable: &str, source: Option<&str>, check: fn()) {
    if env::var_os(IN_CHILD).is_some() {
        return check();
    }
    let dir = tempfile::tempdir().unwrap();
    let library = dir.path().join(SONAME);
    if let Some(source) = source {
        let file = dir.path().join("runtime.c");
        fs::write(&file, source).unwrap();
        output(
            c_compiler()
                .arg("-shared")
                .arg(file)
                .arg("-o")
                .arg(&library),
        )
        .unwrap();
    }
    let child = Command::new(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap()])
        .env(IN_CHILD, "1")
        .env_remove("CUDA_GRAPH_RUNTIME")
        .env(
            variable,
            if variable == "CUDA_GRAPH_RUNTIME" {
                &library
            } else {
                dir.path()
            },
        )
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&child.stdout);
    assert!(
        child.status.success() && report.contains("1 passed"),
        "{report}"
    );
}

/// A runtime of `version` with seven devices, and no other function.
fn runtime(version: u32) -> String {
    format!(
        "int cudaRuntimeGetVersion(int *version) {{ *version = {version}; return 0; }}
         int cudaGetDeviceCount(int *count) {{ *count = 7; return 0; }}"
    )
}

fn device_count() -> Result<i32, cudaError_t> {
    let mut count = 0;
    // SAFETY: `count` is valid for writes.
    match unsafe { cudaGetDeviceCount(&mut count) } {
        cudaError_t::cudaSuccess => Ok(count),
        status => Err(status),
    }
}

fn assert_refused(reason: &str) {
    assert_eq!(
        device_count(),
        Err(cudaError_t::cudaErrorSharedObjectInitFailed)
    );
    let message = load_error().unwrap().to_string();
    for part in [
        reason,
        &env::var("CUDA_GRAPH_RUNTIME").unwrap(),
        &format!("CUDA {MAJOR} runtime"),
    ] {
        assert!(message.contains(part), "`{part}` is not in: {message}");
    }
}

#[test]
fn a_missing_library_is_an_error_that_still_has_a_text() {
    with_runtime("CUDA_GRAPH_RUNTIME", None, || {
        assert_refused("CUDA_GRAPH_RUNTIME");
        // SAFETY: the function takes any code and returns a static C string.
        let text = unsafe { CStr::from_ptr(cudaGetErrorString(device_count().unwrap_err())) };
        assert_eq!(text, c"the CUDA runtime could not be loaded");
    });
}

#[test]
fn another_library_is_refused() {
    with_runtime("CUDA_GRAPH_RUNTIME", Some("int unrelated;"), || {
        assert_refused("is not a CUDA runtime")
    });
}

#[test]
fn an_older_major_version_is_refused() {
    with_runtime("CUDA_GRAPH_RUNTIME", Some(&runtime(11080)), || {
        assert_refused("is CUDA 11.8")
    });
}

#[test]
fn a_newer_major_version_is_refused() {
    with_runtime("CUDA_GRAPH_RUNTIME", Some(&runtime(99000)), || {
        assert_refused("is CUDA 99.0")
    });
}

#[test]
fn a_missing_symbol_fails_only_its_own_function() {
    with_runtime("CUDA_GRAPH_RUNTIME", Some(&runtime(MAJOR * 1000)), || {
        // SAFETY: the function has no precondition.
        let status = unsafe { cudaDeviceSynchronize() };
        assert_eq!(status, cudaError_t::cudaErrorSharedObjectSymbolNotFound);
        assert!(load_error().is_none());
        assert_eq!([device_count(), device_count()], [Ok(7); 2]);
    });
}

#[cfg(target_os = "linux")]
#[test]
fn a_newer_minor_version_on_the_loaders_path_is_used() {
    with_runtime(
        "LD_LIBRARY_PATH",
        Some(&runtime(CUDART_VERSION + 10)),
        || {
            assert_eq!(device_count(), Ok(7));
        },
    );
}
