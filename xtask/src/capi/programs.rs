//! Builds programs outside the checkout, from an installed prefix alone.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;

use super::install::{self, Build};
use crate::setup::Setup;
use crate::shell::{Outcome, Run, copy_files, workspace};

/// The two pkg-config packages, and what their programs' names end in.
pub const LINKAGES: [(&str, &str); 2] = [("cuda-graph", "shared"), ("cuda-graph-static", "static")];
/// The test programs load these, and are given the path of the first.
pub const MODULES: [&str; 4] = ["basic.ptx", "conditional.ptx", "globals.ptx", "sm90.ptx"];
/// How many of the simulator's schedules each test program runs on.
pub const SEEDS: u32 = 4;
pub const PREFIX: &str = "a prefix";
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
        install::into(&this.path(PREFIX), build, setup)?;
        let sources = workspace().join("cuda-graph-capi");
        for (folder, copy) in [
            ("tests/c", "c"),
            ("tests/cpp", "cpp"),
            ("tests/libraries", "."),
            ("examples", "."),
            ("benches", "."),
        ] {
            copy_files(&sources.join(folder), &this.path(copy))?;
        }
        for name in MODULES {
            fs::copy(
                workspace().join("cuda-graph-sim/kernels").join(name),
                this.path(name),
            )?;
        }
        Ok(this)
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn lib(&self) -> PathBuf {
        self.path(PREFIX).join("lib")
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

    /// The files in `folder` whose names end in `extension`.
    fn sources(&self, folder: &str, extension: &str) -> Result<Vec<PathBuf>> {
        let paths = fs::read_dir(self.path(folder))?.map(|entry| Ok(entry?.path()));
        let mut paths = paths.collect::<Result<Vec<_>>>()?;
        paths.retain(|path| path.extension().is_some_and(|own| own == extension));
        paths.sort();
        Ok(paths)
    }

    /// Builds the C test program, and gives its name.
    pub fn c_program(&self, (package, linkage): (&str, &str)) -> Result<String> {
        let name = format!("c-{linkage}");
        let simulated = self.build == Build::Simulated;
        let mut sources = self.sources("c", "c")?;
        // These call the simulator's stand-ins for other code.
        let lent = ["foreign.c", "mistakes.c", "porting.c"];
        sources.retain(|path| simulated || !lent.iter().any(|name| path.ends_with(name)));
        self.compiler("cc", &format!("--cflags --libs {package}"))
            .args(STRICT)
            .args(["-std=c99", "-pthread", "-o", &name])
            .args(simulated.then_some("-DSIMULATOR"))
            .args(sources)
            .run()?;
        Ok(name)
    }

    /// Builds the CUDA C++ test program, the examples and the benchmark, and gives their names: none without nvcc.
    pub fn cuda_programs(&self, setup: &Setup) -> Result<Vec<String>> {
        let Some((nvcc, toolkit)) =
            (setup.toolkit.as_ref()).and_then(|kit| Some((kit.nvcc.as_ref()?, kit)))
        else {
            eprintln!("There is no nvcc, so the CUDA C++ programs are NOT built");
            return Ok(Vec::new());
        };
        let [shared, archive] = LINKAGES.map(|(package, _)| package);
        let programs: [(&str, &[&str], &str); 7] = [
            ("own-kernels-shared", &["own_kernels.cu"], shared),
            ("own-kernels-static", &["own_kernels.cu"], archive),
            (
                "cpp-tests",
                &[
                    "cpp/main.cpp",
                    "cpp/memory.cpp",
                    "cpp/steps.cpp",
                    "cpp/graphs.cpp",
                    "cpp/porting.cpp",
                ],
                shared,
            ),
            ("jacobi", &["jacobi.cu"], shared),
            ("import", &["-O2", "import.cu"], shared),
            ("porting", &["-O2", "porting.cu"], shared),
            ("replay", &["-O2", "replay.cu"], shared),
        ];
        let build = |(name, sources, package): (&str, &[&str], &str)| {
            self.compiler(nvcc, &format!("--cflags --libs {package}"))
                .args(["-std=c++17", "-x", "cu", "-o", name])
                .args(sources)
                .args(
                    toolkit
                        .lib_dir
                        .iter()
                        .flat_map(|dir| ["-L".as_ref(), dir.as_os_str()]),
                )
                .run()
                .map(|()| name.into())
        };
        programs.into_iter().map(build).collect()
    }

    /// Runs a test program on the simulator, as `command` starts it, and says what it printed.
    pub fn simulate(command: &mut Command, seed: u32) -> Result<()> {
        let output = (command.arg("basic.ptx"))
            .env("CUDA_GRAPH_SIMULATE", "1")
            .env("CUDA_GRAPH_SEED", seed.to_string())
            .env_remove("CUDA_GRAPH_REQUIRE_GPU")
            .expect(Outcome::Success, &["SIMULATOR", "tests passed"])?;
        eprintln!("seed {seed}: {}", output.lines().next().unwrap_or_default());
        Ok(())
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
