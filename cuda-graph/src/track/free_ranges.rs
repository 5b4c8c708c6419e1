//! Placing temporaries in memory that earlier ones have left.

use std::collections::BTreeMap;

use super::{Span, Stamps, count_steps};

/// The most ranges that one search looks at.
const MOST_SEARCHED: usize = 256;

/// A stretch of memory that is handed out from the bottom up.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Segment {
    pub(crate) capacity: usize,
    /// Nothing at or above this has been handed out.
    pub(crate) top: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SegmentRange {
    pub(crate) segment: usize,
    pub(crate) span: Span,
}

/// What a search is for.
#[derive(Clone, Copy)]
pub(crate) struct Wanted {
    pub(crate) len: usize,
    /// How far the range may reach above its segment's top.
    pub(crate) most_growth: usize,
}

/// Free stretches, each with the nodes that its next user must come after.
#[derive(Default)]
pub(crate) struct FreeRanges {
    users: BTreeMap<SegmentRange, Stamps<u32>>,
    /// Where a search starts if it cannot look at them all. Wide graphs free ranges in the order that they took
    /// them, so the one after the last that was taken is the likeliest.
    next: Option<SegmentRange>,
}

impl SegmentRange {
    /// An empty range, which sorts before all that start there.
    fn at(segment: usize, offset: usize) -> Self {
        Self {
            segment,
            span: Span::new(offset, 0),
        }
    }

    /// How far it reaches above the top of its segment.
    pub(crate) fn growth(self, segments: &[Segment]) -> usize {
        self.span.end.saturating_sub(segments[self.segment].top)
    }
}

impl FreeRanges {
    pub(crate) fn add(&mut self, range: SegmentRange, users: Stamps<u32>) {
        self.users.insert(range, users);
    }

    pub(crate) fn into_ranges(self) -> impl Iterator<Item = SegmentRange> {
        self.users.into_keys()
    }

    /// For each range that a search would look at, the last of its users.
    pub(crate) fn last_users(&self) -> impl Iterator<Item = u32> {
        self.searched()
            .filter_map(|(_, users)| users.last().copied())
    }

    fn searched(&self) -> impl Iterator<Item = (&SegmentRange, &Stamps<u32>)> {
        let start = self
            .next
            .filter(|_| self.users.len() > MOST_SEARCHED)
            .unwrap_or(SegmentRange::at(0, 0));
        let all = self.users.range(start..).chain(self.users.range(..start));
        all.take(MOST_SEARCHED).inspect(|_| count_steps(1))
    }

    /// The lowest range whose earlier users are all `over`.
    ///
    /// Lowest first, rather than best fit, gives the same answers again once a segment that grew
    /// has been fixed at its final size.
    pub(crate) fn find(
        &self,
        segments: &[Segment],
        wanted: Wanted,
        over: impl Fn(u32) -> bool,
    ) -> Option<SegmentRange> {
        let is_over = |users: &Stamps<u32>| users.iter().all(|&user| over(user));
        let sized = |segment, start| SegmentRange {
            segment,
            span: Span::new(start, wanted.len),
        };
        let mut run = SegmentRange::at(0, 0);
        let hole = self
            .searched()
            .filter(|(_, users)| is_over(users))
            .find_map(|(&free, _)| {
                if (free.segment, free.span.start) == (run.segment, run.span.end) {
                    run.span.end = free.span.end;
                } else {
                    run = free;
                }
                (run.span.len() >= wanted.len).then(|| sized(run.segment, run.span.start))
            });
        let lower = &segments[..hole.map_or(segments.len(), |hole| hole.segment)];
        let at_top = lower.iter().enumerate().find_map(|(index, segment)| {
            let mut start = segment.top;
            let from_top = self
                .users
                .range(SegmentRange::at(index, 0)..SegmentRange::at(index + 1, 0))
                .rev();
            for (free, users) in from_top.take(MOST_SEARCHED) {
                count_steps(1);
                if free.span.end != start || segment.top - start >= wanted.len || !is_over(users) {
                    break;
                }
                start = free.span.start;
            }
            let range = (wanted.len <= segment.capacity - start).then(|| sized(index, start))?;
            (range.growth(segments) <= wanted.most_growth).then_some(range)
        });
        at_top.or(hole)
    }

    /// Takes what it has of `range`, and adds the earlier users of that to `users`.
    pub(crate) fn take(&mut self, range: SegmentRange, users: &mut Vec<u32>) {
        let (segment, Span { start, end }) = (range.segment, range.span);
        self.next = Some(SegmentRange::at(segment, end));
        while let Some((&free, _)) = self
            .users
            .range(..SegmentRange::at(segment, end))
            .next_back()
            && free.segment == segment
            && free.span.end > start
        {
            let own = self.users.remove(&free).unwrap_or_default();
            users.extend_from_slice(&own);
            for span in free.span.without(range.span) {
                self.add(SegmentRange { segment, span }, own.clone());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use smallvec::smallvec;

    use super::*;

    impl FreeRanges {
        fn find_and_take(
            &mut self,
            segments: &mut [Segment],
            len: usize,
            over: fn(u32) -> bool,
        ) -> Option<SegmentRange> {
            let wanted = Wanted {
                len,
                most_growth: usize::MAX,
            };
            let range = self.find(segments, wanted, over)?;
            self.take(range, &mut Vec::new());
            segments[range.segment].top += range.growth(segments);
            Some(range)
        }
    }

    fn range(segment: usize, start: usize, len: usize) -> SegmentRange {
        SegmentRange {
            segment,
            span: Span::new(start, len),
        }
    }

    #[test]
    fn neighbouring_holes_join_only_when_their_users_are_over() {
        let mut segments = [Segment {
            capacity: 100,
            top: 30,
        }];
        let mut ranges = FreeRanges::default();
        ranges.add(range(0, 10, 10), smallvec![2]);
        ranges.add(range(0, 0, 10), smallvec![1]);
        assert_eq!(
            ranges.find_and_take(&mut segments, 15, |user| user == 1),
            Some(range(0, 30, 15))
        );
        assert_eq!(
            ranges.find_and_take(&mut segments, 15, |_| true),
            Some(range(0, 0, 15))
        );
        assert_eq!(
            ranges.find_and_take(&mut segments, 5, |user| user == 2),
            Some(range(0, 15, 5))
        );
        assert_eq!(ranges.into_ranges().count(), 0);
    }

    #[test]
    fn a_hole_at_the_top_grows_and_a_full_segment_is_passed_over() {
        let mut segments = [
            Segment {
                capacity: 40,
                top: 30,
            },
            Segment {
                capacity: 50,
                top: 0,
            },
        ];
        let mut ranges = FreeRanges::default();
        ranges.add(range(0, 20, 10), smallvec![1]);
        assert_eq!(
            ranges.find_and_take(&mut segments, 21, |_| true),
            Some(range(1, 0, 21))
        );
        assert_eq!(
            ranges.find_and_take(&mut segments, 20, |_| true),
            Some(range(0, 20, 20))
        );
        assert_eq!(ranges.find_and_take(&mut segments, 30, |_| true), None);
    }

    #[test]
    fn the_lowest_hole_is_taken_even_if_it_only_just_fits() {
        let mut segments = [Segment {
            capacity: 100,
            top: 60,
        }];
        let mut ranges = FreeRanges::default();
        for start in [20, 0, 40] {
            ranges.add(range(0, start, 10), smallvec![1]);
        }
        assert_eq!(
            ranges.find_and_take(&mut segments, 10, |_| true),
            Some(range(0, 0, 10))
        );
        assert_eq!(
            ranges.into_ranges().collect::<Vec<_>>(),
            [range(0, 20, 10), range(0, 40, 10)]
        );
    }
}
