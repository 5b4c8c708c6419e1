//! Placing temporaries in memory that earlier ones have left.

use super::{Span, Stamps};

/// Past this many, the hole left longest ago is forgotten, which bounds the cost of a placement.
const MOST_HOLES: usize = 512;

/// A stretch of memory that is handed out from the bottom up.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Segment {
    pub(crate) capacity: usize,
    /// Nothing at or above this has been handed out.
    pub(crate) top: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Spot {
    pub(crate) segment: usize,
    pub(crate) span: Span,
}

struct Hole {
    spot: Spot,
    /// The nodes that the next user must come after.
    users: Stamps<u32>,
}

/// Free stretches, in address order.
#[derive(Default)]
pub(crate) struct Holes(Vec<Hole>);

impl Holes {
    pub(crate) fn add(&mut self, spot: Spot, users: Stamps<u32>) {
        if self.0.len() >= MOST_HOLES {
            let oldest = (0..self.0.len()).min_by_key(|&at| self.0[at].users.iter().max());
            self.0.remove(oldest.unwrap_or(0));
        }
        let at = self.0.partition_point(|hole| hole.spot < spot);
        self.0.insert(at, Hole { spot, users });
    }

    pub(crate) fn into_spots(self) -> impl Iterator<Item = Spot> {
        self.0.into_iter().map(|hole| hole.spot)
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
    ) -> Option<Spot> {
        let mut holes = self.0.iter().peekable();
        let spot = segments.iter().enumerate().find_map(|(index, segment)| {
            let mut run = Span::new(0, 0);
            while run.len() < len
                && let Some(hole) = holes.next_if(|hole| hole.spot.segment == index)
            {
                if hole.users.iter().all(|&user| over(user)) {
                    let start = if hole.spot.span.start == run.end {
                        run.start
                    } else {
                        hole.spot.span.start
                    };
                    run = Span {
                        start,
                        end: hole.spot.span.end,
                    };
                }
            }
            let start = if run.len() >= len || run.end == segment.top {
                run.start
            } else {
                segment.top
            };
            (len <= segment.capacity - start).then(|| Spot {
                segment: index,
                span: Span::new(start, len),
            })
        })?;
        let top = &mut segments[spot.segment].top;
        *top = (*top).max(spot.span.end);
        self.0.retain_mut(|hole| {
            if hole.spot.segment == spot.segment && hole.spot.span.overlaps(spot.span) {
                hole.spot.span.start = spot.span.end.min(hole.spot.span.end);
            }
            !hole.spot.span.is_empty()
        });
        Some(spot)
    }
}

#[cfg(test)]
mod tests {
    use smallvec::smallvec;

    use super::*;

    fn spot(segment: usize, start: usize, len: usize) -> Spot {
        Spot {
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
        let mut holes = Holes::default();
        holes.add(spot(0, 10, 10), smallvec![2]);
        holes.add(spot(0, 0, 10), smallvec![1]);
        assert_eq!(
            holes.take(&mut segments, 15, |user| user == 1),
            Some(spot(0, 30, 15))
        );
        assert_eq!(
            holes.take(&mut segments, 15, |_| true),
            Some(spot(0, 0, 15))
        );
        assert_eq!(
            holes.take(&mut segments, 5, |user| user == 2),
            Some(spot(0, 15, 5))
        );
        assert_eq!(holes.into_spots().count(), 0);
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
        let mut holes = Holes::default();
        holes.add(spot(0, 20, 10), smallvec![1]);
        assert_eq!(
            holes.take(&mut segments, 21, |_| true),
            Some(spot(1, 0, 21))
        );
        assert_eq!(
            holes.take(&mut segments, 20, |_| true),
            Some(spot(0, 20, 20))
        );
        assert_eq!(holes.take(&mut segments, 30, |_| true), None);
    }

    #[test]
    fn the_lowest_hole_is_taken_even_if_it_only_just_fits() {
        let mut segments = [Segment {
            capacity: 100,
            top: 60,
        }];
        let mut holes = Holes::default();
        for start in [20, 0, 40] {
            holes.add(spot(0, start, 10), smallvec![1]);
        }
        assert_eq!(
            holes.take(&mut segments, 10, |_| true),
            Some(spot(0, 0, 10))
        );
        assert_eq!(
            holes.into_spots().collect::<Vec<_>>(),
            [spot(0, 20, 10), spot(0, 40, 10)]
        );
    }
}
