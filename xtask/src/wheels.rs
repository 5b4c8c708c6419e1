//! Fetches pinned wheels into the target folder, without root.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::{Run, target_dir};

/// Wheels that are installed together into one folder.
pub struct Wheels {
    /// The folder's name. Change it with the pins, since an existing folder is taken as it is.
    pub name: &'static str,
    pub pins: &'static [&'static str],
}

impl Wheels {
    /// The folder, fetched if this is its first use.
    pub fn fetch(&self) -> Result<PathBuf> {
        let parent = target_dir()?.join("wheels");
        let folder = parent.join(self.name);
        if folder.is_dir() {
            return Ok(folder);
        }
        eprintln!("Fetching {} into {}", self.pins.join(" "), folder.display());
        fs::create_dir_all(&parent)?;
        // Renamed once complete, so that an interrupted download is never mistaken for a toolkit.
        let partial = tempfile::tempdir_in(&parent)?;
        let unpacked = partial.path().join(self.name);
        Command::new(if cfg!(windows) { "python" } else { "python3" })
            .args([
                "-m",
                "pip",
                "install",
                "--quiet",
                "--no-deps",
                "--only-binary=:all:",
                "--target",
            ])
            .arg(&unpacked)
            .args(self.pins)
            .env("PIP_ROOT_USER_ACTION", "ignore")
            .env("PIP_DISABLE_PIP_VERSION_CHECK", "1")
            .run()
            .with_context(|| {
                format!(
                    "fetching {} needs Python with pip, and a network",
                    self.name
                )
            })?;
        match fs::rename(unpacked, &folder) {
            // Another xtask may have got there first.
            Err(error) if !folder.is_dir() => Err(error.into()),
            _ => Ok(folder),
        }
    }
}
