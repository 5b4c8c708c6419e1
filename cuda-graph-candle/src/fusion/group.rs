//! Operations that become one kernel, and the pass that finds them.

use rustc_hash::{FxHashMap, FxHashSet};

use super::row_store::rows_of;
use super::terms::{Store, Term, TermId, Terms};
use crate::program::{Access, Memory};

/// How far back an operation looks for those that feed it, which bounds the time of the pass.
const LOOK_BACK: usize = 24;

/// Limits on one group, which bound the time to compile its kernel, and that kernel's registers.
const MOST_TERMS: usize = 250;
const MOST_STEPS: usize = 32;

/// From this many elements up, computing a term again for each that it is broadcast to can cost more than a launch.
const LARGE: u32 = 1 << 16;

/// What the pass knows of one step.
pub(super) struct Node {
    pub(super) uses: Vec<(Memory, Access)>,
    /// Whether no step may be moved past this one.
    pub(super) is_barrier: bool,
    /// What the step writes, if it was lifted, and whether that is all of a temporary.
    pub(super) store: Option<(Store, bool)>,
}

/// Steps that run as one kernel, or one step that stays as it is.
#[derive(Clone, Default)]
pub(super) struct Group {
    /// The steps that the group stands for, in an order in which they do the same as its kernel.
    pub(super) steps: Vec<usize>,
    /// No store reads what another writes: it has that one's term instead. A step that stays has none.
    pub(super) stores: Vec<Store>,
    /// The temporaries that a store fills from start to end.
    filled: FxHashSet<Memory>,
    used: FxHashSet<Memory>,
    written: FxHashSet<Memory>,
    is_barrier: bool,
}

/// Gives the steps in groups, in an order in which those can run. Stores that nothing needs are left out.
///
/// A group joins a later one that it feeds, if nothing between the two minds that it runs later.
pub(super) fn fuse(nodes: Vec<Node>, terms: &mut Terms) -> Vec<Group> {
    let mut users = FxHashMap::<Memory, Vec<usize>>::default();
    let mut groups = Vec::<Group>::new();
    for (step, node) in nodes.into_iter().enumerate() {
        for &(memory, _) in &node.uses {
            users.entry(memory).or_default().push(step);
        }
        let mut group = Group::of(step, node, terms);
        // The uses of the groups that an earlier one would have to move past.
        let mut passed = Group::default();
        for at in (groups.len().saturating_sub(LOOK_BACK)..groups.len()).rev() {
            let earlier = &groups[at];
            if group.stores.is_empty() || earlier.is_barrier {
                break;
            }
            let can_move = earlier.written.is_disjoint(&passed.used)
                && earlier.used.is_disjoint(&passed.written);
            match can_move.then(|| earlier.merge(&group, terms)).flatten() {
                Some(merged) => {
                    group = merged;
                    groups.remove(at);
                }
                None => passed.add_uses(earlier),
            }
        }
        groups.push(group);
    }
    groups.retain_mut(|group| {
        let steps = &group.steps;
        let was_lifted = !group.stores.is_empty();
        let is_needed = |memory| {
            !matches!(memory, Memory::Temporary(_))
                || users[&memory].iter().any(|user| !steps.contains(user))
        };
        group.stores.retain(|store| is_needed(store.target.memory));
        !(was_lifted && group.stores.is_empty())
    });
    groups
}

impl Group {
    fn of(step: usize, node: Node, terms: &Terms) -> Self {
        let written = node.uses.iter().filter(|one| one.1 == Access::Write);
        let mut group = Self {
            steps: vec![step],
            used: node.uses.iter().map(|one| one.0).collect(),
            written: written.map(|one| one.0).collect(),
            is_barrier: node.is_barrier,
            ..Self::default()
        };
        // The order of threads matters to an operation that reads what it writes.
        if let Some((store, is_whole)) = node.store
            && !loads(store.terms(), terms).any(|memory| memory == store.target.memory)
        {
            group.filled.extend(is_whole.then_some(store.target.memory));
            group.stores.push(store);
        }
        group
    }

    fn add_uses(&mut self, other: &Self) {
        self.used.extend(&other.used);
        self.written.extend(&other.written);
    }

    /// Gives `None` unless this group feeds `later`, and the two can be one kernel.
    fn merge(&self, later: &Self, terms: &mut Terms) -> Option<Self> {
        if self.stores.is_empty()
            || self.written.is_disjoint(&later.used)
            || !self.used.is_disjoint(&later.written)
            || self.steps.len() + later.steps.len() > MOST_STEPS
        {
            return None;
        }
        let mut merged = self.clone();
        for store in &later.stores {
            let mut done = FxHashMap::default();
            let mut store = store.clone();
            let count = store.count;
            let mut inline = |terms: &mut Terms, id| self.inline(id, count, terms);
            for term in store.terms_mut() {
                *term = terms.rewrite(*term, true, &mut done, &mut inline)?;
            }
            merged.stores.push(store);
        }
        if terms
            .closure(merged.stores.iter().flat_map(Store::terms))
            .len()
            > MOST_TERMS
        {
            return None;
        }
        let mut matrix = None;
        for store in &merged.stores {
            // All the reductions of one kernel are over the same matrix.
            if let Some(own) = rows_of(store, terms)?
                && *matrix.get_or_insert(own.matrix) != own.matrix
            {
                return None;
            }
        }
        merged.steps.extend(&later.steps);
        merged.filled.extend(&later.filled);
        merged.add_uses(later);
        Some(merged)
    }

    /// If `id` loads what this group stores, gives the term of that element. A store of `count` elements wants it.
    fn inline(&self, id: TermId, count: u32, terms: &mut Terms) -> Option<TermId> {
        let Term::Load {
            place,
            element,
            index,
        } = terms[id]
        else {
            return Some(id);
        };
        let Some(store) = self
            .stores
            .iter()
            .find(|store| store.target.memory == place.memory)
        else {
            return Some(id);
        };
        if !self.filled.contains(&place.memory) || store.element != element {
            return None;
        }
        if count >= LARGE && count > 2 * store.count {
            let parts = terms.closure([store.value]);
            let is_work = |&&part: &&TermId| matches!(terms[part], Term::Apply { result, .. } if result.is_float());
            let is_for_rows = parts
                .iter()
                .any(|&part| matches!(terms[part], Term::Reduce { .. }));
            if !is_for_rows && parts.iter().filter(is_work).count() > 1 {
                return None;
            }
        }
        let skipped =
            terms.number(u32::try_from(place.offset).ok()? / element.size_in_bytes() as u32);
        let index = terms.sum(index, skipped);
        Some(terms.at(store.value, index))
    }
}

fn loads(roots: impl Iterator<Item = TermId>, terms: &Terms) -> impl Iterator<Item = Memory> {
    terms
        .closure(roots)
        .into_iter()
        .filter_map(|id| match terms[id] {
            Term::Load { place, .. } => Some(place.memory),
            _ => None,
        })
}
