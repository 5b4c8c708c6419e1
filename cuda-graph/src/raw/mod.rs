//! Looking into the nodes that other code made.
//!
//! The library knows everything about its own nodes, and nothing about those that cuBLAS, cudarc or C
//! put into a capture. So it reads them back from CUDA, in three steps:
//!
//! 1. As soon as a foreign call returns, a [`NodeReader`] turns its nodes into [`Fact`]s: which
//!    allocation each address lies in, what the nodes allocate and free, and so on. That cannot wait,
//!    because CUDA forgets an allocation when it is freed.
//! 2. The graph's plan keeps the facts, so they follow it into children, updates and managers.
//! 3. An [`Audit`] sums them up for a person, and [`OutsideAllocations`] checks before a launch that
//!    the memory is still there.
//!
//! A kernel's arguments have no types here. Every aligned 8-byte word that lies in a live allocation
//! is taken for a pointer.
//!
//! # Invariants
//!
//! - Each node is read once, and reading changes no graph and breaks no capture.
//! - Facts describe; they keep nothing alive and order nothing. `op/by_address.rs` finds the library's own
//!   buffers among them, which then become arguments.

mod facts;
mod finding;
mod graph;
mod kernel_node;
mod outside;
mod reader;

pub(crate) use facts::{Fact, allocated_bytes, left_allocated};
pub use finding::{Finding, FindingKind};
pub(crate) use finding::{cases_of, refuse_unsafe_copies};
pub(crate) use graph::{
    GraphSummary, RawGraph, RawNode, add_missing_edges, freed_address, node_type,
};
pub(crate) use kernel_node::{KernelNode, kernel_name};
pub(crate) use outside::OutsideAllocations;
pub(crate) use reader::{LOWEST_ADDRESS, NodeReader, ReadNode};
