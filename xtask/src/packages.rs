//! The members of the workspace that users depend on.

use anyhow::{Context, Result};
use serde_json::Value;

use crate::setup::Setup;
use crate::shell::Run;

/// The arguments that select the Rust libraries, which are the members without `publish = false`.
pub fn library_args() -> Result<Vec<String>> {
    let json = Setup::without_toolkit()
        .cargo("metadata --no-deps --format-version 1")
        .read()?;
    let metadata: Value = serde_json::from_str(&json)?;
    let packages = metadata["packages"]
        .as_array()
        .context("cargo metadata lists no packages")?;
    let libraries = packages.iter().filter(|one| one["publish"].is_null());
    libraries
        .map(|one| {
            let name = one["name"].as_str().context("a package has no name")?;
            Ok(format!("--package={name}"))
        })
        .collect()
}
