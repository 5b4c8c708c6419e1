//! One `cudaGraphExec_t`.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use cuda_graph_sys::{
    self as sys, CUgraphExec_st, cudaGraphInstantiateFlags as Flags, cudaGraphNodeType as Type,
};

use super::disable::Disabled;
use super::handle::Source;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Refusal, Result, bail};
use crate::op::{RawGraph, node_type, with_params};
use crate::queue::{Plan, Work};
use crate::runtime::{Owned, copying, cuda, out};

/// How a graph is instantiated.
#[derive(Clone, Debug, Default)]
#[must_use]
#[doc(alias = "cudaGraphInstantiateFlags")]
pub struct ExecOptions {
    pub(super) auto_free: bool,
    node_priorities: Option<bool>,
    pub(super) timed: bool,
}

impl ExecOptions {
    /// No auto-free, node priorities if any node has one, and no timing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Frees what the graph's allocation nodes left allocated, before each launch and when the exec
    /// is dropped. The code that made those allocations must then not free them.
    #[doc(alias = "cudaGraphInstantiateFlagAutoFreeOnLaunch")]
    pub fn auto_free(mut self, on: bool) -> Self {
        self.auto_free = on;
        self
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
            let unfreed = if options.auto_free && traits.allocates {
                unfreed_in(graph)?
            } else {
                Vec::new()
            };
            Ok((
                Owned::create(|raw| {
                    copying(|| cuda!(cudaGraphInstantiateWithParams(raw, graph, &mut params)))
                })?,
                unfreed,
            ))
        };
        let created = plan.device.run_relaxed(|| source.raw.copy_with(create));
        let (raw, unfreed) =
            created.map_err(|error| source.blame(error, params.errNode_out, plan))?;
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

/// # Safety
/// `graph` is live, and no other thread uses it.
unsafe fn unfreed_in(graph: sys::cudaGraph_t) -> Result<Vec<usize>> {
    // An address can be allocated and freed several times in one graph.
    let mut balance = HashMap::<usize, isize>::new();
    // SAFETY: the caller's promise; the outputs are valid places.
    unsafe {
        for node in RawGraph::nodes_of(graph)? {
            let (address, change) = match node_type(node)? {
                Type::cudaGraphNodeTypeMemAlloc => {
                    let params: sys::cudaMemAllocNodeParams =
                        out(|params| cuda!(cudaGraphMemAllocNodeGetParams(node.0, params)))?;
                    (params.dptr as usize, 1)
                }
                Type::cudaGraphNodeTypeMemFree => (
                    out(|address: &mut usize| {
                        cuda!(cudaGraphMemFreeNodeGetParams(
                            node.0,
                            std::ptr::from_mut(address).cast()
                        ))
                    })?,
                    -1,
                ),
                _ => continue,
            };
            *balance.entry(address).or_default() += change;
        }
    }
    Ok(balance
        .into_iter()
        .filter(|&(_, balance)| balance > 0)
        .map(|(address, _)| address)
        .collect())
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
            // SAFETY: the last launch, which has finished, left it allocated.
            self.device.release("a graph's allocation", || unsafe {
                cuda!(cudaFreeAsync(
                    address as *mut c_void,
                    self.device.service()?.raw()
                ))
            });
        }
    }
}
