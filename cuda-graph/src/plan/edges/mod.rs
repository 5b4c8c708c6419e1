//! Which nodes wait for which.
//!
//! `infer.rs` is the pass that gives each node the edges that its data needs. `order.rs` and `paths.rs` say whether a path
//! leads from one node to another. `lanes.rs` rearranges the edges into the form that the driver runs fastest,
//! with the long chains that `chains.rs` finds.

mod chains;
mod deps;
mod infer;
mod lanes;
mod order;
mod paths;

pub(crate) use infer::EdgePass;
#[cfg(test)]
pub(crate) use lanes::LANES;
pub(crate) use lanes::{DealtPlan, LaneNode, Shape, deal_into_lanes};
pub(crate) use order::{JOINED, Order};
