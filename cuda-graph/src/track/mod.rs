//! Who must wait for whom. This is plain logic, with no CUDA in it.
//!
//! [`Hazards`] holds the one rule, for streams and for graph edges alike: a read follows the last write of the
//! same bytes, and a write follows that and the reads since. It remembers each use by a *stamp*, which is a
//! node's index in a plan, or a point on a stream's timeline.
//!
//! [`Usage`] sums up many uses of one allocation. [`Reachability`] says whether a path joins two nodes, and
//! [`FreeRanges`] finds room for a temporary.
//!
//! # Invariant
//!
//! Where a structure forgets something to bound its cost, it errs towards more order and less reuse.

mod free_ranges;
mod hand_overs;
mod hazards;
mod intervals;
mod reachability;
mod usage;

pub(crate) use free_ranges::{FreeRanges, Segment, SegmentRange};
pub(crate) use hand_overs::HandOvers;
pub(crate) use hazards::Hazards;
pub(crate) use intervals::{Stamp, Stamps};
pub(crate) use reachability::Reachability;
pub(crate) use usage::{Access, Span, Usage};
