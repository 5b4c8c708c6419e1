//! Which nodes use each temporary, when its memory falls free, and how many bytes are live at once.

use std::mem;
use std::ops::Range;

use smallvec::SmallVec;

use crate::error::{Result, bail};
use crate::memory::{ALIGNMENT, MemoryRef};
use crate::op::regions;
use crate::plan::edges::Order;
use crate::plan::uses::{KeyedUse, MemoryKey};
use crate::plan::{Checkpoint, Node, Plan};
use crate::track::{Access, Span};

#[derive(Default)]
pub(crate) struct Lifetimes {
    /// By temporary.
    all: Vec<Lifetime>,
    /// By scope, the temporaries that were made in it.
    made: Vec<Vec<u32>>,
    /// How many of the recording's drops it has seen.
    drops: usize,
    /// The bytes that eager code would have in use after the last node seen, and their peak.
    live: usize,
    peak: usize,
}

/// What stands between one temporary and the reuse of its memory.
#[derive(Clone, Default)]
struct Lifetime {
    /// The places of the nodes of its own scope that use it, themselves or in their bodies.
    users: SmallVec<[u32; 2]>,
    last_use: usize,
    dropped: bool,
    /// A body uses it whose conditional is still to come. A loop may read it again on any turn.
    in_body: bool,
    /// How many conditionals that test it are still to come.
    testers: u32,
    released: bool,
    /// What it adds to the live bytes.
    counted: usize,
}

/// The temporaries among the node's own arguments.
pub(crate) fn scratch_of(node: &Node) -> impl Iterator<Item = (u32, Span, Access)> + Clone {
    regions(&node.work.args).filter_map(|(region, access)| match region.memory {
        MemoryRef::Scratch { index, .. } => Some((index, region.span, access)),
        _ => None,
    })
}

/// The temporaries that a node uses, and for a conditional the outer temporaries that its bodies use.
fn scratch_within(plan: &Plan, index: u32) -> SmallVec<[u32; 4]> {
    let node = &plan.nodes[index as usize];
    if node.bodies().is_empty() {
        return scratch_of(node).map(|one| one.0).collect();
    }
    let mut uses = Vec::new();
    plan.add_uses(index, &mut uses);
    let scratch = |(key, ..): KeyedUse| match key {
        MemoryKey::Scratch(scratch) => Some(scratch),
        _ => None,
    };
    uses.into_iter().filter_map(scratch).collect()
}

impl Lifetimes {
    /// Learns of the new temporaries, of their uses by `nodes`, and of the drops up to `end`. With `None` all are
    /// dropped. Returns those that are newly dropped.
    pub(crate) fn look_ahead(
        &mut self,
        plan: &Plan,
        order: &Order,
        nodes: Range<usize>,
        end: Option<Checkpoint>,
    ) -> Result<Vec<u32>> {
        let known = self.made.len();
        self.made.resize(plan.scopes.len(), Vec::new());
        for (request, index) in plan.scratch.iter().zip(0..).skip(self.all.len()) {
            self.made[request.scope as usize].push(index);
        }
        self.all.resize(plan.scratch.len(), Lifetime::default());
        for tested in plan.scopes[known..].iter().filter_map(|scope| scope.tested) {
            self.all[tested as usize].testers += 1;
        }
        for index in nodes.clone() {
            let place = order.place_of(index as u32);
            for scratch in scratch_within(plan, index as u32) {
                if self.all[scratch as usize].released {
                    bail!(
                        InvalidArgument,
                        "{} uses scratch that was dropped",
                        plan.id_of(index)
                    );
                }
                self.add_user(plan, scratch, index, place);
            }
        }
        let dropped: Vec<u32> = match end {
            Some(end) => {
                plan.layout.drops[mem::replace(&mut self.drops, end.drops)..end.drops].to_vec()
            }
            None => (0..plan.scratch.len() as u32).collect(),
        };
        for &scratch in &dropped {
            self.all[scratch as usize].dropped = true;
            self.uncount_if_over(scratch, nodes.start);
        }
        for index in nodes {
            self.count_live_bytes(plan, index);
        }
        Ok(dropped)
    }

    /// Notes that node `index`, which has this `place`, is the latest to use `scratch`.
    pub(crate) fn add_user(&mut self, plan: &Plan, scratch: u32, index: usize, place: u32) {
        let lifetime = &mut self.all[scratch as usize];
        lifetime.last_use = index;
        let is_at_home = plan.scratch[scratch as usize].scope == plan.nodes[index].scope;
        if is_at_home && lifetime.users.last() != Some(&place) {
            lifetime.users.push(place);
        }
    }

    fn count_live_bytes(&mut self, plan: &Plan, index: usize) {
        let used = scratch_within(plan, index as u32);
        for &scratch in &used {
            let bytes = plan.scratch[scratch as usize]
                .bytes
                .next_multiple_of(ALIGNMENT);
            let counted = mem::replace(&mut self.all[scratch as usize].counted, bytes);
            self.live = self.live.saturating_add(bytes - counted);
        }
        self.peak = self.peak.max(self.live);
        for scratch in used {
            self.uncount_if_over(scratch, index + 1);
        }
    }

    fn uncount_if_over(&mut self, scratch: u32, done: usize) {
        let lifetime = &mut self.all[scratch as usize];
        if lifetime.dropped && lifetime.last_use < done {
            self.live = self.live.saturating_sub(mem::take(&mut lifetime.counted));
        }
    }

    pub(crate) fn peak(&self) -> usize {
        self.peak
    }

    pub(crate) fn users(&self, scratch: u32) -> &[u32] {
        &self.all[scratch as usize].users
    }

    pub(crate) fn is_dropped(&self, scratch: u32) -> bool {
        self.all[scratch as usize].dropped
    }

    /// Notes that the pass has reached node `index`, and returns the temporaries that this uses.
    pub(crate) fn visit(&mut self, plan: &Plan, index: u32) -> SmallVec<[u32; 4]> {
        let mut used = scratch_within(plan, index);
        used.dedup();
        for &scratch in &used {
            self.all[scratch as usize].in_body =
                plan.scratch[scratch as usize].scope != plan.nodes[index as usize].scope;
        }
        used
    }

    /// Releases the temporaries of `body` that are left, as its conditional is reached, and returns them.
    pub(crate) fn end_body(&mut self, plan: &Plan, body: u32) -> Vec<u32> {
        if let Some(tested) = plan.scopes[body as usize].tested {
            self.all[tested as usize].testers -= 1;
        }
        let mut made = mem::take(&mut self.made[body as usize]);
        made.retain(|&scratch| !mem::replace(&mut self.all[scratch as usize].released, true));
        made
    }

    /// Releases a temporary if no node after the first `done` can use it, and then returns its users.
    pub(crate) fn release_if_over(
        &mut self,
        scratch: u32,
        done: usize,
    ) -> Option<SmallVec<[u32; 2]>> {
        let lifetime = &mut self.all[scratch as usize];
        let is_unused = lifetime.last_use < done && !lifetime.in_body && lifetime.testers == 0;
        let is_over = lifetime.dropped && is_unused && !mem::replace(&mut lifetime.released, true);
        is_over.then(|| mem::take(&mut lifetime.users))
    }
}
