//! The part of a bundle that tries each runtime and each link mode on the GPU.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use super::artifacts;
use crate::setup::Setup;
use crate::shell::{Run, heading};
use crate::wheels::{self, Wheels};

/// Compressed, since it holds the suite three times.
pub const ARCHIVE: &str = "matrix.tar.xz";

const SUITE: &str = "--workspace --features nvrtc --test suite --test conformance";
/// Alone, so that it calls the runtime as a user's program does, without `intercept`.
const CONSUMER: &str = "-p cuda-graph-consumer --test consumer";

/// Other libraries and contexts in the process. Its examples go with it.
const INTEROP: &str = "--workspace --features nvrtc --test guest";

const ROWS: [(Wheels, &str, &[&str]); 5] = [
    (wheels::CUDA_13_0_NVCC, "static", &[SUITE, CONSUMER]),
    (wheels::CUDA_13_0_NVCC, "shared", &[CONSUMER]),
    (wheels::CUDA_13_0_NVCC, "load", &[CONSUMER]),
    (wheels::CUDA_12_9, "static", &[SUITE]),
    (wheels::CUDA_12_8, "load", &[SUITE, INTEROP]),
];

/// Each row is a folder `<toolkit>-<link mode>` with its programs, and its runtime in `lib`.
pub fn write(bundle: &Path) -> Result<()> {
    let staging = tempfile::tempdir()?;
    for (toolkit, link, selections) in ROWS {
        let name = format!("{}-{link}", toolkit.name);
        heading(&name);
        let (setup, row) = (
            Setup::pinned(&toolkit, Some(link))?,
            staging.path().join(name),
        );
        for selection in selections {
            for test in artifacts::build(
                &mut setup.cargo(&format!("test --no-run {selection}")),
                "test",
            )? {
                test.strip_to(&row.join("tests").join(&test.name))?;
            }
        }
        if selections.contains(&INTEROP) {
            for example in artifacts::build(
                &mut setup.cargo("build -p cuda-graph-interop --examples"),
                "example",
            )? {
                example.strip_to(&row.join("examples").join(&example.name))?;
            }
        }
        if link != "static" {
            let library = setup
                .shared_library()
                .context("the toolkit has no shared runtime")?;
            fs::create_dir(row.join("lib"))?;
            fs::copy(
                library,
                row.join("lib")
                    .join(library.file_name().context("it has no name")?),
            )?;
        }
    }
    Command::new("tar")
        .args([super::COMPRESSION, "-cf"])
        .arg(bundle.join(ARCHIVE))
        .arg(".")
        .current_dir(&staging)
        .run()
}
