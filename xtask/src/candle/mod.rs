//! `cargo xtask candle`: checks `cuda-graph-candle`, or builds it for a GPU and bundles it.
//!
//! That crate has a workspace and a target folder of its own, so no other task builds candle.

mod stand_ins;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::bundle::{self, artifacts};
use crate::setup::Setup;
use crate::shell::{Run, heading, target_dir, workspace, write_script};
use crate::{pages, wheels};

/// Hopper. The kernels are PTX, so later GPUs run them too.
const DEFAULT_COMPUTE_CAPABILITY: &str = "90";

/// Lints both sets of features, and runs the tests that need no GPU: on the CPU, and with real candle on the simulator.
pub fn check() -> Result<()> {
    let mut build = Build::new("simulated")?;
    build.setup = build.setup.with_nvrtc()?;
    heading("candle: rustfmt");
    build.cargo("fmt --check").run()?;
    heading("candle: the tests, on the CPU");
    build.cargo("test --locked").run()?;
    heading("candle: the tests, on the simulator");
    for tests in [
        "--lib --test suite -- --skip ::cpu",
        "--test suite -- --ignored simulated_",
    ] {
        (build.cargo(&format!("test --locked --features cuda {tests}")))
            .env("LD_LIBRARY_PATH", build.libraries())
            .env("CUDA_GRAPH_SIMULATE", "1")
            .run()?;
    }
    heading("candle: clippy, without and with CUDA");
    build.cargo("clippy --locked -- -D warnings").run()?;
    (build.cargo("clippy --locked --features cuda --all-targets -- -D warnings")).run()?;
    heading("candle: a crate outside the checkout");
    check_outside(&build)?;
    heading("candle: rustdoc");
    (build.cargo("doc --locked --features cuda --no-deps"))
        .env("RUSTDOCFLAGS", "-D warnings")
        .run()
}

/// Follows the manual's first steps.
fn check_outside(build: &Build) -> Result<()> {
    const PAGE: &str = "docs/candle.md";
    let scratch = tempfile::tempdir()?;
    let folder = scratch.path().join("outside");
    build.cargo("new --quiet --lib").arg(&folder).run()?;
    pages::follow(&mut Command::new("bash"), PAGE, "cargo add", &folder)?;
    pages::use_locked_versions("cuda-graph-candle/Cargo.lock", &folder)?;
    let code = pages::block(PAGE, "rust", "Traced")?;
    let line = pages::block("README.md", "rs", "traced.call")?;
    ensure!(
        code.contains(line.trim()),
        "the README's line is not the one in {PAGE}"
    );
    fs::write(
        folder.join("src/lib.rs"),
        format!("#![allow(dead_code)]\n{code}"),
    )?;
    build.cargo("check --quiet").current_dir(folder).run()
}

/// Puts the tests, the examples, the benchmark and their models in `dir`.
pub fn bundle(dir: &Path) -> Result<()> {
    let (build, dir) = (Build::new("gpu")?, &std::path::absolute(dir)?);
    bundle::prepare(dir).with_context(|| format!("cannot make a bundle in {}", dir.display()))?;
    heading("candle: building for CUDA, which takes many minutes the first time");
    let release = "--locked --release --features cuda,candle-core/cudnn";
    for (targets, kind, folder) in [
        ("--test suite", "test", "tests"),
        ("--tests", "lib", "tests"),
        (
            "--example embed --example fixed_shapes --example generate",
            "example",
            "examples",
        ),
        ("--bench candle", "bench", "bench"),
    ] {
        for program in artifacts::build(
            &mut build.cargo(&format!("build {release} {targets}")),
            kind,
        )? {
            program.strip_to(&dir.join(folder).join(&program.name))?;
        }
    }
    fs::copy(
        workspace().join("cuda-graph-candle/benches/in_pytorch.py"),
        dir.join("reference.py"),
    )?;
    heading("candle: the models");
    // It makes no CUDA call, so the stand-ins are all that it needs to start.
    (build.cargo(&format!("run {release} --example pack_models --")))
        .arg(dir.join(bundle::MODELS))
        .env("LD_LIBRARY_PATH", build.libraries())
        .run()?;
    bundle::pack(dir)?;
    bundle::check_size(dir, 56 << 20)
}

struct Build {
    setup: Setup,
    target: PathBuf,
    /// Which of candle's kernels `nvcc.sh` compiles.
    kernels: &'static str,
}

impl Build {
    fn new(kernels: &'static str) -> Result<Self> {
        let build = Self {
            setup: Setup::pinned(&wheels::CUDA_13_0_NVCC, None)?,
            target: target_dir().join("candle"),
            kernels,
        };
        fs::create_dir_all(build.libraries())?;
        write_script(&build.nvcc(), include_str!("nvcc.sh"))?;
        stand_ins::write(
            &mut build.cargo("metadata --locked --features cuda --format-version 1"),
            (build.setup.shared_library()).context("the toolkit has no shared runtime")?,
            &build.libraries(),
        )?;
        Ok(build)
    }

    fn nvcc(&self) -> PathBuf {
        self.target.join("tools/nvcc")
    }

    fn libraries(&self) -> PathBuf {
        self.target.join("tools/lib")
    }

    fn cargo(&self, line: &str) -> Command {
        let real_nvcc = self
            .setup
            .toolkit
            .as_ref()
            .and_then(|toolkit| toolkit.nvcc.as_ref());
        let capability = env::var("CUDA_COMPUTE_CAP").unwrap_or(DEFAULT_COMPUTE_CAPABILITY.into());
        let mut cargo = self.setup.cargo(line);
        cargo
            .current_dir(workspace().join("cuda-graph-candle"))
            .env("CARGO_TARGET_DIR", &self.target)
            .env("NVCC", self.nvcc())
            .env("KERNELS", self.kernels)
            .envs(real_nvcc.map(|nvcc| ("REAL_NVCC", nvcc)))
            .env("CUDA_COMPUTE_CAP", capability)
            .env("CUDARC_CUDA_VERSION", "13000")
            .env("LIBRARY_PATH", self.libraries());
        cargo
    }
}
