//! The recipe for a `-sys` crate whose C and CUDA code works with `cuda-graph`.
//!
//! It looks for no toolkit of its own: all it needs comes from the `DEP_CUDA_GRAPH_SYS_*`
//! variables, so both crates see the same headers and use one copy of the runtime.

use std::env;
use std::error::Error;
use std::path::{Path, PathBuf};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    println!("cargo::rustc-check-cfg=cfg(native, nvcc)");
    println!("cargo::rerun-if-changed=wrapper.h");
    println!("cargo::rerun-if-changed=native");

    // Without a toolkit and libclang the rest of the workspace still builds, and the tests here
    // show as ignored. A real crate would stop with an error.
    let (Ok(include), Ok(lib_dir)) = (from_sys("INCLUDE"), from_sys("LIB_DIR")) else {
        return Ok(());
    };
    if from_sys("BINDINGS")? != "generated" {
        return Ok(());
    }
    let include: Vec<_> = env::split_paths(&include).collect();

    let mut c = cc::Build::new();
    generate_bindings(&include, &c)?;
    c.includes(&include)
        .file("native/graphs.c")
        .try_compile("consumer_c")?;
    println!("cargo::rustc-cfg=native");

    if let Ok(nvcc) = from_sys("NVCC") {
        compile_kernels(&nvcc, &include, &lib_dir)?;
        println!("cargo::rustc-cfg=nvcc");
    }
    if from_sys("LINK")? == "load" {
        link_shared_runtime(&lib_dir)?;
    }
    Ok(())
}

fn from_sys(key: &str) -> Result<String> {
    Ok(env::var(format!("DEP_CUDA_GRAPH_SYS_{key}"))?)
}

fn generate_bindings(include: &[PathBuf], c: &cc::Build) -> Result<()> {
    // A libclang from pip comes without `stddef.h`, so the C compiler's stands by.
    let builtin = c
        .try_get_compiler()?
        .to_command()
        .arg("-print-file-name=include")
        .output()?;
    bindgen::builder()
        .header("wrapper.h")
        .clang_args(include.iter().map(|dir| format!("-I{}", dir.display())))
        .clang_args([
            "-idirafter",
            String::from_utf8_lossy(&builtin.stdout).trim(),
        ])
        // Only our own items. The CUDA types that they name are imported in `src/lib.rs`.
        .allowlist_item("consumer_.*")
        .allowlist_recursively(false)
        .formatter(bindgen::Formatter::Prettyplease)
        .generate()?
        .write_to_file(Path::new(&env::var("OUT_DIR")?).join("bindings.rs"))?;
    Ok(())
}

fn compile_kernels(nvcc: &str, include: &[PathBuf], lib_dir: &str) -> Result<()> {
    // SAFETY: this is the only thread. The variable is how cc is told which nvcc to run.
    unsafe { env::set_var("NVCC", nvcc) };
    cc::Build::new()
        .cuda(true)
        // A kernel is known only to the copy of the runtime that it registered with, so cc must not
        // link a second one.
        .cudart("none")
        // In a debug build cc would add `-G`, which turns off the optimiser for device code.
        .debug(false)
        .flag("-arch=all-major")
        .flag(format!("-L{lib_dir}"))
        .includes(include)
        .file("native/axpy.cu")
        .try_compile("consumer_cuda")?;
    Ok(())
}

/// In load mode nothing is linked, yet C code needs its symbols. Linking the shared runtime keeps
/// it to one copy, since `cuda-graph-sys` then finds it already loaded.
fn link_shared_runtime(lib_dir: &str) -> Result<()> {
    println!("cargo::rustc-link-search=native={lib_dir}");
    if env::var_os("CARGO_CFG_WINDOWS").is_some() {
        println!("cargo::rustc-link-lib=dylib=cudart");
    } else {
        let major = from_sys("VERSION")?.parse::<u32>()? / 1000;
        println!("cargo::rustc-link-lib=dylib:+verbatim=libcudart.so.{major}");
        // This reaches only this package's own programs.
        println!("cargo::rustc-link-arg=-Wl,-rpath,{lib_dir}");
    }
    Ok(())
}
