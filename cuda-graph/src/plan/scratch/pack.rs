//! Packing temporaries tightly, once it is known how long each of them lives.
//!
//! The pass places each temporary as it comes, and so leaves gaps that later ones do not fit. This places the
//! largest first, each at the lowest address that is free for all its life, which usually leaves none.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use crate::track::{Segment, SegmentRange, Span, count_steps};

/// After so many steps of its search, a temporary goes above all those that are live with it.
const MOST_STEPS: usize = 512;

/// A temporary to be placed.
pub(crate) struct Temporary {
    /// The nodes during which no other may have its memory. There is at least one.
    pub(crate) life: Range<u32>,
    pub(crate) len: usize,
    /// Where it lies, if it cannot move.
    pub(crate) fixed: Option<SegmentRange>,
}

/// A range for each of `temporaries`, or `None` if one fits in none of `segments`.
pub(crate) fn pack(temporaries: &[Temporary], segments: &[Segment]) -> Option<Vec<SegmentRange>> {
    // The segments lie end to end, and `bounds` has the start of each and the end of the last.
    let mut bounds = vec![0];
    for segment in segments {
        bounds.push(bounds[bounds.len() - 1] + segment.capacity);
    }
    let segment_at = |offset: usize| bounds.partition_point(|&bound| bound <= offset) - 1;
    // If two lives overlap, they do so at the last start before one of them ends. So only those times matter.
    let mut starts = Vec::from_iter(temporaries.iter().map(|one| one.life.start));
    starts.sort_unstable();
    let last_start =
        |one: &Temporary| starts[starts.partition_point(|&start| start < one.life.end) - 1];
    let mut times = Vec::from_iter(temporaries.iter().map(last_start));
    times.sort_unstable();
    times.dedup();
    let mut occupied = Occupied::new(times.len());
    let mut order = Vec::from_iter(0..temporaries.len());
    order.sort_by_key(|&at| {
        (
            temporaries[at].fixed.is_none(),
            Reverse(temporaries[at].len),
        )
    });
    let mut ranges = vec![None; temporaries.len()];
    for at in order {
        let Temporary { life, len, fixed } = &temporaries[at];
        let [first, end] =
            [life.start, life.end].map(|node| times.partition_point(|&time| time < node));
        let fitting = |mut start: usize| loop {
            let end = *bounds.get(segment_at(start) + 1)?;
            if *len <= end - start {
                return Some(start);
            }
            start = end;
        };
        let start = match fixed {
            Some(range) => bounds[range.segment] + range.span.start,
            None => occupied.lowest_free(first..end, *len, fitting)?,
        };
        occupied.add(first..end, Span::new(start, *len));
        let segment = segment_at(start);
        let span = Span::new(start - bounds[segment], *len);
        ranges[at] = Some(SegmentRange { segment, span });
    }
    ranges.into_iter().collect()
}

/// Which bytes are taken at which times, as a binary tree over the times. Node 1 is its root.
struct Occupied {
    leaves: usize,
    /// By node, the bytes that were taken for all its times at once.
    throughout: Vec<Spans>,
    /// By node, those and the bytes of the nodes below it.
    within: Vec<Spans>,
}

/// The end of each span by its start. No two touch.
#[derive(Clone, Default)]
struct Spans(BTreeMap<usize, usize>);

impl Occupied {
    fn new(times: usize) -> Self {
        let leaves = times.next_power_of_two();
        Self {
            leaves,
            throughout: vec![Spans::default(); 2 * leaves],
            within: vec![Spans::default(); 2 * leaves],
        }
    }

    /// The nodes that make up `times`, and the nodes above those.
    fn nodes(&self, times: Range<usize>) -> [Vec<usize>; 2] {
        let (mut parts, mut above) = (Vec::new(), Vec::new());
        let mut to_do = vec![(1, 0..self.leaves)];
        while let Some((node, own)) = to_do.pop() {
            count_steps(1);
            if times.start <= own.start && own.end <= times.end {
                parts.push(node);
            } else if times.start < own.end && own.start < times.end {
                above.push(node);
                let middle = own.start.midpoint(own.end);
                to_do.extend([
                    (2 * node, own.start..middle),
                    (2 * node + 1, middle..own.end),
                ]);
            }
        }
        [parts, above]
    }

    fn add(&mut self, times: Range<usize>, span: Span) {
        let [parts, above] = self.nodes(times);
        for &node in &parts {
            self.throughout[node].add(span);
        }
        for node in parts.into_iter().chain(above) {
            self.within[node].add(span);
        }
    }

    /// The lowest start of `len` bytes that are free at all `times`. `fitting` gives the next start that is allowed.
    fn lowest_free(
        &self,
        times: Range<usize>,
        len: usize,
        fitting: impl Fn(usize) -> Option<usize>,
    ) -> Option<usize> {
        let [parts, above] = self.nodes(times);
        let taken = parts.iter().map(|&node| &self.within[node]);
        let taken = taken.chain(above.iter().map(|&node| &self.throughout[node]));
        let taken = Vec::from_iter(taken.filter(|spans| !spans.0.is_empty()));
        let (mut start, mut agreeing) = (fitting(0)?, 0);
        for spans in taken.iter().cycle().take(MOST_STEPS) {
            count_steps(1);
            match spans.0.range(..start + len).next_back() {
                Some((_, &end)) if end > start => (start, agreeing) = (fitting(end)?, 0),
                _ => agreeing += 1,
            }
            if agreeing == taken.len() {
                return Some(start);
            }
        }
        let ends = taken
            .iter()
            .filter_map(|spans| spans.0.values().next_back());
        fitting(ends.copied().max().unwrap_or(0))
    }
}

impl Spans {
    fn add(&mut self, Span { mut start, mut end }: Span) {
        while let Some((&other, &other_end)) = self.0.range(..=end).next_back()
            && other_end >= start
        {
            self.0.remove(&other);
            (start, end) = (start.min(other), end.max(other_end));
        }
        self.0.insert(start, end);
    }
}
