//! Who must wait for whom. Plain logic, with no CUDA in it.

mod crossing;
mod hazards;
mod holes;
mod intervals;
mod reach;
mod usage;

pub(crate) use crossing::Crossing;
pub(crate) use hazards::Hazards;
pub(crate) use holes::{Holes, Segment, Spot};
pub(crate) use intervals::{Stamp, Stamps};
pub(crate) use reach::Reach;
pub(crate) use usage::{Access, Span, Usage};
