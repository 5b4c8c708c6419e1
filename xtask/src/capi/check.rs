//! `cargo xtask c-test`, and the C library's part of a bundle.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use super::install::{ARCHIVE, Build, HEADER, SONAME, exports};
use super::programs::{LINKAGES, MODULES, Outside, PREFIX, SEEDS, STRICT};
use crate::setup::{Needs, Setup};
use crate::shell::{Outcome, Run, copy_files, heading, workspace};
use crate::{driver, test::uses_gpu};

pub fn test() -> Result<()> {
    ensure!(
        cfg!(target_os = "linux"),
        "the C library is tested on Linux only"
    );
    let setup = Setup::for_this_machine(Needs::Nvcc)?;
    on_the_simulator(&setup)?;

    heading("The installed C library: its header, its symbols, and programs that link to it");
    let outside = Outside::new(Build::Debug, &setup)?;
    header_compiles(&outside)?;
    only_the_headers_functions_are_exported(&outside)?;
    let c_programs = LINKAGES.iter().map(|&linkage| outside.c_program(linkage));
    let c_programs = c_programs.collect::<Result<Vec<_>>>()?;
    let start = |name: &str| outside.command(outside.path(name), &setup);

    if !uses_gpu() {
        heading("No GPU is in use, so the CUDA C++ and PyTorch programs are NOT run");
        for name in c_programs.iter().filter(|_| driver::with_gpu().is_none()) {
            // Without a driver a program still starts, and its first call says what is missing.
            let said = ["FAILED: (cgr_stream_create", "driver"];
            let said = if setup.toolkit.is_some() {
                &said[..]
            } else {
                &said[..1]
            };
            start(name)?
                .arg("basic.ptx")
                .expect(Outcome::Failure, said)?;
        }
        return Ok(());
    }
    heading("C and C++ programs on the GPU");
    let cuda_programs = outside.cuda_programs(&setup)?;
    for name in c_programs.iter().chain(&cuda_programs) {
        start(name)?.arg("basic.ptx").run()?;
    }
    let nvcc = setup.toolkit.as_ref().and_then(|kit| kit.nvcc.as_ref());
    // A toolkit from wheels has none of the libraries.
    match nvcc.filter(|nvcc| nvcc.with_file_name("../include/cusolverDn.h").exists()) {
        Some(nvcc) => {
            (outside.compiler(nvcc, "--cflags --libs cuda-graph"))
                .args("-std=c++17 libraries.cu -lcublas -lcufft -lcusolver -o libraries".split(' '))
                .run()?;
            start("libraries")?.run()?;
        }
        None => heading("The toolkit has no cuSOLVER, so libraries.cu is NOT run"),
    }
    let python = || outside.command("python3".into(), &setup);
    for (script, modules) in [("pytorch.py", "torch"), ("frameworks.py", "torch, cupy")] {
        let probe = format!("import {modules}; assert torch.cuda.is_available()");
        if (python()?.args(["-c", &probe]).output()).is_ok_and(|output| output.status.success()) {
            python()?.args([script, SONAME, "basic.ptx"]).run()?;
        } else {
            heading(format!(
                "It needs {modules} for CUDA, so {script} is NOT run"
            ));
        }
    }
    Ok(())
}

fn on_the_simulator(setup: &Setup) -> Result<()> {
    heading("The C program on the simulator");
    let outside = Outside::new(Build::Simulated, setup)?;
    for linkage in LINKAGES {
        let name = outside.c_program(linkage)?;
        for seed in 0..SEEDS {
            Outside::simulate(&mut outside.command(outside.path(&name), setup)?, seed)?;
        }
    }
    Ok(())
}

fn header_compiles(outside: &Outside) -> Result<()> {
    let source = "#include <cuda_graph.h>\n#include <cuda_graph.h>\nint main(void) { return cgr_release() != CGR_RELEASE; }\n";
    fs::write(outside.path("header.c"), source)?;
    for (compiler, language) in [
        ("cc", ["-xc", "-std=c99"]),
        ("c++", ["-xc++", "-std=c++11"]),
    ] {
        (outside.compiler(compiler, "--cflags --libs cuda-graph"))
            .args(STRICT)
            .args(language)
            .args(["header.c", "-o", "header"])
            .run()?;
    }
    Ok(())
}

fn only_the_headers_functions_are_exported(outside: &Outside) -> Result<()> {
    let header = fs::read_to_string(workspace().join(HEADER))?;
    let declared: BTreeSet<String> = (header.lines())
        .filter(|line| !line.starts_with("//"))
        .filter_map(|line| line.split_once('(')?.0.rsplit([' ', '*']).next())
        .filter(|name| name.starts_with("cgr_"))
        .map(String::from)
        .collect();
    for (file, selection) in [(ARCHIVE, "--extern-only"), (SONAME, "--dynamic")] {
        let exported = exports(&outside.lib().join(file), selection)?;
        let odd: Vec<_> = exported.symmetric_difference(&declared).collect();
        ensure!(odd.is_empty(), "{file} and the header disagree on {odd:?}");
        eprintln!(
            "{file} exports the header's {} functions, and nothing else",
            exported.len()
        );
    }
    Ok(())
}

/// Puts in `dir` what `run.sh c` runs.
pub fn bundle(dir: &Path, setup: &Setup) -> Result<()> {
    let outside = Outside::new(Build::Release, setup)?;
    let mut programs = outside.cuda_programs(setup)?;
    programs.push(outside.c_program(LINKAGES[0])?);
    fs::create_dir_all(dir.join("bin"))?;
    let strip = |from, to| {
        Command::new("strip")
            .arg(from)
            .arg("-o")
            .arg(dir.join(to))
            .run()
    };
    for name in programs {
        strip(outside.path(&name), format!("bin/{name}"))?;
    }
    strip(outside.lib().join(SONAME), SONAME.into())?;
    for name in MODULES
        .into_iter()
        .chain(["pytorch.py", "frameworks.py", "libraries.cu"])
    {
        fs::copy(outside.path(name), dir.join(name))?;
    }
    // `libraries.cu` is compiled where it runs, since only a whole toolkit has its libraries.
    for folder in ["include", "include/cuda_graph"] {
        copy_files(&outside.path(PREFIX).join(folder), &dir.join(folder))?;
    }
    Ok(())
}
