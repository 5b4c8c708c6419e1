//! `cargo xtask outside`: crates outside the checkout, which depend on it as the manual says.

use std::env::consts::EXE_SUFFIX;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::setup::Setup;
use crate::shell::{Outcome, Run, heading, target_dir, workspace};
use crate::{driver, pages, wheels};

pub fn run() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let setup = Setup::pinned(&wheels::CUDA_13_0, None)?.with_nvrtc()?;
    let bash = || setup.command("bash".into());
    for (page, name, command) in [
        ("README.md", "scale", "build"),
        ("docs/first-kernel.md", "saxpy", "test"),
    ] {
        heading(format!("Following {page}"));
        pages::follow(&mut bash(), page, "cargo add", scratch.path())?;
        let folder = scratch.path().join(name);
        pages::use_locked_versions("Cargo.lock", &folder)?;
        fs::write(
            folder.join("src/main.rs"),
            pages::block(page, "rust", "fn main")?,
        )?;
        (setup.cargo(command).arg("--quiet").current_dir(folder)).run()?;
    }

    let outside = scratch.path().join("outside");
    write_crate(&outside)?;
    pages::follow(&mut bash(), "docs/installing.md", "--path", &outside)?;
    for (toolkit, link, built) in [
        (wheels::CUDA_13_0, None, "CUDA 13000 by static"),
        (wheels::CUDA_13_0, Some("shared"), "CUDA 13000 by shared"),
        (wheels::CUDA_12_8, None, "CUDA 12080 by load"),
    ] {
        heading(format!("From the checkout: {built}"));
        build_and_run(&outside, &Setup::pinned(&toolkit, link)?, built)?;
    }

    heading("From the last commit, by its git URL");
    write_crate(&outside)?;
    let url = format!("file://{}", workspace().display());
    pages::follow(
        bash().env("URL", url),
        "docs/installing.md",
        "--git",
        &outside,
    )?;
    build_and_run(
        &outside,
        &Setup::pinned(&wheels::CUDA_13_0, None)?,
        "CUDA 13000 by static",
    )
}

fn write_crate(dir: &Path) -> Result<()> {
    fs::create_dir_all(dir.join("src"))?;
    fs::write(dir.join("src/main.rs"), include_str!("../outside/main.rs"))?;
    fs::write(dir.join("build.rs"), include_str!("../outside/build.rs"))?;
    pages::use_locked_versions("Cargo.lock", dir)?;
    let manifest = "[package]\nname = \"outside\"\nedition = \"2024\"\n";
    Ok(fs::write(dir.join("Cargo.toml"), manifest)?)
}

/// The program is started directly, since cargo would help it to find libraries.
fn build_and_run(dir: &Path, setup: &Setup, built: &str) -> Result<()> {
    setup.cargo("build --quiet").current_dir(dir).run()?;
    let program = target_dir().join(format!("debug/outside{EXE_SUFFIX}"));
    let version = setup
        .toolkit
        .as_ref()
        .context("the set-up has no toolkit")?
        .version;
    let usable = driver::with_gpu().is_some_and(|driver| driver.major() >= version.major());
    let answer = if usable {
        "Available: "
    } else {
        "Unavailable: "
    };
    let reached_the_runtime = format!("runtime {}.", version.major());
    eprint!(
        "{}",
        setup
            .command(program)
            .expect(Outcome::Success, &[built, answer, &reached_the_runtime])?
    );
    Ok(())
}
