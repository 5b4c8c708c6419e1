//! Recognises a toolkit in a folder, whichever way it was packaged.

use std::fs;
use std::path::{Path, PathBuf};

use super::target::Target;
use super::version::Version;

const HEADER: &str = "cuda_runtime_api.h";
const CRT_HEADER: &str = "crt/host_defines.h";

/// A toolkit that bindings can be generated from.
#[derive(Debug)]
pub struct Toolkit {
    pub root: PathBuf,
    /// The first holds `cuda_runtime_api.h`.
    pub include: Vec<PathBuf>,
    /// The folder that the linker finds the runtime in.
    pub lib_dir: Option<PathBuf>,
    /// The shared runtime: a `.so` or a `.dll`.
    pub shared_library: Option<PathBuf>,
    pub nvcc: Option<PathBuf>,
    pub version: Version,
}

/// Why a folder does not serve as a toolkit.
#[derive(Debug)]
pub enum Rejection {
    /// Nothing of a toolkit is there. Holds the headers that were looked for.
    Absent(Vec<PathBuf>),
    /// A toolkit is there. Holds what is wrong with it and what to do.
    Unusable(String),
}

impl Toolkit {
    pub fn at(root: &Path, target: &Target) -> Result<Self, Rejection> {
        // Drops a trailing slash. Symlinks stay, so that a retargeted one is noticed.
        let root: PathBuf = root.components().collect();
        let bases = bases(&root, target);
        let header_in = |base: &PathBuf| base.join("include").join(HEADER);
        let Some(base) = bases.iter().find(|base| header_in(base).is_file()) else {
            return Err(Rejection::Absent(bases.iter().map(header_in).collect()));
        };
        let version = read_version(&header_in(base)).map_err(Rejection::Unusable)?;
        let include = include_folders(base, version).map_err(Rejection::Unusable)?;

        let folders = target.library_folders();
        let lib_dir = folders.iter().map(|name| base.join(name)).find(|dir| {
            target.can_link(&dir.join(target.static_archive()))
                || target.can_link(&dir.join(target.shared_link_input(version)))
        });
        let shared_library = (lib_dir.iter().cloned())
            .chain(["bin", "bin/x64", "bin/x86_64"].map(|name| base.join(name)))
            .map(|dir| dir.join(target.soname(version)))
            .find(|file| target.can_link(file));
        let nvcc = [&root, base]
            .into_iter()
            .flat_map(|dir| ["nvcc", "nvcc.exe"].map(|name| dir.join("bin").join(name)))
            .find(|file| file.is_file());
        Ok(Self {
            root,
            include,
            lib_dir,
            shared_library,
            nvcc,
            version,
        })
    }

    /// The library folder, if it holds `file`.
    pub fn lib_dir_with(&self, file: &str) -> Option<&Path> {
        self.lib_dir
            .as_deref()
            .filter(|dir| dir.join(file).is_file())
    }

    /// The paths whose modification time changes when this toolkit is upgraded or switched.
    pub fn watched_paths(&self) -> Vec<PathBuf> {
        let mut paths = vec![self.include[0].join(HEADER)];
        // Package managers backdate files, but replacing one touches its folder.
        paths.extend(
            self.include
                .iter()
                .map(|dir| dir.join("crt"))
                .filter(|dir| dir.is_dir()),
        );
        // `/usr/local/cuda` is switched by retargeting any link of a chain.
        let mut link = self.root.clone();
        while let Ok(next) = fs::read_link(&link) {
            let next = link.with_file_name("").join(next).components().collect();
            paths.push(std::mem::replace(&mut link, next));
        }
        paths
    }
}

/// The entries of `dir` that are called `prefix` and then a version, newest first.
pub fn versioned_entries(dir: &Path, prefix: &str) -> Vec<PathBuf> {
    let mut entries: Vec<(Vec<u32>, PathBuf)> = (fs::read_dir(dir).into_iter().flatten().flatten())
        .filter_map(|entry| {
            let name = entry.file_name().into_string().ok()?;
            let numbers = name
                .strip_prefix(prefix)?
                .split('.')
                .map(|part| part.parse().ok());
            Some((numbers.collect::<Option<_>>()?, entry.path()))
        })
        .collect();
    entries.sort();
    entries.into_iter().rev().map(|(_, path)| path).collect()
}

/// The folders under `root` that may hold `include`, best first.
fn bases(root: &Path, target: &Target) -> Vec<PathBuf> {
    let targets = root.join("targets");
    let mut bases: Vec<_> = target
        .nvidia_names()
        .iter()
        .map(|name| targets.join(name))
        .collect();
    // The installer's `include` and `lib64` are links to the host's entry in `targets/`.
    let is_alias = match (root.join("include").canonicalize(), targets.canonicalize()) {
        (Ok(include), Ok(targets)) => include.starts_with(targets),
        _ => false,
    };
    if !is_alias {
        bases.push(root.to_owned());
    }
    if target.windows {
        bases.push(root.join("Library")); // conda
    }
    // Wheels: `root` is `site-packages` or its `nvidia` folder.
    let wheels = if root.ends_with("nvidia") {
        root.to_owned()
    } else {
        root.join("nvidia")
    };
    bases.extend(versioned_entries(&wheels, "cu"));
    bases.push(wheels.join("cuda_runtime"));
    bases
}

fn read_version(header: &Path) -> Result<Version, String> {
    let shown = header.display();
    let bytes = fs::read(header).map_err(|error| format!("cannot read {shown}: {error}"))?;
    let version = Version::from_header(&String::from_utf8_lossy(&bytes))
        .ok_or_else(|| format!("{shown} does not define CUDART_VERSION"))?;
    if version < Version::MINIMUM {
        return Err(format!(
            "{shown} is from CUDA {version}, and the minimum is {}. Set CUDA_PATH to a newer \
             toolkit, or set CUDA_GRAPH_NO_TOOLKIT=1 to build without one",
            Version::MINIMUM
        ));
    }
    Ok(version)
}

fn include_folders(base: &Path, version: Version) -> Result<Vec<PathBuf>, String> {
    let main = base.join("include");
    // CUDA 12's wheels keep `crt/` in a package of its own.
    let beside = base.with_file_name("cuda_nvcc").join("include");
    if main.join(CRT_HEADER).is_file() {
        Ok(vec![main])
    } else if beside.join(CRT_HEADER).is_file() {
        Ok(vec![main, beside])
    } else {
        let wheel = if version.major() == 12 {
            "nvidia-cuda-nvcc-cu12"
        } else {
            "nvidia-cuda-crt"
        };
        Err(format!(
            "{} lacks {CRT_HEADER}. Install version {version} of the wheel {wheel} or of the \
             conda or system package cuda-crt",
            main.display()
        ))
    }
}
