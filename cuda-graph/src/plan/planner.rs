//! [`Planner`], which runs the passes in their order.

use super::edges::EdgePass;
use super::scratch::{AddressMap, Budget, Layout, ScratchMemory, ScratchPass};
use super::verify::debug_verify;
use super::{Checkpoint, EdgeOrigin, MemoryKey, Plan, ScratchLayout};
use crate::error::{ErrorKind, Result};
use crate::memory::{Arena, Eviction};
use crate::op::{Arg, regions};

/// The size of an arena's pages. A tighter layout is worth looking for only if it could save one.
const PAGE: usize = 2 << 20;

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
        self.follow_earlier_layout(plan, checkpoints.iter().copied().map(Some))?;
        self.scratch.assign(plan, false, Eviction::Allowed)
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

    /// Runs the passes, and gets the memory. No graph is evicted for that while a tighter layout could do.
    fn run_in_the_memory_there_is(
        &mut self,
        plan: &mut Plan,
        end: Option<Checkpoint>,
    ) -> Result<()> {
        self.run_passes(plan, end)?;
        let (is_last, budget) = (end.is_none(), self.scratch.budget);
        let addresses = &self.scratch.addresses;
        let excess = addresses.used().saturating_sub(self.scratch.peak());
        let is_over_slack = addresses.memory.slack().is_some_and(|slack| excess > slack);
        let mut may_tighten = excess > 0 && !matches!(budget, Budget::Exact | Budget::Capture);
        if may_tighten
            && is_over_slack
            && (budget == Budget::Default || (budget == Budget::Least && is_last))
        {
            self.pack_tightly(plan, end)?;
            may_tighten = false;
        } else if excess > 0 && is_last && budget != Budget::Capture {
            self.pack_if_it_costs_no_edge(plan)?;
        }
        if may_tighten {
            match self.scratch.assign(plan, is_last, Eviction::Forbidden) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                    self.pack_tightly(plan, end)?
                }
                result => return result,
            }
        }
        self.scratch.assign(plan, is_last, Eviction::Allowed)
    }

    /// Takes as little memory as it can from now on, whatever edges that needs.
    fn pack_tightly(&mut self, plan: &mut Plan, end: Option<Checkpoint>) -> Result<()> {
        self.scratch.budget = Budget::Least;
        let addresses = &self.scratch.addresses;
        let now = addresses.beyond_blocks(addresses.ranges());
        match self.scratch.packed(plan, false) {
            Some(packed) if addresses.beyond_blocks(&packed) < now => {
                self.change_layout(plan, packed, end)
            }
            _ => Ok(()),
        }
    }

    /// Closes the gaps in a finished plan's scratch, if that saves a page and nothing has to wait for it.
    fn pack_if_it_costs_no_edge(&mut self, plan: &mut Plan) -> Result<()> {
        let has_reuse_edges = |plan: &Plan| {
            let mut edges = plan.nodes.iter().flat_map(|node| &node.edges);
            edges.any(|edge| edge.origin == EdgeOrigin::Reuse)
        };
        let addresses = &self.scratch.addresses;
        let pages = |layout: &Layout| addresses.beyond_blocks(layout).div_ceil(PAGE);
        let fewest = addresses.not_in_blocks(self.scratch.peak()).div_ceil(PAGE);
        let now = pages(addresses.ranges());
        if now > fewest
            && !has_reuse_edges(plan)
            && let Some(packed) = self.scratch.packed(plan, true)
            && pages(&packed) < now
        {
            let loose = addresses.ranges().clone();
            self.change_layout(plan, packed, None)?;
            if has_reuse_edges(plan) {
                self.change_layout(plan, loose, None)?;
            }
        }
        Ok(())
    }

    /// Runs the scratch pass again up to `end`, which gives `layout` the edges that it needs.
    fn change_layout(
        &mut self,
        plan: &mut Plan,
        layout: Layout,
        end: Option<Checkpoint>,
    ) -> Result<()> {
        for node in &mut plan.nodes {
            node.edges.retain(|edge| edge.origin != EdgeOrigin::Reuse);
        }
        self.scratch.start_again(layout);
        let passed = plan.layout.checkpoints.clone();
        self.follow_earlier_layout(plan, passed.into_iter().map(Some).chain([end]))
    }

    fn follow_earlier_layout(
        &mut self,
        plan: &mut Plan,
        mut ends: impl Iterator<Item = Option<Checkpoint>>,
    ) -> Result<()> {
        self.scratch.keeps_addresses = true;
        let result = ends.try_for_each(|end| self.run_passes(plan, end));
        self.scratch.keeps_addresses = false;
        result
    }

    fn run_passes(&mut self, plan: &mut Plan, end: Option<Checkpoint>) -> Result<()> {
        self.edges
            .run(plan, end.map_or(plan.nodes.len(), |end| end.nodes));
        self.scratch.run(plan, &mut self.edges, end)
    }
}
