//! CUDA's own graphs, and the nodes that other code puts in them.
//!
//! The library knows everything about its own nodes, and nothing about the ones that cuBLAS, cudarc or C put into
//! a capture. A [`NodeReader`] copies each of those out of CUDA as a [`ForeignNode`], and all else is worked out
//! from that data:
//!
//! - the [`GraphSummary`], which says where a graph may be used;
//! - the [`Fact`]s, such as the allocation in which each address lies. They are found as soon as a foreign call
//!   returns, because CUDA forgets an allocation when it is freed. The plan keeps them, for the audit and for the
//!   check of [`OutsideAllocations`] before a launch;
//! - an import, which issues the nodes again as a recording.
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
mod kernel_reader;
mod node;
mod outside;
mod reader;
mod summary;

pub(crate) use facts::{Fact, LOWEST_ADDRESS, allocated_bytes, left_allocated};
pub use finding::{Finding, FindingKind};
pub(crate) use finding::{cases_of, refuse_unsafe_copies};
pub(crate) use graph::{RawGraph, RawNode, add_missing_edges, node_type};
pub(crate) use kernel_reader::kernel_name;
pub(crate) use node::{
    CopyRows, FillRows, ForeignCopy, ForeignKernel, ForeignNode, ForeignWork, WORD, word_starts,
};
pub(crate) use outside::OutsideAllocations;
pub(crate) use reader::{NodeReader, ReadNode};
pub(crate) use summary::{FixedAttributes, GraphSummary};
