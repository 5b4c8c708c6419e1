//! Who must wait for whom. Plain logic, with no CUDA in it.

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
