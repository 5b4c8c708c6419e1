//! The programs that a cargo command builds.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::shell::Run;

pub struct Program {
    pub package: String,
    pub name: String,
    /// Whether `cuda-graph-sys` was built with `intercept`.
    pub intercepted: bool,
    path: PathBuf,
}

impl Program {
    pub fn strip_to(&self, to: &Path) -> Result<()> {
        fs::create_dir_all(to.parent().context("a program needs a folder")?)?;
        Command::new("strip")
            .arg("-o")
            .arg(to)
            .arg(&self.path)
            .run()
    }
}

/// Runs `cargo`, and gives the programs of target kind `kind` that it built: at least one.
pub fn build(cargo: &mut Command, kind: &str) -> Result<Vec<Program>> {
    let output = cargo
        .arg("--message-format=json-render-diagnostics")
        .read()?;
    let messages: Vec<Value> = output
        .lines()
        .map(serde_json::from_str)
        .collect::<Result<_, _>>()?;
    let intercepted = messages.iter().any(|message| {
        message["target"]["name"] == "cuda_graph_sys"
            && message["features"]
                .as_array()
                .is_some_and(|features| features.contains(&"intercept".into()))
    });
    let programs: Vec<_> = (messages.iter())
        .filter(|message| message["target"]["kind"][0] == kind)
        .filter_map(|message| {
            Some(Program {
                package: package_name(message["package_id"].as_str()?)?.to_owned(),
                name: message["target"]["name"].as_str()?.to_owned(),
                intercepted,
                path: message["executable"].as_str()?.into(),
            })
        })
        .collect();
    ensure!(!programs.is_empty(), "cargo built no {kind} program");
    Ok(programs)
}

/// Cargo writes `url#name@version`, or `url#version` if the URL ends in the name.
fn package_name(id: &str) -> Option<&str> {
    let (url, fragment) = id.rsplit_once('#')?;
    fragment
        .split_once('@')
        .map(|(name, _)| name)
        .or_else(|| url.rsplit('/').next())
}

#[test]
fn both_forms_of_package_id_give_the_name() {
    assert_eq!(
        package_name("path+file:///src/cuda-graph#0.1.0"),
        Some("cuda-graph")
    );
    assert_eq!(
        package_name("path+file:///src/bench#cuda-graph-bench@0.1.0"),
        Some("cuda-graph-bench")
    );
}
