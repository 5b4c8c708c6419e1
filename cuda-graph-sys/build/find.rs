//! Decides where to look for a toolkit, and in which order.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::target::Target;
use super::toolkit::{Rejection, Toolkit, versioned_entries};

/// The variables that name a toolkit outright. The first that is set wins.
pub const VARIABLES: [&str; 4] = [
    "CUDA_PATH",
    "CUDA_HOME",
    "CUDA_ROOT",
    "CUDA_TOOLKIT_ROOT_DIR",
];

/// The machine to search. Tests describe an imaginary one.
pub struct Search<'a> {
    /// Reads a variable. Called only for those that the outcome depends on.
    pub variable: &'a dyn Fn(&str) -> Option<OsString>,
    /// What `/` stands for.
    pub system_root: &'a Path,
    pub target: &'a Target,
}

/// The outcome of a search that broke no instruction of the user's.
#[derive(Debug)]
pub enum Found {
    Toolkit(Toolkit),
    /// Holds the reason for each toolkit that was passed over.
    Nothing(Vec<String>),
}

impl Search<'_> {
    /// Fails if a variable names a place that holds no usable toolkit.
    pub fn run(&self) -> Result<Found, String> {
        for name in VARIABLES {
            if let Some(root) = self.path(name) {
                return self.named(name, &root).map(Found::Toolkit);
            }
        }
        let sources = [Self::beside_nvcc, Self::conda, Self::wheels, Self::system];
        let mut passed_over = Vec::new();
        for root in sources.iter().flat_map(|source| source(self)) {
            match Toolkit::at(&root, self.target) {
                Ok(toolkit) => return Ok(Found::Toolkit(toolkit)),
                Err(Rejection::Unusable(why)) if !passed_over.contains(&why) => {
                    passed_over.push(why)
                }
                Err(_) => {}
            }
        }
        Ok(Found::Nothing(passed_over))
    }

    fn named(&self, variable: &str, root: &Path) -> Result<Toolkit, String> {
        let problem = if root.is_relative() {
            "it must be an absolute path, as each build script runs in its own folder".to_owned()
        } else {
            match Toolkit::at(root, self.target) {
                Ok(toolkit) => return Ok(toolkit),
                Err(Rejection::Unusable(why)) => why,
                Err(Rejection::Absent(headers)) => {
                    let list: String = headers
                        .iter()
                        .map(|h| format!("\n  {}", h.display()))
                        .collect();
                    format!(
                        "no CUDA toolkit is there. Looked for:{list}\nSet {variable} to the folder \
                         that holds `include`, or unset it to search the usual places"
                    )
                }
            }
        };
        Err(format!(
            "{variable} is `{}`, but {problem}.",
            root.display()
        ))
    }

    fn beside_nvcc(&self) -> Vec<PathBuf> {
        let Some(nvcc) = self.program("nvcc") else {
            return Vec::new();
        };
        // A link's own prefix comes first: it is the root in conda and in distributions.
        [Some(nvcc.clone()), nvcc.canonicalize().ok()]
            .into_iter()
            .filter_map(|nvcc| Some(without_verbatim_prefix(nvcc?.parent()?.parent()?)))
            .collect()
    }

    fn conda(&self) -> Vec<PathBuf> {
        self.path("CONDA_PREFIX").into_iter().collect()
    }

    fn wheels(&self) -> Vec<PathBuf> {
        let mut folders = self.path_list("PYTHONPATH");
        for prefix in ["VIRTUAL_ENV", "CONDA_PREFIX"]
            .iter()
            .filter_map(|name| self.path(name))
        {
            let pythons = versioned_entries(&prefix.join("lib"), "python");
            let libs = pythons.into_iter().chain([prefix.join("Lib")]);
            folders.extend(libs.map(|lib| lib.join("site-packages")));
        }
        if let Some(python) = self.program("python3").or_else(|| self.program("python"))
            && let Ok(output) = Command::new(python)
                .args(["-c", "import sys; print(*sys.path, sep='\\n')"])
                .output()
        {
            folders.extend(
                String::from_utf8_lossy(&output.stdout)
                    .lines()
                    .map(PathBuf::from),
            );
        }
        folders.retain(|folder| folder.is_absolute());
        folders.iter().map(|folder| folder.join("nvidia")).collect()
    }

    fn system(&self) -> Vec<PathBuf> {
        if self.target.windows {
            let programs = self
                .path("ProgramFiles")
                .unwrap_or_else(|| self.system_root.join("Program Files"));
            return versioned_entries(
                &programs.join("NVIDIA GPU Computing Toolkit").join("CUDA"),
                "v",
            );
        }
        let under = |path| self.system_root.join(path);
        let mut roots = vec![under("usr/local/cuda")];
        roots.extend(versioned_entries(&under("usr/local"), "cuda-"));
        roots.extend([under("opt/cuda"), under("usr")]);
        roots
    }

    fn program(&self, name: &str) -> Option<PathBuf> {
        (self
            .path_list("PATH")
            .iter()
            .filter(|dir| dir.is_absolute()))
        .flat_map(|dir| [dir.join(name), dir.join(name).with_extension("exe")])
        .find(|file| file.is_file())
    }

    fn path(&self, name: &str) -> Option<PathBuf> {
        (self.variable)(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    }

    fn path_list(&self, name: &str) -> Vec<PathBuf> {
        self.path(name)
            .map_or_else(Vec::new, |list| env::split_paths(&list).collect())
    }
}

/// On Windows `canonicalize` gives `\\?\C:\...`, which C compilers do not take.
fn without_verbatim_prefix(path: &Path) -> PathBuf {
    let plain = path.to_str().and_then(|text| text.strip_prefix(r"\\?\"));
    plain.map_or(path, Path::new).to_owned()
}
