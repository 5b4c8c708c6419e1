//! The pass that decides when the memory of a temporary can be used again, and makes the next user wait for that.
//!
//! `budget.rs` chooses a range for each temporary, and `addresses.rs` turns those choices into an arena's memory.
//! The temporary *inherits* the earlier users of its range. Each of its *entries*, which are the users that follow
//! none of its others, gets an edge from those that it does not follow anyway.

use std::mem;
use std::ops::Range;

use smallvec::SmallVec;

use super::addresses::{AddressMap, Claim, Layout, ScratchMemory};
use super::budget::{Budget, Candidate, RangeChoice};
use super::lifetimes::{Lifetimes, scratch_of};
use super::pack::{Temporary, pack};
use crate::error::{Result, bail};
use crate::memory::{ALIGNMENT, Eviction};
use crate::op::Action;
use crate::plan::edges::{EdgePass, JOINED, Order};
use crate::plan::uses::{KeyedUse, MemoryKey};
use crate::plan::{Checkpoint, EdgeOrigin, Plan, Vertex};
use crate::track::{Access, FreeRanges, SegmentRange, Span};

/// The most entries of a temporary that the choice of its range looks at.
const MOST_ENTRIES: usize = 64;

pub(crate) struct ScratchPass<M> {
    pub(crate) budget: Budget,
    /// Whether each temporary goes where it lay before.
    pub(crate) keeps_addresses: bool,
    /// How many nodes the pass has visited.
    done: usize,
    lifetimes: Lifetimes,
    /// By temporary, the earlier users of its range.
    inherited: Vec<EarlierUsers>,
    /// By temporary, the nodes during which it has had its range to itself.
    lives: Vec<Range<u32>>,
    scopes: Vec<ScopeScratch>,
    pub(crate) addresses: AddressMap<M>,
}

#[derive(Default)]
struct ScopeScratch {
    /// What the scope's temporaries have left free. A body may run many times, so nothing leaves it until its end.
    free: FreeRanges,
    /// The earlier users of what a body has taken from `free`, which its conditional inherits.
    lent: EarlierUsers,
    /// How many nodes the pass had visited after the last one of this scope.
    done: u32,
}

/// Places that a node must follow.
#[derive(Default)]
struct EarlierUsers {
    places: Vec<u32>,
    /// A join of the places, if they are many. It is made for the first node that needs it.
    join: Option<Vertex>,
}

impl<M: ScratchMemory> ScratchPass<M> {
    pub(crate) fn new(addresses: AddressMap<M>, budget: Budget) -> Self {
        Self {
            budget,
            keeps_addresses: false,
            done: 0,
            lifetimes: Lifetimes::default(),
            inherited: Vec::new(),
            lives: Vec::new(),
            scopes: Vec::new(),
            addresses,
        }
    }

    /// Goes back to the first node, to give the temporaries so far their ranges in `layout`.
    pub(crate) fn start_again(&mut self, layout: Layout) {
        self.addresses.start_again(layout);
        *self = Self::new(mem::take(&mut self.addresses), self.budget);
    }

    pub(crate) fn peak(&self) -> usize {
        self.lifetimes.peak()
    }

    /// A layout of the temporaries so far that leaves few gaps. Those that foreign work has seen stay where they
    /// are. Unless it `keeps_room`, the others lose the room that they were given to grow in.
    pub(crate) fn packed(&self, plan: &Plan, keeps_room: bool) -> Option<Layout> {
        let mut layout = self.addresses.ranges().clone();
        let mut is_fixed = vec![false; plan.scratch.len()];
        for node in &plan.nodes {
            if matches!(node.work.action, Action::Foreign(Some(_))) {
                for (scratch, ..) in scratch_of(node) {
                    is_fixed[scratch as usize] = true;
                }
            }
        }
        let temporary = |(scratch, range): (usize, &Option<SegmentRange>)| {
            let len = if keeps_room || is_fixed[scratch] {
                (*range)?.span.len()
            } else {
                range.and(Some(
                    plan.scratch[scratch].bytes.next_multiple_of(ALIGNMENT),
                ))?
            };
            let (life, fixed) = (
                self.lives[scratch].clone(),
                range.filter(|_| is_fixed[scratch]),
            );
            Some(Temporary { life, len, fixed })
        };
        let temporaries = Vec::from_iter(layout.iter().enumerate().filter_map(temporary));
        let packed = pack(&temporaries, self.addresses.segments())?;
        for (range, packed) in layout.iter_mut().flatten().zip(packed) {
            *range = packed;
        }
        Some(layout)
    }

    /// Puts memory behind the temporaries so far, and writes their addresses into `plan`.
    pub(crate) fn assign(
        &mut self,
        plan: &mut Plan,
        is_last: bool,
        eviction: Eviction,
    ) -> Result<()> {
        let claim = Claim {
            peak: self.peak(),
            counts_gaps: matches!(self.budget, Budget::Bytes(_) | Budget::Exact),
            is_last,
            eviction,
        };
        self.addresses.assign(plan, claim)
    }

    /// Goes on from the last call, up to `end`, or with `None` to the end of a finished recording.
    pub(crate) fn run(
        &mut self,
        plan: &mut Plan,
        edges: &mut EdgePass,
        end: Option<Checkpoint>,
    ) -> Result<()> {
        let nodes = self.done..end.map_or(plan.nodes.len(), |end| end.nodes);
        for child in plan.nodes[nodes.clone()]
            .iter()
            .filter(|node| node.work.child.is_some())
        {
            self.addresses.avoid(&child.work.args)?;
        }
        if plan.scratch.is_empty() {
            self.done = nodes.end;
            return Ok(());
        }
        self.scopes
            .resize_with(plan.scopes.len(), ScopeScratch::default);
        self.inherited
            .resize_with(plan.scratch.len(), EarlierUsers::default);
        self.lives.resize(plan.scratch.len(), 0..u32::MAX);
        for scratch in self
            .lifetimes
            .look_ahead(plan, &edges.order, nodes.clone(), end)?
        {
            self.release_if_over(plan, &mut edges.order, scratch);
        }
        while self.done < nodes.end {
            self.visit_next(plan, edges)?;
        }
        Ok(())
    }

    /// Notes that the last node, which has been visited, also has `uses`. It will follow their earlier users, and so
    /// needs no edges for the memory that they reused.
    pub(crate) fn add_late_uses(&mut self, plan: &Plan, order: &Order, uses: &[KeyedUse]) {
        let index = self.done as u32 - 1;
        for &(key, ..) in uses {
            if let MemoryKey::Scratch(scratch) = key {
                (self.lifetimes).add_user(plan, scratch, index as usize, order.place_of(index));
            }
        }
        if !plan.scratch.is_empty() {
            self.lifetimes.visit(plan, index);
        }
    }

    fn visit_next(&mut self, plan: &mut Plan, edges: &mut EdgePass) -> Result<()> {
        let (index, scope) = (self.done as u32, plan.nodes[self.done].scope);
        let place = edges.order.place_of(index);
        for (scratch, ..) in scratch_of(&plan.nodes[self.done]) {
            if self.addresses.range(scratch).is_none() {
                self.give_range(plan, edges, scratch)?;
            }
        }
        self.done += 1;
        self.scopes[scope as usize].done = self.done as u32;
        self.close_bodies(plan, &edges.order, index);
        for scratch in self.lifetimes.visit(plan, index) {
            let first = self.lifetimes.users(scratch).first().copied();
            let is_entry =
                |first| first == place || !edges.order.reachability.precedes(first, place);
            if plan.scratch[scratch as usize].scope == scope && first.is_some_and(is_entry) {
                self.inherited[scratch as usize].come_before(index, plan, &edges.order);
            }
            self.release_if_over(plan, &mut edges.order, scratch);
        }
        Ok(())
    }

    /// Gives a temporary its range, at its first use.
    fn give_range(&mut self, plan: &Plan, edges: &EdgePass, scratch: u32) -> Result<()> {
        let home = plan.scratch[scratch as usize].scope;
        let range = if self.keeps_addresses {
            self.addresses.earlier_range(scratch)?
        } else {
            self.choose(plan, edges, scratch)?
        };
        let Some(range) = range else { return Ok(()) };
        if let Some(gap) = self.addresses.set_range(scratch, range) {
            self.scopes[0].free.add(gap, Default::default());
        }
        // A body may run many times, so a temporary from outside it needs its range from the body's start.
        let outward = plan.scopes_outward(home);
        let body_start = outward.map(|scope| self.scopes[scope as usize].done).max();
        self.lives[scratch as usize].start = match body_start {
            Some(start) if plan.nodes[self.done].scope != home => start,
            _ => self.done as u32,
        };
        for scope in plan.scopes_outward(home) {
            let ScopeScratch { free, lent, .. } = &mut self.scopes[scope as usize];
            let heir = if scope == home {
                &mut self.inherited[scratch as usize]
            } else {
                lent
            };
            free.take(range, &mut heir.places);
        }
        Ok(())
    }

    fn choose(
        &mut self,
        plan: &Plan,
        edges: &EdgePass,
        scratch: u32,
    ) -> Result<Option<SegmentRange>> {
        let request = plan.scratch[scratch as usize];
        if request.bytes == 0 {
            return Ok(None);
        }
        self.addresses.open()?;
        let (order, users) = (&edges.order, self.lifetimes.users(scratch));
        let is_entry =
            |&user: &u32| user == users[0] || !order.reachability.precedes(users[0], user);
        let entries: SmallVec<_> = users
            .iter()
            .copied()
            .filter(is_entry)
            .take(MOST_ENTRIES)
            .collect();
        // Every later use follows a node that writes all of it.
        let (node, whole) = (
            &plan.nodes[self.done],
            (scratch, Span::new(0, request.bytes), Access::Write),
        );
        let is_only_entry = node.scope == request.scope && scratch_of(node).any(|one| one == whole);
        let may_gain_users = !self.lifetimes.is_dropped(scratch) || entries.is_empty();
        let mut candidates = SmallVec::<[_; 2]>::new();
        candidates.push(Candidate {
            free: &self.scopes[request.scope as usize].free,
            has_more_entries: !is_only_entry && (may_gain_users || entries.len() == MOST_ENTRIES),
            entries,
        });
        for body in plan
            .scopes_outward(request.scope)
            .filter(|&scope| scope != 0)
        {
            let body = &plan.scopes[body as usize];
            let is_planned =
                (self.done..order.nodes()).contains(&(body.owner as usize)) && body.owner != 0;
            candidates.push(Candidate {
                free: &self.scopes[body.parent as usize].free,
                entries: is_planned
                    .then(|| order.place_of(body.owner))
                    .into_iter()
                    .collect(),
                has_more_entries: !is_planned,
            });
        }
        let choice = RangeChoice {
            budget: self.budget,
            peak: self.lifetimes.peak(),
            used: self.addresses.used(),
            slack: self.addresses.memory.slack(),
            segments: self.addresses.segments(),
            edges,
            candidates: &candidates,
            first_use: order.place_of(self.done as u32),
            len: self
                .addresses
                .room_for(scratch, request.bytes, self.budget != Budget::Least),
        };
        match choice.choose() {
            None => bail!(OutOfMemory, "the size of the graph's scratch overflows"),
            range => Ok(range),
        }
    }

    /// A conditional follows the earlier users of its bodies' scratch, and leaves all of that free behind it.
    fn close_bodies(&mut self, plan: &mut Plan, order: &Order, index: u32) {
        let node = &plan.nodes[index as usize];
        let scope = node.scope as usize;
        for &body in node.bodies() {
            let unreleased = self.lifetimes.end_body(plan, body);
            for &scratch in &unreleased {
                self.lives[scratch as usize].end = self.done as u32;
            }
            let ranges = unreleased
                .into_iter()
                .filter_map(|one| self.addresses.range(one));
            for range in ranges.chain(mem::take(&mut self.scopes[body as usize].free).into_ranges())
            {
                // The bodies of one conditional may have used the same bytes.
                let free = &mut self.scopes[scope].free;
                free.take(range, &mut Vec::new());
                free.add(range, [order.place_of(index)].into());
            }
        }
        if !node.bodies().is_empty() {
            mem::take(&mut self.scopes[scope].lent).come_before(index, plan, order);
        }
    }

    fn release_if_over(&mut self, plan: &Plan, order: &mut Order, scratch: u32) {
        if let Some(range) = self.addresses.range(scratch)
            && let Some(users) = self.lifetimes.release_if_over(scratch, self.done)
        {
            self.inherited[scratch as usize] = EarlierUsers::default();
            self.lives[scratch as usize].end = self.done as u32;
            let scope = plan.scratch[scratch as usize].scope;
            self.scopes[scope as usize]
                .free
                .add(range, order.last_of(&users));
        }
    }
}

impl EarlierUsers {
    /// Gives node `index` the edges that it needs to follow them all.
    fn come_before(&mut self, index: u32, plan: &mut Plan, order: &Order) {
        let place = order.place_of(index);
        let mut missing = self
            .places
            .iter()
            .filter(|&&user| !order.reachability.precedes(user, place));
        let vertex = |&user: &u32| order.vertex_at(user);
        let node = &mut plan.nodes[index as usize];
        if self.places.len() < JOINED {
            node.add_edges(EdgeOrigin::Reuse, missing.map(vertex));
        } else if missing.next().is_some() {
            let join = *self.join.get_or_insert_with(|| {
                plan.joins.push(self.places.iter().map(vertex).collect());
                Vertex::Join(plan.joins.len() as u32 - 1)
            });
            node.add_edges(EdgeOrigin::Reuse, [join]);
        }
    }
}
