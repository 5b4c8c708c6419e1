//! `cargo xtask test`: every test that this machine can run.

use std::env;
use std::process::Command;

use anyhow::Result;

use crate::setup::{Needs, Setup};
use crate::shell::{Run, heading};
use crate::{capi, driver};

/// The test programs that run on a GPU or on the simulator, whichever they find.
pub const BEHAVIOURAL: &str = "--test suite --test compile --test full_device --test conformance";

pub fn run(args: &[String]) -> Result<()> {
    let rust = rust_tests(args);
    // The C programs take no filter, so a filtered run leaves them out.
    if args.is_empty() && cfg!(target_os = "linux") {
        return rust.and(capi::test());
    }
    rust
}

fn rust_tests(args: &[String]) -> Result<()> {
    let setup = Setup::for_this_machine(Needs::Nvcc)?.with_nvrtc()?;
    let test = |targets: &str| {
        let mut cargo = setup.cargo(&format!(
            "test --workspace --features nvrtc --no-fail-fast {targets} --"
        ));
        cargo.args(args);
        cargo
    };
    if !uses_gpu() {
        heading(
            "No GPU is in use: tests run on the simulator, and those that need a GPU are ignored",
        );
        return test("").run();
    }
    heading("On the GPU");
    let on_gpu = including_gpu_tests(&mut test("")).run();
    heading("On the simulator");
    let simulated = test(BEHAVIOURAL)
        .env("CUDA_GRAPH_SIMULATE", "1")
        .env_remove("CUDA_GRAPH_REQUIRE_GPU")
        .run();
    on_gpu.and(simulated)
}

pub fn uses_gpu() -> bool {
    let simulate = env::var_os("CUDA_GRAPH_SIMULATE").is_some_and(|value| value == "1");
    !simulate && driver::with_gpu().is_some()
}

/// Extends a `cargo test ... --` to the tests that are ignored for want of a GPU.
pub fn including_gpu_tests(cargo: &mut Command) -> &mut Command {
    // A test called `not_built` only stands in for those that this build could not compile.
    cargo
        .args(["--include-ignored", "--skip", "not_built"])
        .env("CUDA_GRAPH_REQUIRE_GPU", "1")
}
