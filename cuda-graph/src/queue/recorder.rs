//! The list that a recording or a capture fills.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use super::follow::Changes;
use super::placement::Placement;
use super::plan::{Scope, Scratch};
use super::planner::Planner;
use super::{Live, Node, Plan, Work};
use crate::device::{Device, Priority, Stream};
use crate::error::{Error, ErrorKind, Result, bail};
use crate::foreign::Traits;
use crate::memory::{Arena, Arg, Ledger, Memory, ScratchHandle};
use crate::node_id::NodeId;
use crate::op::{Action, Op};
use crate::runtime::lock;

pub(crate) struct Recorder {
    /// Declared first, so that an abandoned capture ends before what it points at is released.
    pub(crate) live: Option<Live>,
    /// Has no nodes while `following`.
    pub(crate) plan: Plan,
    pub(super) ledger: Arc<Ledger>,
    pub(super) arena: Option<Arena>,
    pub(super) planner: Option<Box<Planner>>,
    /// Operations so far, and nodes with those of children.
    pub(super) count: usize,
    pub(super) weight: usize,
    /// The bodies being recorded, innermost last.
    pub(super) bodies: Vec<u32>,
    /// For each condition, whether a conditional has taken it.
    pub(crate) conditions_taken: Vec<bool>,
    pub(super) next: Next,
    /// The first failure that left the list unusable.
    pub(super) failed: Option<Error>,
    /// The last recording under the same key, and whether this one has matched it so far.
    pub(super) previous: Option<Arc<Plan>>,
    pub(super) following: bool,
    pub(super) changes: Changes,
    /// The stream on which foreign work is captured.
    pub(super) side: Option<Stream>,
}

/// What `after` and `label` said of the next operation. The buffers are reused.
#[derive(Default)]
pub(super) struct Next {
    pub(super) has_after: bool,
    pub(super) after: Vec<NodeId>,
    pub(super) has_label: bool,
    pub(super) label: String,
}

impl Next {
    #[inline]
    pub(super) fn clear(&mut self) {
        (self.has_after, self.has_label) = (false, false);
    }
}

/// With cudarc, safe code can end a capture of the per-thread stream, keep the graph and launch it at
/// any time. What our nodes in it point at must then never be freed.
impl Drop for Recorder {
    fn drop(&mut self) {
        if let Some(Live { capturing, .. }) = &self.live
            && capturing.private_stream().is_some()
            && capturing.was_taken()
        {
            mem::forget((self.plan.clone(), self.planner.take()));
        }
    }
}

impl Recorder {
    pub(crate) fn new(device: Device, arena: Option<Arena>) -> Result<Self> {
        device.usable()?;
        arena
            .iter()
            .try_for_each(|arena| device.expect(arena.device(), "arena"))?;
        Ok(Self {
            live: None,
            plan: Plan::new(device),
            ledger: Ledger::new(device),
            arena,
            planner: None,
            count: 0,
            weight: 0,
            bodies: Vec::new(),
            conditions_taken: Vec::new(),
            next: Next::default(),
            failed: None,
            previous: None,
            following: false,
            changes: Changes::default(),
            side: None,
        })
    }

    #[inline]
    pub(super) fn scope(&self) -> u32 {
        self.bodies.last().copied().unwrap_or(0)
    }

    #[inline]
    pub(crate) fn usable(&self) -> Result<()> {
        self.plan.device.usable()?;
        self.failed.clone().map_or(Ok(()), Err)
    }

    #[inline]
    pub(crate) fn submit(&mut self, op: Op<'_>, child: Option<&Arc<Plan>>) -> Result<NodeId> {
        match self.repeat(op) {
            Some(id) => Ok(id),
            None => self.submit_new(op, child),
        }
    }

    fn submit_new(&mut self, op: Op<'_>, child: Option<&Arc<Plan>>) -> Result<NodeId> {
        let id = self.plan.id_of(self.count);
        self.check(op).inspect_err(|_| self.next.clear())?;
        if self.fits_previous(op) {
            self.stage(op, child);
        } else {
            self.push(Work::new(op, child))?;
            if self.live.is_some() && self.bodies.is_empty() {
                self.or_fail(|this| {
                    this.plan_so_far()?;
                    this.live
                        .iter_mut()
                        .try_for_each(|live| live.add(&this.plan, id.index()))
                })?;
            }
        }
        Ok(id)
    }

    /// Everything that can refuse an operation and leave the recording as it was.
    pub(crate) fn check(&self, op: Op<'_>) -> Result<()> {
        self.usable()?;
        op.check(self.plan.device)?;
        for (region, _) in op.args.iter().filter_map(Arg::memory) {
            match region.memory {
                Memory::Scratch { ledger, .. } | Memory::Condition { ledger, .. }
                    if ledger != self.ledger.id =>
                {
                    bail!(
                        InvalidArgument,
                        "scratch or a condition handle is used outside the recording that made it"
                    )
                }
                Memory::Scratch { index, .. } => {
                    let home = self.plan.scratch[index as usize].scope;
                    if home != 0 && !self.bodies.contains(&home) {
                        bail!(
                            InvalidArgument,
                            "scratch made in a conditional's body is used outside that body"
                        );
                    }
                }
                _ => {}
            }
        }
        for &id in self.next.after.iter().filter(|_| self.next.has_after) {
            let nodes = self
                .previous
                .as_ref()
                .filter(|_| self.following)
                .map_or(&self.plan.nodes, |plan| &plan.nodes);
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
            action => action
                .graph()
                .into_iter()
                .try_for_each(|child| self.check_child(&child.traits))?,
        }
        Traits::check_limits(self.weight + 1, 0)
    }

    pub(super) fn check_child(&self, child: &Traits) -> Result<()> {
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
        Traits::check_limits(
            self.weight + 1 + child.nodes,
            self.bodies.len() + 1 + child.nesting,
        )
    }

    fn check_outside_body(&self, what: &str) -> Result<()> {
        if !self.bodies.is_empty() {
            bail!(Unsupported, "CUDA forbids {what} in a conditional's body");
        }
        Ok(())
    }

    /// Appends a checked node.
    pub(super) fn push(&mut self, work: Work) -> Result<()> {
        self.diverge()?;
        let mut node = Node::new(work, self.scope());
        node.after = self
            .next
            .has_after
            .then(|| self.next.after.iter().map(|id| id.index).collect());
        node.label = self.next.has_label.then(|| self.next.label.as_str().into());
        if let Some(live) = &self.live {
            if node.scope == 0 {
                node.deps = live.tail.clone();
            }
            if let (Action::Kernel(_, config), 1..) =
                (&mut node.work.action, live.priority.unsigned_abs())
            {
                config
                    .attributes
                    .priority
                    .get_or_insert(Priority::Level(live.priority));
            }
        }
        self.count_node(node.work.action.nodes());
        self.plan.nodes.push(node);
        Ok(())
    }

    /// Counts an operation that makes so many `nodes`, and returns its id.
    #[inline]
    pub(super) fn count_node(&mut self, nodes: usize) -> NodeId {
        let id = self.plan.id_of(self.count);
        self.count += 1;
        self.weight += nodes;
        self.next.clear();
        id
    }

    /// Runs a step after whose failure, or panic, the recording can only be abandoned.
    pub(crate) fn or_fail<T>(&mut self, step: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        match catch_unwind(AssertUnwindSafe(|| step(self))) {
            Ok(result) => result.map_err(|error| self.failed.get_or_insert(error).clone()),
            Err(panic) => {
                self.failed.get_or_insert(Error::new(
                    ErrorKind::Capture,
                    "a closure panicked part of the way through the recording",
                ));
                resume_unwind(panic)
            }
        }
    }

    /// Plans every node so far, because addresses or edges are needed before the recording ends.
    pub(super) fn plan_so_far(&mut self) -> Result<()> {
        let layout = &mut self.plan.layout;
        layout
            .drops
            .extend_from_slice(&lock(&self.ledger.dropped)[layout.drops.len()..]);
        let pass = (self.count, layout.drops.len());
        self.plan_pass(pass)
    }

    pub(super) fn plan_pass(&mut self, (nodes, drops): (usize, usize)) -> Result<()> {
        let dropped = mem::take(&mut self.plan.layout.drops);
        let result = self.advance(nodes, Some(&dropped[..drops]));
        self.plan.layout.drops = dropped;
        self.plan.layout.passes.push((nodes, drops));
        result
    }

    fn advance(&mut self, end: usize, dropped: Option<&[u32]>) -> Result<()> {
        let planner = self.planner.get_or_insert_with(|| {
            let first = self
                .previous
                .iter()
                .flat_map(|plan| plan.layout.blocks.clone())
                .collect();
            Box::new(Planner::new(
                Placement::new(self.plan.device, self.arena.clone(), first),
                self.live.is_some(),
            ))
        });
        planner.advance(&mut self.plan, end, dropped)
    }

    pub(crate) fn scratch(&mut self, bytes: usize) -> Result<ScratchHandle> {
        self.usable()?;
        let (index, scratch) = (
            self.plan.scratch.len(),
            Scratch {
                bytes,
                scope: self.scope(),
            },
        );
        Traits::check_limits(index / 16, 0)?;
        if self
            .previous
            .as_ref()
            .is_some_and(|previous| previous.scratch.get(index) != Some(&scratch))
        {
            self.diverge()?;
        }
        self.plan.scratch.push(scratch);
        Ok(ScratchHandle {
            ledger: self.ledger.clone(),
            index: index as u32,
            bytes,
        })
    }

    pub(crate) fn condition(&mut self) -> Result<Memory<'static>> {
        self.usable()?;
        self.conditions_taken.push(false);
        self.plan.conditions += 1;
        Ok(Memory::Condition {
            ledger: self.ledger.id,
            index: self.plan.conditions - 1,
        })
    }

    /// Records `count` bodies, and returns their scopes. `after` and `label` wait for their conditional.
    pub(crate) fn bodies(
        &mut self,
        count: usize,
        tested: Option<u32>,
        mut body: impl FnMut(&mut Self, usize) -> Result<()>,
    ) -> Result<Box<[u32]>> {
        Traits::check_limits(count, self.bodies.len() + 1)?;
        let record = |case| {
            let scope = self.plan.scopes.len() as u32;
            self.plan.scopes.push(Scope {
                tested,
                ..Scope::default()
            });
            self.bodies.push(scope);
            body(self, case)?;
            self.next.clear();
            self.bodies.pop();
            Ok(scope)
        };
        (0..count).map(record).collect()
    }

    /// Runs `step` with `after` and `label` put aside for the operation that follows it.
    pub(crate) fn aside<T>(&mut self, step: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let next = mem::take(&mut self.next);
        let result = step(self);
        self.next = next;
        result
    }

    /// The nodes named for the next operation.
    pub(crate) fn named_dependencies(&self) -> Vec<NodeId> {
        if self.next.has_after {
            self.next.after.clone()
        } else {
            Vec::new()
        }
    }

    /// Refuses scratch that has escaped the closure that recorded.
    pub(crate) fn check_nothing_escaped(&self) -> Result<()> {
        if Arc::strong_count(&self.ledger) > 1 {
            bail!(
                InvalidArgument,
                "a scratch buffer outlives its recording; copy what must last into a buffer of its own"
            );
        }
        Ok(())
    }

    /// Plans what is left, and hands over the plan.
    pub(crate) fn finish(&mut self) -> Result<Plan> {
        self.usable()?;
        self.diverge()?;
        self.advance(self.count, None)?;
        self.plan.layout.blocks = self
            .planner
            .take()
            .map(|planner| planner.placement.into_used_blocks())
            .unwrap_or_default();
        self.plan.layout.names = self.ledger.names();
        self.plan.is_recorded = self.live.is_none();
        let fresh = Plan::new(self.plan.device);
        Ok(mem::replace(&mut self.plan, fresh))
    }
}
