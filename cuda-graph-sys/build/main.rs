//! Finds a toolkit, generates bindings for it, links its runtime and tells dependents about it.

mod bind;
mod find;
mod link;
mod target;
mod toolkit;
mod version;

use std::ffi::OsString;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs};

use bind::Bindings;
use find::{Found, Search};
use link::Link;
use target::Target;
use toolkit::Toolkit;
use version::Version;

/// The releases that changed something that `compat` papers over. Each is a `cfg(cuda_M_N)`.
const MILESTONES: [(u32, u32); 4] = [(12, 2), (12, 3), (12, 8), (13, 0)];

fn main() -> ExitCode {
    match build() {
        Ok(()) => ExitCode::SUCCESS,
        Err(message) => {
            eprintln!("error: {message}");
            ExitCode::FAILURE
        }
    }
}

fn build() -> Result<(), String> {
    let triple = env::var("TARGET").expect("cargo sets TARGET");
    let target = Target::from_triple(&triple);
    let native = env::var("HOST").is_ok_and(|host| host == triple);
    let loader_finds = |library: &Path| native && link::system_loader_finds(library);

    let (toolkit, requested) = if variable("DOCS_RS").is_some() {
        (None, None)
    } else {
        let requested =
            variable("CUDA_GRAPH_LINK").map(|text| Link::parse(&text.to_string_lossy()));
        let by_feature = cfg!(feature = "load").then_some(Link::Load);
        (
            find_toolkit(&target)?,
            requested.transpose()?.or(by_feature),
        )
    };
    let toolkit = toolkit.as_ref();
    let link = Link::choose(requested, toolkit, &target, loader_finds)?;

    let (generated, version) = match toolkit {
        Some(toolkit) if can_generate(toolkit.version)? => {
            let builtin_headers = bind::builtin_headers(&cc::Build::new());
            write_bindings(&bind::generate(
                &toolkit.include,
                builtin_headers.as_deref(),
            )?)?;
            (true, toolkit.version)
        }
        _ => {
            write_bindings(&Bindings::snapshot())?;
            (false, Version::SNAPSHOT)
        }
    };
    configure_crate(version, link, &target);
    export("VERSION", version.0);
    export("LINK", link.name());
    export("BINDINGS", if generated { "generated" } else { "snapshot" });
    // These two decide which tests can be built.
    set_cfg("generated", generated);
    set_cfg("snapshot_version", version == Version::SNAPSHOT);

    if let Some(toolkit) = toolkit {
        describe_toolkit(toolkit)?;
        link_runtime(toolkit, link, &target);
        if link == Link::Shared
            && let Some(library) = &toolkit.shared_library
            && !loader_finds(library)
        {
            warn(format!(
                "the system's loader does not know {}: put its folder on LD_LIBRARY_PATH (PATH on \
                 Windows) to run the program",
                library.display()
            ));
        }
    }
    Ok(())
}

fn find_toolkit(target: &Target) -> Result<Option<Toolkit>, String> {
    if variable("CUDA_GRAPH_NO_TOOLKIT").is_some_and(|value| value != "0") {
        return Ok(None);
    }
    match (Search {
        variable: &variable,
        system_root: Path::new("/"),
        target,
    })
    .run()?
    {
        Found::Toolkit(toolkit) => Ok(Some(toolkit)),
        Found::Nothing(passed_over) => {
            warn(format!(
                "no CUDA toolkit found: using the bundled bindings for CUDA {}, and loading {} at \
                 run time. Set CUDA_PATH to build against a toolkit.{}",
                Version::SNAPSHOT,
                target.soname(Version::SNAPSHOT),
                passed_over
                    .iter()
                    .map(|why| format!(" Passed over: {why}."))
                    .collect::<String>()
            ));
            Ok(None)
        }
    }
}

/// False if libclang is missing but the snapshot can stand in for a toolkit of this version.
fn can_generate(version: Version) -> Result<bool, String> {
    for name in ["LIBCLANG_PATH", "BINDGEN_EXTRA_CLANG_ARGS"] {
        variable(name);
    }
    if bind::libclang_is_available() {
        return Ok(true);
    }
    let install = bind::INSTALL_LIBCLANG;
    // The runtime's ABI only grows within a major version.
    if version.major() != Version::SNAPSHOT.major() {
        return Err(format!(
            "generating bindings for CUDA {version} needs libclang. {install}."
        ));
    }
    if version != Version::SNAPSHOT {
        warn(format!(
            "no libclang found: using the bundled bindings for CUDA {}, which lack what CUDA \
             {version} added. {install}.",
            Version::SNAPSHOT
        ));
    }
    Ok(false)
}

fn write_bindings(bindings: &Bindings) -> Result<(), String> {
    let folder = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    for (name, source) in [
        ("types.rs", &bindings.types),
        ("functions.rs", &bindings.functions),
        ("driver.rs", &bindings.driver),
    ] {
        let file = folder.join(name);
        fs::write(&file, source)
            .map_err(|error| format!("cannot write {}: {error}", file.display()))?;
    }
    Ok(())
}

fn configure_crate(version: Version, link: Link, target: &Target) {
    set_env("LINK", link.name());
    set_env("TARGET", env::var("TARGET").expect("cargo sets TARGET"));
    set_env("SONAME", target.soname(version));
    set_cfg("load", link == Link::Load);
    for (major, minor) in MILESTONES {
        set_cfg(
            &format!("cuda_{major}_{minor}"),
            version >= Version::new(major, minor),
        );
    }
}

fn describe_toolkit(toolkit: &Toolkit) -> Result<(), String> {
    let include = env::join_paths(&toolkit.include).map_err(|error| {
        format!(
            "{} cannot go in a path list: {error}",
            toolkit.root.display()
        )
    })?;
    export("INCLUDE", include.display());
    export("ROOT", toolkit.root.display());
    if let Some(lib_dir) = &toolkit.lib_dir {
        export("LIB_DIR", lib_dir.display());
    }
    if let Some(nvcc) = &toolkit.nvcc {
        export("NVCC", nvcc.display());
    }
    set_env("INCLUDE", include.display());
    set_env("ROOT", toolkit.root.display());
    if let Some(library) = &toolkit.shared_library {
        set_env("SHARED_LIBRARY", library.display());
    }
    for path in toolkit.watched_paths() {
        println!("cargo::rerun-if-changed={}", path.display());
    }
    Ok(())
}

fn link_runtime(toolkit: &Toolkit, link: Link, target: &Target) {
    if let Some(lib_dir) = toolkit.lib_dir.as_ref().filter(|_| link != Link::Load) {
        println!("cargo::rustc-link-search=native={}", lib_dir.display());
    }
    for library in link.libraries(toolkit, target) {
        println!("cargo::rustc-link-lib={library}");
    }
}

/// Reads a variable, and has cargo rebuild when it changes. Empty counts as unset.
fn variable(name: &str) -> Option<OsString> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var_os(name).filter(|value| !value.is_empty())
}

/// Sets `DEP_CUDA_GRAPH_SYS_<key>` for the build scripts of direct dependents.
fn export(key: &str, value: impl Display) {
    println!("cargo::metadata={key}={value}");
}

fn set_env(key: &str, value: impl Display) {
    println!("cargo::rustc-env=CUDA_GRAPH_SYS_{key}={value}");
}

fn set_cfg(name: &str, enabled: bool) {
    println!("cargo::rustc-check-cfg=cfg({name})");
    if enabled {
        println!("cargo::rustc-cfg={name}");
    }
}

fn warn(message: String) {
    println!("cargo::warning={message}");
}
