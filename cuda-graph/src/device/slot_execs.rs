//! The execs that use one slot.
//!
//! Each stands for its latest launch, so that a launch need not visit its buffers. In return, whoever else uses
//! the slot in a way that may conflict tells the exec, once:
//!
//! - A use from another stream makes the slot *dirty*. The exec leaves the slot, and enters it again at its next
//!   launch, having waited for that use.
//! - A use from the exec's own stream is in order for as long as the exec stays there. The slot is then *tied* to
//!   that stream, and the exec looks at it again only when it moves to another.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::ExecOrdering;
use crate::track::{Access, Span, Usage, count_steps};

/// So few execs are quicker to go through than to index.
const FEW_EXECS: usize = 16;

pub(super) struct ExecUse {
    pub(super) ordering: Arc<ExecOrdering>,
    pub(super) usage: Usage,
}

/// Some execs, of which those that conflict with a use can be found without looking at the others.
#[derive(Default)]
struct ExecSet {
    by_key: FxHashMap<usize, ExecUse>,
    /// An entry for each span of each exec. It is empty until there are more than a few execs.
    index: BTreeSet<IndexEntry>,
}

/// A span's access, the power of two that its length is below, its start, and its exec's key. Among spans of about
/// one length, those that overlap another span begin in it or not long before it.
type IndexEntry = (Access, u32, usize, usize);

/// The execs that use a slot with one kind of access.
#[derive(Default)]
pub(super) struct SlotExecs {
    untied: ExecSet,
    /// By stream. No entry is empty.
    tied: SmallVec<[(u64, ExecSet); 1]>,
}

fn key(ordering: &Arc<ExecOrdering>) -> usize {
    Arc::as_ptr(ordering).addr()
}

impl SlotExecs {
    pub(super) fn insert(&mut self, exec: ExecUse, tied_to: Option<u64>) {
        let execs = match tied_to {
            None => &mut self.untied,
            Some(line) => {
                let at = self.tied.iter().position(|(own, _)| *own == line);
                let at = at.unwrap_or_else(|| {
                    self.tied.push((line, ExecSet::default()));
                    self.tied.len() - 1
                });
                &mut self.tied[at].1
            }
        };
        execs.insert(exec);
    }

    pub(super) fn remove(&mut self, ordering: &Arc<ExecOrdering>) -> Option<ExecUse> {
        let mut all =
            std::iter::once(&mut self.untied).chain(self.tied.iter_mut().map(|(_, execs)| execs));
        let found = all.find_map(|execs| execs.remove(key(ordering)));
        self.tied.retain(|(_, execs)| !execs.is_empty());
        found
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.untied.is_empty() && self.tied.is_empty()
    }

    pub(super) fn has_any_tied_to(&self, line: u64) -> bool {
        self.tied.iter().any(|(own, _)| *own == line)
    }

    /// Of the execs that conflict with a use, ties slot `index` for those on `line`, and takes out the others.
    pub(super) fn tell(
        &mut self,
        index: u32,
        line: Option<u64>,
        span: Span,
        access: Access,
    ) -> Vec<ExecUse> {
        let mut dirty = Vec::new();
        for exec in self.untied.take_conflicting(span, access) {
            if Some(exec.ordering.line()) == line {
                exec.ordering.note_tied(index);
                self.insert(exec, line);
            } else {
                dirty.push(exec);
            }
        }
        for (_, execs) in self.tied.iter_mut().filter(|(own, _)| Some(*own) != line) {
            dirty.extend(execs.take_conflicting(span, access));
        }
        self.tied.retain(|(_, execs)| !execs.is_empty());
        dirty
    }
}

impl ExecUse {
    fn index_entries(&self) -> impl Iterator<Item = IndexEntry> {
        let entry = |(span, access): (Span, _)| {
            (
                access,
                span.len().ilog2() + 1,
                span.start,
                key(&self.ordering),
            )
        };
        self.usage.iter().map(entry)
    }
}

impl ExecSet {
    #[inline]
    fn is_empty(&self) -> bool {
        self.by_key.is_empty()
    }

    fn insert(&mut self, exec: ExecUse) {
        if !self.index.is_empty() {
            self.index.extend(exec.index_entries());
        }
        self.by_key.insert(key(&exec.ordering), exec);
        if self.index.is_empty() && self.by_key.len() > FEW_EXECS {
            self.index
                .extend(self.by_key.values().flat_map(ExecUse::index_entries));
        }
    }

    fn remove(&mut self, key: usize) -> Option<ExecUse> {
        let exec = self.by_key.remove(&key)?;
        if !self.index.is_empty() {
            for entry in exec.index_entries() {
                self.index.remove(&entry);
            }
            // Going through a table costs as much as it has room for.
            if self.index.is_empty() {
                self.by_key.shrink_to_fit();
            }
        }
        Some(exec)
    }

    fn take_conflicting(&mut self, span: Span, access: Access) -> Vec<ExecUse> {
        let conflicts = |exec: &ExecUse| exec.usage.conflicts(span, access);
        if self.index.is_empty() {
            count_steps(self.by_key.capacity());
            let taken = self.by_key.extract_if(|_, exec| conflicts(exec));
            return taken.map(|(_, exec)| exec).collect();
        }
        let weakest = match access {
            Access::Read => Access::Write,
            Access::Write => Access::Read,
        };
        let (mut keys, mut next) = (Vec::new(), (weakest, 0, 0, 0));
        while let Some(&(theirs, power, ..)) = self.index.range(next..).next() {
            let first = span
                .start
                .saturating_sub(usize::MAX >> (usize::BITS - power));
            let near = self
                .index
                .range((theirs, power, first, 0)..(theirs, power, span.end, 0));
            let near = near.map(|entry| entry.3).inspect(|_| count_steps(1));
            keys.extend(near.filter(|key| conflicts(&self.by_key[key])));
            next = (theirs, power + 1, 0, 0);
        }
        keys.into_iter()
            .filter_map(|key| self.remove(key))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn uses() -> impl Strategy<Value = (Span, Access)> {
        let len = prop_oneof![0..4usize, 0..300usize];
        let access = prop_oneof![Just(Access::Read), Just(Access::Write)];
        (0..1000usize, len, access).prop_map(|(start, len, access)| (Span::new(start, len), access))
    }

    proptest! {
        #[test]
        fn exactly_the_conflicting_execs_are_taken(
            rounds in prop::collection::vec((prop::collection::vec(prop::collection::vec(uses(), 0..3), 0..20), uses()), 1..12),
        ) {
            let (mut set, mut model) = (ExecSet::default(), Vec::new());
            for (execs, (span, access)) in rounds {
                for uses in execs {
                    let (ordering, usage) = (Arc::<ExecOrdering>::default(), Usage::of(uses));
                    model.push((key(&ordering), usage.clone()));
                    set.insert(ExecUse { ordering, usage });
                }
                let expected = model.extract_if(.., |(_, usage)| usage.conflicts(span, access));
                let expected = BTreeSet::from_iter(expected.map(|(key, _)| key));
                let taken = set.take_conflicting(span, access);
                prop_assert_eq!(BTreeSet::from_iter(taken.iter().map(|exec| key(&exec.ordering))), expected);
            }
        }
    }
}
