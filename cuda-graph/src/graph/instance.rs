//! One `cudaGraphExec_t`.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use cuda_graph_sys::{self as sys, CUgraphExec_st, cudaGraphInstantiateFlags as Flags};

use super::disable::Disabled;
use super::handle::Source;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Refusal, Result, bail};
use crate::foreign::{Allocation, Finding, FindingKind, RawGraph, left_allocated};
use crate::op::with_params;
use crate::queue::{Plan, Work};
use crate::runtime::{Owned, check_mode, copying, cuda};

/// How a graph is instantiated.
#[derive(Clone, Debug, Default)]
#[must_use]
#[doc(alias = "cudaGraphInstantiateFlags")]
pub struct ExecOptions {
    pub(super) auto_free: bool,
    node_priorities: Option<bool>,
    pub(super) timed: bool,
    caller_frees: Option<bool>,
    check_allocations: Option<bool>,
}

impl ExecOptions {
    /// No auto-free, node priorities if any node has one, no timing, and no checks.
    pub fn new() -> Self {
        Self::default()
    }

    /// Frees what the graph's allocation nodes left allocated, before each launch and when the exec
    /// is dropped. The code that made those allocations must then not free them, unless
    /// [`caller_frees`](Self::caller_frees) says that it does.
    #[doc(alias = "cudaGraphInstantiateFlagAutoFreeOnLaunch")]
    pub fn auto_free(mut self, on: bool) -> Self {
        self.auto_free = on;
        self
    }

    /// Names the owner of what the last launch leaves allocated.
    ///
    /// With `true` it is the code that made those allocations, as when a tensor is returned from the
    /// capture. With `false` it is the exec, under [`auto_free`](Self::auto_free). That is also what
    /// happens if the owner is not named, but `CUDA_GRAPH_CHECK=1` then refuses the graph.
    pub fn caller_frees(mut self, on: bool) -> Self {
        self.caller_frees = Some(on);
        self
    }

    /// Checks before each launch that the memory which foreign work points at, and which the graph
    /// does not own, is still allocated. If it is not, the launch is an
    /// [`Audit`](crate::ErrorKind::Audit) error, even if something else has since been allocated there.
    ///
    /// It costs about 0.1 µs for each allocation. It sees what [`Graph::audit`](crate::Graph::audit)
    /// sees, and no free that comes after the launch call. `CUDA_GRAPH_CHECK=1` turns it on for every
    /// exec that leaves this alone.
    pub fn check_allocations(mut self, on: bool) -> Self {
        self.check_allocations = Some(on);
        self
    }

    pub(super) fn checks_allocations(&self) -> bool {
        self.check_allocations.unwrap_or_else(check_mode)
    }

    /// Runs each kernel at its own priority rather than at that of the stream it is launched on.
    #[doc(alias = "cudaGraphInstantiateFlagUseNodePriority")]
    pub fn node_priorities(mut self, on: bool) -> Self {
        self.node_priorities = Some(on);
        self
    }

    /// Times launches for [`GraphExec::stats`](crate::GraphExec::stats), at the cost of two event
    /// records each. A launch never waits for a timing.
    pub fn timed(mut self, on: bool) -> Self {
        self.timed = on;
        self
    }
}

pub(super) struct Instance {
    pub(super) raw: Arc<Owned<CUgraphExec_st>>,
    /// Dropped after `raw`, so that the graph can be instantiated again only once that is gone or lingers.
    claim: Claim,
    /// What each launch leaves allocated, if that is ours to free.
    unfreed: Vec<usize>,
    pub(super) launched: bool,
}

struct Claim(Arc<Source>);

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.instantiated.store(false, Ordering::Release);
    }
}

impl Instance {
    /// `source` is the graph of `plan`, which keeps alive what it points at.
    pub(super) fn new(source: &Arc<Source>, plan: &Plan, options: &ExecOptions) -> Result<Self> {
        let traits = &source.raw.traits;
        if check_mode()
            && options.caller_frees.is_none()
            && let Some(finding) = Finding::in_facts(FindingKind::UnfreedAllocation, &plan.facts)
        {
            return Err(finding.into_error());
        }
        if options.checks_allocations() {
            plan.device.run(|| plan.outside_allocations().check())?;
        }
        if traits.is_unique() && source.instantiated.swap(true, Ordering::AcqRel) {
            let nodes = if traits.conditional {
                "conditional"
            } else {
                "allocation"
            };
            bail!(
                Unsupported,
                "CUDA allows a graph with {nodes} nodes one exec at a time; drop the other, share it, or record again"
            );
        }
        let claim = Claim(source.clone());
        source.lingering.finish(plan.device)?;
        let mut params = sys::cudaGraphInstantiateParams::default();
        if options.auto_free {
            params.flags |= Flags::cudaGraphInstantiateFlagAutoFreeOnLaunch.0 as u64;
        }
        if options.node_priorities.unwrap_or(traits.prioritized) {
            params.flags |= Flags::cudaGraphInstantiateFlagUseNodePriority.0 as u64;
        }
        // SAFETY: the graph is live and locked, and the output takes a new exec.
        let create = |graph| unsafe {
            Owned::create(|raw| {
                copying(|| cuda!(cudaGraphInstantiateWithParams(raw, graph, &mut params)))
            })
        };
        let created = plan.device.run_relaxed(|| source.raw.copy_with(create));
        let raw = created.map_err(|error| source.blame(error, params.errNode_out, plan))?;
        let mut unfreed = Vec::new();
        if options.auto_free && options.caller_frees != Some(true) {
            unfreed.extend(
                left_allocated(&plan.facts)
                    .iter()
                    .map(|(_, span)| span.start),
            );
        }
        Ok(Self {
            raw: Arc::new(raw),
            claim,
            unfreed,
            launched: false,
        })
    }

    pub(super) fn source(&self) -> &Arc<Source> {
        &self.claim.0
    }

    /// Gives node `index` its parameters in `plan`, or its stand-in's.
    pub(super) fn set(&self, plan: &Plan, index: usize, disabled: &Disabled) -> Result<()> {
        let (Source { raw, handles, .. }, op) = (&**self.source(), plan.nodes[index].work.op());
        if op.does_nothing() {
            return Ok(());
        }
        let strided = || {
            Error::refused(Refusal::Parameters, "CUDA cannot change a strided copy")
                .at(plan.id_of(index))
        };
        let stand_in = disabled
            .get(&index)
            .map(|stand_in| stand_in.work(op).ok_or_else(strided))
            .transpose()?;
        let op = stand_in.as_ref().map_or(op, Work::op);
        // SAFETY: the node is the source's, which is locked, and the exec keeps what `params` points at.
        let set = |params: &mut _| unsafe {
            cuda!(cudaGraphExecNodeSetParams(
                self.raw.raw(),
                handles.nodes[index].0,
                params
            ))
        };
        raw.with(|_| with_params(op, &|region| plan.address(region, &handles.conditions), set))
            .map_err(|error| {
                if !error.is(sys::cudaError_t::cudaErrorInvalidValue) {
                    return error.at(plan.id_of(index));
                }
                let reason = if op.action.graph().is_some() {
                    Refusal::Topology
                } else {
                    Refusal::Parameters
                };
                error
                    .with_kind(ErrorKind::Refused)
                    .with_refusal(reason)
                    .context(reason)
                    .at(plan.id_of(index))
            })
    }

    /// What must be dropped after the last launch, to free what that left allocated.
    pub(super) fn take_leftovers(&mut self, device: Device) -> Option<Leftovers> {
        (self.launched && !self.unfreed.is_empty()).then(|| Leftovers {
            device,
            addresses: std::mem::take(&mut self.unfreed),
            _graph: self.source().raw.clone(),
        })
    }
}

impl Source {
    /// Names the node that CUDA points at, if it is one of this graph's own.
    pub(super) fn blame(&self, error: Error, node: sys::cudaGraphNode_t, plan: &Plan) -> Error {
        match self
            .handles
            .nodes
            .iter()
            .position(|handle| handle.0 == node)
        {
            Some(index) => error.at(plan.id_of(index)),
            None => error,
        }
    }
}

pub(super) struct Leftovers {
    device: Device,
    addresses: Vec<usize>,
    /// The addresses are the graph's until it is destroyed.
    _graph: Arc<RawGraph>,
}

impl Drop for Leftovers {
    fn drop(&mut self) {
        for &address in &self.addresses {
            self.device.release("a graph's allocation", || {
                if Allocation::at(address)?.is_none() {
                    log::warn!(
                        "other code freed memory that auto_free also frees; \
                         name its owner with ExecOptions::caller_frees"
                    );
                    return Ok(());
                }
                let stream = self.device.service()?.raw();
                // SAFETY: the last launch, which has finished, left it allocated.
                unsafe { cuda!(cudaFreeAsync(address as *mut c_void, stream)) }
            });
        }
    }
}
