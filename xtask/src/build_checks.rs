//! What a user sees from the build scripts, checked by running cargo as they would.

use std::path::Path;
use std::{fs, io};

use anyhow::{Result, ensure};

use crate::setup::Setup;
use crate::shell::Outcome::{Failure, Success};
use crate::shell::{Run, heading};
use crate::wheels;

const CHECK_SYS: &str = "check -p cuda-graph-sys";

pub fn run() -> Result<()> {
    let scratch = tempfile::Builder::new().prefix("cuda graph ").tempdir()?;
    let empty = scratch.path().join("empty");
    fs::create_dir(&empty)?;
    let cuda_12 = Setup::pinned(&wheels::CUDA_12_8, None)?;
    let newest = Setup::pinned(&wheels::CUDA_13_5, None)?;

    heading("A wrong CUDA_PATH or link mode is an error");
    cuda_12
        .cargo(CHECK_SYS)
        .env("CUDA_PATH", &empty)
        .expect(Failure, &["CUDA_PATH", "cuda_runtime_api.h"])?;
    cuda_12
        .cargo(CHECK_SYS)
        .env("CUDA_GRAPH_LINK", "static")
        .expect(Failure, &["cudart_static"])?;

    heading("Without libclang, CUDA 13 builds and CUDA 12 says what to install");
    newest
        .cargo(CHECK_SYS)
        .env("LIBCLANG_PATH", &empty)
        .expect(Success, &["no libclang found"])?;
    cuda_12
        .cargo(CHECK_SYS)
        .env("LIBCLANG_PATH", &empty)
        .expect(Failure, &["pip install libclang"])?;

    heading("Retargeting a symlink, in a path with a space, rebuilds");
    switching_toolkits_rebuilds(&cuda_12, &scratch.path().join("cuda"))?;

    heading("A toolkit that is too old for cuda-graph is named, with the way out");
    (Setup::pinned(&wheels::CUDA_12_4, None)?.cargo("check -p cuda-graph")).expect(
        Failure,
        &["needs CUDA 12.8", "is 12.4", "CUDA_GRAPH_NO_TOOLKIT"],
    )?;

    heading("The documentation builds as on docs.rs");
    (cuda_12.cargo("doc --offline --no-deps -p cuda-graph-sys -p cuda-graph"))
        .envs([("CUDA_PATH", &empty), ("LIBCLANG_PATH", &empty)])
        .env("DOCS_RS", "1")
        .env("RUSTDOCFLAGS", "-D warnings")
        .expect(Success, &[])?;
    Ok(())
}

fn switching_toolkits_rebuilds(setup: &Setup, link: &Path) -> Result<()> {
    // Both are fetched first, so that only the link is newer than the last build.
    let toolkits = [
        (wheels::CUDA_12_8.fetch()?, "libcudart.so.12"),
        (wheels::CUDA_13_5.fetch()?, "cudart_static"),
    ];
    let check = || {
        let mut cargo = setup.cargo(CHECK_SYS);
        cargo
            .args(["--message-format=json", "--verbose"])
            .env("CUDA_PATH", link.join(""));
        cargo
    };
    for (toolkit, runtime) in toolkits {
        symlink(&toolkit, link)?;
        check().expect(Success, &[runtime])?;
        let again = check().expect(Success, &[])?;
        ensure!(
            again.contains("Fresh cuda-graph-sys"),
            "an unchanged toolkit caused a rebuild:\n{again}"
        );
        fs::remove_file(link).or_else(|_| fs::remove_dir(link))?;
    }
    Ok(())
}

fn symlink(to: &Path, link: &Path) -> io::Result<()> {
    #[cfg(windows)]
    return std::os::windows::fs::symlink_dir(to, link);
    #[cfg(not(windows))]
    std::os::unix::fs::symlink(to, link)
}
