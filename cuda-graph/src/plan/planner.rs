//! [`Planner`], which runs the passes in their order.

use super::addresses::{AddressMap, ArenaShare, ScratchMemory};
use super::edges::EdgePass;
use super::scratch::ScratchPass;
use super::verify::verify;
use super::{Checkpoint, Plan};
use crate::error::Result;
use crate::memory::Arena;

/// The state of every pass over one recording.
pub(crate) struct Planner<M = Option<Arena>> {
    edges: EdgePass,
    scratch: ScratchPass<M>,
}

impl<M: ScratchMemory> Planner<M> {
    /// Scratch goes into the `preferred` memory first, so that a recording which is made again gets
    /// the addresses that it had.
    pub(crate) fn new(memory: M, preferred: &ArenaShare, in_capture: bool) -> Self {
        Self {
            edges: EdgePass::new(in_capture),
            scratch: ScratchPass::new(AddressMap::new(memory, preferred)),
        }
    }

    /// Plans the nodes up to `end`, while the recording goes on.
    pub(crate) fn run_to(&mut self, plan: &mut Plan, end: Checkpoint) -> Result<()> {
        plan.layout.checkpoints.push(end);
        self.run_passes(plan, Some(end))
    }

    /// Plans the rest of a finished recording. If there is no memory for its scratch, it can be called again.
    pub(crate) fn finish(&mut self, plan: &mut Plan) -> Result<()> {
        self.run_passes(plan, None)?;
        plan.layout.memory = self.scratch.addresses.take_share();
        debug_assert_eq!(verify(plan), Ok(()), "cuda-graph planned an unsafe graph");
        Ok(())
    }

    fn run_passes(&mut self, plan: &mut Plan, end: Option<Checkpoint>) -> Result<()> {
        self.edges
            .run(plan, end.map_or(plan.nodes.len(), |end| end.nodes));
        self.scratch.run(plan, &mut self.edges, end)
    }
}
