//! `cargo xtask`: the project's set-up, test and packaging commands.

mod build_checks;
mod bundle;
mod candle;
mod capi;
mod driver;
mod kernels;
mod layers;
mod lint;
mod matrix;
mod msrv;
#[allow(dead_code, reason = "the rest is for the library")]
#[path = "../../cuda-graph/src/kernel/compile/nvrtc.rs"]
mod nvrtc;
mod outside;
mod packages;
mod pages;
mod setup;
mod shell;
mod test;
mod wheels;
mod windows;

/// The build script's own search, so that both agree on what is installed.
#[allow(dead_code, reason = "the rest is for the build script")]
#[path = "../../cuda-graph-sys/build"]
mod sys_build {
    pub mod find;
    pub mod target;
    pub mod toolkit;
    pub mod version;
}

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;

use setup::{Needs, Setup};
use shell::Run;

/// Sets up, tests and packages cuda-graph. What is not installed is fetched into the target folder
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run the stencil example, on a GPU if there is one
    Demo {
        /// Passed to the example
        #[arg(allow_hyphen_values = true)]
        args: Vec<String>,
    },
    /// Run every test that this machine can
    Test {
        /// Passed to each test program: a name filter, say
        #[arg(allow_hyphen_values = true)]
        args: Vec<String>,
    },
    /// Run rustfmt, clippy and rustdoc, with warnings as errors
    Lint,
    /// Compile each `kernels/*.cu` to the PTX file beside it
    Kernels {
        /// Write nothing, and fail if a PTX file is stale
        #[arg(long)]
        check: bool,
    },
    /// Build and test against each supported toolkit, and against none
    Matrix {
        /// Only these rows: 12.0, 12.4, 12.8, 12.9, 13.0, 13.5, none, build-script
        rows: Vec<String>,
    },
    /// Build crates outside the checkout that depend on it as the manual says
    Outside,
    /// Install the C library, its C and C++ headers, and its files for pkg-config and CMake
    CInstall {
        /// The folder that gets `include` and `lib`
        #[arg(long)]
        prefix: PathBuf,
        /// Build without optimisation
        #[arg(long)]
        debug: bool,
    },
    /// Install the C library in a temporary folder, and run programs built against it
    CTest,
    /// Test the installed C library from CMake and C++, and under valgrind
    CPackage,
    /// Check the Rust libraries with the oldest supported Rust
    Msrv,
    /// Put tests, examples and benchmarks in a folder, for a GPU machine that has no Rust
    Bundle {
        dir: PathBuf,
        /// Add what `run.sh matrix` needs: three runtimes and three link modes
        #[arg(long)]
        matrix: bool,
    },
    /// Lint cuda-graph-candle, and test it on the CPU and on the simulator
    Candle {
        /// Instead, build it for CUDA and put its programs and models in this folder
        #[arg(long, value_name = "DIR")]
        bundle: Option<PathBuf>,
    },
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Demo { args } => Setup::for_this_machine(Needs::Runtime)?
            .cargo("run --release -p cuda-graph --example stencil --")
            .args(args)
            .run(),
        Task::Test { args } => test::run(&args),
        Task::Lint => lint::run(),
        Task::Kernels { check } => kernels::run(check),
        Task::Matrix { rows } => matrix::run(&rows),
        Task::Outside => outside::run(),
        Task::CInstall { prefix, debug } => capi::install(&prefix, debug),
        Task::CTest => capi::test(),
        Task::CPackage => capi::test_package(),
        Task::Msrv => msrv::run(),
        Task::Bundle { dir, matrix } => bundle::run(&dir, matrix),
        Task::Candle { bundle: None } => candle::check(),
        Task::Candle { bundle: Some(dir) } => candle::bundle(&dir),
    }
}
