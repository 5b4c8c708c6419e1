//! The part of a capture's order that inferring edges from writes would get wrong.
//!
//! Without overlap that is all of it, since kernels may share memory in ways that no argument shows.
//!
//! With overlap, most memory is used by one node after another. Calling each kernel's use a write then gives
//! the right edges. What is left is memory that branches use at once, state that no argument shows, and programmatic
//! edges.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::mem;

use rustc_hash::{FxHashMap, FxHashSet};

use super::capture::Captures;
use super::host_memory::is_on_host;
use super::node::CapturedNode;
use super::pointers::{CapturedMemory, Memory};
use crate::error::Result;
use crate::raw::ForeignWork;
use crate::track::{Access, Reachability};

pub(super) struct Dependencies {
    /// Whether the caller vouches that each kernel's arguments show all the memory that it shares.
    pub(super) overlap: bool,
    /// Memory that two branches may use at the same time. Kernels count as reading it, so that the branches stay
    /// apart, and its users are ordered by named edges.
    pub(super) concurrent: FxHashSet<Memory>,
    pub(super) nodes: Vec<NodeDependencies>,
}

#[derive(Clone, Default)]
pub(super) struct NodeDependencies {
    /// The nodes from which this one gets an edge, whatever is inferred.
    pub(super) named: Vec<usize>,
    /// The named nodes whose edge is programmatic.
    pub(super) starts_early_after: Vec<usize>,
    pub(super) lets_others_start_early: bool,
    /// Temporaries whose memory must not yet be used again, though the node may not point at them. They are freed
    /// next, or belong to kernels that may still run beside it.
    pub(super) holds: Vec<usize>,
    /// Whether the node works on something that others' arguments do not show, and so keeps its place among all of them.
    pub(super) is_barrier: bool,
}

impl Dependencies {
    pub(super) fn of(captures: &Captures, memory: &CapturedMemory, overlap: bool) -> Result<Self> {
        let mut this = Self {
            overlap,
            concurrent: FxHashSet::default(),
            nodes: vec![NodeDependencies::default(); captures.first.len()],
        };
        if captures.order.chains() > 1 {
            this.order_concurrent_users(captures, memory);
        }
        for source in captures.first.iter().flat_map(CapturedNode::early_sources) {
            this.nodes[source].lets_others_start_early = true;
        }
        if overlap {
            this.find_barriers(&captures.first, memory)?;
        } else {
            this.keep_all_edges(captures, memory);
        }
        this.keep_programmatic_edges(captures, memory);
        for node in &mut this.nodes {
            node.named.sort_unstable();
            node.named.dedup();
        }
        Ok(this)
    }

    /// Gives each node the capture's own edges, and keeps each temporary until the work before its free is done.
    /// Any of that work may use it, once a kernel has stored its address.
    fn keep_all_edges(&mut self, captures: &Captures, memory: &CapturedMemory) {
        let (nodes, order) = (&captures.first, &captures.order);
        for node in nodes {
            // Allocations, frees and empty nodes are not recorded, so each passes on the nodes that it follows.
            let mut named = Vec::new();
            for source in node.sources.iter().map(|edge| edge.from) {
                match nodes[source].work {
                    ForeignWork::Allocate { .. } | ForeignWork::Free | ForeignWork::Empty => {
                        named.extend(&self.nodes[source].named)
                    }
                    _ => named.push(source),
                }
            }
            // The last of them on a chain implies the others there, except one that lets the next start early.
            named.sort_unstable_by_key(|&source| (order.chain_of(source), Reverse(source)));
            named.dedup_by(|&mut earlier, &mut later| {
                let is_implied = order.chain_of(earlier) == order.chain_of(later)
                    && !self.nodes[earlier].lets_others_start_early;
                is_implied || earlier == later
            });
            self.nodes[node.index].named = named;
        }
        for (index, temporary) in memory.temporaries.iter().enumerate() {
            for last in self.nodes[temporary.freed_by].named.clone() {
                if order.leads_to(temporary.allocated_by, last) {
                    self.nodes[last].holds.push(index);
                }
            }
        }
    }

    fn order_concurrent_users(&mut self, captures: &Captures, memory: &CapturedMemory) {
        let mut all_users = FxHashMap::<Memory, Vec<usize>>::default();
        for (node, pointers) in memory.pointers.iter().enumerate() {
            for pointer in pointers {
                all_users.entry(pointer.memory).or_default().push(node);
            }
        }
        let (order, buffers) = (&captures.order, &captures.last().buffers);
        for (memory, mut users) in all_users {
            let is_only_read =
                matches!(memory, Memory::Buffer(buffer) if buffers[buffer].access == Access::Read);
            if !is_only_read && !users.is_sorted_by(|&a, &b| order.leads_to(a, b)) {
                self.concurrent.insert(memory);
                users.dedup();
                if self.overlap {
                    self.name_earlier_users(&users, order);
                }
            }
        }
    }

    /// Makes each of `users` follow, on every chain, the last of them that it followed in the capture.
    fn name_earlier_users(&mut self, users: &[usize], order: &Reachability) {
        let mut by_chain = BTreeMap::<usize, Vec<usize>>::new();
        for &user in users {
            for earlier in by_chain.values() {
                let followed = earlier.partition_point(|&earlier| order.leads_to(earlier, user));
                self.nodes[user].named.extend(earlier[..followed].last());
            }
            by_chain.entry(order.chain_of(user)).or_default().push(user);
        }
    }

    /// A kernel that points at no allocation may work on a module's variables. So may a copy or a fill of device
    /// memory that the closure holds, as `cudaMemcpyToSymbolAsync` does.
    fn find_barriers(&mut self, nodes: &[CapturedNode], memory: &CapturedMemory) -> Result<()> {
        for (node, pointers) in nodes.iter().zip(&memory.pointers) {
            let is_barrier = &mut self.nodes[node.index].is_barrier;
            if node.kernel().is_some() {
                *is_barrier = pointers.iter().all(|one| one.memory == Memory::Pageable);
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
            let mut own = mem::take(&mut self.nodes[node.index]);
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
                    for &kernel in before {
                        own.holds.extend(memory.temporaries_of(kernel));
                        own.holds.extend(&self.nodes[kernel].holds);
                    }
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
            self.nodes[node.index] = own;
        }
    }
}
