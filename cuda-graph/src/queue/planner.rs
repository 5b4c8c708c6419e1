//! Inferring a recording's edges, and from them where its scratch can lie.

use std::mem;

use rustc_hash::FxHashMap;

use super::placement::Placement;
use super::plan::{Node, Plan};
use crate::error::{Result, bail};
use crate::memory::{Arg, Memory};
use crate::op::Action;
use crate::track::{Access, Hazards, Holes, Reach, Span, Stamps, Usage};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Key {
    Slot(u32),
    Scratch(u32),
    Condition(u32),
}

type Use = (Key, Span, Access);

/// Plans the nodes of a recording in order, in one pass or in several.
pub(super) struct Planner {
    /// How many nodes, and how many drops of scratch, it has seen.
    planned: usize,
    drops: usize,
    /// In a capture the stream gives event nodes their place.
    in_capture: bool,
    reach: Reach,
    followed: Vec<bool>,
    scopes: Vec<Scope>,
    scratch: Vec<Life>,
    pub(super) placement: Placement,
}

#[derive(Default)]
struct Scope {
    hazards: FxHashMap<Key, Hazards<u32>>,
    /// The last node that everything later must follow, and the nodes since.
    fence: Option<u32>,
    since_fence: Vec<u32>,
    holes: Holes,
    /// For a body: what its conditional uses, and the scratch made in it.
    uses: Vec<Use>,
    scratch: Vec<u32>,
}

#[derive(Clone, Default)]
struct Life {
    last_use: usize,
    dropped: bool,
    /// A body uses it whose conditional is still to come. A loop may read it again on any turn.
    in_body: bool,
    /// How many conditionals that test it are still to come.
    testers: u32,
    released: bool,
}

fn uses_of(node: &Node) -> impl Iterator<Item = Use> {
    node.work
        .args
        .iter()
        .filter_map(Arg::memory)
        .map(|(region, access)| {
            let key = match &region.memory {
                Memory::Real(resource) => Key::Slot(resource.slot),
                Memory::Scratch { index, .. } => Key::Scratch(*index),
                Memory::Condition { index, .. } => Key::Condition(*index),
            };
            (key, region.span, access)
        })
}

fn scratch_in(uses: impl Iterator<Item = Use>) -> impl Iterator<Item = u32> {
    uses.filter_map(|(key, ..)| {
        if let Key::Scratch(index) = key {
            Some(index)
        } else {
            None
        }
    })
}

impl Planner {
    pub(super) fn new(placement: Placement, in_capture: bool) -> Self {
        Self {
            planned: 0,
            drops: 0,
            in_capture,
            reach: Reach::default(),
            followed: Vec::new(),
            scopes: Vec::new(),
            scratch: Vec::new(),
            placement,
        }
    }

    /// Plans the nodes before `end`. Later nodes will not use the scratch in `dropped`, or any
    /// scratch at all if that is `None`.
    pub(super) fn advance(
        &mut self,
        plan: &mut Plan,
        end: usize,
        dropped: Option<&[u32]>,
    ) -> Result<()> {
        let known = self.scopes.len();
        self.scopes.resize_with(plan.scopes.len(), Scope::default);
        for index in self.scratch.len()..plan.scratch.len() {
            self.scopes[plan.scratch[index].scope as usize]
                .scratch
                .push(index as u32);
            self.scratch.push(Life::default());
        }
        for index in plan.scopes[known..].iter().filter_map(|scope| scope.tested) {
            self.scratch[index as usize].testers += 1;
        }
        for (index, node) in plan.nodes.iter().enumerate().take(end).skip(self.planned) {
            for scratch in scratch_in(uses_of(node)) {
                if self.scratch[scratch as usize].released {
                    bail!(
                        InvalidArgument,
                        "{} uses scratch that was dropped",
                        plan.id_of(index)
                    );
                }
                self.scratch[scratch as usize].last_use = index;
            }
            if node.work.child.is_some() {
                self.placement.avoid(&node.work.args)?;
            }
        }
        match dropped {
            Some(dropped) => dropped[mem::replace(&mut self.drops, dropped.len())..]
                .iter()
                .for_each(|&index| self.drop_scratch(plan, index)),
            None => (0..plan.scratch.len() as u32).for_each(|index| self.drop_scratch(plan, index)),
        }
        let (mut uses, mut deps) = (Vec::new(), Vec::new());
        while self.planned < end {
            self.plan_node(plan, &mut uses, &mut deps)?;
        }
        self.placement.settle(&mut plan.layout, plan.scratch.len())
    }

    fn plan_node(
        &mut self,
        plan: &mut Plan,
        uses: &mut Vec<Use>,
        deps: &mut Vec<u32>,
    ) -> Result<()> {
        let id = self.planned as u32;
        uses.clear();
        uses.extend(uses_of(&plan.nodes[self.planned]));
        let direct = uses.len();
        self.absorb_bodies(plan, uses);
        self.find_edges(&mut plan.nodes[self.planned], uses, deps);

        let at = plan.nodes[self.planned].scope;
        for index in scratch_in(uses[..direct].iter().copied()) {
            let wanted = plan.scratch[index as usize];
            // Only a node that writes all of it is sure to come before every other use.
            let first = wanted.scope == at
                && uses.contains(&(
                    Key::Scratch(index),
                    Span::new(0, wanted.bytes),
                    Access::Write,
                ));
            let over = |user| first && self.reach.contains(self.reach.ancestors(id), user);
            self.placement.place(
                index,
                wanted.bytes,
                &mut self.scopes[at as usize].holes,
                over,
            )?;
        }
        let scope = &mut self.scopes[at as usize];
        for &(key, span, access) in uses.iter() {
            scope
                .hazards
                .entry(key)
                .or_default()
                .record(span, access, &id);
        }
        if at != 0 {
            scope.uses.extend_from_slice(uses);
            plan.scopes[at as usize].members.push(id);
        }
        self.planned += 1;
        for index in scratch_in(uses.iter().copied()) {
            self.scratch[index as usize].in_body = plan.scratch[index as usize].scope != at;
            self.release_if_over(plan, index);
        }
        Ok(())
    }

    fn find_edges(&mut self, node: &mut Node, uses: &[Use], deps: &mut Vec<u32>) {
        let id = self.planned as u32;
        let scope = &mut self.scopes[node.scope as usize];
        let named = node.after.as_deref().unwrap_or_default();
        deps.clear();
        deps.extend(node.deps.iter().chain(named).chain(&scope.fence));
        for (key, span, access) in uses {
            if let Some(hazards) = scope.hazards.get(key) {
                hazards.conflicts(*span, *access, |&earlier| deps.push(earlier));
            }
        }
        // An event shares no data, so unless it is given edges it keeps its place in the program.
        if matches!(node.work.action, Action::Record(_) | Action::Wait(_))
            && node.after.is_none()
            && !self.in_capture
        {
            deps.extend(
                scope
                    .since_fence
                    .drain(..)
                    .filter(|&earlier| !self.followed[earlier as usize]),
            );
            scope.fence = Some(id);
        } else {
            scope.since_fence.push(id);
        }
        self.reach.push(deps);
        if !named.is_empty() {
            deps.extend(named);
            deps.sort_unstable();
            deps.dedup();
        }
        deps.iter()
            .for_each(|&earlier| self.followed[earlier as usize] = true);
        self.followed.push(false);
        node.deps = deps.as_slice().into();
    }

    /// A conditional uses what its bodies use, and leaves all their scratch free behind it.
    fn absorb_bodies(&mut self, plan: &mut Plan, uses: &mut Vec<Use>) {
        let id = self.planned as u32;
        let node = &plan.nodes[self.planned];
        let Action::Conditional(_, bodies) = &node.work.action else {
            return;
        };
        let mut inner = Vec::new();
        for &index in bodies {
            plan.scopes[index as usize].owner = id;
            if let Some(tested) = plan.scopes[index as usize].tested {
                self.scratch[tested as usize].testers -= 1;
            }
            let body = mem::take(&mut self.scopes[index as usize]);
            let own = |key: Key| matches!(key, Key::Scratch(scratch) if plan.scratch[scratch as usize].scope == index);
            inner.extend(body.uses.into_iter().filter(|&(key, ..)| !own(key)));
            let unreleased = body.scratch.into_iter().filter(|&scratch| {
                !mem::replace(&mut self.scratch[scratch as usize].released, true)
            });
            for spot in unreleased
                .filter_map(|scratch| self.placement.spot(scratch))
                .chain(body.holes.into_spots())
            {
                self.scopes[node.scope as usize]
                    .holes
                    .add(spot, Stamps::from_buf([id]));
            }
        }
        inner.sort_by_key(|&(key, ..)| key);
        for group in inner.chunk_by(|a, b| a.0 == b.0) {
            let usage = Usage::of(group.iter().map(|&(_, span, access)| (span, access)));
            uses.extend(
                usage
                    .iter()
                    .map(|(span, access)| (group[0].0, span, access)),
            );
        }
    }

    fn drop_scratch(&mut self, plan: &Plan, index: u32) {
        self.scratch[index as usize].dropped = true;
        self.release_if_over(plan, index);
    }

    fn release_if_over(&mut self, plan: &Plan, index: u32) {
        let life = &mut self.scratch[index as usize];
        let over = life.dropped
            && life.last_use < self.planned
            && !life.in_body
            && life.testers == 0
            && !life.released;
        let Some(spot) = self.placement.spot(index).filter(|_| over) else {
            return;
        };
        life.released = true;
        let scope = &mut self.scopes[plan.scratch[index as usize].scope as usize];
        let mut users = Stamps::new();
        if let Some(hazards) = scope.hazards.remove(&Key::Scratch(index)) {
            hazards.conflicts(Span::ALL, Access::Write, |&user| users.push(user));
        }
        scope.holes.add(spot, users);
    }
}
