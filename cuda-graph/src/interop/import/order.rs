//! The order of a capture's nodes.

use super::node::CapturedNode;
use crate::error::{Result, bail};
use crate::limits::MAX_IMPORTED_BRANCHES;
use crate::track::Reachability;

/// Which of `nodes` come before which. Unlike the planner's answers these are exact, because a false "no" would
/// drop an edge that the work needs.
pub(super) fn order_of(nodes: &[CapturedNode]) -> Result<Reachability> {
    let mut order = Reachability::exact_up_to(MAX_IMPORTED_BRANCHES);
    for node in nodes {
        order.push(&mut node.sources.iter().map(|edge| edge.from as u32).collect());
        if order.chains() > MAX_IMPORTED_BRANCHES {
            bail!(
                LimitExceeded,
                "a capture with more than {MAX_IMPORTED_BRANCHES} branches side by side cannot be imported"
            );
        }
    }
    Ok(order)
}

/// The number of nodes on the longest path.
pub(super) fn depth_of(nodes: &[CapturedNode]) -> usize {
    let mut depths = Vec::with_capacity(nodes.len());
    for node in nodes {
        let before = node.sources.iter().map(|edge| depths[edge.from]).max();
        depths.push(before.unwrap_or(0) + 1);
    }
    depths.into_iter().max().unwrap_or(0)
}
