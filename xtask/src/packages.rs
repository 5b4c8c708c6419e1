//! The members of the workspace.

use anyhow::{Context, Result};
use serde_json::Value;

use crate::setup::Setup;
use crate::shell::Run;

pub struct Package {
    pub name: String,
    pub published: bool,
}

pub fn all() -> Result<Vec<Package>> {
    let json = Setup::without_toolkit()
        .cargo("metadata --no-deps --format-version 1")
        .read()?;
    let metadata: Value = serde_json::from_str(&json)?;
    let packages = metadata["packages"]
        .as_array()
        .context("cargo metadata lists no packages")?;
    (packages.iter())
        .map(|package| {
            let name = package["name"]
                .as_str()
                .context("a package has no name")?
                .to_owned();
            Ok(Package {
                name,
                published: package["publish"].is_null(),
            })
        })
        .collect()
}

/// The arguments that select the published packages.
pub fn published_args() -> Result<Vec<String>> {
    let published = all()?.into_iter().filter(|package| package.published);
    Ok(published
        .map(|package| format!("--package={}", package.name))
        .collect())
}
