//! Who must wait for whom. This is plain logic, with no CUDA in it.
//!
//! [`Hazards`] holds the one rule, for streams and for graph edges alike: a read follows the last write of the
//! same bytes, and a write follows that and the reads since. It remembers each use by a *stamp*, which is a
//! node's index in a plan, or a point on a stream's timeline.
//!
//! [`Usage`] sums up many uses of one allocation. [`Reachability`] says whether a path joins two nodes, [`Gates`] whether
//! an edge would put work behind the host, and [`FreeRanges`] finds room for a temporary.
//!
//! # Invariant
//!
//! Where a structure forgets something to bound its cost, it errs towards more order and less reuse.

mod free_ranges;
mod gates;
mod hand_overs;
mod hazards;
mod intervals;
mod reachability;
mod steps;
mod usage;

pub(crate) use free_ranges::{FreeRanges, Segment, SegmentRange, Wanted};
pub(crate) use gates::Gates;
pub(crate) use hand_overs::HandOvers;
pub(crate) use hazards::Hazards;
pub(crate) use intervals::{Stamp, Stamps, class_of, starts_by_class};
pub(crate) use reachability::{CHAINS_KEPT, Reachability};
pub(crate) use steps::count_steps;
#[cfg(test)]
pub(crate) use steps::{assert_linear, steps_of};
pub(crate) use usage::{Access, Span, Usage};
