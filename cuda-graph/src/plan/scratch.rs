//! The pass that decides when the memory of a temporary can be used again, and by whom.
//!
//! A temporary takes the lowest free address whose earlier users all come before its own first user, so
//! reuse adds no edge. `addresses.rs` turns those choices into an arena's memory.

use std::mem;

use super::addresses::{AddressMap, ScratchMemory};
use super::edges::EdgePass;
use super::uses::{KeyedUse, MemoryKey};
use super::{Checkpoint, Node, Plan, ScratchRequest};
use crate::error::{Result, bail};
use crate::memory::MemoryRef;
use crate::op::regions;
use crate::track::{Access, FreeRanges, Span, Stamps};

pub(super) struct ScratchPass<M> {
    /// How far it has got.
    done: Checkpoint,
    lifetimes: Vec<Lifetime>,
    scopes: Vec<ScopeScratch>,
    pub(super) addresses: AddressMap<M>,
}

#[derive(Default)]
struct ScopeScratch {
    /// The temporaries that were made in it.
    made: Vec<u32>,
    /// What they have left free. A body reuses only its own, since it may run many times.
    free: FreeRanges,
}

/// What stands between one temporary and the reuse of its memory.
#[derive(Clone, Default)]
struct Lifetime {
    last_use: usize,
    dropped: bool,
    /// A body uses it whose conditional is still to come. A loop may read it again on any turn.
    in_body: bool,
    /// How many conditionals that test it are still to come.
    testers: u32,
    released: bool,
}

/// The temporaries among the node's own arguments.
fn scratch_of(node: &Node) -> impl Iterator<Item = (u32, Span, Access)> + Clone {
    regions(&node.work.args).filter_map(|(region, access)| match region.memory {
        MemoryRef::Scratch { index, .. } => Some((index, region.span, access)),
        _ => None,
    })
}

impl<M: ScratchMemory> ScratchPass<M> {
    pub(super) fn new(addresses: AddressMap<M>) -> Self {
        Self {
            done: Checkpoint::default(),
            lifetimes: Vec::new(),
            scopes: Vec::new(),
            addresses,
        }
    }

    /// Goes on from the last call, up to `end`, or with `None` to the end of a finished recording.
    pub(super) fn run(
        &mut self,
        plan: &mut Plan,
        edges: &mut EdgePass,
        end: Option<Checkpoint>,
    ) -> Result<()> {
        let nodes = end.map_or(plan.nodes.len(), |end| end.nodes);
        self.look_ahead(plan, nodes)?;
        let dropped = match end {
            Some(end) => {
                plan.layout.drops[mem::replace(&mut self.done.drops, end.drops)..end.drops].to_vec()
            }
            None => (0..plan.scratch.len() as u32).collect(),
        };
        for scratch in dropped {
            self.lifetimes[scratch as usize].dropped = true;
            self.release_if_over(plan, edges, scratch);
        }
        if plan.scratch.is_empty() {
            self.done.nodes = nodes;
        }
        while self.done.nodes < nodes {
            self.visit_next(plan, edges)?;
        }
        self.addresses.assign(plan)
    }

    /// Learns of the new temporaries, and of their last uses before node `end`.
    fn look_ahead(&mut self, plan: &Plan, end: usize) -> Result<()> {
        let known = self.scopes.len();
        self.scopes
            .resize_with(plan.scopes.len(), ScopeScratch::default);
        for (index, request) in plan.scratch.iter().enumerate().skip(self.lifetimes.len()) {
            self.scopes[request.scope as usize].made.push(index as u32);
        }
        self.lifetimes
            .resize(plan.scratch.len(), Lifetime::default());
        for tested in plan.scopes[known..].iter().filter_map(|scope| scope.tested) {
            self.lifetimes[tested as usize].testers += 1;
        }
        for (node, index) in plan.nodes[self.done.nodes..end]
            .iter()
            .zip(self.done.nodes..)
        {
            if node.work.child.is_some() {
                self.addresses.avoid(&node.work.args)?;
            }
            if plan.scratch.is_empty() {
                continue;
            }
            for (scratch, ..) in scratch_of(node) {
                let lifetime = &mut self.lifetimes[scratch as usize];
                if lifetime.released {
                    bail!(
                        InvalidArgument,
                        "{} uses scratch that was dropped",
                        plan.id_of(index)
                    );
                }
                lifetime.last_use = index;
            }
        }
        Ok(())
    }

    fn visit_next(&mut self, plan: &Plan, edges: &mut EdgePass) -> Result<()> {
        let (index, node) = (self.done.nodes as u32, &plan.nodes[self.done.nodes]);
        for (scratch, ..) in scratch_of(node) {
            let ScratchRequest { bytes, scope } = plan.scratch[scratch as usize];
            if bytes > 0 && self.addresses.range(scratch).is_none() {
                // Only a node that writes all of it is sure to come before every other use.
                let whole = (scratch, Span::new(0, bytes), Access::Write);
                let is_first = scope == node.scope && scratch_of(node).any(|one| one == whole);
                let free = &mut self.scopes[node.scope as usize].free;
                let is_over = |user| is_first && edges.precedes(user, index);
                self.addresses.place(scratch, bytes, free, is_over)?;
            }
        }
        self.done.nodes += 1;
        let in_bodies = self.close_bodies(plan, index);
        for scratch in scratch_of(node).map(|one| one.0).chain(in_bodies) {
            self.lifetimes[scratch as usize].in_body =
                plan.scratch[scratch as usize].scope != node.scope;
            self.release_if_over(plan, edges, scratch);
        }
        Ok(())
    }

    /// A conditional leaves all its bodies' scratch free behind it. Returns the outer scratch that they use.
    fn close_bodies(&mut self, plan: &Plan, index: u32) -> Vec<u32> {
        let node = &plan.nodes[index as usize];
        if node.bodies().is_empty() {
            return Vec::new();
        }
        for &body in node.bodies() {
            if let Some(tested) = plan.scopes[body as usize].tested {
                self.lifetimes[tested as usize].testers -= 1;
            }
            let ScopeScratch { made, free } = mem::take(&mut self.scopes[body as usize]);
            let release = |&scratch: &u32| {
                !mem::replace(&mut self.lifetimes[scratch as usize].released, true)
            };
            let unreleased = made.into_iter().filter(release);
            let ranges = unreleased.filter_map(|one| self.addresses.range(one));
            for range in ranges.chain(free.into_ranges()) {
                self.scopes[node.scope as usize]
                    .free
                    .add(range, Stamps::from_buf([index]));
            }
        }
        let mut uses: Vec<KeyedUse> = Vec::new();
        plan.add_uses(index, &mut uses);
        let scratch = |(key, ..): KeyedUse| match key {
            MemoryKey::Scratch(scratch) => Some(scratch),
            _ => None,
        };
        uses.into_iter().filter_map(scratch).collect()
    }

    fn release_if_over(&mut self, plan: &Plan, edges: &mut EdgePass, scratch: u32) {
        let lifetime = &mut self.lifetimes[scratch as usize];
        let is_unused =
            lifetime.last_use < self.done.nodes && !lifetime.in_body && lifetime.testers == 0;
        if lifetime.dropped
            && is_unused
            && !lifetime.released
            && let Some(range) = self.addresses.range(scratch)
        {
            lifetime.released = true;
            let scope = plan.scratch[scratch as usize].scope;
            self.scopes[scope as usize]
                .free
                .add(range, edges.take_last_users(scope, scratch));
        }
    }
}
