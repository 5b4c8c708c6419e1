//! Turning nodes off and on. A node that is off is set to a [`StandIn`].

use std::collections::BTreeMap;

use super::GraphExec;
use super::change::Via;
use super::description::Edit;
use crate::error::{Error, Refusal, Result};
use crate::node_id::NodeId;
use crate::op::Action;
use crate::plan::{EdgeKind, Node, NodeWork, OpDiff, Plan, StandIn};

/// The nodes that are off, by index.
pub(super) type DisabledNodes = BTreeMap<usize, StandIn>;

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
    /// A node that is off is still launched, with harmless work, because driver 580 runs the
    /// neighbours of a disabled node out of order. Turning off a strided copy needs a rebuild, and
    /// so may a copy of memory that is not from a pool. That is refused if the graph holds captured
    /// foreign work.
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
    /// A kernel that does nothing is launched in its place.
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
        let mut made: Option<(Node, StandIn)> = None;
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
                        if OpDiff::of(seen.work.op(), work.op()).refusal().is_none() =>
                    {
                        Some(stand_in.clone())
                    }
                    _ => return Ok(Some(state.plan().nodes[index].clone())),
                };
                state
                    .apply(Edit::StandIn(index, stand_in), Via::SetNodes)
                    .map(|_| None)
            })?;
            let Some(node) = needs_one else { return Ok(()) };
            made = Some((node.clone(), StandIn::new(self.device(), &node)?));
        }
    }
}
