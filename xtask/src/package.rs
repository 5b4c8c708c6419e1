//! `cargo xtask package`: a crate outside the checkout, against the packages and against git.

use std::env::consts::EXE_SUFFIX;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::setup::Setup;
use crate::shell::{Outcome, Run, heading, target_dir, workspace};
use crate::{driver, packages, wheels};

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn run() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let outside = scratch.path().join("outside");

    heading("Packaging");
    let mut patches = String::from("[patch.crates-io]\n");
    // The builds below verify the packages, and reuse compiled dependencies where cargo would not.
    (Setup::without_toolkit()
        .cargo("package --no-verify --allow-dirty")
        .args(packages::published_args()?))
    .run()?;
    for package in packages::all()?.iter().filter(|package| package.published) {
        let folder = format!("{}-{VERSION}", package.name);
        let archive = target_dir().join(format!("package/{folder}.crate"));
        Command::new("tar")
            .arg("-xzf")
            .arg(archive)
            .current_dir(&scratch)
            .run()?;
        patches += &format!(
            "{} = {{ path = {:?} }}\n",
            package.name,
            scratch.path().join(folder)
        );
    }

    heading("The packaged examples");
    let packaged = scratch.path().join(format!("cuda-graph-{VERSION}"));
    // The package's lock file names the others as if they came from a registry.
    fs::copy(workspace().join("Cargo.lock"), packaged.join("Cargo.lock"))?;
    let config = scratch.path().join("patches.toml");
    fs::write(&config, &patches)?;
    (Setup::without_toolkit().cargo("check --quiet --examples --features nvrtc --config"))
        .arg(config)
        .current_dir(packaged)
        .run()?;

    write_crate(&outside, &format!("cuda-graph = \"{VERSION}\"\n{patches}"))?;
    for (toolkit, link, built) in [
        (wheels::CUDA_13_0, None, "CUDA 13000 by static"),
        (wheels::CUDA_13_0, Some("shared"), "CUDA 13000 by shared"),
        (wheels::CUDA_12_8, None, "CUDA 12080 by load"),
    ] {
        heading(format!("From the packages: {built}"));
        build_and_run(&outside, &Setup::pinned(&toolkit, link)?, built)?;
    }

    heading("From the last commit, by its git URL");
    let url = format!("file://{}", workspace().display());
    write_crate(&outside, &format!("cuda-graph = {{ git = {url:?} }}"))?;
    build_and_run(
        &outside,
        &Setup::pinned(&wheels::CUDA_13_0, None)?,
        "CUDA 13000 by static",
    )
}

fn write_crate(dir: &Path, dependencies: &str) -> Result<()> {
    fs::create_dir_all(dir.join("src"))?;
    fs::write(dir.join("src/main.rs"), include_str!("../outside/main.rs"))?;
    fs::write(dir.join("build.rs"), include_str!("../outside/build.rs"))?;
    // With the workspace's versions and profile, its compiled dependencies serve here too.
    fs::copy(workspace().join("Cargo.lock"), dir.join("Cargo.lock"))?;
    let manifest = format!(
        "[package]\nname = \"outside\"\nedition = \"2024\"\n\
         [workspace]\n\
         [profile.dev]\ndebug = \"line-tables-only\"\n\
         [dependencies]\n{dependencies}"
    );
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
