//! Byte ranges and how they are used.

use smallvec::SmallVec;

/// A half-open range of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Span {
    pub(crate) start: usize,
    pub(crate) end: usize,
}

impl Span {
    pub(crate) const ALL: Self = Self::new(0, usize::MAX);

    #[inline]
    pub(crate) const fn new(start: usize, len: usize) -> Self {
        Self {
            start,
            end: start + len,
        }
    }

    pub(crate) fn len(self) -> usize {
        self.end - self.start
    }

    pub(crate) fn is_empty(self) -> bool {
        self.start == self.end
    }

    #[inline]
    pub(crate) fn contains(self, other: Self) -> bool {
        self.start <= other.start && other.end <= self.end
    }

    #[inline]
    pub(crate) fn overlaps(self, other: Self) -> bool {
        self.start.max(other.start) < self.end.min(other.end)
    }

    /// What is left on either side of `cut`, which overlaps it.
    #[inline]
    pub(crate) fn without(self, cut: Self) -> impl Iterator<Item = Self> {
        let sides = [(self.start, cut.start), (cut.end, self.end)].into_iter();
        sides.filter_map(|(start, end)| (start < end).then_some(Self { start, end }))
    }
}

/// A write may also read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Access {
    Read,
    Write,
}

impl Access {
    pub(crate) fn conflicts(self, other: Self) -> bool {
        self == Self::Write || other == Self::Write
    }
}

/// The bytes of one allocation that a whole graph reads and writes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Usage {
    /// Each sorted and disjoint.
    reads: SmallVec<[Span; 1]>,
    writes: SmallVec<[Span; 1]>,
}

impl Usage {
    pub(crate) fn of(uses: impl IntoIterator<Item = (Span, Access)>) -> Self {
        let mut usage = Self::default();
        for (span, access) in uses.into_iter().filter(|(span, _)| !span.is_empty()) {
            let spans = if access == Access::Write {
                &mut usage.writes
            } else {
                &mut usage.reads
            };
            if spans.last() != Some(&span) {
                spans.push(span);
            }
        }
        for spans in [&mut usage.reads, &mut usage.writes] {
            spans.sort_unstable();
            spans.dedup_by(|next, kept| {
                let touches = next.start <= kept.end;
                if touches {
                    kept.end = kept.end.max(next.end);
                }
                touches
            });
        }
        usage
    }

    /// The usage that writes all of `spans`, which also serves as a plain set of bytes.
    pub(crate) fn writing(spans: impl IntoIterator<Item = Span>) -> Self {
        Self::of(spans.into_iter().map(|span| (span, Access::Write)))
    }

    /// Adds a use, and says whether that changed anything.
    pub(crate) fn add(&mut self, span: Span, access: Access) -> bool {
        let spans = match access {
            Access::Read => &mut self.reads,
            Access::Write => &mut self.writes,
        };
        let first = spans.partition_point(|other| other.end < span.start);
        if span.is_empty() || spans.get(first).is_some_and(|other| other.contains(span)) {
            return false;
        }
        let end = spans.partition_point(|other| other.start <= span.end);
        let hull = |a: Span, b: Span| Span {
            start: a.start.min(b.start),
            end: a.end.max(b.end),
        };
        let merged = spans.drain(first..end).fold(span, hull);
        spans.insert(first, merged);
        true
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Span, Access)> + Clone {
        let reads = self.reads.iter().map(|&span| (span, Access::Read));
        reads.chain(self.writes.iter().map(|&span| (span, Access::Write)))
    }

    /// The strongest access to any byte.
    pub(crate) fn access(&self) -> Access {
        if self.writes.is_empty() {
            Access::Read
        } else {
            Access::Write
        }
    }

    /// Whether the byte `at` is written. Any number may be asked about.
    pub(crate) fn writes_byte(&self, at: usize) -> bool {
        self.conflicts(Span::new(at.min(usize::MAX - 1), 1), Access::Read)
    }

    pub(crate) fn conflicts_with(&self, other: &Self) -> bool {
        let len = |usage: &Self| usage.reads.len() + usage.writes.len();
        let (short, long) = if len(self) < len(other) {
            (self, other)
        } else {
            (other, self)
        };
        short
            .iter()
            .any(|(span, access)| long.conflicts(span, access))
    }

    pub(crate) fn conflicts(&self, span: Span, access: Access) -> bool {
        let hits = |spans: &[Span]| {
            let first = spans.partition_point(|other| other.end <= span.start);
            spans.get(first).is_some_and(|other| other.overlaps(span))
        };
        hits(&self.writes) || (access == Access::Write && hits(&self.reads))
    }
}

#[cfg(test)]
mod tests {
    use super::Access::{Read, Write};
    use super::*;

    #[test]
    fn neighbours_merge_and_gaps_stay_free() {
        let span = Span::new;
        let usage = Usage::of([
            (span(4, 4), Write),
            (span(0, 4), Write),
            (span(1, 1), Write),
            (span(12, 4), Read),
            (span(9, 0), Write),
        ]);
        assert_eq!(
            usage.iter().collect::<Vec<_>>(),
            [(span(12, 4), Read), (span(0, 8), Write)]
        );
        assert!(usage.conflicts(span(7, 1), Read));
        assert!(!usage.conflicts(span(8, 4), Write));
        assert!(!usage.conflicts(span(12, 1), Read));
        assert!(usage.conflicts(span(15, 9), Write));
        assert!(!usage.conflicts(span(3, 0), Write));
    }
}
