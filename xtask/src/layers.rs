//! Checks that each layer of the safe crate imports only from those before it.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

const LAYERS: [&str; 14] = [
    "runtime", "track", "device", "memory", "kernel", "raw", "op", "plan", "record", "queue",
    "graph", "exec", "manager", "interop",
];

pub fn check(src: &Path) -> Result<()> {
    let mut faults = Vec::new();
    for folder in fs::read_dir(src)? {
        let folder = folder?.path();
        if !folder.is_dir() {
            continue;
        }
        let layer = LAYERS
            .iter()
            .position(|layer| folder.ends_with(layer))
            .with_context(|| format!("{} is not a known layer", folder.display()))?;
        add_faults(&folder, layer, &mut faults)?;
    }
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}

fn add_faults(path: &Path, layer: usize, faults: &mut Vec<String>) -> Result<()> {
    if path.is_dir() {
        return fs::read_dir(path)?.try_for_each(|entry| add_faults(&entry?.path(), layer, faults));
    }
    let text = fs::read_to_string(path)?;
    faults.extend(
        upward(&text, layer).map(|higher| format!("{} imports from {higher}", path.display())),
    );
    Ok(())
}

/// What `text` names of later layers. The crate's root counts, since it exports from all of them.
fn upward(text: &str, layer: usize) -> impl Iterator<Item = &str> {
    let code = text
        .lines()
        .filter(|line| !line.trim_start().starts_with("//"));
    code.flat_map(|line| line.split("crate::").skip(1))
        .map(|path| {
            path.split(|c: char| !c.is_alphanumeric() && c != '_')
                .next()
                .unwrap_or_default()
        })
        .filter(move |name| {
            !["error", "limits", "node_id"].contains(name) && !LAYERS[..=layer].contains(name)
        })
}

#[test]
fn later_layers_and_the_root_are_found_but_comments_are_not() {
    let text = "use crate::track::Span;\n/// See crate::graph\nuse crate::{A, B};\nlet _ = crate::queue::f(crate::Graph);";
    assert_eq!(upward(text, 2).collect::<Vec<_>>(), ["", "queue", "Graph"]);
}
