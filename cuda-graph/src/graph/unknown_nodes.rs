//! Taking the nodes that other code made into the plan of a captured or adopted graph.

use std::collections::hash_map::Entry;

use cuda_graph_sys as sys;
use rustc_hash::FxHashMap;

use crate::error::Result;
use crate::op::{Action, Op};
use crate::plan::{Node, NodeHandles, NodeWork, Plan};
use crate::raw::{Fact, GraphSummary, RawGraph, node_type, refuse_unsafe_copies};
use crate::record::{CaptureReading, ForeignOptions, foreign_order};

/// Adds to `plan` the nodes of `raw` that other code made, and returns a summary of the whole graph.
///
/// `reading` is what a capture has read of it. The caller of `from_raw` has instead `vouched` for all of it, with options.
///
/// # Safety
/// `raw` is live, no other thread uses it, and `handles` are its nodes for `plan`.
pub(crate) unsafe fn add_unknown_nodes(
    raw: sys::cudaGraph_t,
    plan: &mut Plan,
    handles: &mut NodeHandles,
    reading: CaptureReading,
    vouched: Option<ForeignOptions>,
) -> Result<GraphSummary> {
    let (device, mut summary) = (plan.device, plan.summary());
    let (vouched_for, options) = (vouched.is_some(), vouched.unwrap_or_default());
    let (mut reader, mut read) = (reading.reader, reading.undeclared);
    let mut indices = FxHashMap::default();
    // SAFETY: the caller's promise.
    device.run_relaxed(|| unsafe {
        let all = RawGraph::nodes_of(raw)?;
        if all.len() == plan.nodes.iter().filter(|node| node.scope == 0).count() {
            return Ok(());
        }
        indices.extend(handles.nodes.iter().map(|node| node.0).zip(0..));
        for &handle in &all {
            if let Entry::Vacant(index) = indices.entry(handle.0) {
                index.insert(plan.nodes.len());
                let action = Action::Opaque(node_type(handle)?.0 as _);
                let work = NodeWork::new(Op::new(&action, &[]), None);
                plan.push(Node::new(work, 0));
                handles.nodes.push(handle);
            }
        }
        read.extend(reader.facts_of(all)?);
        Ok(())
    })?;
    summary.append(&reader.summary, 0);
    GraphSummary::check_limits(summary.nodes, summary.nesting)?;
    let (mut all_facts, mut has_work) = (Vec::new(), false);
    for (node, mut facts) in read {
        if Fact::need_declaring(&facts) {
            has_work = true;
            facts.extend((!vouched_for).then_some(Fact::Undeclared));
        }
        let id = plan.id_of(indices[&node.0]);
        all_facts.extend(facts.into_iter().map(|fact| (id, fact)));
    }
    refuse_unsafe_copies(&all_facts, options.allows_pageable)?;
    plan.declare_buffers_in(&all_facts)?;
    plan.facts.extend(all_facts);
    if has_work && !options.unordered {
        plan.declared.push(foreign_order(device));
    }
    Ok(summary)
}
