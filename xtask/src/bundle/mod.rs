//! `cargo xtask bundle`: programs and a script, for a GPU machine that has no Rust.

pub mod artifacts;
mod matrix;

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::capi;
use crate::setup::{Needs, Setup};
use crate::shell::{Run, heading, workspace, write_script};

const SCRIPT: &str = include_str!("run.sh");
/// They are packed into `ARCHIVE`, which `run.sh` unpacks on first use.
const PROGRAMS: [&str; 6] = ["tests", "examples", "bench", "c", "reference.py", MODELS];
/// The programs run in this folder, if there is one.
pub const MODELS: &str = "models";
const ARCHIVE: &str = "programs.tar.xz";
/// The programs repeat much of each other's code, which only so large a dictionary finds.
const COMPRESSION: &str = "--use-compress-program=xz --threads=1 --lzma2=preset=1,dict=128MiB";
const SIZE_LIMIT: u64 = 48 << 20;

/// Packages and test programs that check what compilers or cargo do, and so tell nothing about a GPU.
const NOT_BUNDLED: [&str; 3] = ["cuda-graph-sys", "xtask", "misuse"];

pub fn run(dir: &Path, with_matrix: bool) -> Result<()> {
    let setup = Setup::for_this_machine(Needs::Nvcc)?;
    let dir = &std::path::absolute(dir)?;
    prepare(dir).with_context(|| format!("cannot make a bundle in {}", dir.display()))?;

    heading("Tests");
    for test in artifacts::build(
        &mut setup.cargo("test --workspace --features nvrtc --test * --no-run"),
        "test",
    )? {
        if !NOT_BUNDLED.contains(&&*test.package) && !NOT_BUNDLED.contains(&&*test.name) {
            test.strip_to(
                &dir.join("tests")
                    .join(format!("{}.{}", test.package, test.name)),
            )?;
        }
    }
    heading("Examples");
    for example in artifacts::build(
        &mut setup.cargo(
            "build --release --workspace --exclude cuda-graph-capi --features nvrtc --examples",
        ),
        "example",
    )? {
        example.strip_to(&dir.join("examples").join(&example.name))?;
    }
    fs::copy(
        workspace().join("cuda-graph/examples/decode/reference.py"),
        dir.join("reference.py"),
    )?;
    heading("Benchmarks");
    // Built alone, so that no other package turns `intercept` on.
    for bench in artifacts::build(
        &mut setup.cargo("build --release -p cuda-graph-bench"),
        "bin",
    )? {
        ensure!(
            !bench.intercepted,
            "{} would measure the `intercept` feature",
            bench.name
        );
        bench.strip_to(&dir.join("bench").join(&bench.name))?;
    }
    heading("The C library");
    capi::bundle(&dir.join("c"), &setup)?;
    pack(dir)?;
    if with_matrix {
        matrix::write(dir)?;
    }
    check_size(dir, SIZE_LIMIT)
}

/// Moves the programs into the archive.
pub fn pack(dir: &Path) -> Result<()> {
    Command::new("tar")
        .args([COMPRESSION, "--remove-files", "-cf", ARCHIVE])
        .args(PROGRAMS.iter().filter(|name| dir.join(name).exists()))
        .current_dir(dir)
        .run()
}

pub fn check_size(dir: &Path, limit: u64) -> Result<()> {
    let size = size(dir)?;
    heading(format!(
        "{} holds {:.1} MiB",
        dir.display(),
        size as f64 / f64::from(1 << 20)
    ));
    ensure!(size < limit, "a bundle must stay under {} MiB", limit >> 20);
    Ok(())
}

/// Leaves `dir` with the script and no earlier programs. Refuses a folder that is not a bundle.
pub fn prepare(dir: &Path) -> Result<()> {
    fs::create_dir_all(dir)?;
    let script = dir.join("run.sh");
    let is_bundle =
        fs::read_to_string(&script).is_ok_and(|old| old.lines().take(2).eq(SCRIPT.lines().take(2)));
    ensure!(
        is_bundle || fs::read_dir(dir)?.next().is_none(),
        "it is neither empty nor an earlier bundle"
    );
    for path in PROGRAMS
        .iter()
        .chain(&[ARCHIVE, matrix::ARCHIVE])
        .map(|name| dir.join(name))
    {
        if path.is_dir() {
            fs::remove_dir_all(path)?;
        } else if path.exists() {
            fs::remove_file(path)?;
        }
    }
    write_script(&script, SCRIPT)
}

fn size(path: &Path) -> Result<u64> {
    if path.is_dir() {
        fs::read_dir(path)?.map(|entry| size(&entry?.path())).sum()
    } else {
        Ok(path.metadata()?.len())
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests;
