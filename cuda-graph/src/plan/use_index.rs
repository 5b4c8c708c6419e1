//! [`UseIndex`], which checks and follows a patch at the cost of that patch.

use std::collections::BTreeSet;
use std::ops::Bound;

use smallvec::SmallVec;

use super::paths::Paths;
use super::uses::MemoryKey;
use super::{NodeChange, NodeWork, Plan};
use crate::op::{Action, regions};
use crate::track::{Access, Span, class_of, count_steps, starts_by_class};

/// Which nodes of a plan use which bytes.
pub(crate) struct UseIndex {
    uses: BTreeSet<IndexedUse>,
    /// Built by the first check that finds two nodes which share data.
    paths: Option<Paths>,
}

/// Sorted by the logarithm of their lengths before their starts, which bounds how far before a span one that
/// overlaps it can start.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct IndexedUse {
    key: MemoryKey,
    access: Access,
    class: u32,
    span: Span,
    node: u32,
}

/// The class of a use of no bytes, which conflicts with nothing but keeps its buffer alive.
const EMPTY: u32 = u64::BITS;

type IndexedUses = SmallVec<[IndexedUse; 8]>;

/// Sorted.
fn uses_of(work: &NodeWork, node: usize) -> IndexedUses {
    let real = work
        .uses()
        .map(|one| (MemoryKey::Slot(one.resource.slot), one.span, one.access));
    let own = regions(&work.args).filter(|(region, _)| region.resource().is_none());
    let all = real.chain(own.map(|(region, access)| (MemoryKey::of(region), region.span, access)));
    let indexed = |(key, span, access): (_, Span, _)| {
        let class = if span.is_empty() {
            EMPTY
        } else {
            class_of(span)
        };
        IndexedUse {
            key,
            access,
            class,
            span,
            node: node as u32,
        }
    };
    let mut uses: IndexedUses = all.map(indexed).collect();
    uses.sort_unstable();
    uses.dedup();
    uses
}

/// Adds to `gone` and `new` the uses that only the one has, and those that only the other has.
fn compare(node: usize, works: [&NodeWork; 2], [gone, new]: [&mut IndexedUses; 2]) {
    let [before, after] = works.map(|work| uses_of(work, node));
    gone.extend(
        before
            .iter()
            .copied()
            .filter(|one| after.binary_search(one).is_err()),
    );
    new.extend(
        after
            .iter()
            .copied()
            .filter(|one| before.binary_search(one).is_err()),
    );
}

impl UseIndex {
    pub(crate) fn of(plan: &Plan) -> Self {
        count_steps(plan.nodes.len());
        let all = plan
            .nodes
            .iter()
            .enumerate()
            .flat_map(|(index, node)| uses_of(&node.work, index));
        Self {
            uses: all.collect(),
            paths: None,
        }
    }

    /// Notes that `node` has other work.
    pub(crate) fn replace(&mut self, node: usize, old: &NodeWork, now: &NodeWork) {
        // Most patches change only values.
        if old.args.len() == now.args.len()
            && matches!(old.action, Action::Kernel(..))
            && old
                .args
                .iter()
                .zip(&now.args)
                .all(|(old, now)| old.same_use(now))
        {
            return;
        }
        let (mut gone, mut new) = Default::default();
        compare(node, [old, now], [&mut gone, &mut new]);
        self.exchange(&gone, &new);
    }

    fn exchange(&mut self, gone: &[IndexedUse], new: &[IndexedUse]) {
        for one in gone {
            self.uses.remove(one);
        }
        self.uses.extend(new);
    }

    /// The nodes that use `slot` with `access`. Some may come more than once.
    pub(crate) fn users(&self, slot: u32, access: Access) -> impl Iterator<Item = usize> {
        let first = IndexedUse {
            key: MemoryKey::Slot(slot),
            access,
            class: 0,
            span: Span::new(0, 0),
            node: 0,
        };
        let own = self
            .uses
            .range(first..)
            .take_while(move |one| (one.key, one.access) == (first.key, access));
        own.map(|one| one.node as usize).inspect(|_| count_steps(1))
    }

    pub(crate) fn all_users(&self, slot: u32) -> impl Iterator<Item = usize> {
        self.users(slot, Access::Read)
            .chain(self.users(slot, Access::Write))
    }

    /// A changed node, and another with which it would share data though no path orders the two.
    pub(crate) fn missing_edge(
        &mut self,
        plan: &Plan,
        changes: &[NodeChange],
    ) -> Option<(usize, usize)> {
        let (mut gone, mut new) = Default::default();
        for NodeChange { index, work } in changes {
            compare(
                *index,
                [&plan.nodes[*index].work, work],
                [&mut gone, &mut new],
            );
        }
        // The new uses go in one at a time, so those in the index are always in order among themselves.
        self.exchange(&gone, &[]);
        let missing = new.iter().find_map(|&one| {
            let rivals = self.rivals(one);
            self.uses.insert(one);
            let paths =
                (!rivals.is_empty()).then(|| self.paths.get_or_insert_with(|| Paths::of(plan)))?;
            Some((
                one.node as usize,
                paths.first_unordered(plan, one.node, rivals)? as usize,
            ))
        });
        self.exchange(&new, &gone);
        missing
    }

    /// Nodes that conflict with `new`. One that is in order with those is in order with all that do.
    fn rivals(&self, new: IndexedUse) -> Vec<u32> {
        // The nearest writes of all its bytes are in order with whatever lies beyond them.
        let (mut rivals, mut between) = (Vec::new(), (0, u32::MAX));
        self.overlapping(new, Access::Write, |group| {
            let own = IndexedUse {
                node: new.node,
                ..group
            };
            let before = self
                .uses
                .range(IndexedUse { node: 0, ..group }..own)
                .next_back();
            let after = self
                .uses
                .range(
                    own..=IndexedUse {
                        node: u32::MAX,
                        ..group
                    },
                )
                .next();
            rivals.extend(before.into_iter().chain(after).map(|one| one.node));
            if group.span.contains(new.span) {
                between.0 = before.map_or(between.0, |one| one.node.max(between.0));
                between.1 = after.map_or(between.1, |one| one.node.min(between.1));
            }
        });
        if new.access == Access::Write {
            self.overlapping(new, Access::Read, |group| {
                let [first, last] = [between.0, between.1].map(|node| IndexedUse { node, ..group });
                rivals.extend(self.uses.range(first..=last).map(|one| one.node));
            });
        }
        count_steps(rivals.len());
        rivals.retain(|&rival| rival != new.node && (between.0..=between.1).contains(&rival));
        rivals
    }

    /// Visits one use of each span that overlaps that of `new`, and is used with `access`.
    fn overlapping(&self, new: IndexedUse, access: Access, mut visit: impl FnMut(IndexedUse)) {
        let at = |class, start| IndexedUse {
            access,
            class,
            span: Span::new(start, 0),
            node: 0,
            ..new
        };
        let mut next = Bound::Included(at(0, 0));
        while let Some(&found) = self
            .uses
            .range((next, Bound::Excluded(at(EMPTY, 0))))
            .next()
            && let Some((class, starts)) = starts_by_class(1 << found.class, new.span).next()
        {
            count_steps(1);
            if found.span.overlaps(new.span) {
                visit(found);
            }
            next = match found.span.start {
                start if start < starts.start => Bound::Included(at(class, starts.start)),
                start if start >= starts.end => Bound::Included(at(class + 1, 0)),
                _ => Bound::Excluded(IndexedUse {
                    node: u32::MAX,
                    ..found
                }),
            };
        }
    }
}
