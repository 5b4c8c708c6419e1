//! `cargo xtask c-install`: the headers, both libraries, and the files by which pkg-config and CMake find them.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::setup::{Needs, Setup};
use crate::shell::{Run, copy_files, heading, workspace};

pub const HEADER: &str = "cuda-graph-capi/include/cuda_graph.h";
pub const ARCHIVE: &str = "libcuda_graph.a";
/// The ABI only grows, so the number never changes.
pub const SONAME: &str = "libcuda_graph.so.1";
const CMAKE_FOLDER: &str = "lib/cmake/cuda-graph";

/// What is installed.
#[derive(Clone, Copy, PartialEq)]
pub enum Build {
    Release,
    Debug,
    /// With the simulator inside, for tests.
    Simulated,
}

pub fn run(prefix: &Path, debug: bool) -> Result<()> {
    let build = if debug { Build::Debug } else { Build::Release };
    into(prefix, build, &Setup::for_this_machine(Needs::Runtime)?)?;
    heading(format!("Installed in {}", prefix.display()));
    Ok(())
}

pub fn into(prefix: &Path, build: Build, setup: &Setup) -> Result<()> {
    ensure!(
        cfg!(target_os = "linux"),
        "the C library installs on Linux only"
    );
    let prefix = std::path::absolute(prefix)?;
    let escaped = escape(&prefix)?;
    let lib = prefix.join("lib");
    for dir in ["lib/pkgconfig", CMAKE_FOLDER, "include/cuda_graph"].map(|dir| prefix.join(dir)) {
        fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
    }
    let (compiled, system_libraries) = compile(build, setup)?;
    // Files are renamed into place, so that programs running with the old library go on.
    let staging =
        tempfile::tempdir_in(&lib).with_context(|| format!("cannot write in {}", lib.display()))?;
    let runtime_dir = (setup.shared_library().and_then(Path::parent))
        .filter(|_| system_libraries.contains("cudart"));
    let tool = |line: &str| {
        let mut words = line.split_whitespace();
        let mut command = Command::new(words.next().expect("a program"));
        command.args(words).current_dir(&staging);
        command
    };

    // As one object, everything but our functions can be made local: Rust's standard library and the
    // CUDA runtime then cannot clash with a program's own. Section groups would still be merged.
    let exports = exports(&compiled, "--extern-only")?;
    let ours = || exports.iter().filter(|name| name.starts_with("cgr_"));
    tool("ld -r --force-group-allocation --gc-sections --strip-debug -o whole.o")
        .args(ours().map(|name| format!("--undefined={name}")))
        .arg(&compiled)
        .run()?;
    tool("objcopy --wildcard --keep-global-symbol=cgr_* --strip-unneeded -R .llvmbc -R .llvmcmd whole.o cuda_graph.o").run()?;
    tool("ar crsD").args([ARCHIVE, "cuda_graph.o"]).run()?;
    // Never unloaded, since CUDA and exiting threads call back into it.
    tool("cc -shared cuda_graph.o -Wl,--gc-sections,--as-needed,-z,defs,-z,nodelete,-z,relro,-z,now -o")
        .args([SONAME, &format!("-Wl,-soname,{SONAME}")])
        .args(runtime_dir.into_iter().flat_map(search_and_remember))
        .args(system_libraries.split_whitespace())
        .run()?;
    tool("ln -s").args([SONAME, "libcuda_graph.so"]).run()?;
    for name in [ARCHIVE, SONAME, "libcuda_graph.so"] {
        fs::rename(staging.path().join(name), lib.join(name))?;
    }
    for folder in ["include", "include/cuda_graph"] {
        copy_files(
            &workspace().join("cuda-graph-capi").join(folder),
            &prefix.join(folder),
        )?;
    }
    write_pkg_config(&lib, &escaped, runtime_dir, &system_libraries)?;
    write_cmake(&prefix, runtime_dir, &system_libraries)
}

fn write_pkg_config(
    lib: &Path,
    escaped_prefix: &str,
    runtime_dir: Option<&Path>,
    system_libraries: &str,
) -> Result<()> {
    let search = runtime_dir.map(escape).transpose()?;
    let private = search.map_or(String::new(), |dir| format!("-L{dir} ")) + system_libraries;
    for (name, libs) in [
        (
            "cuda-graph",
            format!("-lcuda_graph\nLibs.private: {private}"),
        ),
        ("cuda-graph-static", format!("-l:{ARCHIVE} {private}")),
    ] {
        let text = format!(
            "prefix={escaped_prefix}\nlibdir=${{prefix}}/lib\nincludedir=${{prefix}}/include\n\n\
             Name: {name}\nDescription: CUDA graphs that keep their memory alive\nVersion: {}\n\
             Cflags: -I${{includedir}}\nLibs: -L${{libdir}} {libs}\n",
            env!("CARGO_PKG_VERSION")
        );
        fs::write(lib.join(format!("pkgconfig/{name}.pc")), text)?;
    }
    Ok(())
}

fn write_cmake(prefix: &Path, runtime_dir: Option<&Path>, system_libraries: &str) -> Result<()> {
    let libraries: Vec<_> = system_libraries.split_whitespace().collect();
    for name in ["cuda-graph-config.cmake", "cuda-graph-config-version.cmake"] {
        let text = fs::read_to_string(workspace().join("cuda-graph-capi/cmake").join(name))?
            .replace("@VERSION@", env!("CARGO_PKG_VERSION"))
            .replace("@SONAME@", SONAME)
            .replace("@ARCHIVE@", ARCHIVE)
            .replace("@LINK_LIBRARIES@", &libraries.join(";"))
            .replace(
                "@LINK_DIRECTORIES@",
                &runtime_dir.map(Path::to_string_lossy).unwrap_or_default(),
            );
        fs::write(prefix.join(CMAKE_FOLDER).join(name), text)?;
    }
    Ok(())
}

/// Linker arguments for a folder that the system's loader may not search, such as a wheel's.
fn search_and_remember(dir: &Path) -> [&OsStr; 6] {
    let (word, dir) = (OsStr::new, dir.as_os_str());
    [
        word("-L"),
        dir,
        word("-Xlinker"),
        word("-rpath"),
        word("-Xlinker"),
        dir,
    ]
}

/// Cargo's static archive, and the linker arguments that it needs.
fn compile(build: Build, setup: &Setup) -> Result<(PathBuf, String)> {
    let target = match build {
        Build::Release => "--lib --crate-type staticlib --release",
        Build::Debug => "--lib --crate-type staticlib",
        Build::Simulated => "--example simulated",
    };
    let line = format!(
        "rustc -p cuda-graph-capi {target} --message-format=json -- --print=native-static-libs"
    );
    let output = (setup.cargo(&line).stderr(std::process::Stdio::inherit())).output()?;
    let (mut archive, mut libraries) = (None, None);
    for line in String::from_utf8(output.stdout)?.lines() {
        let event: Value = serde_json::from_str(line)?;
        let message = &event["message"];
        if let Some(text) = message["message"].as_str() {
            match text.strip_prefix("native-static-libs: ") {
                Some(list) => libraries = Some(list.to_owned()),
                None if message["level"] == "note" => {}
                None => eprint!("{}", message["rendered"].as_str().unwrap_or(text)),
            }
        }
        let files = event["filenames"].as_array().into_iter().flatten();
        let found = files
            .filter_map(Value::as_str)
            .find(|file| file.ends_with(".a"));
        archive = found.map(PathBuf::from).or(archive);
    }
    ensure!(output.status.success(), "`cargo {line}` failed");
    archive
        .zip(libraries)
        .context("cargo reported no static library")
}

/// The symbols that `file` defines, of those that the `nm` option selects.
pub fn exports(file: &Path, selection: &str) -> Result<BTreeSet<String>> {
    // Naming the format keeps a linker plugin from reading the bitcode in Rust's objects instead.
    let listing = Command::new("nm")
        .args([
            "--defined-only",
            "--portability",
            "--target=default",
            selection,
        ])
        .arg(file)
        .stderr(std::process::Stdio::null())
        .output()
        .context("cannot start `nm`; install binutils")?;
    ensure!(
        listing.status.success(),
        "nm cannot read {}",
        file.display()
    );
    Ok((String::from_utf8(listing.stdout)?.lines())
        .filter(|line| !line.ends_with(':'))
        .filter_map(|line| Some(line.split_whitespace().next()?.to_owned()))
        .collect())
}

/// A path as a pkg-config file holds it.
fn escape(path: &Path) -> Result<String> {
    let text = (path.to_str())
        .filter(|text| !text.contains(['$', '\n', '\r']))
        .with_context(|| {
            format!("pkg-config cannot name {path:?}: use UTF-8, with no `$` or line break")
        })?;
    let special = |c: char| c.is_ascii_whitespace() || "\\'\"#".contains(c);
    Ok((text.chars())
        .flat_map(|c| special(c).then_some('\\').into_iter().chain([c]))
        .collect())
}
