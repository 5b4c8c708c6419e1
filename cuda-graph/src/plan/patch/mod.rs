//! Whether an exec can be changed in place.
//!
//! `diff.rs` compares two operations or two plans, and `use_index.rs` says whether a plan's edges suffice for a
//! change. `keep_edges.rs` lets a new recording take over the last one's edges, so that its exec can stay.
//! `stand_in.rs` has the harmless work for a node that is to do nothing.

mod changes;
mod diff;
mod keep_edges;
mod stand_in;
mod use_index;

pub(crate) use changes::{NodeChange, NodeChanges};
pub(crate) use diff::{OpDiff, PlanDiff};
pub(crate) use stand_in::StandIn;
pub(crate) use use_index::UseIndex;
