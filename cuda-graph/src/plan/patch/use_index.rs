//! [`UseIndex`], which checks and follows a patch at the cost of that patch.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::ops::Bound;

use smallvec::SmallVec;

use crate::op::{Action, regions};
use crate::plan::edges::Order;
use crate::plan::uses::MemoryKey;
use crate::plan::{Node, NodeChange, NodeWork, Plan};
use crate::track::{Access, Span, class_of, count_steps, starts_by_class};

/// Which nodes of a plan use which bytes.
pub(crate) struct UseIndex {
    uses: BTreeSet<IndexedUse>,
    /// Built by the first check that finds two nodes which share data.
    order: OnceCell<Order>,
    has_gates: bool,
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

/// Given a node and its rivals, names a node that speaks against a change.
type Objection<'a> = dyn Fn(&Order, u32, Vec<u32>) -> Option<u32> + 'a;

impl IndexedUse {
    fn conflicts(&self, other: &Self) -> bool {
        self.key == other.key
            && self.span.overlaps(other.span)
            && self.access.conflicts(other.access)
    }
}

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
            order: OnceCell::new(),
            has_gates: plan.nodes.iter().any(Node::is_gate_for_some),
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

    /// The nodes that use `slot` with `access`, and their spans.
    pub(crate) fn users(
        &self,
        slot: u32,
        access: Access,
    ) -> impl Iterator<Item = (usize, Span, Access)> {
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
        own.map(|one| (one.node as usize, one.span, one.access))
            .inspect(|_| count_steps(1))
    }

    pub(crate) fn all_users(&self, slot: u32) -> impl Iterator<Item = (usize, Span, Access)> {
        self.users(slot, Access::Read)
            .chain(self.users(slot, Access::Write))
    }

    /// A node with which the changed one would share data, though no path orders the two.
    pub(crate) fn unordered_rival(&mut self, plan: &Plan, change: &NodeChange) -> Option<u32> {
        let find = |order: &Order, node, rivals| order.first_unordered(plan, node, rivals);
        self.try_changes(plan, std::slice::from_ref(change), None, find)
    }

    /// Whether the plan's edges suffice for `changes`, which are sorted, and leave no work behind a gate that it
    /// has ceased to depend on. It also says no if finding out would take longer than planning again.
    pub(crate) fn edges_fit(&mut self, plan: &Plan, changes: &[NodeChange]) -> bool {
        let uses_now = |node: u32| {
            let change = changes.binary_search_by_key(&(node as usize), |change| change.index);
            uses_of(
                change.map_or(&plan.nodes[node as usize].work, |at| &changes[at].work),
                node as usize,
            )
        };
        let freed_from_gate = |order: &Order, node: u32, rivals: Vec<u32>| {
            rivals.into_iter().find(|&rival| {
                let has_ceased = || {
                    let [a, b] = [node, rival].map(uses_now);
                    order.has_worked_too_long(a.len() * b.len())
                        || !a.iter().any(|a| b.iter().any(|b| a.conflicts(b)))
                };
                order.has_worked_too_long(1) || (order.is_gated(rival.min(node)) && has_ceased())
            })
        };
        let unordered = |order: &Order, node, rivals: Vec<u32>| {
            if order.has_worked_too_long(rivals.len()) {
                Some(node)
            } else {
                order.first_unordered(plan, node, rivals)
            }
        };
        self.order.get().inspect(|order| order.forget_work());
        self.try_changes(
            plan,
            changes,
            self.has_gates.then_some(&freed_from_gate),
            unordered,
        )
        .is_none()
    }

    /// Shows each use that `changes` end, and then each that they begin, with its rivals, until there is an
    /// objection. The index is left as it was.
    fn try_changes(
        &mut self,
        plan: &Plan,
        changes: &[NodeChange],
        ended: Option<&Objection<'_>>,
        begun: impl Fn(&Order, u32, Vec<u32>) -> Option<u32>,
    ) -> Option<u32> {
        let (mut gone, mut new) = Default::default();
        for NodeChange { index, work } in changes {
            compare(
                *index,
                [&plan.nodes[*index].work, work],
                [&mut gone, &mut new],
            );
        }
        let ask = |this: &Self, one: IndexedUse, objection: &Objection<'_>| {
            let rivals = Some(this.rivals(one)).filter(|rivals| !rivals.is_empty())?;
            objection(this.order.get_or_init(|| Order::of(plan)), one.node, rivals)
        };
        // The uses go out and in one at a time, so those in the index are always in order among themselves.
        let objection = gone.iter().find_map(|&one| {
            self.uses.remove(&one);
            ask(self, one, ended?)
        });
        let objection = objection.or_else(|| {
            new.iter().find_map(|&one| {
                let objection = ask(self, one, &begun);
                self.uses.insert(one);
                objection
            })
        });
        self.exchange(&new, &gone);
        objection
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
