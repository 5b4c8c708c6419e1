//! `cargo xtask msrv`: the Rust libraries under the Rust that `rust-version` names.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::packages;
use crate::setup::{Needs, Setup};
use crate::shell::{Outcome, Run, heading, target_dir};

const MSRV: &str = env!("CARGO_PKG_RUST_VERSION");

pub fn run() -> Result<()> {
    let bin = toolchain()?;
    Command::new(bin.join("rustc"))
        .arg("--version")
        .expect(Outcome::Success, &[&format!("rustc {MSRV}.")])?;
    for (setup, what) in [
        (Setup::for_this_machine(Needs::Nvcc)?, "with a toolkit"),
        (Setup::without_toolkit(), "without a toolkit"),
    ] {
        heading(format!("Rust {MSRV}, {what}"));
        let mut cargo = setup.command(bin.join("cargo"));
        // Not `--all-features`: `cudarc` builds only once a program has chosen its CUDA version.
        cargo
            .args(["check", "--locked"])
            .args(packages::library_args()?);
        cargo
            .env("RUSTC", bin.join("rustc"))
            .env("CARGO_TARGET_DIR", target_dir().join("msrv"));
        if cfg!(target_os = "linux") {
            // conda-forge's rustc would look for conda-forge's linker.
            cargo.env("RUSTFLAGS", "-Clinker=cc");
        }
        cargo.run()?;
    }
    Ok(())
}

/// The `bin` folder of rustup's toolchain if that is installed, and otherwise of conda-forge's.
fn toolchain() -> Result<PathBuf> {
    let rustup = Command::new("rustup")
        .args(["which", "--toolchain", MSRV, "rustc"])
        .env("RUSTUP_AUTO_INSTALL", "0")
        .output();
    if let Some(found) = rustup.ok().filter(|output| output.status.success()) {
        return Ok(PathBuf::from(String::from_utf8(found.stdout)?.trim()).with_file_name(""));
    }
    let prefix = target_dir().join(format!("rust-{MSRV}"));
    if !prefix.join("bin/cargo").is_file() {
        let std = format!("rust-std-{}-unknown-linux-gnu", env::consts::ARCH);
        Command::new("micromamba")
            .args([
                "create",
                "--yes",
                "--quiet",
                "--no-deps",
                "--channel",
                "conda-forge",
                "--prefix",
            ])
            .arg(&prefix)
            .args([format!("rust={MSRV}"), format!("{std}={MSRV}")])
            .run()
            .with_context(|| {
                format!("Rust {MSRV} is needed: run `rustup toolchain install {MSRV}`")
            })?;
    }
    Ok(prefix.join("bin"))
}
