//! The toolkit, libclang and link mode that cargo is run with.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow, bail};

use crate::shell::{target_dir, workspace};
use crate::sys_build::find::{Found, Search, VARIABLES};
use crate::sys_build::target::Target;
use crate::sys_build::toolkit::Toolkit;
use crate::sys_build::version::Version;
use crate::{driver, wheels};

/// The oldest toolkit that `cuda-graph` builds with.
pub const SAFE_CRATE_MINIMUM: Version = Version::new(12, 8);

/// How much of a toolkit to fetch, if none is installed.
pub enum Needs {
    Runtime,
    Nvcc,
}

pub struct Setup {
    pub toolkit: Option<Toolkit>,
    /// Changes to the environment, in order. `None` removes a variable.
    variables: Vec<(&'static str, Option<OsString>)>,
}

impl Setup {
    /// Uses what is installed and what the user's variables ask for, and fetches the rest.
    pub fn for_this_machine(needs: Needs) -> Result<Self> {
        let refused = env::var_os("CUDA_GRAPH_NO_TOOLKIT")
            .is_some_and(|value| !value.is_empty() && value != "0");
        // NVIDIA makes no toolkit for other systems.
        if refused || !cfg!(any(target_os = "linux", windows)) {
            return Ok(Self::without_toolkit());
        }
        let named = VARIABLES
            .iter()
            .any(|name| env::var_os(name).is_some_and(|value| !value.is_empty()));
        let search = Search {
            variable: &|name| env::var_os(name),
            system_root: Path::new("/"),
            target: &host(),
        };
        let root = match search.run().map_err(|message| anyhow!(message))? {
            Found::Toolkit(toolkit) if named || toolkit.version >= SAFE_CRATE_MINIMUM => {
                toolkit.root
            }
            _ => {
                let wheels = match (driver::with_gpu(), needs) {
                    (Some(driver), _) if driver.major() < 13 => wheels::CUDA_12_9,
                    (_, Needs::Runtime) => wheels::CUDA_13_0,
                    (_, Needs::Nvcc) => wheels::CUDA_13_0_NVCC,
                };
                wheels.fetch().context(
                    "no toolkit is installed. CUDA_GRAPH_NO_TOOLKIT=1 goes on without one",
                )?
            }
        };
        Self::at(&root)?.linking(env::var("CUDA_GRAPH_LINK").ok().as_deref())
    }

    /// Uses exactly this toolkit and link mode, whatever is installed or set.
    pub fn pinned(wheels: &wheels::Wheels, link: Option<&str>) -> Result<Self> {
        Self::at(&wheels.fetch()?)?.linking(link)
    }

    /// Uses the snapshot.
    pub fn without_toolkit() -> Self {
        Self {
            toolkit: None,
            variables: vec![
                ("CUDA_GRAPH_NO_TOOLKIT", Some("1".into())),
                ("CUDA_GRAPH_LINK", None),
            ],
        }
    }

    fn at(root: &Path) -> Result<Self> {
        let toolkit = match Toolkit::at(root, &host()) {
            Ok(toolkit) => toolkit,
            Err(why) => bail!("{} holds no usable toolkit: {why:?}", root.display()),
        };
        let mut variables = vec![
            ("CUDA_PATH", Some(root.into())),
            ("CUDA_GRAPH_NO_TOOLKIT", None),
        ];
        if !clang_sys::is_loaded() && clang_sys::load().is_err() {
            variables.push((
                "LIBCLANG_PATH",
                Some(wheels::LIBCLANG.fetch()?.join("clang/native").into()),
            ));
        }
        Ok(Self {
            toolkit: Some(toolkit),
            variables,
        })
    }

    fn linking(mut self, link: Option<&str>) -> Result<Self> {
        self.variables
            .push(("CUDA_GRAPH_LINK", link.map(OsString::from)));
        if link == Some("shared")
            && let Some(folder) = self.shared_library().and_then(Path::parent)
        {
            let inherited = env::var_os(LOADER_PATH).unwrap_or_default();
            let inherited = env::split_paths(&inherited).filter(|dir| dir.is_absolute());
            let path = env::join_paths([folder.to_owned()].into_iter().chain(inherited))?;
            self.variables.push((LOADER_PATH, Some(path)));
        }
        Ok(self)
    }

    /// Lets programs compile kernels from source, with the toolkit's NVRTC if it has one.
    pub fn with_nvrtc(mut self) -> Result<Self> {
        let folder = self.shared_library().and_then(Path::parent);
        let is_installed = folder.is_some_and(|folder| {
            ["libnvrtc.so.12", "libnvrtc.so.13"]
                .iter()
                .any(|file| folder.join(file).exists())
        });
        // NVIDIA makes none for other systems.
        if !is_installed
            && env::var_os("CUDA_GRAPH_NVRTC").is_none()
            && cfg!(any(target_os = "linux", windows))
        {
            self.variables
                .push(("CUDA_GRAPH_NVRTC", Some(wheels::nvrtc_library()?.into())));
        }
        Ok(self)
    }

    pub fn shared_library(&self) -> Option<&Path> {
        self.toolkit.as_ref()?.shared_library.as_deref()
    }

    /// `cargo` in the workspace, with the arguments in `line`.
    pub fn cargo(&self, line: &str) -> Command {
        let mut cargo = self.command(env::var_os("CARGO").unwrap_or("cargo".into()).into());
        cargo.args(line.split_whitespace());
        cargo
    }

    /// `program` in the workspace, with this set-up's variables.
    pub fn command(&self, program: PathBuf) -> Command {
        let mut command = Command::new(program);
        // Absolute, as some commands run in another folder.
        command
            .current_dir(workspace())
            .env("CARGO_TARGET_DIR", target_dir());
        for (name, value) in &self.variables {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        command
    }
}

/// The variable that adds folders to the system loader's search.
const LOADER_PATH: &str = if cfg!(windows) {
    "PATH"
} else {
    "LD_LIBRARY_PATH"
};

fn host() -> Target {
    Target {
        arch: env::consts::ARCH.into(),
        windows: cfg!(windows),
        has_libraries: cfg!(any(windows, target_os = "linux")),
    }
}
