//! Executable graphs.

use std::sync::Arc;

use cuda_graph_sys::{
    cudaGraphExec_t, cudaGraphExecUpdateResult, cudaGraphExecUpdateResultInfo,
    cudaGraphInstantiateFlags as Flags, cudaGraphNodeParams,
};

use super::argument::{Out, pointer};
use super::node;
use crate::model::Lock;
use crate::model::error::{Code, INVALID, Result, ensure, unmodelled};
use crate::model::graph::{Kind, Node, split_node};
use crate::model::handle::Handle;
use crate::model::kernel::Attributes;
use crate::model::plan::Exec;
use crate::model::update::may_be_set;
use crate::model::work::Work;
use crate::{Violation, ViolationKind};

pub fn instantiate(sim: &mut Lock, out: Out<cudaGraphExec_t>, graph: Handle, flags: u64) -> Result {
    let device = sim.current_device()?;
    sim.forbidden_in_capture()?;
    sim.find_room(device, 1)?;
    let auto_free = u64::from(Flags::cudaGraphInstantiateFlagAutoFreeOnLaunch.0);
    let node_priorities = u64::from(Flags::cudaGraphInstantiateFlagUseNodePriority.0);
    if flags & !(auto_free | node_priorities) != 0 {
        return unmodelled(("instantiation flags", flags));
    }
    let source = sim.graphs.get(graph)?;
    let has_exec = source
        .latest_exec
        .is_some_and(|exec| sim.execs.contains(exec));
    ensure(
        !has_exec || !source.is_unique(),
        Code::cudaErrorNotSupported,
    )?;
    let (auto_free, node_priorities) = (flags & auto_free != 0, flags & node_priorities != 0);
    let plan = Arc::new(sim.plan(graph)?);
    ensure(!plan.fills_unmapped(&sim.memory), INVALID)?;
    let exec = sim.execs.insert(Exec {
        plan,
        auto_free,
        node_priorities,
        latest: None,
    });
    sim.graphs[graph].latest_exec = Some(exec);
    out.set_pointer(exec)
}

/// A failure names no node.
pub fn instantiate_with(
    sim: &mut Lock,
    out: Out<cudaGraphExec_t>,
    graph: Handle,
    params: Option<&mut cuda_graph_sys::cudaGraphInstantiateParams>,
) -> Result {
    instantiate(sim, out, graph, params.ok_or(INVALID)?.flags)
}

pub fn destroy(sim: &mut Lock, exec: Handle) -> Result {
    sim.forbidden_in_capture()?;
    let Exec { plan, latest, .. } = sim.execs.remove(exec)?;
    let calls_back = |kind: &Kind| matches!(kind, Kind::Work(Work::Branch(_) | Work::Host(_)));
    if plan.kinds().any(calls_back) && latest.is_some_and(|latest| latest.passed().is_none()) {
        let message =
            "an exec with host or conditional nodes is still running, so driver 580 may crash";
        sim.violations
            .push(Violation::new(ViolationKind::DriverFault, message));
    }
    Ok(())
}

pub fn launch(sim: &mut Lock, exec: Handle, stream: Handle) -> Result {
    let stream = sim.usable(stream)?;
    sim.refuse_capture(stream)?;
    sim.launch(exec, stream)
}

pub fn upload(sim: &mut Lock, exec: Handle, stream: Handle) -> Result {
    let stream = sim.usable(stream)?;
    sim.refuse_capture(stream)?;
    let latest = sim.execs.get(exec)?.latest.clone();
    sim.execs[exec].latest = Some(sim.enqueue(stream, Work::Nothing, latest));
    Ok(())
}

pub fn update(
    sim: &mut Lock,
    exec: Handle,
    graph: Handle,
    out: Out<cudaGraphExecUpdateResultInfo>,
) -> Result {
    let report = |result, node, from| {
        out.set(cudaGraphExecUpdateResultInfo {
            result,
            errorNode: pointer(node),
            errorFromNode: pointer(from),
        })
    };
    report(cudaGraphExecUpdateResult::cudaGraphExecUpdateError, 0, 0)?;
    sim.current_device()?;
    sim.forbidden_in_capture()?;
    let new = sim.plan(graph)?;
    ensure(
        !new.fills_unmapped(&sim.memory),
        Code::cudaErrorGraphExecUpdateFailure,
    )?;
    let exec = sim.execs.get_mut(exec)?;
    match exec.update(exec.plan.root, &new) {
        Ok(()) => report(cudaGraphExecUpdateResult::cudaGraphExecUpdateSuccess, 0, 0),
        Err(refusal) => {
            report(refusal.reason, refusal.node, refusal.from)?;
            Err(Code::cudaErrorGraphExecUpdateFailure.into())
        }
    }
}

/// The exec's copy of a node of its source graph, which must still exist.
fn counterpart(sim: &mut Lock, exec: Handle, node: Handle) -> Result<&mut Node> {
    sim.current_device()?;
    sim.node(node)?;
    let (graph, index) = split_node(node);
    let part = Arc::make_mut(&mut sim.execs.get_mut(exec)?.plan)
        .parts
        .get_mut(&graph);
    Ok(part
        .and_then(|part| part.nodes.get_mut(index))
        .ok_or(INVALID)?)
}

/// # Safety
///
/// As for [`node::read`].
pub unsafe fn set_node(
    sim: &mut Lock,
    exec: Handle,
    node: Handle,
    params: Option<&mut cudaGraphNodeParams>,
) -> Result {
    let params = params.ok_or(INVALID)?;
    let old = counterpart(sim, exec, node)?.kind.clone();
    ensure(old.node_type() == params.type_, INVALID)?;
    let attributes = match &old {
        Kind::Child(child) => {
            // SAFETY: the type names this member.
            let new = sim.plan(unsafe { params.__bindgen_anon_1.graph.graph }.addr())?;
            return sim.execs[exec]
                .update(*child, &new)
                .map_err(|_| INVALID.into());
        }
        Kind::Work(Work::Branch(_) | Work::Allocate(_) | Work::Free(_)) => {
            return Err(Code::cudaErrorNotSupported.into());
        }
        Kind::Work(Work::Kernel(launch)) => launch.attributes,
        _ => Attributes::default(),
    };
    // SAFETY: the caller's promise.
    let new = unsafe { node::read(sim, params, attributes) }?;
    ensure(may_be_set(&old, &new), INVALID)?;
    if let (Kind::Work(Work::Copy(old)), Kind::Work(Work::Copy(new))) = (&old, &new) {
        ensure(
            (old.to.pooled, old.from.pooled) == (new.to.pooled, new.from.pooled),
            INVALID,
        )?;
    }
    counterpart(sim, exec, node)?.kind = new;
    Ok(())
}

/// Driver 580 then runs the node's neighbours out of order, or faults.
pub fn set_enabled(_: &mut Lock, _exec: Handle, _node: Handle, _enabled: u32) -> Result {
    Err(Violation::new(ViolationKind::DriverFault, "it breaks the graph's order").into())
}
