//! Type-checks the Rust libraries for Windows, whose compiler makes every C enum signed.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};

use crate::setup::{Needs, Setup};
use crate::shell::{Run, target_dir};

const TARGET: &str = "x86_64-pc-windows-msvc";

/// Those of Microsoft's headers that CUDA's include. Nothing that the bindings need comes from them.
const EMPTY_HEADERS: [&str; 3] = ["limits.h", "stdlib.h", "vadefs.h"];

pub fn check() -> Result<()> {
    (Command::new("rustup").args(["target", "add", TARGET]).run())
        .context("checking for Windows needs rustup")?;
    let headers = target_dir().join("windows-headers");
    fs::create_dir_all(&headers)?;
    EMPTY_HEADERS
        .iter()
        .try_for_each(|name| fs::write(headers.join(name), ""))?;
    let arguments = format!("-I'{}' -include stddef.h -ffreestanding", headers.display());
    let packages = "-p cuda-graph-sys -p cuda-graph -p cuda-graph-sim --features cuda-graph/nvrtc";
    Setup::for_this_machine(Needs::Nvcc)?
        .cargo(&format!(
            "clippy --locked --target {TARGET} {packages} -- -D warnings"
        ))
        .env(
            format!("BINDGEN_EXTRA_CLANG_ARGS_{}", TARGET.replace('-', "_")),
            arguments,
        )
        .run()
}
