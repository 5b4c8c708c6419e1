//! The one hazard rule: a read follows the last write; a write follows that and the reads since.

use std::collections::BTreeMap;

use super::intervals::Intervals;
use super::{Access, Span, Stamp, count_steps};

/// A use that follows this many others leaves a summary of them.
const MANY_USES: usize = 16;

/// The uses of one allocation that later ones may have to follow.
pub(crate) struct Hazards<S> {
    reads: Intervals<S>,
    writes: Intervals<S>,
    /// By their starts, and disjoint. A cache that is written a page at a time and read whole would otherwise
    /// have each read visit every page.
    summaries: BTreeMap<usize, WriteSummary<S>>,
}

/// What a read of all the bytes up to `end` must follow.
struct WriteSummary<S> {
    end: usize,
    stamps: Vec<S>,
}

impl<S> Default for Hazards<S> {
    fn default() -> Self {
        Self {
            reads: Intervals::default(),
            writes: Intervals::default(),
            summaries: BTreeMap::new(),
        }
    }
}

impl<S: Stamp> Hazards<S> {
    /// Visits what a new use must follow, some of it more than once.
    pub(crate) fn conflicts(&self, span: Span, access: Access, mut visit: impl FnMut(&S)) {
        self.writes.overlapping(span, &mut visit);
        if access == Access::Write {
            self.reads.overlapping(span, &mut visit);
        }
    }

    /// [`conflicts`](Self::conflicts), at a cost that does not grow when many uses follow the same many others.
    /// `reduce` replaces a list with a shorter one that stands for it.
    #[inline]
    pub(crate) fn latest_conflicts(
        &mut self,
        span: Span,
        access: Access,
        mut reduce: impl FnMut(&mut Vec<S>),
        visit: impl FnMut(&S),
    ) {
        if access == Access::Write {
            self.reads.shorten(span, MANY_USES, &mut reduce);
        }
        if access == Access::Write || self.writes.len() < MANY_USES {
            return self.conflicts(span, access, visit);
        }
        let (mut stamps, mut start) = (Vec::new(), span.start);
        for (&next, summary) in self.summaries.range(span.start..span.end) {
            if summary.end <= span.end {
                self.writes.overlapping(Span { start, end: next }, |stamp| {
                    stamps.push(stamp.clone())
                });
                count_steps(summary.stamps.len());
                stamps.extend_from_slice(&summary.stamps);
                start = summary.end;
            }
        }
        self.writes
            .overlapping(Span { start, ..span }, |stamp| stamps.push(stamp.clone()));
        let deserves_summary = start > span.start || stamps.len() >= MANY_USES;
        reduce(&mut stamps);
        stamps.iter().for_each(visit);
        if deserves_summary {
            self.retain_summaries(span, |_| false);
            self.summaries.insert(
                span.start,
                WriteSummary {
                    end: span.end,
                    stamps,
                },
            );
        }
    }

    /// Notes a use that follows all its conflicts, and so stands for those that it overwrites.
    #[inline]
    pub(crate) fn record(
        &mut self,
        span: Span,
        access: Access,
        stamp: &S,
        follows: impl Fn(&S) -> bool,
    ) {
        if access == Access::Write && !span.is_empty() {
            self.reads.clear(span);
            self.writes.clear(span);
            return self.insert(span, access, stamp);
        }
        self.merge(span, access, stamp, follows);
    }

    /// Notes a use that may be older than some already here. It stands for the uses of the same kind, within
    /// its bytes, that it `follows`.
    #[inline]
    pub(crate) fn merge(
        &mut self,
        span: Span,
        access: Access,
        stamp: &S,
        follows: impl Fn(&S) -> bool,
    ) {
        match access {
            _ if span.is_empty() => return,
            Access::Read => self.reads.tidy_within(span, follows),
            Access::Write => self.writes.tidy_within(span, follows),
        }
        self.insert(span, access, stamp);
    }

    fn insert(&mut self, span: Span, access: Access, stamp: &S) {
        match access {
            Access::Read => self.reads.insert(span, stamp),
            Access::Write => {
                self.writes.insert(span, stamp);
                if !self.summaries.is_empty() {
                    // One that is no longer read would grow for ever.
                    let most = self.writes.len() + MANY_USES;
                    self.retain_summaries(span, |summary| {
                        summary.stamps.push(stamp.clone());
                        summary.stamps.len() <= most
                    });
                }
            }
        }
    }

    /// Visits the summaries that overlap `span`, and removes those for which `keep` says no.
    fn retain_summaries(&mut self, span: Span, mut keep: impl FnMut(&mut WriteSummary<S>) -> bool) {
        let below = self.summaries.range_mut(..span.end).rev();
        let overlapping = below.take_while(|(_, summary)| summary.end > span.start);
        let gone: Vec<_> = overlapping
            .filter_map(|(&start, summary)| (!keep(summary)).then_some(start))
            .collect();
        for start in gone {
            self.summaries.remove(&start);
        }
    }

    pub(crate) fn retain(&mut self, mut keep: impl FnMut(&S) -> bool) {
        count_steps(self.ranges());
        self.reads.retain(&mut keep);
        self.writes.retain(&mut keep);
        self.summaries.clear();
    }

    pub(crate) fn ranges(&self) -> usize {
        self.reads.len() + self.writes.len()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn conflicts_are_those_of_a_model_that_tracks_every_byte(
            uses in prop::collection::vec((0..48usize, 0..48usize, any::<bool>()), 1..60)
        ) {
            let mut hazards = Hazards::<u32>::default();
            let mut bytes = vec![(None, Vec::new()); 48];
            for (id, (a, b, write)) in (0u32..).zip(uses) {
                let span = Span { start: a.min(b), end: a.max(b) };
                let access = if write { Access::Write } else { Access::Read };
                let mut expected = BTreeSet::new();
                for (writer, readers) in &mut bytes[span.start..span.end] {
                    expected.extend(*writer);
                    if write {
                        expected.extend(readers.drain(..));
                        *writer = Some(id);
                    } else {
                        readers.push(id);
                    }
                }
                let mut found = BTreeSet::new();
                hazards.conflicts(span, access, |&stamp| { found.insert(stamp); });
                prop_assert_eq!(found, expected);
                hazards.record(span, access, &id, |_| false);
            }
        }
    }

    #[test]
    fn a_merged_write_hides_nothing() {
        let mut hazards = Hazards::<u32>::default();
        hazards.record(Span::new(0, 8), Access::Write, &7, |_| false);
        hazards.merge(Span::new(0, 8), Access::Write, &5, |_| false);
        let mut found = Vec::new();
        hazards.conflicts(Span::ALL, Access::Read, |&stamp| found.push(stamp));
        assert_eq!(found, [7, 5]);
        hazards.retain(|_| false);
        assert_eq!(hazards.ranges(), 0);
    }

    #[test]
    fn each_range_is_counted_once_however_often_it_is_used() {
        let mut hazards = Hazards::<u32>::default();
        for (id, start) in (0..).zip([0, 8, 16, 0, 8]) {
            hazards.record(Span::new(start, 8), Access::Read, &id, |_| false);
        }
        hazards.record(Span::new(32, 8), Access::Write, &5, |_| false);
        assert_eq!(hazards.ranges(), 4);
    }
}
