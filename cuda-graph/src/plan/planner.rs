//! [`Planner`], which runs the passes in their order.

use super::edges::EdgePass;
use super::scratch::{AddressMap, Budget, ScratchMemory, ScratchPass};
use super::verify::debug_verify;
use super::{Checkpoint, MemoryKey, Plan, ScratchLayout};
use crate::error::{ErrorKind, Result};
use crate::memory::Arena;
use crate::op::{Arg, regions};

/// What the user has said about the edges that the library may add.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PlanOptions {
    pub(crate) exact: bool,
    pub(crate) scratch_budget: Option<usize>,
}

/// The state of every pass over one recording.
pub(crate) struct Planner<M = Option<Arena>> {
    edges: EdgePass,
    scratch: ScratchPass<M>,
}

impl<M: ScratchMemory> Planner<M> {
    /// Scratch goes into the memory of the `previous` layout first, so that a recording which is made again
    /// gets the addresses that it had.
    pub(crate) fn new(
        memory: M,
        previous: &ScratchLayout,
        options: PlanOptions,
        in_capture: bool,
    ) -> Self {
        let budget = match options.scratch_budget {
            _ if in_capture => Budget::Capture,
            _ if options.exact => Budget::Exact,
            Some(bytes) => Budget::Bytes(bytes),
            None => Budget::Default,
        };
        Self {
            edges: EdgePass::new(in_capture),
            scratch: ScratchPass::new(AddressMap::new(memory, previous), budget),
        }
    }

    /// Plans up to each of the `checkpoints` of an earlier planning, whose scratch the same nodes used. Foreign work
    /// may have captured the addresses of that scratch, so it gets them again, with any edges that this takes.
    pub(crate) fn plan_as_before(
        &mut self,
        plan: &mut Plan,
        checkpoints: &[Checkpoint],
    ) -> Result<()> {
        plan.layout.checkpoints.extend_from_slice(checkpoints);
        self.scratch.keeps_addresses = true;
        let result = checkpoints
            .iter()
            .try_for_each(|&end| self.run_passes(plan, Some(end)));
        self.scratch.keeps_addresses = false;
        result
    }

    /// Plans the nodes up to `end`, while the recording goes on.
    pub(crate) fn run_to(&mut self, plan: &mut Plan, end: Checkpoint) -> Result<()> {
        self.run_in_the_memory_there_is(plan, Some(end))?;
        plan.layout.checkpoints.push(end);
        Ok(())
    }

    /// Gives the last node more arguments: real buffers, or scratch that has its address. Returns whether it had been planned already,
    /// and has gained edges.
    pub(crate) fn add_late_args(&mut self, plan: &mut Plan, args: &[Arg<'static>]) -> bool {
        let last = plan.nodes.last_mut().expect("there is a node to add to");
        last.work.args.extend_from_slice(args);
        let keyed = |(region, access)| (MemoryKey::of(region), region.span, access);
        let uses: Vec<_> = regions(args).map(keyed).collect();
        if self.edges.order.nodes() < plan.nodes.len() {
            return false;
        }
        self.scratch.add_late_uses(plan, &self.edges.order, &uses);
        self.edges.add_late_uses(plan, &uses)
    }

    /// Plans the rest of a finished recording. If there is no memory for its scratch, it can be called again.
    pub(crate) fn finish(&mut self, plan: &mut Plan) -> Result<()> {
        self.run_in_the_memory_there_is(plan, None)?;
        self.scratch.addresses.hand_over(&mut plan.layout);
        debug_verify(plan);
        Ok(())
    }

    /// If the scratch does not fit, this starts again and reuses all the memory that it can.
    fn run_in_the_memory_there_is(
        &mut self,
        plan: &mut Plan,
        end: Option<Checkpoint>,
    ) -> Result<()> {
        match self.run_passes(plan, end) {
            Err(error)
                if error.kind() == ErrorKind::OutOfMemory
                    && self.scratch.start_again_with_least_memory() =>
            {
                self.edges = EdgePass::default();
                plan.joins.clear();
                for node in &mut plan.nodes {
                    node.edges.clear();
                }
                let passed = std::mem::take(&mut plan.layout.checkpoints);
                self.plan_as_before(plan, &passed)?;
                self.run_passes(plan, end)
            }
            result => result,
        }
    }

    fn run_passes(&mut self, plan: &mut Plan, end: Option<Checkpoint>) -> Result<()> {
        self.edges
            .run(plan, end.map_or(plan.nodes.len(), |end| end.nodes));
        self.scratch.run(plan, &mut self.edges, end)?;
        plan.layout.leased_range = self.scratch.addresses.leased_range();
        Ok(())
    }
}
