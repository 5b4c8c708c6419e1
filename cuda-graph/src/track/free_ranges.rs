//! Placing temporaries in memory that earlier ones have left.

use super::{Span, Stamps};

/// Past this many, the range that was freed longest ago is forgotten, which bounds the cost of a placement.
const MOST_RANGES: usize = 512;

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

struct FreeRange {
    range: SegmentRange,
    /// The nodes that the next user must come after.
    users: Stamps<u32>,
}

/// Free stretches, in address order.
#[derive(Default)]
pub(crate) struct FreeRanges(Vec<FreeRange>);

impl FreeRanges {
    pub(crate) fn add(&mut self, range: SegmentRange, users: Stamps<u32>) {
        if self.0.len() >= MOST_RANGES {
            let oldest = (0..self.0.len()).min_by_key(|&at| self.0[at].users.iter().max());
            self.0.remove(oldest.unwrap_or(0));
        }
        let at = self.0.partition_point(|free| free.range < range);
        self.0.insert(at, FreeRange { range, users });
    }

    pub(crate) fn into_ranges(self) -> impl Iterator<Item = SegmentRange> {
        self.0.into_iter().map(|free| free.range)
    }

    /// Takes the lowest `len` bytes whose earlier users are all `over`.
    ///
    /// Lowest first, rather than best fit, gives the same answers again once a segment that grew
    /// has been fixed at its final size.
    pub(crate) fn take(
        &mut self,
        segments: &mut [Segment],
        len: usize,
        over: impl Fn(u32) -> bool,
    ) -> Option<SegmentRange> {
        let mut ranges = self.0.iter().peekable();
        let range = segments.iter().enumerate().find_map(|(index, segment)| {
            let mut run = Span::new(0, 0);
            while run.len() < len
                && let Some(free) = ranges.next_if(|free| free.range.segment == index)
            {
                if free.users.iter().all(|&user| over(user)) {
                    let start = if free.range.span.start == run.end {
                        run.start
                    } else {
                        free.range.span.start
                    };
                    run = Span {
                        start,
                        end: free.range.span.end,
                    };
                }
            }
            let start = if run.len() >= len || run.end == segment.top {
                run.start
            } else {
                segment.top
            };
            (len <= segment.capacity - start).then(|| SegmentRange {
                segment: index,
                span: Span::new(start, len),
            })
        })?;
        let top = &mut segments[range.segment].top;
        *top = (*top).max(range.span.end);
        self.0.retain_mut(|free| {
            if free.range.segment == range.segment && free.range.span.overlaps(range.span) {
                free.range.span.start = range.span.end.min(free.range.span.end);
            }
            !free.range.span.is_empty()
        });
        Some(range)
    }
}

#[cfg(test)]
mod tests {
    use smallvec::smallvec;

    use super::*;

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
            ranges.take(&mut segments, 15, |user| user == 1),
            Some(range(0, 30, 15))
        );
        assert_eq!(
            ranges.take(&mut segments, 15, |_| true),
            Some(range(0, 0, 15))
        );
        assert_eq!(
            ranges.take(&mut segments, 5, |user| user == 2),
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
            ranges.take(&mut segments, 21, |_| true),
            Some(range(1, 0, 21))
        );
        assert_eq!(
            ranges.take(&mut segments, 20, |_| true),
            Some(range(0, 20, 20))
        );
        assert_eq!(ranges.take(&mut segments, 30, |_| true), None);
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
            ranges.take(&mut segments, 10, |_| true),
            Some(range(0, 0, 10))
        );
        assert_eq!(
            ranges.into_ranges().collect::<Vec<_>>(),
            [range(0, 20, 10), range(0, 40, 10)]
        );
    }
}
