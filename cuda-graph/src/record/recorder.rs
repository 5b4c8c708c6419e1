//! [`Recorder`], which turns a queue's operations into a plan.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use smallvec::SmallVec;

use super::keyed_foreign::KeyedForeign;
use super::lent_scratch::LentScratch;
use super::{CaptureCursor, CaptureRules, Differences};
use crate::device::{Device, Step, StepKind, Stream};
use crate::error::{Error, ErrorKind, Result, bail};
use crate::memory::{Arena, MemoryRef, Region, ScratchHandle, ScratchLog};
use crate::node_id::NodeId;
use crate::op::{Action, Arg, InputWatch, Op, words_among};
use crate::plan::{
    Checkpoint, Node, NodeWork, Plan, PlanOptions, PlanOrigin, Planner, Scope, ScratchLayout,
    ScratchRequest,
};
use crate::raw::GraphSummary;
use crate::runtime::lock;
use crate::track::{Access, Span};

pub(crate) struct Recorder {
    /// Declared first, so that an abandoned capture ends before what it points at is released.
    pub(crate) mode: RecorderMode,
    /// Declared before the plan, which keeps the slots that this names from being reused.
    pub(crate) step: Step,
    pub(crate) plan: Plan,
    pub(super) log: Arc<ScratchLog>,
    arena: Option<Arena>,
    planning: PlanOptions,
    pub(super) rules: CaptureRules,
    /// Whether this records for an eager queue, whose earlier operations its graph follows anyway.
    pub(crate) runs_at_once: bool,
    /// The planner, which is made on first use. A recording that only compares needs none.
    pub(super) planner: Option<Box<Planner>>,
    /// How many operations the recorder has taken, and how many nodes those are with their children's.
    pub(super) count: usize,
    pub(super) total_nodes: usize,
    /// The scopes of the bodies being recorded, innermost last.
    pub(super) bodies: Vec<u32>,
    /// For each condition, whether a conditional has taken it.
    pub(crate) conditions_taken: Vec<bool>,
    pub(crate) next: Annotations,
    /// The first failure that left the plan unusable.
    pub(super) failed: Option<Error>,
    pub(super) differences: Differences,
    pub(super) keyed: KeyedForeign,
    pub(super) lent: LentScratch,
    /// The stream on which foreign work is captured as a graph of its own.
    pub(super) side_stream: Option<Stream>,
}

/// What a recorder does with each operation.
pub(crate) enum RecorderMode {
    /// Appends the operation to the plan. `previous` is a recording that this one began by matching, and whose
    /// scratch memory and keyed foreign work it reuses.
    Record { previous: Option<Arc<Plan>> },
    /// Appends the operation, plans it at once, and adds its node to the graph that a stream is capturing.
    Capture(Box<CaptureCursor>),
    /// Compares the operation with the one at its index in this earlier recording; see `compare.rs`. The plan has
    /// no nodes meanwhile.
    Compare(Arc<Plan>),
}

impl RecorderMode {
    pub(crate) const RECORD: Self = Self::Record { previous: None };

    pub(super) fn previous(&self) -> Option<&Arc<Plan>> {
        match self {
            Self::Record { previous } => previous.as_ref(),
            Self::Compare(previous) => Some(previous),
            Self::Capture(_) => None,
        }
    }
}

/// What `after` and `label` said of the next operation. The buffers are kept, so that saying the same
/// again allocates nothing.
#[derive(Default)]
pub(crate) struct Annotations {
    has_after: bool,
    after: Vec<NodeId>,
    has_label: bool,
    label: String,
}

impl Annotations {
    pub(crate) fn after(&self) -> Option<&[NodeId]> {
        self.has_after.then_some(&self.after)
    }

    pub(super) fn label(&self) -> Option<&str> {
        self.has_label.then_some(&self.label)
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        !(self.has_after | self.has_label)
    }

    pub(crate) fn add_after(&mut self, nodes: impl Iterator<Item = NodeId>) {
        if !mem::replace(&mut self.has_after, true) {
            self.after.clear();
        }
        self.after.extend(nodes);
    }

    pub(crate) fn set_label(&mut self, label: &str) {
        self.has_label = true;
        label.clone_into(&mut self.label);
    }

    #[inline]
    pub(crate) fn clear(&mut self) {
        (self.has_after, self.has_label) = (false, false);
    }
}

/// With cudarc, safe code can end a capture of the per-thread stream, keep the graph and launch it at
/// any time. What our nodes in it point at must then never be freed.
impl Drop for Recorder {
    fn drop(&mut self) {
        if let RecorderMode::Capture(cursor) = &self.mode
            && cursor.capture.private_stream().is_some()
            && cursor.capture.was_taken()
        {
            mem::forget((self.plan.clone(), self.planner.take()));
        }
    }
}

impl Recorder {
    pub(crate) fn new(
        device: Device,
        arena: Option<Arena>,
        planning: PlanOptions,
        rules: CaptureRules,
    ) -> Result<Self> {
        device.usable()?;
        InputWatch::prepare(device)?;
        if let Some(arena) = &arena {
            device.expect(arena.device(), "arena")?;
        }
        let (step, log) = (Step::new(device), ScratchLog::new(device));
        let kind = if rules.allows_eager_work {
            StepKind::GraphBesideEagerWork
        } else {
            StepKind::Graph
        };
        step.begin(kind, log.id, None);
        Ok(Self {
            mode: RecorderMode::RECORD,
            step,
            plan: Plan::new(device),
            log,
            arena,
            planning,
            rules,
            runs_at_once: false,
            planner: None,
            count: 0,
            total_nodes: 0,
            bodies: Vec::new(),
            conditions_taken: Vec::new(),
            next: Annotations::default(),
            failed: None,
            differences: Differences::default(),
            keyed: KeyedForeign::default(),
            lent: LentScratch::default(),
            side_stream: None,
        })
    }

    /// Says that the recorder records for an eager queue, which launches the graph at once. It has no operations yet.
    pub(crate) fn run_at_once(&mut self, stream: &Stream) {
        self.runs_at_once = true;
        self.step
            .begin(StepKind::Run(stream.timeline().id()), self.log.id, None);
    }

    #[inline]
    pub(super) fn scope(&self) -> u32 {
        self.bodies.last().copied().unwrap_or(0)
    }

    #[inline]
    pub(crate) fn usable(&self) -> Result<()> {
        self.plan.device.usable()?;
        if self.step.gave_null_address() {
            bail!(
                InvalidArgument,
                "as_raw was called on a graph's scratch, which has no address yet, and gave null. Pass the \
                 buffer itself to the kernel or the foreign work, or put it in a StructArg"
            );
        }
        self.failed.clone().map_or(Ok(()), Err)
    }

    #[inline]
    pub(crate) fn submit(&mut self, op: Op<'_>, child: Option<&Arc<Plan>>) -> Result<NodeId> {
        let id = match self.match_op(op) {
            Some(id) => id,
            None => self.submit_with_lent_scratch(op, child)?,
        };
        match op.action {
            Action::Host(_) => self.step.add_host_function(),
            Action::Record(event) => self.step.add_event(event.awaitable()),
            _ => {}
        }
        Ok(id)
    }

    /// Adds to a kernel's arguments the scratch whose address foreign work has handed on to it as a value.
    fn submit_with_lent_scratch(
        &mut self,
        op: Op<'_>,
        child: Option<&Arc<Plan>>,
    ) -> Result<NodeId> {
        if self.lent.is_empty() || !matches!(op.action, Action::Kernel(..)) {
            return self.submit_new(op, child);
        }
        self.lent.forget(&lock(&self.log.dropped));
        let mut args: SmallVec<[Arg<'_>; 16]> = op.args.iter().cloned().collect();
        for (_, scratch) in words_among(op.args).filter_map(|word| self.lent.at(word)) {
            let is_declared = |arg: &Arg<'_>| matches!(arg, Arg::Indirect(region, _) if region.same_memory(&scratch));
            if self.can_reach(&scratch.memory) && !op.args.iter().any(is_declared) {
                args.push(Arg::Implied(scratch, Access::Write));
            }
        }
        self.submit_new(Op::new(op.action, &args), child)
    }

    fn submit_new(&mut self, op: Op<'_>, child: Option<&Arc<Plan>>) -> Result<NodeId> {
        let id = self.plan.id_of(self.count);
        self.check(op)?;
        if !self.take_as_expected(op, child)? {
            self.push(NodeWork::new(op, child))?;
            if self.is_in_capture() {
                self.or_fail(Self::plan_so_far)?;
                self.with_cursor(|cursor, plan| cursor.add(plan, id.index()))?;
            }
        }
        Ok(id)
    }

    /// Whether operations now go straight into a capture. Those of a body wait for its conditional.
    pub(crate) fn is_in_capture(&self) -> bool {
        matches!(self.mode, RecorderMode::Capture(_)) && self.bodies.is_empty()
    }

    /// Makes a `change` to the capture, which the caller knows there to be. If that fails, the recording does.
    pub(crate) fn with_cursor<T>(
        &mut self,
        change: impl FnOnce(&mut CaptureCursor, &mut Plan) -> Result<T>,
    ) -> Result<T> {
        self.usable()?;
        self.or_fail(|this| match &mut this.mode {
            RecorderMode::Capture(cursor) => change(cursor, &mut this.plan),
            _ => unreachable!("the recorder does not capture"),
        })
    }

    /// Appends a checked node.
    pub(super) fn push(&mut self, work: NodeWork) -> Result<()> {
        self.stop_comparing()?;
        let mut node = Node::new(work, self.scope());
        let named = self.next.after();
        node.after = named.map(|ids| ids.iter().map(|id| id.index).collect());
        node.label = self.next.label().map(Into::into);
        if let RecorderMode::Capture(cursor) = &self.mode {
            cursor.apply_stream_order(&mut node);
        }
        self.note_uses(self.count, &node.work.args);
        self.count_node(node.work.action.nodes());
        self.plan.push(node);
        Ok(())
    }

    /// Tells the step about the memory of operation `index`, which is not that of an earlier recording.
    pub(super) fn note_uses(&self, index: usize, args: &[Arg<'_>]) {
        self.step
            .add(Some(index), args.iter().filter_map(Arg::as_use));
    }

    /// Counts an operation that makes so many `nodes`, and returns its id.
    #[inline]
    pub(super) fn count_node(&mut self, nodes: usize) -> NodeId {
        let id = self.plan.id_of(self.count);
        self.count += 1;
        self.step.set_count(self.count);
        self.total_nodes += nodes;
        self.next.clear();
        id
    }

    /// Makes a `change` after whose failure, or panic, the recording can only be abandoned.
    pub(crate) fn or_fail<T>(&mut self, change: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        match catch_unwind(AssertUnwindSafe(|| change(self))) {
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
        let end = self.checkpoint();
        self.with_planner(|planner, plan| planner.run_to(plan, end))
    }

    /// Where the recording now stands.
    pub(super) fn checkpoint(&mut self) -> Checkpoint {
        let drops = &mut self.plan.layout.drops;
        drops.extend_from_slice(&lock(&self.log.dropped)[drops.len()..]);
        Checkpoint {
            nodes: self.count,
            drops: drops.len(),
        }
    }

    pub(super) fn with_planner<T>(&mut self, run: impl FnOnce(&mut Planner, &mut Plan) -> T) -> T {
        let planner = self.planner.get_or_insert_with(|| {
            let (previous, nothing) = (self.mode.previous(), ScratchLayout::default());
            let layout = previous.map_or(&nothing, |plan| &plan.layout);
            let in_capture = matches!(self.mode, RecorderMode::Capture(_));
            Box::new(Planner::new(
                self.arena.clone(),
                layout,
                self.planning,
                in_capture,
            ))
        });
        run(planner, &mut self.plan)
    }

    pub(crate) fn scratch(&mut self, bytes: usize) -> Result<ScratchHandle> {
        self.usable()?;
        let index = self.plan.scratch.len();
        // A recording may have 16 temporaries for each node that it may have.
        GraphSummary::check_limits(index / 16, 0)?;
        let scope = self.scope();
        let request = ScratchRequest { bytes, scope };
        if let RecorderMode::Compare(previous) = &self.mode
            && !previous.has_room_for(index, request)
        {
            self.stop_comparing()?;
        }
        self.plan.scratch.push(request);
        Ok(ScratchHandle {
            log: self.log.clone(),
            index: index as u32,
            bytes,
        })
    }

    /// A new conditional handle, and its index.
    pub(crate) fn condition(&mut self) -> Result<(usize, Region<'static>)> {
        self.usable()?;
        let (log, index) = (self.log.id, self.plan.conditions);
        self.conditions_taken.push(false);
        self.plan.conditions += 1;
        let (memory, span) = (MemoryRef::Condition { log, index }, Span::new(0, 1));
        Ok((index as usize, Region { memory, span }))
    }

    /// Records `count` bodies, and returns their scopes. `after` and `label` wait for their conditional.
    pub(crate) fn record_bodies(
        &mut self,
        count: usize,
        tested: Option<u32>,
        mut body: impl FnMut(&mut Self, usize) -> Result<()>,
    ) -> Result<Box<[u32]>> {
        GraphSummary::check_limits(count, self.bodies.len() + 1)?;
        let record = |case| {
            let scope = self.plan.scopes.len() as u32;
            self.plan.scopes.push(Scope {
                parent: self.scope(),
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

    /// Runs `record` with `after` and `label` put aside for the operation that follows it.
    pub(crate) fn without_annotations<T>(
        &mut self,
        record: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let next = mem::take(&mut self.next);
        let result = record(self);
        self.next = next;
        result
    }

    /// Refuses scratch that has escaped the closure that recorded.
    pub(crate) fn check_nothing_escaped(&self) -> Result<()> {
        if Arc::strong_count(&self.log) > 1 {
            bail!(
                InvalidArgument,
                "a scratch buffer outlives its recording; copy what must last into a buffer of its own"
            );
        }
        Ok(())
    }

    /// Plans what is left, and hands over the plan.
    pub(crate) fn finish(&mut self) -> Result<Plan> {
        self.step.close(None);
        self.usable()?;
        self.stop_comparing()?;
        self.with_planner(Planner::finish)?;
        self.planner = None;
        self.plan.layout.names = self.log.names();
        if !matches!(self.mode, RecorderMode::Capture(_)) {
            self.plan.origin = PlanOrigin::Recording;
        }
        if let Some(previous) = self.mode.previous() {
            self.plan.keep_edges_of(previous);
        }
        if self.plan.origin == PlanOrigin::Recording && !self.planning.exact {
            self.plan.fit_to_driver();
        }
        let fresh = Plan::new(self.plan.device);
        Ok(mem::replace(&mut self.plan, fresh))
    }
}
