//! The workspace's folders, and running programs.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

/// The root of the checkout.
pub fn workspace() -> PathBuf {
    // Read at run time, as checkouts that share a target folder share this program too.
    let xtask = env::var_os("CARGO_MANIFEST_DIR").expect("xtask is run by cargo");
    Path::new(&xtask)
        .parent()
        .expect("xtask lies in the workspace")
        .to_owned()
}

/// Cargo's target folder, however it was configured.
pub fn target_dir() -> PathBuf {
    // This program is `<target>/<profile>/xtask`.
    let program = env::current_exe().expect("the system tells a program its path");
    program
        .ancestors()
        .nth(2)
        .expect("xtask is run by cargo")
        .to_owned()
}

/// Writes a file that can be run.
pub fn write_script(path: &Path, text: &str) -> Result<()> {
    fs::write(path, text)?;
    #[cfg(unix)]
    fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o755))?;
    Ok(())
}

/// Copies a folder's files, and not its folders.
pub fn copy_files(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        if entry.file_type()?.is_file() {
            fs::copy(entry.path(), to.join(entry.file_name()))?;
        }
    }
    Ok(())
}

/// How a command ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Success,
    Failure,
}

/// Announces a step of a long task.
pub fn heading(text: impl Display) {
    eprintln!("\n==> {text}");
}

/// Ways to run a command whose errors say which command it was.
pub trait Run {
    /// Runs it on the terminal, and fails if it does.
    fn run(&mut self) -> Result<()>;
    /// Runs it, fails if it does, and gives its standard output.
    fn read(&mut self) -> Result<String>;
    /// Runs it, and fails unless it ends in `outcome` with each of `parts` in its output.
    fn expect(&mut self, outcome: Outcome, parts: &[&str]) -> Result<String>;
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

    fn expect(&mut self, outcome: Outcome, parts: &[&str]) -> Result<String> {
        let shown = show(self);
        let output = self
            .output()
            .with_context(|| format!("cannot start `{shown}`"))?;
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        ensure!(
            output.status.success() == (outcome == Outcome::Success),
            "`{shown}` should have ended in {outcome:?}:\n{text}"
        );
        for part in parts {
            ensure!(
                text.contains(part),
                "`{shown}` should have said `{part}`:\n{text}"
            );
        }
        Ok(text)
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
