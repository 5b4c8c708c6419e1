//! Turning nodes off and on.
//!
//! `cudaGraphNodeSetEnabled` is not used: on driver 580 it lets a node's neighbours run out of
//! order, and can fault the device. A node that is off is set to harmless work of its own kind.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::GraphExec;
use super::change::Via;
use super::description::Edit;
use crate::device::{Device, Resource, SharedUse};
use crate::error::{Error, Refusal, Result};
use crate::kernel::{Builtin, Dim3, Kernel, LaunchConfig};
use crate::memory::Region;
use crate::node_id::NodeId;
use crate::op::{Action, Arg, Op};
use crate::plan::{EdgeKind, NodeWork, OpDiff, Plan};
use crate::record::sink_for;
use crate::track::{Access, Span};

/// The nodes that are off, by index.
pub(super) type DisabledNodes = BTreeMap<usize, StandIn>;

/// The harmless work that a node does while it is off.
#[derive(Clone)]
pub(super) enum StandIn {
    /// A kernel that does nothing.
    Idle(&'static Kernel),
    /// Memory that nothing reads, for a copy or a fill to write one element to.
    Sink(Arc<Resource>),
}

impl StandIn {
    fn new(device: Device, op: Op<'_>) -> Result<Self> {
        let target = match op.action {
            Action::Kernel(function, config) if function.starts_early(config) => {
                return Builtin::Relay.on(device).map(Self::Idle);
            }
            Action::Copy(_) => op.region(1),
            Action::Fill(None) => op.region(0),
            _ => return Builtin::Idle.on(device).map(Self::Idle),
        };
        sink_for(device, target).map(Self::Sink)
    }

    /// Its use of a sink, which is ordered and released as any buffer of the exec's is.
    pub(super) fn sink(&self) -> Option<SharedUse<'_>> {
        match self {
            Self::Sink(sink) => Some(SharedUse::writing(sink)),
            Self::Idle(_) => None,
        }
    }

    /// What to set a node of `op` to. None if CUDA cannot change such a node.
    pub(super) fn work(&self, op: Op<'_>) -> Option<NodeWork> {
        let first = |region: &Region<'_>, len, access| {
            let span = Span::new(region.span.start, len);
            let mut region = region.to_static();
            region.span = span;
            Arg::Direct(region, access)
        };
        let (action, args) = match (self, op.action, op.args) {
            (Self::Idle(idle), action, _) => {
                // The node keeps its cluster size, which the grid must be a multiple of.
                let cluster = match action {
                    Action::Kernel(function, config) => function.attributes(config).cluster,
                    _ => None,
                };
                let config = LaunchConfig::new(cluster.unwrap_or(Dim3([1; 3])), 1);
                (idle.action(config), Vec::new())
            }
            (Self::Sink(sink), Action::Copy(None), _) => (
                Action::Copy(None),
                vec![
                    first(op.region(0), 1, Access::Read),
                    first(&Region::whole(sink), 1, Access::Write),
                ],
            ),
            (Self::Sink(sink), Action::Fill(None), [_, pattern @ Arg::Value(bytes), ..]) => (
                Action::Fill(None),
                vec![
                    first(&Region::whole(sink), bytes.len(), Access::Write),
                    pattern.to_static(),
                ],
            ),
            _ => return None,
        };
        Some(NodeWork {
            action,
            args,
            child: None,
        })
    }
}

/// A copy of `plan` with empty nodes in place of some.
pub(super) fn blanked<'a>(plan: &Plan, indices: impl IntoIterator<Item = &'a usize>) -> Plan {
    let mut plan = plan.clone();
    for &index in indices {
        let node = &mut plan.nodes[index];
        node.work = NodeWork::empty();
        for edge in &mut node.edges {
            edge.kind = EdgeKind::Full;
        }
    }
    plan
}

impl GraphExec {
    /// Turns a copy or a fill off for later launches, or on again. The node keeps its edges and its
    /// buffers.
    ///
    /// # Errors
    /// [`Refused`](crate::ErrorKind::Refused) if the node is of another kind. For a kernel, use
    /// [`set_kernel_enabled`](Self::set_kernel_enabled).
    #[doc(alias = "cudaGraphNodeSetEnabled")]
    pub fn set_enabled(&self, node: NodeId, enabled: bool) -> Result<()> {
        let wanted = "a copy or a fill; for a kernel use set_kernel_enabled";
        let fits = |action: &Action<'_>| matches!(action, Action::Copy(_) | Action::Fill(_));
        self.enable(node, enabled, fits, wanted)
    }

    /// Turns a kernel off for later launches, or on again. The node keeps its edges and its
    /// buffers.
    ///
    /// # Errors
    /// [`Refused`](crate::ErrorKind::Refused) if the node is not a kernel.
    ///
    /// # Safety
    /// Every other launch in the graph still meets its contract, and every loop still ends.
    pub unsafe fn set_kernel_enabled(&self, node: NodeId, enabled: bool) -> Result<()> {
        let fits = |action: &Action<'_>| matches!(action, Action::Kernel(..));
        self.enable(node, enabled, fits, "a kernel")
    }

    fn enable(
        &self,
        node: NodeId,
        enabled: bool,
        fits: fn(&Action<'_>) -> bool,
        wanted: &str,
    ) -> Result<()> {
        // Making a stand-in can run users' destructors, so it is made between two turns at the lock.
        let mut made: Option<(NodeWork, StandIn)> = None;
        loop {
            let needs_one = self.change(|state| {
                let index = state.locate(node)?;
                let work = &state.plan().nodes[index].work;
                if !fits(&work.action) {
                    let advice = format!("it is not {wanted}");
                    return Err(Error::refused(Refusal::NodeKind, advice).at(node));
                }
                if !matches!(work.action, Action::Kernel(..)) {
                    state.refuse_if_imported(node)?;
                }
                let stand_in = match &made {
                    _ if work.op().does_nothing()
                        || enabled != state.description.disabled().contains_key(&index) =>
                    {
                        return Ok(None);
                    }
                    _ if enabled => None,
                    Some((seen, stand_in))
                        if OpDiff::of(seen.op(), work.op()).refusal().is_none() =>
                    {
                        Some(stand_in.clone())
                    }
                    _ => return Ok(Some(work.clone())),
                };
                state
                    .apply(Edit::StandIn(index, stand_in), Via::SetNodes)
                    .map(|_| None)
            })?;
            let Some(work) = needs_one else { return Ok(()) };
            made = Some((work.clone(), StandIn::new(self.device(), work.op())?));
        }
    }
}
