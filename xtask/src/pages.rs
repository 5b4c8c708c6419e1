//! Following a page of the manual as a reader would, in a folder outside the checkout.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::{Run, workspace};

/// The first block of code in `page` that is in `language` and has `part` in it.
pub fn block(page: &str, language: &str, part: &str) -> Result<String> {
    let text = fs::read_to_string(workspace().join(page))?;
    let blocks = text.split("```").skip(1).step_by(2);
    let mut blocks = blocks.filter_map(|block| block.split_once('\n'));
    let found =
        blocks.find(|(tag, code)| tag.split(',').next() == Some(language) && code.contains(part));
    let (_, code) =
        found.with_context(|| format!("{page} has no {language} block with `{part}`"))?;
    Ok(code.to_owned())
}

/// Has `bash` run the page's shell block with `part` in it, in `folder`, as it is printed.
pub fn follow(bash: &mut Command, page: &str, part: &str, folder: &Path) -> Result<()> {
    bash.args(["-ec", &block(page, "sh", part)?])
        .env("CHECKOUT", workspace())
        .current_dir(folder)
        .run()
}

/// Gives a new crate the versions in `lock`, so that what has been compiled for the checkout serves it too.
pub fn use_locked_versions(lock: &str, folder: &Path) -> Result<()> {
    fs::copy(workspace().join(lock), folder.join("Cargo.lock"))?;
    Ok(())
}
