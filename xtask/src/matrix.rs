//! `cargo xtask matrix`: the tests against each supported toolkit, and against none.

use std::time::Instant;

use anyhow::{Result, ensure};

use crate::setup::{SAFE_CRATE_MINIMUM, Setup};
use crate::shell::{Run, heading};
use crate::wheels::{self, Wheels};
use crate::{build_checks, driver, test};

/// The test programs of `cuda-graph-sys` whose outcome depends on the toolkit.
const SYS_TESTS: &str = "--test abi --test api --test intercept --test load --test snapshot";

/// A row looks for what differs between toolkits, so it leaves the long runs to `cargo xtask test`.
/// Optimising the simulator would then take longer than it saves.
const BRIEFLY: &str = "--config profile.dev.package.cuda-graph-sim.opt-level=0 \
    -- --skip soak_ --skip scale:: --skip stress::injection";
const CASES: &str = "10";

type Row = (&'static str, fn() -> Result<()>);

const ROWS: [Row; 8] = [
    ("13.0", || toolkit(&wheels::CUDA_13_0_NVCC, None)),
    ("13.5", || toolkit(&wheels::CUDA_13_5, Some("shared"))),
    ("12.9", || toolkit(&wheels::CUDA_12_9, None)),
    ("12.8", || toolkit(&wheels::CUDA_12_8, None)),
    ("none", || run_tests(&Setup::without_toolkit())),
    ("12.4", || toolkit(&wheels::CUDA_12_4, Some("shared"))),
    ("12.0", || toolkit(&wheels::CUDA_12_0, None)),
    ("build-script", build_checks::run),
];

pub fn run(chosen: &[String]) -> Result<()> {
    let names = ROWS.map(|(name, _)| name);
    for name in chosen {
        ensure!(
            names.contains(&name.as_str()),
            "no row is called `{name}`. They are: {}",
            names.join(", ")
        );
    }
    let mut outcomes = Vec::new();
    for (name, row) in ROWS {
        if chosen.is_empty() || chosen.iter().any(|it| it == name) {
            heading(format!("Matrix row {name}"));
            let start = Instant::now();
            outcomes.push((name, row(), start.elapsed()));
        }
    }
    heading("Matrix");
    for (name, outcome, time) in &outcomes {
        let verdict = outcome
            .as_ref()
            .map_or_else(|error| format!("FAILED: {error:#}"), |()| "ok".into());
        eprintln!("{name:<13}{:>4} s  {verdict}", time.as_secs());
    }
    ensure!(
        outcomes.iter().all(|(_, outcome, _)| outcome.is_ok()),
        "the matrix failed"
    );
    Ok(())
}

fn toolkit(wheels: &Wheels, link: Option<&str>) -> Result<()> {
    run_tests(&Setup::pinned(wheels, link)?.with_nvrtc()?)
}

fn run_tests(setup: &Setup) -> Result<()> {
    let version = setup.toolkit.as_ref().map(|toolkit| toolkit.version);
    if version.is_some_and(|version| version < SAFE_CRATE_MINIMUM) {
        return setup
            .cargo(&format!(
                "test --quiet -p cuda-graph-sys --features intercept {SYS_TESTS}"
            ))
            .run();
    }
    // The snapshot is 13.0's bindings, and 12.8's row runs the suite in load mode.
    let behavioural = version.map_or("", |_| test::BEHAVIOURAL);
    // The whole workspace is selected so that features, and so dependencies' builds, are those of
    // `cargo xtask test`.
    let targets = format!("{SYS_TESTS} {behavioural} --test consumer");
    let mut cargo = setup.cargo(&format!(
        "test --quiet --workspace --features nvrtc --no-fail-fast {targets} {BRIEFLY}"
    ));
    cargo.env("CUDA_GRAPH_CASES", CASES);
    let driver_runs_it = version
        .zip(driver::with_gpu())
        .is_some_and(|(toolkit, driver)| toolkit.major() <= driver.major());
    if test::uses_gpu() && driver_runs_it {
        test::including_gpu_tests(&mut cargo).run()
    } else {
        cargo
            .env("CUDA_GRAPH_SIMULATE", "1")
            .env_remove("CUDA_GRAPH_REQUIRE_GPU")
            .run()
    }
}
