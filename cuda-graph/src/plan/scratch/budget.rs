//! Choosing where a temporary goes: in memory that costs no edge, in new memory, or behind an earlier temporary.

use smallvec::SmallVec;

use crate::plan::edges::EdgePass;
use crate::track::{FreeRanges, Segment, SegmentRange, Wanted};

/// The default budget is never less. Memory of this size matters less than parallelism does.
const LEAST_DEFAULT: usize = 4 << 20;

/// How much memory scratch may take before edges are added to reuse some.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Budget {
    /// Twice the peak of live bytes, or less where memory is short.
    Default,
    Bytes(usize),
    /// Any amount, since no edge may be added.
    Exact,
    /// Any amount. The stream's order allows all the reuse that eager code has.
    Capture,
    /// Memory has run out, so every edge that saves some is added.
    Least,
}

/// A scope whose free memory a temporary may take.
pub(crate) struct Candidate<'a> {
    pub(crate) free: &'a FreeRanges,
    /// The places of the nodes of that scope with which its use begins.
    pub(crate) entries: SmallVec<[u32; 2]>,
    /// Whether there may be others, which are not known yet.
    pub(crate) has_more_entries: bool,
}

/// All that the choice for one temporary depends on.
pub(crate) struct RangeChoice<'a> {
    pub(crate) budget: Budget,
    /// The most bytes that are live at once, and how many have been handed out.
    pub(crate) peak: usize,
    pub(crate) used: usize,
    /// The most by which the default budget may exceed the peak.
    pub(crate) slack: Option<usize>,
    pub(crate) segments: &'a [Segment],
    pub(crate) edges: &'a EdgePass,
    pub(crate) candidates: &'a [Candidate<'a>],
    pub(crate) len: usize,
    /// The place of the first node that uses it.
    pub(crate) first_use: u32,
}

impl RangeChoice<'_> {
    /// Returns `None` only if the size overflows.
    pub(crate) fn choose(&self) -> Option<SegmentRange> {
        let budget = match self.budget {
            Budget::Default => {
                let most = self.peak.saturating_add(self.slack.unwrap_or(usize::MAX));
                self.peak.saturating_mul(2).max(LEAST_DEFAULT).min(most)
            }
            Budget::Bytes(bytes) => bytes,
            Budget::Exact | Budget::Capture => usize::MAX,
            Budget::Least => return self.find(usize::MAX, |_, _| true),
        };
        let left = budget.saturating_sub(self.used);
        let costs_no_edge = |candidate: &Candidate<'_>, user| self.costs_no_edge(candidate, user);
        let up_to = |last: u32| {
            move |candidate: &Candidate<'_>, user| {
                costs_no_edge(candidate, user)
                    || (user <= last && self.allows_edge(candidate, user))
            }
        };
        let within_budget = self.find(left, costs_no_edge).or_else(|| {
            // The longer ago that memory was used, the less a wait for it costs.
            let mut last_users =
                Vec::from_iter(self.candidates.iter().flat_map(|one| one.free.last_users()));
            last_users.sort_unstable();
            let doubling = (0..).map_while(|power| last_users.get((1 << power) - 1));
            doubling
                .chain(last_users.last())
                .find_map(|&last| self.find(left, up_to(last)))
        });
        within_budget.or_else(|| {
            let both = [
                self.find(usize::MAX, costs_no_edge),
                self.find(usize::MAX, up_to(u32::MAX)),
            ];
            both.into_iter()
                .flatten()
                .min_by_key(|range| range.growth(self.segments))
        })
    }

    fn find(
        &self,
        most_growth: usize,
        may_follow: impl Fn(&Candidate<'_>, u32) -> bool,
    ) -> Option<SegmentRange> {
        let wanted = Wanted {
            len: self.len,
            most_growth,
        };
        let in_each = self.candidates.iter().filter_map(|one| {
            one.free
                .find(self.segments, wanted, |user| may_follow(one, user))
        });
        in_each.min_by_key(|range| (range.segment, range.growth(self.segments)))
    }

    /// Whether the known entries come after `user` anyway, and any other may be given an edge from it.
    fn costs_no_edge(&self, candidate: &Candidate<'_>, user: u32) -> bool {
        let Candidate {
            entries,
            has_more_entries,
            ..
        } = candidate;
        let reachability = &self.edges.order.reachability;
        entries
            .iter()
            .all(|&entry| reachability.precedes(user, entry))
            && match self.budget {
                _ if !has_more_entries => true,
                Budget::Exact => false,
                Budget::Capture => true,
                _ => !entries.is_empty() && self.edges.allows_any_edge(user, self.first_use),
            }
    }

    fn allows_edge(&self, candidate: &Candidate<'_>, user: u32) -> bool {
        let order = &self.edges.order;
        let allows = |&entry: &u32| {
            order.gates.allow_edge(user, entry) || order.reachability.precedes(user, entry)
        };
        candidate.entries.iter().all(allows)
            && (!candidate.has_more_entries || self.edges.allows_any_edge(user, self.first_use))
    }
}
