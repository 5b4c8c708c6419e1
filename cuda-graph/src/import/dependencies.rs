//! The part of a capture's order that inferring edges from writes would get wrong.
//!
//! Most memory is used by one node after another. Calling each kernel's use a write then gives the right edges.
//! What is left is memory that branches use at once, state that no argument shows, and programmatic edges.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::capture::Captures;
use super::node::CapturedNode;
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
    /// memory that the closure holds, as `cudaMemcpyToSymbolAsync` does.
    fn find_barriers(&mut self, nodes: &[CapturedNode], memory: &CapturedMemory) -> Result<()> {
        for (node, pointers) in nodes.iter().zip(&memory.pointers) {
            let is_barrier = &mut self.nodes[node.index].is_barrier;
            if node.kernel().is_some() {
                *is_barrier = pointers.is_empty();
                continue;
            }
            for pointer in pointers {
                *is_barrier |= matches!(pointer.memory, Memory::Outside(_))
                    && !is_on_host(node.word(pointer.at))?;
            }
        }
        Ok(())
    }

    /// The planner takes every edge to mean that its source has finished. These do not, so whatever it would
    /// conclude from one is stated outright.
    fn keep_programmatic_edges(&mut self, captures: &Captures, memory: &CapturedMemory) {
        let (nodes, order) = (&captures.first, &captures.order);
        for source in nodes.iter().flat_map(CapturedNode::early_sources) {
            self.nodes[source].lets_others_start_early = true;
        }
        // A *run* is the kernels that programmatic edges join. Each is kept as its kernels so far, by chain.
        let (mut runs, mut run_of) = (
            Vec::<BTreeMap<usize, Vec<usize>>>::new(),
            FxHashMap::<usize, Vec<usize>>::default(),
        );
        for node in nodes {
            let sources = node.sources.iter().map(|edge| edge.from);
            let named: Vec<usize> = sources
                .filter(|&from| self.nodes[from].lets_others_start_early)
                .collect();
            let own = &mut self.nodes[node.index];
            own.named.extend(named);
            let mut own_runs: Vec<usize> = node
                .early_sources()
                .flat_map(|source| &run_of[&source])
                .copied()
                .collect();
            own_runs.sort_unstable();
            own_runs.dedup();

            // It waits in full for any kernel that leads to the source of one of its ordinary edges.
            let has_finished = |&kernel: &usize| {
                let mut full = node.sources.iter().filter(|edge| !edge.is_programmatic);
                full.any(|edge| order.leads_to(kernel, edge.from))
            };
            own.starts_early_after
                .extend(node.early_sources().filter(|source| !has_finished(source)));
            for kernels in own_runs.iter().flat_map(|&run| runs[run].values()) {
                let (finished, running) = kernels.split_at(kernels.partition_point(has_finished));
                own.named.extend(finished.last());
                if !own.lets_others_start_early {
                    let before = running
                        .iter()
                        .filter(|&&kernel| order.leads_to(kernel, node.index));
                    own.holds
                        .extend(before.flat_map(|&kernel| memory.temporaries_of(kernel)));
                }
            }
            own.holds.sort_unstable();
            own.holds.dedup();

            if own.lets_others_start_early {
                if own_runs.is_empty() {
                    own_runs.push(runs.len());
                    runs.push(BTreeMap::new());
                }
                runs[own_runs[0]]
                    .entry(order.chain_of(node.index))
                    .or_default()
                    .push(node.index);
                run_of.insert(node.index, own_runs);
            }
        }
    }
}
