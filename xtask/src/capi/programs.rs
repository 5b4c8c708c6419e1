//! Builds programs outside the checkout, from an installed prefix alone.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;

use super::install::{self, Build};
use crate::setup::Setup;
use crate::shell::{Run, workspace};

/// The two pkg-config packages, and what their programs' names end in.
pub const LINKAGES: [(&str, &str); 2] = [("cuda-graph", "shared"), ("cuda-graph-static", "static")];
pub const STRICT: [&str; 4] = ["-pedantic", "-Wall", "-Wextra", "-Werror"];

/// A temporary folder with a prefix and copies of the programs' sources.
pub struct Outside {
    dir: TempDir,
    build: Build,
}

impl Outside {
    pub fn new(build: Build, setup: &Setup) -> Result<Self> {
        let dir = tempfile::tempdir()?;
        let this = Self { dir, build };
        install::into(&this.path("a prefix"), build, setup)?;
        for folder in ["tests/c", "examples"] {
            for entry in fs::read_dir(workspace().join("cuda-graph-capi").join(folder))? {
                let entry = entry?;
                if entry.file_type()?.is_file() {
                    fs::copy(entry.path(), this.path(entry.file_name()))?;
                }
            }
        }
        fs::copy(
            workspace().join("cuda-graph-sim/kernels/basic.ptx"),
            this.path("basic.ptx"),
        )?;
        Ok(this)
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn lib(&self) -> PathBuf {
        self.path("a prefix/lib")
    }

    /// `compiler`, whose arguments are followed by what pkg-config gives for `query`.
    pub fn compiler(&self, compiler: impl AsRef<Path>, query: &str) -> Command {
        // pkg-config escapes spaces for a shell to read, as one does in a Makefile's recipe.
        let script = format!(r#"flags=$(pkg-config {query}) && eval "exec \"\$@\" $flags""#);
        let mut command = Command::new("sh");
        command
            .args(["-c", &script, "sh"])
            .arg(compiler.as_ref())
            .current_dir(&self.dir)
            .env("PKG_CONFIG_PATH", self.lib().join("pkgconfig"));
        command
    }

    /// Builds the C test program, and gives its name.
    pub fn c_program(&self, (package, linkage): (&str, &str)) -> Result<String> {
        let name = format!("c-{linkage}");
        let simulated = (self.build == Build::Simulated).then_some(["-DSIMULATOR", "foreign.c"]);
        self.compiler("cc", &format!("--cflags --libs {package}"))
            .args(STRICT)
            .args(["-std=c99", "-pthread", "-o", &name])
            .args(["main.c", "memory.c", "graphs.c", "manager.c", "misuse.c"])
            .args(simulated.into_iter().flatten())
            .run()?;
        Ok(name)
    }

    /// Builds the CUDA C++ program in each linkage, and gives the names: none without nvcc.
    pub fn cuda_programs(&self, setup: &Setup) -> Result<Vec<String>> {
        let Some((nvcc, toolkit)) =
            (setup.toolkit.as_ref()).and_then(|kit| Some((kit.nvcc.as_ref()?, kit)))
        else {
            eprintln!("There is no nvcc, so own_kernels.cu is NOT built");
            return Ok(Vec::new());
        };
        self.compiler(nvcc, "--cflags cuda-graph")
            .args(["-c", "own_kernels.cu"])
            .run()?;
        let link = |&(package, linkage)| {
            let name = format!("own-kernels-{linkage}");
            self.compiler(nvcc, &format!("--libs {package}"))
                .args(["own_kernels.o", "-o", &name])
                .args(
                    toolkit
                        .lib_dir
                        .iter()
                        .flat_map(|dir| ["-L".as_ref(), dir.as_os_str()]),
                )
                .run()
                .map(|()| name)
        };
        LINKAGES.iter().map(link).collect()
    }

    /// A program that runs in the folder, and finds the installed library.
    pub fn command(&self, program: PathBuf, setup: &Setup) -> Result<Command> {
        let inherited = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let folders = [self.lib()]
            .into_iter()
            .chain(
                setup
                    .shared_library()
                    .and_then(Path::parent)
                    .map(Path::to_owned),
            )
            .chain(std::env::split_paths(&inherited).filter(|dir| dir.is_absolute()));
        let mut command = Command::new(program);
        command
            .current_dir(&self.dir)
            .env("LD_LIBRARY_PATH", std::env::join_paths(folders)?);
        Ok(command)
    }
}
