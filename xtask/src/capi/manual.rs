//! Runs the shell and CMake lines of the C library's pages as they are printed, outside the checkout.

use std::fs;

use anyhow::Result;

use crate::pages;
use crate::setup::Setup;
use crate::shell::{Run, heading};

const PAGE: &str = "docs/c-library.md";
/// Stands for the reader's C program. It needs no GPU.
const APP: &str =
    "#include <cuda_graph.h>\nint main(void) { return cgr_release() != CGR_RELEASE; }\n";

pub fn follow(setup: &Setup) -> Result<()> {
    heading(format!("Following {PAGE}"));
    let scratch = tempfile::tempdir()?;
    let folder = scratch.path();
    let bash = || {
        let mut bash = setup.command("bash".into());
        bash.env("PREFIX", folder.join("prefix"));
        bash
    };
    pages::follow(&mut bash(), PAGE, "c-install", folder)?;

    fs::write(folder.join("app.c"), APP)?;
    pages::follow(&mut bash(), PAGE, "pkg-config", folder)?;
    for program in ["app", "app-static"] {
        setup.command(folder.join(program)).run()?;
    }

    let Some((nvcc, toolkit)) =
        (setup.toolkit.as_ref()).and_then(|kit| Some((kit.nvcc.as_ref()?, kit)))
    else {
        eprintln!("There is no nvcc, so the pages' CMake projects are NOT built");
        return Ok(());
    };
    let project = pages::block(PAGE, "cmake", "find_package")?;
    fs::write(folder.join("CMakeLists.txt"), project)?;
    fs::write(folder.join("main.cu"), pages::block(PAGE, "cpp", "main")?)?;
    for page in [PAGE, "docs/porting.md"] {
        // These are the two variables that the page gives for a toolkit from wheels.
        let mut bash = bash();
        bash.env("CUDACXX", nvcc)
            .envs(toolkit.lib_dir.iter().map(|dir| ("LIBRARY_PATH", dir)));
        pages::follow(&mut bash, page, "cmake", folder)?;
    }
    Ok(())
}
