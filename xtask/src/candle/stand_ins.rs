//! Libraries for the linker that have the names of NVIDIA's, and nothing behind their functions.
//!
//! candle links the driver, cuBLAS and more. The real ones are a gigabyte, and no wheel has the driver.
//! A program linked against these finds the real ones by the same names on the machine that runs it.
//! A test can instead give each function a body, by setting the variable `simulated_<name>`.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use regex_lite::Regex;
use serde_json::Value;

use crate::shell::Run;

/// Each library's name, its major version in CUDA 13, and the module of cudarc that declares its functions.
/// CUDA C++ calls more of the runtime than cudarc declares, so those names come from the real library.
const LIBRARIES: [(&str, u32, Option<&str>); 7] = [
    ("cuda", 1, Some("driver")),
    ("cublas", 13, Some("cublas")),
    ("cublasLt", 13, Some("cublaslt")),
    ("cudnn", 9, Some("cudnn")),
    ("curand", 10, Some("curand")),
    ("nvrtc", 13, Some("nvrtc")),
    ("cudart", 13, None),
];

/// Optimised for x86-64, each function is a jump, which passes on any number of arguments of any type.
const PRELUDE: &str = "
#define WORDS long a, long b, long c, long d, long e, long f
static void trap(WORDS) { __builtin_trap(); }
static void nothing(WORDS) {}
#define DEFINE(name, body) \\
    void (*simulated_##name)(WORDS) = body; \\
    void name(WORDS) { simulated_##name(a, b, c, d, e, f); }
";

/// `metadata` is a `cargo metadata` whose packages include cudarc, and `runtime` is the real `libcudart`.
pub fn write(metadata: &mut Command, runtime: &Path, folder: &Path) -> Result<()> {
    let metadata: Value = serde_json::from_str(&metadata.read()?)?;
    let packages = metadata["packages"]
        .as_array()
        .context("cargo lists no packages")?;
    let cudarc = packages.iter().find(|package| package["name"] == "cudarc");
    let manifest = cudarc.and_then(|package| package["manifest_path"].as_str());
    let source = Path::new(manifest.context("cargo does not list cudarc")?).with_file_name("src");
    let function = Regex::new(r"(?:\bfn| T) ((?:cu|__cuda|nvrtc)\w+)")?;
    for (name, major, module) in LIBRARIES {
        let declarations = match module {
            Some(module) => fs::read_to_string(source.join(module).join("sys/mod.rs"))?,
            None => Command::new("nm").arg("--dynamic").arg(runtime).read()?,
        };
        let definitions: BTreeSet<_> = (function.captures_iter(&declarations))
            .map(|found| {
                // A program registers its kernels as it starts, whether or not it uses CUDA.
                let is_harmless = found[1].starts_with("__cuda") && found[1].contains("egister");
                let body = if is_harmless { "nothing" } else { "trap" };
                format!("DEFINE({}, {body})\n", &found[1])
            })
            .collect();
        let (code, soname) = (
            folder.join(format!("{name}.c")),
            format!("lib{name}.so.{major}"),
        );
        fs::write(&code, PRELUDE.to_owned() + &String::from_iter(definitions))?;
        Command::new("cc")
            .args([
                "-O2",
                "-shared",
                "-fPIC",
                &format!("-Wl,-soname,{soname}"),
                "-o",
            ])
            .args([&folder.join(&soname), &code])
            .run()?;
        fs::copy(folder.join(soname), folder.join(format!("lib{name}.so")))?;
    }
    Ok(())
}
