//! The workspace's folders, and running programs.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// The root of the checkout.
pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("xtask lies in the workspace")
}

/// Cargo's target folder, however it was configured.
pub fn target_dir() -> Result<PathBuf> {
    // This program is `<target>/<profile>/xtask`.
    let program = env::current_exe()?;
    Ok(program
        .ancestors()
        .nth(2)
        .context("xtask is not in a target folder")?
        .to_owned())
}

/// Ways to run a command whose errors say which command it was.
pub trait Run {
    /// Runs it on the terminal, and fails if it does.
    fn run(&mut self) -> Result<()>;
    /// Runs it, fails if it does, and gives its standard output.
    fn read(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self
            .status()
            .with_context(|| format!("cannot start `{}`", show(self)))?;
        ensure!(status.success(), "`{}` failed ({status})", show(self));
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = (self.stderr(Stdio::inherit()).output())
            .with_context(|| format!("cannot start `{}`", show(self)))?;
        ensure!(
            output.status.success(),
            "`{}` failed ({})",
            show(self),
            output.status
        );
        Ok(String::from_utf8(output.stdout)?)
    }
}

fn show(command: &Command) -> String {
    let words = [command.get_program()]
        .into_iter()
        .chain(command.get_args());
    words
        .map(|word| word.to_string_lossy())
        .collect::<Vec<_>>()
        .join(" ")
}
