//! One `cudaGraphExec_t`.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use cuda_graph_sys::{self as sys, cudaGraphInstantiateFlags as Flags};

use super::ExecOptions;
use super::disable::{DisabledNodes, blanked};
use super::shape::ShapeSearch;
use super::uses::ExecUses;
use crate::device::{Points, ReleaseAfter};
use crate::error::{Error, Refusal, Result, bail};
use crate::graph::{BuiltGraph, Graph, RawExec};
use crate::memory::{Allocator, FreeOnDrop};
use crate::op::{InputWatch, NodeParams};
use crate::plan::{NodeWork, Plan, Shape};
use crate::raw::{Finding, FindingKind, left_allocated, node_type};
use crate::runtime::{Owned, Relaxed, check_mode, copying, cuda};

/// An exec as CUDA knows it. A `GraphExec` gets a new one whenever it is rebuilt.
pub(super) struct Instance {
    raw: RawExec,
    /// Dropped after `raw`, so that the graph can be instantiated again only once that is gone, or has
    /// been handed to the graph's `DroppedExec`.
    claim: InstanceClaim,
    /// What each launch leaves allocated, if that is ours to free.
    unfreed: Vec<usize>,
    pub(super) launched: bool,
    /// The graph that CUDA's own update has made it equal to. CUDA does not say which of its nodes became
    /// which, so none can be set until that graph has been instantiated in its place.
    updated_to: Option<Arc<BuiltGraph>>,
    /// The nodes that a failed patch may have left with other parameters than the plan's.
    stale: BTreeSet<usize>,
    pub(super) shape: Shape,
    /// `None` if the instance is to keep its shape.
    pub(super) search: Option<Box<ShapeSearch>>,
}

/// The graph that an instance was made from, marked as having its exec.
struct InstanceClaim(Arc<BuiltGraph>);

impl Drop for InstanceClaim {
    fn drop(&mut self) {
        self.0.instantiated.store(false, Ordering::Release);
    }
}

impl Instance {
    /// `built` is the graph of `plan`, which keeps alive what it points at.
    pub(super) fn new(built: &Arc<BuiltGraph>, plan: &Plan, options: &ExecOptions) -> Result<Self> {
        let summary = &built.raw.summary;
        let search = ShapeSearch::of(plan)?;
        let _awake = plan.keep_awake()?;
        if options.auto_free
            && options.caller_frees.is_none()
            && let Some(finding) = Finding::in_facts(FindingKind::UnfreedAllocation, &plan.facts)
        {
            return Err(finding.into_error());
        }
        if !options.trusts_allocations {
            plan.device.run(|| plan.outside_allocations().check())?;
        }
        if summary.is_unique() && built.instantiated.swap(true, Ordering::AcqRel) {
            let nodes = if summary.conditional {
                "conditional"
            } else {
                "allocation"
            };
            bail!(
                Unsupported,
                "CUDA allows a graph with {nodes} nodes one exec at a time; drop the other, share it, or record again"
            );
        }
        let claim = InstanceClaim(built.clone());
        built.dropped_exec.wait_and_destroy(plan.device)?;
        let mut params = sys::cudaGraphInstantiateParams::default();
        if options.auto_free {
            params.flags |= Flags::cudaGraphInstantiateFlagAutoFreeOnLaunch.0 as u64;
        }
        if options.node_priorities.unwrap_or(summary.prioritized) {
            params.flags |= Flags::cudaGraphInstantiateFlagUseNodePriority.0 as u64;
        }
        // SAFETY: the graph is live and locked, and the output takes a new exec.
        let create = |graph| unsafe {
            Owned::create(|raw| {
                copying(|| cuda!(cudaGraphInstantiateWithParams(raw, graph, &mut params)))
            })
        };
        let created = plan.device.run_relaxed(|| built.raw.copy_with(create));
        let raw = created.map_err(|error| built.blame(error, params.errNode_out, plan))?;
        let mut unfreed = Vec::new();
        if options.auto_free && options.caller_frees == Some(false) {
            let left = left_allocated(&plan.facts);
            unfreed.extend(left.iter().map(|(_, span)| span.start));
        }
        Ok(Self {
            raw: Arc::new(raw),
            claim,
            unfreed,
            launched: false,
            updated_to: None,
            stale: BTreeSet::new(),
            shape: Shape::Lanes,
            search,
        })
    }

    /// An instance of a complete plan, with its disabled nodes turned off.
    #[cold]
    pub(super) fn build(
        plan: &Plan,
        shape: Shape,
        disabled: &DisabledNodes,
        options: &ExecOptions,
    ) -> Result<Self> {
        let plan = &*shaped(plan, shape)?;
        // The disabled nodes that take no stand-in, and so are left out of the next try.
        let mut left_out = Vec::new();
        loop {
            let blanked = (!left_out.is_empty()).then(|| blanked(plan, &left_out));
            let plan = blanked.as_ref().unwrap_or(plan);
            let mut instance = Self::new(&BuiltGraph::of(plan)?, plan, options)?;
            instance.shape = shape;
            let known = left_out.len();
            for &index in disabled.keys() {
                match plan
                    .device
                    .run_relaxed(|| instance.set(plan, index, disabled))
                {
                    Err(error) if error.refusal().is_some() => left_out.push(index),
                    result => result?,
                }
            }
            if left_out.len() == known {
                return Ok(instance);
            }
        }
    }

    #[inline]
    pub(super) fn raw(&self) -> sys::cudaGraphExec_t {
        self.raw.raw()
    }

    /// The graph that it was made from.
    pub(super) fn built(&self) -> &Arc<BuiltGraph> {
        &self.claim.0
    }

    pub(super) fn updated_to(&self) -> Option<&Arc<BuiltGraph>> {
        self.updated_to.as_ref()
    }

    pub(super) fn note_updated(&mut self, built: Arc<BuiltGraph>) {
        self.updated_to = Some(built);
        self.stale.clear();
        // The exec's plan may no longer be complete.
        self.search = None;
    }

    #[inline]
    pub(super) fn is_measuring(&self) -> bool {
        (self.search.as_ref()).is_some_and(|search| search.is_measuring())
    }

    #[inline]
    pub(super) fn is_stale(&self) -> bool {
        !self.stale.is_empty()
    }

    /// Gives `nodes` their parameters in `plan`. After a failure, those that it touched are stale.
    ///
    /// If `only_values` of kernels have changed, CUDA loads nothing, and no capture forbids the call.
    #[inline(always)]
    pub(super) fn set_nodes(
        &mut self,
        plan: &Plan,
        disabled: &DisabledNodes,
        nodes: impl Iterator<Item = usize> + Clone,
        only_values: bool,
    ) -> Result<()> {
        plan.device.run(|| {
            // In the checking mode a kernel's node is a child, which takes more to set.
            let _relaxed = (!only_values || check_mode())
                .then(Relaxed::enter)
                .transpose()?;
            for (done, index) in nodes.clone().enumerate() {
                if let Err(error) = self.set(plan, index, disabled) {
                    // A node that CUDA refuses is as it was, and might refuse its old values too.
                    let touched = done + usize::from(error.refusal().is_none());
                    self.stale.extend(nodes.take(touched));
                    return Err(error);
                }
            }
            Ok(())
        })
    }

    /// Sets the stale nodes again.
    pub(super) fn restore(&mut self, plan: &Plan, disabled: &DisabledNodes) -> Result<()> {
        let stale = self.stale.clone();
        self.set_nodes(plan, disabled, stale.iter().copied(), false)?;
        self.stale.clear();
        Ok(())
    }

    /// Gives node `index` its parameters in `plan`, or its stand-in's.
    fn set(&self, plan: &Plan, index: usize, disabled: &DisabledNodes) -> Result<()> {
        let (BuiltGraph { raw, handles, .. }, work) = (&**self.built(), &plan.nodes[index].work);
        let child = shaped_child(work, self.shape)?;
        let op = child.as_ref().unwrap_or(work).op();
        if op.does_nothing() {
            return Ok(());
        }
        let stand_in;
        let op = match disabled.get(&index).map(|stand_in| stand_in.work(op)) {
            None => op,
            Some(Some(work)) => {
                stand_in = work;
                stand_in.op()
            }
            Some(None) => {
                let advice = "CUDA cannot change a strided copy";
                return Err(Error::refused(Refusal::Parameters, advice).at(plan.id_of(index)));
            }
        };
        let node = handles.nodes[index];
        // SAFETY: the node is of the graph that is locked here, and the exec keeps what `params` points at.
        let set = |params: NodeParams<'_>| unsafe { params.set_node(self.raw(), node) };
        let result = raw.with(|_| {
            // A stand-in is checked or not as the kernel was that the node was made for.
            // SAFETY: as above.
            let is_watched = InputWatch::applies_to(op)
                && unsafe { node_type(node) }? == sys::cudaGraphNodeType::cudaGraphNodeTypeGraph;
            handles.with_params(plan, op, is_watched, set)
        });
        result.map_err(|error| {
            if !error.is(sys::cudaError_t::cudaErrorInvalidValue) {
                return error.at(plan.id_of(index));
            }
            let reason = match op.action.graph() {
                Some(_) => Refusal::Topology,
                None => Refusal::Parameters,
            };
            error.into_refusal(reason).at(plan.id_of(index))
        })
    }

    /// Keeps what its launches need until they have finished, just before it is dropped. CUDA lets a
    /// running exec be destroyed, but driver 580 then sometimes crashes or hangs.
    pub(super) fn retire(&mut self, plan: &Arc<Plan>, uses: &ExecUses) {
        let last = Points::from_iter(uses.last_launch().filter(|_| self.launched));
        if last.is_empty() {
            if !self.built().raw.summary.conditional {
                return;
            }
            // Its destruction is put off all the same, but it has allocated nothing.
            self.unfreed.clear();
        }
        let device = plan.device;
        // SAFETY: the last launch leaves it allocated, and the options say that the exec frees it.
        let own =
            |address| unsafe { FreeOnDrop::new(plan.device, Allocator::GraphNode, address, 0) };
        let unfreed = self.unfreed.drain(..).map(own).collect();
        // The plan is dropped after the exec: the destructor of a NCCL communicator in it waits for that.
        let (built, plan) = (self.built(), plan.outlives_launch().then(|| plan.clone()));
        if built.raw.summary.is_unique() {
            let unfreed = (unfreed, built.raw.clone());
            let kept = built
                .dropped_exec
                .keep(self.raw.clone(), unfreed, last.clone());
            let after = ReleaseAfter::Points(last);
            // CUDA waits for the whole device when it destroys an exec that has conditional nodes.
            if built.raw.summary.conditional {
                device.retire_blocking(after, 0, (kept, plan));
            } else {
                device.retire(after, (kept, plan));
            }
        } else {
            uses.retire((self.raw.clone(), unfreed, plan));
        }
    }
}

impl BuiltGraph {
    /// Names the node that CUDA points at, if it is one of this graph's own.
    pub(super) fn blame(&self, error: Error, node: sys::cudaGraphNode_t, plan: &Plan) -> Error {
        match self.handles.nodes.iter().position(|one| one.0 == node) {
            Some(index) => error.at(plan.id_of(index)),
            None => error,
        }
    }
}

/// `plan` with all its nodes in `shape`, those of its children included.
pub(super) fn shaped(plan: &Plan, shape: Shape) -> Result<Cow<'_, Plan>> {
    if shape == Shape::Lanes {
        return Ok(Cow::Borrowed(plan));
    }
    let mut plan = plan.clone();
    plan.set_shape(shape);
    for node in &mut plan.nodes {
        if let Some(work) = shaped_child(&node.work, shape)? {
            node.work = work;
        }
    }
    Ok(Cow::Owned(plan))
}

/// What takes the place of `work` in an instance of this `shape`, if it is a child that has another.
#[inline]
fn shaped_child(work: &NodeWork, shape: Shape) -> Result<Option<NodeWork>> {
    match &work.child {
        Some(child) if shape != Shape::Lanes && child.lane_edges() > 0 => Ok(Some(
            Graph::of(shaped(child, shape)?.into_owned())?.as_child(),
        )),
        _ => Ok(None),
    }
}
