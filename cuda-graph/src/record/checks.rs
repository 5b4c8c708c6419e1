//! What a recording refuses, before it has changed anything.

use super::{Recorder, RecorderMode};
use crate::error::{Result, bail};
use crate::memory::MemoryRef;
use crate::op::{Action, Op, regions};
use crate::raw::GraphSummary;

impl Recorder {
    /// Everything that can refuse an operation and leave the recording as it was.
    pub(crate) fn check(&self, op: Op<'_>) -> Result<()> {
        self.usable()?;
        op.check(self.plan.device)?;
        for (region, access) in regions(op.args) {
            match region.memory {
                MemoryRef::Scratch { log, .. } | MemoryRef::Condition { log, .. }
                    if log != self.log.id =>
                {
                    bail!(
                        InvalidArgument,
                        "scratch or a condition handle is used outside the recording that made it"
                    )
                }
                ref scratch if !self.can_reach(scratch) => bail!(
                    InvalidArgument,
                    "scratch made in a conditional's body is used outside that body"
                ),
                MemoryRef::Real(ref resource) => resource.check_allowed(access)?,
                MemoryRef::Scratch { .. } | MemoryRef::Condition { .. } => {}
            }
        }
        let nodes = match &self.mode {
            RecorderMode::Compare(previous) => &previous.nodes,
            _ => &self.plan.nodes,
        };
        for &id in self.next.after().unwrap_or_default() {
            if nodes[self.plan.index_of(id, self.count)?].scope != self.scope() {
                bail!(
                    InvalidArgument,
                    "an edge from {id} would enter or leave a conditional's body"
                );
            }
        }
        match op.action {
            Action::Host(_) => self.check_outside_body("a host function")?,
            Action::Record(_) | Action::Wait(_) => self.check_outside_body("an event")?,
            _ => {}
        }
        if let Some(child) = op.action.graph() {
            self.check_child(&child.summary)?;
        }
        GraphSummary::check_limits(self.total_nodes + 1, 0)
    }

    /// Whether the next operation may use `memory`. It may not if that is scratch of a body that has ended.
    pub(super) fn can_reach(&self, memory: &MemoryRef<'_>) -> bool {
        let MemoryRef::Scratch { index, .. } = *memory else {
            return true;
        };
        let home = self.plan.scratch[index as usize].scope;
        home == 0 || self.bodies.contains(&home)
    }

    pub(super) fn check_child(&self, child: &GraphSummary) -> Result<()> {
        if child.conditional {
            bail!(
                Unsupported,
                "CUDA forbids conditional nodes in a child graph; record them into the parent instead"
            );
        }
        if child.allocates {
            bail!(
                Unsupported,
                "CUDA forbids allocation nodes in a child graph, which recorded foreign work also is; allocate beforehand \
                 (for cuBLAS, call cublasSetWorkspace after cublasSetStream), or use a CaptureSession"
            );
        }
        if child.leaves_device {
            self.check_outside_body("a graph with host or event nodes")?;
        }
        GraphSummary::check_limits(
            self.total_nodes + 1 + child.nodes,
            self.bodies.len() + 1 + child.nesting,
        )
    }

    fn check_outside_body(&self, what: &str) -> Result<()> {
        if !self.bodies.is_empty() {
            bail!(Unsupported, "CUDA forbids {what} in a conditional's body");
        }
        Ok(())
    }
}
