//! Chooses how the program reaches the runtime.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::target::Target;
use super::toolkit::Toolkit;

/// A value of `CUDA_GRAPH_LINK`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    Static,
    Shared,
    Load,
}

impl Link {
    pub fn parse(text: &str) -> Result<Self, String> {
        [Self::Static, Self::Shared, Self::Load]
            .into_iter()
            .find(|link| link.name() == text)
            .ok_or_else(|| {
                format!("CUDA_GRAPH_LINK is `{text}`. It must be static, shared or load.")
            })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Static => "static",
            Self::Shared => "shared",
            Self::Load => "load",
        }
    }

    /// The mode that was asked for, or else the first that gives a program that runs outside cargo.
    pub fn choose(
        requested: Option<Self>,
        toolkit: Option<&Toolkit>,
        target: &Target,
        loader_finds: impl FnOnce(&Path) -> bool,
    ) -> Result<Self, String> {
        let Some(toolkit) = toolkit else {
            return match requested {
                None | Some(Self::Load) => Ok(Self::Load),
                Some(link) => Err(format!(
                    "CUDA_GRAPH_LINK={} needs a CUDA toolkit, and the build has none. Set \
                     CUDA_PATH to one, or use CUDA_GRAPH_LINK=load.",
                    link.name()
                )),
            };
        };
        let missing = |link| {
            let file = match link {
                Self::Static => target.static_archive().to_owned(),
                Self::Shared => target.shared_link_input(toolkit.version),
                Self::Load => return None,
            };
            toolkit.lib_dir_with(&file).is_none().then_some(file)
        };
        match requested {
            Some(link) => missing(link).map_or(Ok(link), |file| {
                Err(format!(
                    "CUDA_GRAPH_LINK={} needs {file} for this target, which is not in {}. Use a toolkit that has \
                     it, or unset CUDA_GRAPH_LINK.",
                    link.name(),
                    toolkit.lib_dir.as_ref().unwrap_or(&toolkit.root).display()
                ))
            }),
            None if missing(Self::Static).is_none() => Ok(Self::Static),
            None if missing(Self::Shared).is_none()
                && toolkit.shared_library.as_deref().is_some_and(loader_finds) =>
            {
                Ok(Self::Shared)
            }
            None => Ok(Self::Load),
        }
    }

    /// The values of `cargo::rustc-link-lib` for this mode.
    pub fn libraries(self, toolkit: &Toolkit, target: &Target) -> Vec<String> {
        match self {
            Self::Static if target.windows => vec!["static=cudart_static".into()],
            Self::Static => ["static=cudart_static", "dl", "rt", "pthread"]
                .map(String::from)
                .into(),
            // By file name, since wheels have no unversioned `libcudart.so`.
            Self::Shared => vec![format!(
                "dylib:+verbatim={}",
                target.shared_link_input(toolkit.version)
            )],
            Self::Load => Vec::new(),
        }
    }
}

/// Whether this machine's loader resolves the name of `library` to that very file.
///
/// `LD_LIBRARY_PATH` does not count: the program may well be started without it.
pub fn system_loader_finds(library: &Path) -> bool {
    let Some(name) = library.file_name() else {
        return false;
    };
    let resolved = if cfg!(windows) {
        let path = std::env::var_os("PATH").unwrap_or_default();
        std::env::split_paths(&path)
            .map(|dir| dir.join(name))
            .find(|file| file.is_file())
    } else {
        ["ldconfig", "/sbin/ldconfig"]
            .iter()
            .find_map(|program| Command::new(program).arg("-p").output().ok())
            .and_then(|cache| {
                in_loader_cache(&String::from_utf8_lossy(&cache.stdout), name.to_str()?)
            })
    };
    resolved
        .and_then(|file| file.canonicalize().ok())
        .is_some_and(|file| library.canonicalize().is_ok_and(|library| library == file))
}

/// The file that the output of `ldconfig -p` gives for `soname`.
pub fn in_loader_cache(listing: &str, soname: &str) -> Option<PathBuf> {
    listing.lines().find_map(|line| {
        let (entry, path) = line.split_once(" => ")?;
        (entry.split_whitespace().next()? == soname).then(|| path.into())
    })
}
