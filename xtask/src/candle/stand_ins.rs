//! Libraries for the linker that have the names of NVIDIA's, and nothing behind their functions.
//!
//! candle links the driver, cuBLAS and more. The real ones are a gigabyte, and no wheel has the driver.
//! A program linked against these finds the real ones by the same names on the machine that runs it.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use regex_lite::Regex;
use serde_json::Value;

use crate::shell::Run;

/// Each library's name, its major version in CUDA 13, and the module of cudarc that declares its functions.
const LIBRARIES: [(&str, u32, Option<&str>); 6] = [
    ("cuda", 1, Some("driver")),
    ("cublas", 13, Some("cublas")),
    ("cublasLt", 13, Some("cublaslt")),
    ("curand", 10, Some("curand")),
    ("nvrtc", 13, Some("nvrtc")),
    ("cudart", 13, None),
];

/// `metadata` is a `cargo metadata` whose packages include cudarc.
pub fn write(metadata: &mut Command, folder: &Path) -> Result<()> {
    let metadata: Value = serde_json::from_str(&metadata.read()?)?;
    let packages = metadata["packages"]
        .as_array()
        .context("cargo lists no packages")?;
    let cudarc = packages.iter().find(|package| package["name"] == "cudarc");
    let manifest = cudarc.and_then(|package| package["manifest_path"].as_str());
    let source = Path::new(manifest.context("cargo does not list cudarc")?).with_file_name("src");
    let function = Regex::new(r"\bfn ((?:cu|nvrtc)\w+)\s*\(")?;
    for (name, major, module) in LIBRARIES {
        let bindings =
            module.map(|module| fs::read_to_string(source.join(module).join("sys/mod.rs")));
        let bindings = bindings.transpose()?.unwrap_or_default();
        let definitions: BTreeSet<_> = (function.captures_iter(&bindings))
            .map(|found| format!("void {}(void) {{ __builtin_trap(); }}\n", &found[1]))
            .collect();
        let (code, soname) = (
            folder.join(format!("{name}.c")),
            format!("lib{name}.so.{major}"),
        );
        fs::write(&code, String::from_iter(definitions))?;
        Command::new("cc")
            .args(["-shared", "-fPIC", &format!("-Wl,-soname,{soname}"), "-o"])
            .args([&folder.join(&soname), &code])
            .run()?;
        fs::copy(folder.join(soname), folder.join(format!("lib{name}.so")))?;
    }
    Ok(())
}
