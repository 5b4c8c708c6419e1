//! Taking the nodes that other code made into the plan of a captured or adopted graph.

use std::collections::hash_map::Entry;

use cuda_graph_sys as sys;
use rustc_hash::FxHashMap;

use crate::error::Result;
use crate::foreign::{Fact, GraphSummary, RawGraph, report_likely_faults};
use crate::op::{Action, Op};
use crate::plan::{Node, NodeHandles, NodeWork, Plan};
use crate::queue::CaptureReading;

/// Adds to `plan` the nodes of `raw` that other code made, and returns a summary of the whole graph.
///
/// `capture` is what its capture has read so far. There is none for an adopted graph, all of whose nodes
/// the caller of `from_raw` has vouched for.
///
/// # Safety
/// `raw` is live, no other thread uses it, and `handles` are its nodes for `plan`.
pub(super) unsafe fn add_unknown_nodes(
    raw: sys::cudaGraph_t,
    plan: &mut Plan,
    handles: &mut NodeHandles,
    capture: Option<CaptureReading>,
) -> Result<GraphSummary> {
    let (device, mut summary) = (plan.device, plan.summary());
    let vouched_for = capture.is_none();
    let CaptureReading {
        mut reader,
        undeclared: mut read,
    } = capture.unwrap_or_default();
    let mut indices = FxHashMap::default();
    // SAFETY: the caller's promise.
    device.run_relaxed(|| unsafe {
        for (node, &handle) in plan.nodes.iter().zip(&handles.nodes) {
            if matches!(node.work.action, Action::Foreign(None)) {
                summary.add_raw(handle, 0)?;
            }
        }
        let all = RawGraph::nodes_of(raw)?;
        if all.len() == plan.nodes.iter().filter(|node| node.scope == 0).count() {
            return Ok(());
        }
        indices.extend(handles.nodes.iter().map(|node| node.0).zip(0..));
        for &handle in &all {
            if let Entry::Vacant(index) = indices.entry(handle.0) {
                index.insert(plan.nodes.len());
                let action = Action::Opaque(summary.add_raw(handle, 0)?.0 as _);
                let work = NodeWork::new(Op::new(&action, &[]), None);
                plan.push(Node::new(work, 0));
                handles.nodes.push(handle);
            }
        }
        read.extend(reader.read(all)?);
        Ok(())
    })?;
    let known = plan.facts.len();
    for (node, mut facts) in read {
        if !vouched_for && Fact::need_declaring(&facts) {
            facts.push(Fact::Undeclared);
        }
        let id = plan.id_of(indices[&node.0]);
        plan.facts.extend(facts.into_iter().map(|fact| (id, fact)));
    }
    report_likely_faults(&plan.facts[known..]).map(|()| summary)
}
