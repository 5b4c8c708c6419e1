//! `cargo xtask released`: what was written against the last release still works.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::setup::{Needs, Setup};
use crate::shell::{Run, heading, workspace};

/// The commit of the last release.
const RELEASE: &str = "b686fe4";

/// Its examples that run on the simulator. The others need a GPU or other libraries, and are only built.
const SIMULATED_EXAMPLES: [&str; 5] = ["decode", "jacobi", "picture", "pipeline", "stencil"];

pub fn run() -> Result<()> {
    let old = extract(&["api", "cuda-graph/examples", "interop"])?;
    heading("The released API");
    for list in fs::read_dir(old.path().join("api"))? {
        let name = Path::new("api").join(list?.file_name());
        let [released, now] =
            [old.path(), &workspace()].map(|root| fs::read_to_string(root.join(&name)));
        let (released, now) = (released?, now?);
        let gone = missing_lines(&released, &now);
        ensure!(
            gone.is_empty(),
            "{} has lost released lines:\n{}",
            name.display(),
            gone.join("\n")
        );
        eprintln!(
            "{} still has its {} released lines",
            name.display(),
            released.lines().count()
        );
    }

    heading("The released examples, with this library");
    // They all become examples of the released interop package, which then stands alone.
    let package = old.path().join("interop");
    for example in fs::read_dir(old.path().join("cuda-graph/examples"))? {
        let example = example?;
        fs::rename(
            example.path(),
            package.join("examples").join(example.file_name()),
        )?;
    }
    fs::write(package.join("Cargo.toml"), manifest())?;
    // The dependencies keep the versions that the workspace was tested with.
    fs::copy(workspace().join("Cargo.lock"), package.join("Cargo.lock"))?;
    let setup = Setup::for_this_machine(Needs::Nvcc)?;
    setup
        .cargo("build --quiet --examples")
        .current_dir(&package)
        .run()?;
    for name in SIMULATED_EXAMPLES {
        eprintln!("{name}");
        (setup
            .cargo(&format!("run --quiet --example {name}"))
            .current_dir(&package))
        .env("CUDA_GRAPH_SIMULATE", "1")
        .env_remove("CUDA_GRAPH_REQUIRE_GPU")
        .read()?;
    }
    Ok(())
}

/// A temporary folder that holds these paths as they were released.
pub fn extract(paths: &[&str]) -> Result<TempDir> {
    let dir = tempfile::tempdir()?;
    let archive = dir.path().join("released.tar");
    (Command::new("git").current_dir(workspace()))
        .args(["archive", "--output"])
        .arg(&archive)
        .arg(RELEASE)
        .args(paths)
        .run()
        .context("the release is read from git, so the clone needs its whole history")?;
    Command::new("tar")
        .arg("-xf")
        .arg(archive)
        .current_dir(&dir)
        .run()?;
    Ok(dir)
}

fn missing_lines<'a>(released: &'a str, now: &str) -> Vec<&'a str> {
    let now: BTreeSet<_> = now.lines().collect();
    released
        .lines()
        .filter(|line| !now.contains(line))
        .collect()
}

fn manifest() -> String {
    let [library, simulator] = ["cuda-graph", "cuda-graph-sim"].map(|name| workspace().join(name));
    format!(
        r#"[workspace]
[package]
name = "cuda-graph-interop"
edition = "2024"
[dependencies]
anyhow = "1"
bytemuck = {{ version = "1.16", features = ["derive"] }}
cuda-graph = {{ version = "0.1.0", path = {library:?}, features = ["cudarc"] }}
cuda-graph-sim = {{ path = {simulator:?} }}
cudarc = {{ version = "0.19.10", default-features = false, features = ["cuda-13000", "driver", "dynamic-loading", "nvrtc", "std"] }}
libloading = "0.9"
serde_json = "1"
[profile.dev]
debug = false
"#
    )
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_line_that_goes_or_changes_is_missed_and_a_new_one_is_not() {
        let missing =
            super::missing_lines("fn a()\nfn b(u8)\nfn c()\n", "fn b(u16)\nfn c()\nfn d()\n");
        assert_eq!(missing, ["fn a()", "fn b(u8)"]);
    }
}
