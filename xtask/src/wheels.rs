//! Fetches pinned wheels into the target folder, without root.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::{Run, target_dir};

/// Wheels that are installed together into one folder.
pub struct Wheels {
    /// The folder's name. Change it with the pins, since an existing folder is taken as it is.
    pub name: &'static str,
    pub pins: &'static [&'static str],
}

macro_rules! wheels {
    ($name:literal: $($pin:literal),*) => { Wheels { name: $name, pins: &[$($pin),*] } };
}

pub const CUDA_12_0: Wheels = wheels!("cuda-12.0":
    "nvidia-cuda-runtime-cu12==12.0.146", "nvidia-cuda-nvcc-cu12==12.0.140");
pub const CUDA_12_4: Wheels = wheels!("cuda-12.4":
    "nvidia-cuda-runtime-cu12==12.4.127", "nvidia-cuda-nvcc-cu12==12.4.131");
pub const CUDA_12_8: Wheels = wheels!("cuda-12.8":
    "nvidia-cuda-runtime-cu12==12.8.90", "nvidia-cuda-nvcc-cu12==12.8.93");
pub const CUDA_12_9: Wheels = wheels!("cuda-12.9":
    "nvidia-cuda-runtime-cu12==12.9.79", "nvidia-cuda-nvcc-cu12==12.9.86");
pub const CUDA_13_0: Wheels = wheels!("cuda-13.0":
    "nvidia-cuda-runtime==13.0.96", "nvidia-cuda-crt==13.0.88");
pub const CUDA_13_0_NVCC: Wheels = wheels!("cuda-13.0-nvcc":
    "nvidia-cuda-runtime==13.0.96", "nvidia-cuda-crt==13.0.88",
    "nvidia-cuda-nvcc==13.0.88", "nvidia-nvvm==13.0.88", "nvidia-cuda-cccl==13.0.85");
/// The newest release.
pub const CUDA_13_5: Wheels = wheels!("cuda-13.5":
    "nvidia-cuda-runtime==13.5.76", "nvidia-cuda-crt==13.5.79");
pub const LIBCLANG: Wheels = wheels!("libclang-18": "libclang==18.1.1");
/// The oldest release that `cuda-graph` supports, so that every supported driver takes its PTX.
const NVRTC: Wheels = wheels!("nvrtc-12.8.93": "nvidia-cuda-nvrtc-cu12==12.8.93");

/// NVRTC's shared library, fetched if this is its first use.
pub fn nvrtc_library() -> Result<PathBuf> {
    let file = if cfg!(windows) {
        "bin/nvrtc64_120_0.dll"
    } else {
        "lib/libnvrtc.so.12"
    };
    Ok(NVRTC.fetch()?.join("nvidia/cuda_nvrtc").join(file))
}

impl Wheels {
    /// The folder, fetched if this is its first use.
    pub fn fetch(&self) -> Result<PathBuf> {
        let parent = target_dir().join("wheels");
        let folder = parent.join(self.name);
        if folder.is_dir() {
            return Ok(folder);
        }
        eprintln!("Fetching {} into {}", self.pins.join(" "), folder.display());
        fs::create_dir_all(&parent)?;
        // Renamed once complete, so that an interrupted download is never mistaken for a toolkit.
        let partial = tempfile::tempdir_in(&parent)?;
        let unpacked = partial.path().join(self.name);
        Command::new(if cfg!(windows) { "python" } else { "python3" })
            .args([
                "-m",
                "pip",
                "install",
                "--quiet",
                "--no-deps",
                "--only-binary=:all:",
                "--target",
            ])
            .arg(&unpacked)
            .args(self.pins)
            .env("PIP_ROOT_USER_ACTION", "ignore")
            .env("PIP_DISABLE_PIP_VERSION_CHECK", "1")
            .run()
            .with_context(|| {
                format!(
                    "fetching {} needs Python with pip, and a network",
                    self.name
                )
            })?;
        match fs::rename(unpacked, &folder) {
            // Another xtask may have got there first.
            Err(error) if !folder.is_dir() => Err(error.into()),
            _ => Ok(folder),
        }
    }
}
