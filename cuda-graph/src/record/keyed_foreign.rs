//! Finding what the last recording captured under a [key](super::ForeignOptions::key), wherever it stood.
//!
//! Ranks that each capture a collective must all do so equally often. A key must therefore still be found when one
//! rank's step has gained or lost a node before it.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::op::{Action, ForeignGraph, Op, given};
use crate::plan::{OpDiff, Plan};

/// A key, and the addresses and lengths that the work was given.
type Identity = (u64, Box<[(usize, usize)]>);

/// How far one recording has got through the last one's keyed work.
#[derive(Default)]
pub(super) struct KeyedForeign {
    /// The nodes before this have been passed, each in its own place.
    passed: usize,
    /// The later nodes that have yet to be taken, in order. They are listed once a key is out of place.
    remaining: Option<FxHashMap<Identity, VecDeque<usize>>>,
}

impl KeyedForeign {
    /// What `previous` captured for `op`, which is now node `index`.
    pub(super) fn take(
        &mut self,
        previous: &Plan,
        index: usize,
        key: u64,
        op: Op<'_>,
        spans: &[(usize, usize)],
    ) -> Option<Arc<ForeignGraph>> {
        let foreign_at = |at: usize| match &previous.nodes.get(at)?.work.action {
            Action::Foreign(foreign) => foreign.as_ref(),
            _ => None,
        };
        let fitting = |at: usize| {
            foreign_at(at).filter(|foreign| {
                let Op { action, args } = previous.nodes[at].work.op();
                (foreign.key, &*foreign.spans) == (Some(key), spans)
                    && OpDiff::of(Op::new(action, given(args)), op) == OpDiff::Values
            })
        };
        if self.remaining.is_none()
            && let Some(foreign) = fitting(index)
            // Work that is repeated must be taken in order, so none may be skipped.
            && !(self.passed..index).filter_map(foreign_at).any(|skipped| skipped.key.is_some())
        {
            self.passed = index + 1;
            return Some(foreign.clone());
        }
        let remaining = self.remaining.get_or_insert_with(|| {
            let mut remaining = FxHashMap::<Identity, VecDeque<usize>>::default();
            for at in self.passed..previous.nodes.len() {
                if let Some(ForeignGraph {
                    key: Some(key),
                    spans,
                    ..
                }) = foreign_at(at).map(Arc::as_ref)
                {
                    remaining
                        .entry((*key, spans.clone()))
                        .or_default()
                        .push_back(at);
                }
            }
            remaining
        });
        fitting(remaining.get_mut(&(key, spans.into()))?.pop_front()?).cloned()
    }
}
