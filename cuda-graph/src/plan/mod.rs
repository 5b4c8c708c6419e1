//! A graph as plain data, and the functions that work on it.
//!
//! A [`Plan`] lists a graph's nodes in the order of issue, and owns everything that they point at. A
//! recorder appends the nodes, and the [`Planner`] then runs its passes over them:
//!
//! 1. `edges/` gives each node the edges that its data needs. A long list of sources becomes a *join*, which
//!    many nodes can share.
//! 2. `scratch/` gives each temporary an address. It reuses memory where those edges make that safe, and adds
//!    edges to reuse more once a budget is spent.
//! 3. `verify.rs`, in debug builds, checks the result.
//!
//! A capture, and foreign work that uses scratch, need edges and addresses before the recording ends. So
//! the passes can be run on the nodes so far, and later go on from there. They never revise an address that
//! CUDA or foreign work has been given.
//!
//! `emit.rs` builds CUDA's graph from a plan, `patch/` compares two plans, and `uses.rs` sums up what a plan uses.
//! The passes make no CUDA call, and get memory through [`ScratchMemory`], so they are tested without CUDA.
//!
//! # Invariants
//!
//! 1. An edge comes from an earlier node of the same scope, so there are no cycles.
//! 2. If two nodes use the same bytes and one of them writes, a path leads from the first to the second.
//! 3. Two temporaries share bytes only if one's last use comes before the other's first.
//! 4. Foreign work has captured the addresses that its operands now have.
//!
//! [`ScratchMemory`]: scratch::ScratchMemory

mod edges;
mod emit;
mod patch;
mod plan;
mod planner;
mod scratch;
#[cfg(test)]
mod tests;
mod uses;
mod verify;

pub(crate) use edges::Shape;
pub(crate) use emit::{EventPair, NodeHandles, add_plain_node, edge_data, emit};
pub(crate) use patch::{NodeChange, NodeChanges, OpDiff, PlanDiff, StandIn, UseIndex};
pub(crate) use plan::{
    Checkpoint, Edge, EdgeKind, EdgeOrigin, KeptValue, Node, NodeWork, Plan, PlanOrigin, Scope,
    ScratchLayout, ScratchRequest, Vertex,
};
pub(crate) use planner::{PlanOptions, Planner};
pub(crate) use scratch::{ArenaPart, ArenaShare};
pub(crate) use uses::{LaunchListeners, MemoryKey};
