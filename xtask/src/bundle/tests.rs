//! `run.sh` over shell scripts that stand in for the programs.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use tempfile::TempDir;

use super::*;
use crate::shell::Outcome::{Failure, Success};
use crate::shell::Run;

fn bundle_of(programs: &[(&str, &str)]) -> Result<TempDir> {
    let dir = TempDir::with_prefix("a bundle ")?;
    prepare(dir.path())?;
    for (name, script) in programs {
        let path = dir.path().join(name);
        fs::create_dir_all(path.parent().unwrap())?;
        fs::write(&path, format!("#!/bin/sh\n{script}\n"))?;
        fs::set_permissions(path, PermissionsExt::from_mode(0o755))?;
    }
    Ok(dir)
}

fn run_sh(bundle: &TempDir, args: &[&str]) -> Command {
    let mut command = Command::new("bash");
    command.arg(bundle.path().join("run.sh")).args(args);
    command
}

#[test]
fn a_failure_or_a_hang_fails_the_run_but_does_not_end_it() -> Result<()> {
    let last = "echo \"gpu=$CUDA_GRAPH_REQUIRE_GPU $*\"";
    let bundle = bundle_of(&[
        ("tests/a", "exit 101"),
        ("tests/b", "exec sleep 60"),
        ("tests/c", last),
    ])?;
    let said = [
        "FAILED (101)",
        "TIMED OUT",
        "gpu=1 --include-ignored",
        "a filter",
    ];
    run_sh(&bundle, &["test", "a filter"])
        .env("RUN_TIMEOUT", "2")
        .expect(Failure, &said)?;
    Ok(())
}

#[test]
fn the_sanitizer_runs_without_the_free_list_or_deliberate_faults() -> Result<()> {
    let sanitizer = (
        "bin/compute-sanitizer",
        "echo \"list=$CUDA_GRAPH_FREE_LIST $*\"",
    );
    let bundle = bundle_of(&[("tests/a", ""), sanitizer])?;
    let path = format!("{}/bin:/usr/bin:/bin", bundle.path().display());
    let said = [
        "list=0",
        "--error-exitcode",
        "--report-api-errors no",
        "--skip faults_",
    ];
    run_sh(&bundle, &["sanitize"])
        .env("PATH", path)
        .expect(Success, &said)?;
    Ok(())
}

#[test]
fn running_nothing_is_a_failure() -> Result<()> {
    let bundle = bundle_of(&[])?;
    for (task, reason) in [
        ("bench", "holds nothing"),
        ("matrix", "--matrix"),
        ("tset", "usage"),
    ] {
        run_sh(&bundle, &[task]).expect(Failure, &[reason])?;
    }
    Ok(())
}

#[test]
fn only_an_earlier_bundle_is_cleared() -> Result<()> {
    let bundle = bundle_of(&[("tests/old", "")])?;
    prepare(bundle.path())?;
    assert!(!bundle.path().join("tests").exists());

    let other = bundle_of(&[("tests/precious", ""), ("run.sh", "")])?;
    assert!(prepare(other.path()).is_err());
    assert!(other.path().join("tests/precious").exists());
    Ok(())
}
