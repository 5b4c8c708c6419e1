//! The part of a capture's order that inferring edges from writes would get wrong.
//!
//! Most memory is used by one node after another. Calling each kernel's use a write then gives the right edges.
//! What is left is memory that branches use at once, state that no argument shows, and programmatic edges.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::capture::Captures;
use super::node::{CapturedNode, CapturedWork};
use super::order::CaptureOrder;
use super::pointers::{CapturedMemory, Memory, is_on_host};
use crate::error::Result;
use crate::track::Access;

pub(super) struct Dependencies {
    /// Memory that two branches may use at the same time. Kernels count as reading it, so that the branches stay
    /// apart, and its users are ordered by named edges.
    pub(super) concurrent: FxHashSet<Memory>,
    pub(super) nodes: Vec<NodeDependencies>,
}

#[derive(Clone, Default)]
pub(super) struct NodeDependencies {
    /// The nodes from which it gets an edge, whatever is inferred.
    pub(super) named: Vec<usize>,
    /// Those of them whose edge is programmatic.
    pub(super) starts_early_after: Vec<usize>,
    pub(super) lets_others_start_early: bool,
    /// Temporaries of the kernels that may still run beside it, whose memory must not yet be used again.
    pub(super) holds: Vec<usize>,
    /// Whether it works on something that others' arguments do not show, and so keeps its place among all of them.
    pub(super) is_barrier: bool,
}

impl Dependencies {
    pub(super) fn of(captures: &Captures, memory: &CapturedMemory) -> Result<Self> {
        let mut this = Self {
            concurrent: FxHashSet::default(),
            nodes: vec![NodeDependencies::default(); captures.first.len()],
        };
        if !captures.order.is_one_chain() {
            this.order_concurrent_users(captures, memory);
        }
        this.find_barriers(&captures.first, memory)?;
        this.keep_programmatic_edges(captures, memory);
        for node in &mut this.nodes {
            node.named.sort_unstable();
            node.named.dedup();
        }
        Ok(this)
    }

    fn order_concurrent_users(&mut self, captures: &Captures, memory: &CapturedMemory) {
        let mut all_users = FxHashMap::<Memory, Vec<usize>>::default();
        for (node, pointers) in memory.pointers.iter().enumerate() {
            for pointer in pointers {
                all_users.entry(pointer.memory).or_default().push(node);
            }
        }
        let order = &captures.order;
        for (memory, mut users) in all_users {
            let is_only_read = matches!(memory, Memory::Buffer(buffer) if captures.buffers[buffer].access == Access::Read);
            if !is_only_read && !users.is_sorted_by(|&a, &b| order.leads_to(a, b)) {
                self.concurrent.insert(memory);
                users.dedup();
                self.name_earlier_users(&users, order);
            }
        }
    }

    /// Makes each of `users` follow, on every chain, the last of them that it followed in the capture.
    fn name_earlier_users(&mut self, users: &[usize], order: &CaptureOrder) {
        let mut by_chain = BTreeMap::<usize, Vec<usize>>::new();
        for &user in users {
            for earlier in by_chain.values() {
                let followed = earlier.partition_point(|&earlier| order.leads_to(earlier, user));
                self.nodes[user].named.extend(earlier[..followed].last());
            }
            by_chain.entry(order.chain_of(user)).or_default().push(user);
        }
    }

    /// A kernel that points at nothing can only work on a module's variables. So may a copy or a fill of device
    /// memory that no kernel points at, as `cudaMemcpyToSymbolAsync` does.
    fn find_barriers(&mut self, nodes: &[CapturedNode], memory: &CapturedMemory) -> Result<()> {
        let of_kernels = nodes.iter().filter(|node| node.kernel().is_some());
        let pointed_at: FxHashSet<Memory> = of_kernels
            .flat_map(|node| &memory.pointers[node.index])
            .map(|pointer| pointer.memory)
            .collect();
        for (node, pointers) in nodes.iter().zip(&memory.pointers) {
            let mut is_barrier = node.kernel().is_some() && pointers.is_empty();
            for pointer in pointers {
                if let Memory::Outside(allocation) = pointer.memory
                    && !pointed_at.contains(&pointer.memory)
                {
                    is_barrier |= !is_on_host(allocation)?;
                }
            }
            self.nodes[node.index].is_barrier = is_barrier;
        }
        Ok(())
    }

    /// The planner takes every edge to mean that its source has finished. These do not, so whatever it would
    /// conclude from one is stated outright.
    fn keep_programmatic_edges(&mut self, captures: &Captures, memory: &CapturedMemory) {
        let nodes = &captures.first;
        for source in nodes.iter().flat_map(CapturedNode::early_sources) {
            self.nodes[source].lets_others_start_early = true;
        }
        for node in nodes {
            if matches!(
                node.work,
                CapturedWork::Allocate { .. } | CapturedWork::Free | CapturedWork::Empty
            ) {
                continue;
            }
            let sources = node.sources.iter().map(|edge| edge.from);
            let named: Vec<usize> = sources
                .filter(|&from| self.nodes[from].lets_others_start_early)
                .collect();
            let own = &mut self.nodes[node.index];
            own.named.extend(named);
            // It waits in full for a kernel that leads to the source of one of its ordinary edges.
            let has_finished = |kernel: usize| {
                let mut full = node.sources.iter().filter(|edge| !edge.is_programmatic);
                full.any(|edge| captures.order.leads_to(kernel, edge.from))
            };
            own.starts_early_after
                .extend(node.early_sources().filter(|&source| !has_finished(source)));
            let is_last_of_run = !own.lets_others_start_early;
            if !is_last_of_run && node.sources.iter().all(|edge| edge.is_programmatic) {
                continue;
            }
            let (mut pending, mut seen) = (own.starts_early_after.clone(), FxHashSet::default());
            while let Some(kernel) = pending.pop() {
                if !seen.insert(kernel) {
                    continue;
                }
                if has_finished(kernel) {
                    own.named.push(kernel);
                    continue;
                }
                pending.extend(nodes[kernel].early_sources());
                own.holds
                    .extend(memory.pointers[kernel].iter().filter_map(
                        |pointer| match pointer.memory {
                            Memory::Temporary(temporary) => Some(temporary),
                            _ => None,
                        },
                    ));
            }
        }
    }
}
