//! `cargo xtask kernels`: keeps the committed PTX equal to its CUDA source.

use std::ffi::CString;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::nvrtc::{Nvrtc, SourceFile};
use crate::shell::workspace;
use crate::wheels;

const DEFAULT_ARCH: &str = "compute_75";

pub fn run(check: bool) -> Result<()> {
    let sources = sources(&workspace(), false)?;
    ensure!(
        !sources.is_empty(),
        "no `.cu` file lies in a folder named `kernels`"
    );
    let nvrtc = Nvrtc::open(&wheels::nvrtc_library()?).map_err(anyhow::Error::msg)?;
    let mut problems = Vec::new();
    for path in &sources {
        let name = path.strip_prefix(workspace())?.display().to_string();
        if let Err(error) = refresh(&nvrtc, path, &name, check) {
            problems.push(format!("{name}: {error:#}"));
        }
    }
    ensure!(problems.is_empty(), "{}", problems.join("\n"));
    eprintln!("The PTX of {} source files is up to date", sources.len());
    Ok(())
}

fn refresh(nvrtc: &Nvrtc, path: &Path, name: &str, check: bool) -> Result<()> {
    let source = fs::read_to_string(path)?;
    let source = SourceFile {
        name: CString::new(name)?,
        flags: vec![CString::new(format!(
            "--gpu-architecture={}",
            arch(&source)
        ))?],
        text: CString::new(source)?,
        ..SourceFile::default()
    };
    let compiled = nvrtc.compile(&source).map_err(anyhow::Error::msg)?;
    if !compiled.warnings.is_empty() {
        eprintln!("{}", compiled.warnings);
    }
    let ptx = compiled.image;
    let output = path.with_extension("ptx");
    if !fs::read(&output).is_ok_and(|committed| committed == ptx) {
        ensure!(
            !check,
            "its PTX is stale or missing: run `cargo xtask kernels`"
        );
        fs::write(&output, ptx).with_context(|| format!("cannot write {}", output.display()))?;
        eprintln!("Compiled {name}");
    }
    Ok(())
}

/// The architecture that a first line such as `// arch: compute_90` asks for.
fn arch(source: &str) -> &str {
    let first_line = source.lines().next().unwrap_or_default();
    first_line
        .strip_prefix("// arch:")
        .map_or(DEFAULT_ARCH, str::trim)
}

fn sources(dir: &Path, in_kernels: bool) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(dir).with_context(|| format!("cannot list {}", dir.display()))? {
        let entry = entry?;
        let (path, name) = (entry.path(), entry.file_name());
        if entry.file_type()?.is_dir() {
            let is_output = name == "target" || path.join("CACHEDIR.TAG").exists();
            if !is_output && !name.as_encoded_bytes().starts_with(b".") {
                found.extend(sources(&path, name == "kernels")?);
            }
        } else if in_kernels && path.extension().is_some_and(|extension| extension == "cu") {
            found.push(path);
        }
    }
    found.sort();
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_line_chooses_the_architecture() {
        assert_eq!(arch("// arch: compute_90\r\nint x;"), "compute_90");
        assert_eq!(arch("int x;\n// arch: compute_90"), DEFAULT_ARCH);
        assert_eq!(arch(""), DEFAULT_ARCH);
    }

    #[test]
    fn only_cuda_sources_in_kernels_folders_are_found() -> Result<()> {
        let root = tempfile::tempdir()?;
        for file in [
            "a/kernels/k.cu",
            "a/kernels/k.ptx",
            "a/other.cu",
            "target/kernels/t.cu",
        ] {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap())?;
            fs::write(path, "")?;
        }
        assert_eq!(
            sources(root.path(), false)?,
            [root.path().join("a/kernels/k.cu")]
        );
        Ok(())
    }
}
