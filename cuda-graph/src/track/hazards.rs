//! The one hazard rule: a read follows the last write; a write follows that and the reads since.

use super::intervals::Intervals;
use super::{Access, Span, Stamp};

/// The uses of one allocation that later ones may have to follow.
pub(crate) struct Hazards<S> {
    reads: Intervals<S>,
    writes: Intervals<S>,
}

impl<S> Default for Hazards<S> {
    fn default() -> Self {
        Self {
            reads: Intervals::default(),
            writes: Intervals::default(),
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

    /// Notes a use that follows all its conflicts, and so stands for those that it overwrites.
    pub(crate) fn record(&mut self, span: Span, access: Access, stamp: &S) {
        if access == Access::Write && !span.is_empty() {
            self.reads.clear(span);
            self.writes.clear(span);
        }
        self.merge(span, access, stamp);
    }

    /// Notes a use that may be older than some already here.
    pub(crate) fn merge(&mut self, span: Span, access: Access, stamp: &S) {
        match access {
            _ if span.is_empty() => {}
            Access::Read => self.reads.insert(span, stamp),
            Access::Write => self.writes.insert(span, stamp),
        }
    }

    pub(crate) fn retain(&mut self, mut keep: impl FnMut(&S) -> bool) {
        self.reads.retain(&mut keep);
        self.writes.retain(&mut keep);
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
                hazards.record(span, access, &id);
            }
        }
    }

    #[test]
    fn a_merged_write_hides_nothing() {
        let mut hazards = Hazards::<u32>::default();
        hazards.record(Span::new(0, 8), Access::Write, &7);
        hazards.merge(Span::new(0, 8), Access::Write, &5);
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
            hazards.record(Span::new(start, 8), Access::Read, &id);
        }
        hazards.record(Span::new(32, 8), Access::Write, &5);
        assert_eq!(hazards.ranges(), 4);
    }
}
