//! `cargo xtask c-package`: the installed package, as the manual and C++ projects use it, and under valgrind.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};

use super::install::Build;
use super::manual;
use super::programs::{LINKAGES, Outside, PREFIX, SEEDS};
use crate::setup::{Needs, Setup};
use crate::shell::{Outcome, Run, heading};

/// How many mistakes `ill_typed.cpp` can make.
const MISTAKES: u32 = 10;

pub fn test() -> Result<()> {
    let setup = Setup::for_this_machine(Needs::Nvcc)?;
    manual::follow(&setup)?;

    let outside = Outside::new(Build::Simulated, &setup)?;
    let valgrind = |program: &str| {
        let mut valgrind = outside.command("valgrind".into(), &setup)?;
        valgrind.args(["--quiet", "--error-exitcode=99", "--leak-check=full"]);
        // The library's devices and the simulator's threads last as long as the process.
        valgrind.args([
            "--show-leak-kinds=definite,indirect",
            "--errors-for-leak-kinds=definite,indirect",
        ]);
        // Without this, a thread that polls can starve the others.
        valgrind.arg("--fair-sched=yes");
        Outside::simulate(valgrind.arg(outside.path(program)), 0)
    };

    heading("The C tests under valgrind");
    valgrind(&outside.c_program(LINKAGES[0])?)?;

    heading("C++ that must not compile");
    for mistake in 0..=MISTAKES {
        let outcome = if mistake == 0 {
            Outcome::Success
        } else {
            Outcome::Failure
        };
        (outside.compiler("c++", "--cflags cuda-graph"))
            .args([
                "-std=c++17",
                "-fsyntax-only",
                &format!("-DMISTAKE={mistake}"),
                "cpp/ill_typed.cpp",
            ])
            .expect(outcome, &[])?;
    }

    heading("The CUDA C++ programs, which are built and NOT run");
    outside.cuda_programs(&setup)?;

    heading("The C++ tests as a CMake project, from a prefix that has been moved");
    let moved = outside.path("the moved prefix");
    fs::rename(outside.path(PREFIX), &moved)?;
    let cmake = || outside.command("cmake".into(), &setup);
    (cmake()?.args(["-S", "cpp", "-B", "build", "--log-level=WARNING"]))
        .env("CMAKE_PREFIX_PATH", &moved)
        .run()
        .context("this needs CMake 3.16 or later")?;
    cmake()?.args(["--build", "build", "--parallel"]).run()?;
    // CMake has told each program where its library is.
    Command::new(outside.path("build/well-typed")).run()?;
    for program in ["build/cpp-shared", "build/cpp-static"] {
        for seed in 0..SEEDS {
            Outside::simulate(&mut outside.command(outside.path(program), &setup)?, seed)?;
        }
    }
    heading("The C++ tests under valgrind");
    valgrind("build/cpp-shared")
}
