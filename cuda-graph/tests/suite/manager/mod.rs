//! The graph manager.

mod capacity;
mod changes;
mod keyed;
mod profile;
mod run;
mod statistics;
mod steady;
mod threads;

use cuda_graph::prelude::*;
use cuda_graph::{ManagerOptions, Outcome, Refusal};

use crate::rig::Rig;

/// An [`Outcome`] that can be written down.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Did {
    Build,
    Replay,
    Patch(usize),
    /// The reason, and the position of the node at fault.
    Rebuild(Refusal, Option<usize>),
    Eager,
}

#[track_caller]
fn did(outcome: cuda_graph::Result<Outcome>) -> Did {
    match outcome.unwrap() {
        Outcome::Built => Did::Build,
        Outcome::Unchanged => Did::Replay,
        Outcome::Patched { nodes, .. } => Did::Patch(nodes),
        Outcome::Rebuilt { reason, node, .. } => Did::Rebuild(reason, node.map(NodeId::index)),
        Outcome::Eager => Did::Eager,
        other => panic!("{other:?}"),
    }
}

/// A manager with numbers for keys.
fn manager(rig: &Rig, options: ManagerOptions) -> GraphManager<u32> {
    GraphManager::with_options(&rig.device, options).unwrap()
}
