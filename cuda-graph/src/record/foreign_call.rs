//! Capturing one call of foreign work for a recorder, and checking what its nodes turn out to use.

use std::sync::Arc;

use cuda_graph_sys as sys;
use smallvec::SmallVec;

use super::{
    CaptureCursor, ForeignCall, ForeignOptions, OperandSpans, Recorder, RecorderMode, StreamCapture,
};
use crate::device::Stream;
use crate::error::Result;
use crate::memory::MemoryRef;
use crate::node_id::NodeId;
use crate::op::{Action, Arg, ForeignGraph, InputWatch, Op, UndeclaredBuffers, WatchStep, regions};
use crate::plan::{NodeWork, Plan, add_plain_node};
use crate::raw::{Fact, NodeReader, RawGraph, ReadNode, refuse_unsafe_copies};
use crate::runtime::lock;
use crate::track::Span;

/// One call of foreign work, once its buffers have addresses.
#[derive(Clone, Copy)]
struct AddressedCall<'a> {
    /// The position of the call's node.
    index: usize,
    options: &'a ForeignOptions,
    args: &'a [Arg<'a>],
    /// The address and the length of each of `args`.
    spans: &'a [(usize, usize)],
}

/// What was read from the nodes of one foreign call.
struct ReadCall {
    facts: Vec<(NodeId, Fact)>,
    /// The library's buffers that the call uses without having declared them.
    undeclared: Vec<Arg<'static>>,
}

impl Recorder {
    pub(crate) fn foreign(
        &mut self,
        options: &ForeignOptions,
        args: &[Arg<'_>],
        work: ForeignCall<'_>,
    ) -> Result<NodeId> {
        let id = self.plan.id_of(self.count);
        self.check(Op::new(&Action::Foreign(None), args))?;
        self.or_fail(|this| this.add_foreign(options, args, work))?;
        Ok(id)
    }

    fn add_foreign(
        &mut self,
        options: &ForeignOptions,
        args: &[Arg<'_>],
        work: ForeignCall<'_>,
    ) -> Result<()> {
        let (index, op) = (self.count, Op::new(&Action::Foreign(None), args));
        let unaddressed = AddressedCall {
            index,
            options,
            args,
            spans: &[],
        };
        let has_scratch =
            regions(args).any(|(region, _)| matches!(region.memory, MemoryRef::Scratch { .. }));
        self.lent.forget(&lock(&self.log.dropped));

        // While it matches the last recording, its scratch has the addresses that it had there.
        let mut captured = None;
        if let Some(previous) = self.mode.previous()
            && self.could_be_a_patch(op)
            && (!has_scratch || self.would_plan_alike(&previous.layout))
        {
            let spans: &OperandSpans = &previous.spans(args).collect();
            self.step.add(None, args.iter().filter_map(Arg::as_use));
            let foreign = self.as_child(
                AddressedCall {
                    spans,
                    ..unaddressed
                },
                work,
            )?;
            let all: SmallVec<[Arg<'_>; 17]> =
                args.iter().chain(&foreign.undeclared).cloned().collect();
            let action = Action::Foreign(Some(foreign.clone()));
            if self.take_as_expected(Op::new(&action, &all), None)? {
                return Ok(());
            }
            captured = Some(foreign);
        }

        self.push(NodeWork::new(op, None))?;
        if has_scratch && captured.is_some() {
            let end = self.checkpoint();
            self.with_planner(|planner, plan| planner.plan_as_before(plan, &[end]))?;
        } else if has_scratch || self.is_in_capture() {
            self.plan_so_far()?;
        }
        let spans: &OperandSpans = &self.plan.spans(args).collect();
        let call = AddressedCall {
            spans,
            ..unaddressed
        };
        // Another stream that joined the capture would stay in it to the end, and be of no use until then.
        if let RecorderMode::Capture(cursor) = &self.mode
            && self.is_in_capture()
            && (options.own_stream.as_ref()).is_none_or(|own| own.is(cursor.capture.raw()))
        {
            return self.in_place(call, work);
        }
        let foreign = captured.map_or_else(|| self.as_child(call, work), Ok)?;
        assert_eq!(
            *foreign.spans, **spans,
            "cuda-graph moved scratch that foreign work has captured"
        );
        self.declare_late(&foreign.undeclared);
        self.total_nodes += foreign.graph.summary.nodes;
        self.plan.nodes[index].work.action = Action::Foreign(Some(foreign));
        if self.is_in_capture() {
            self.with_cursor(|cursor, plan| cursor.add(plan, index))?;
        }
        Ok(())
    }

    /// Lets the work add its nodes straight to the capture.
    fn in_place(&mut self, call: AddressedCall<'_>, work: ForeignCall<'_>) -> Result<()> {
        self.lent.add(call.args, call.spans, &self.plan.scratch);
        let nodes = self.with_cursor(|cursor, plan| cursor.capture_in_place(plan, call, work))?;
        let handles: Vec<_> = nodes.iter().map(|&(handle, _)| handle).collect();
        let read = self.read_call(call, nodes)?;
        self.plan.facts.extend(read.facts);
        if self.declare_late(&read.undeclared) {
            self.with_cursor(|cursor, plan| cursor.add_late_edges(plan, call.index, &handles))?;
        }
        Ok(())
    }

    /// Captures the work as a graph of its own, unless the last recording's will do.
    fn as_child(
        &mut self,
        call: AddressedCall<'_>,
        work: ForeignCall<'_>,
    ) -> Result<Arc<ForeignGraph>> {
        self.lent.add(call.args, call.spans, &self.plan.scratch);
        if let Some(foreign) = self.take_keyed(call) {
            self.check_child(&foreign.graph.summary)?;
            return Ok(foreign);
        }
        call.options.check_may_capture()?;
        let device = self.plan.device;
        let side = match (&call.options.own_stream, &self.side_stream) {
            (Some(own), _) => own.ready(device)?,
            (None, Some(side)) => side.ready()?,
            (None, None) => self.side_stream.insert(Stream::new(&device)?).ready()?,
        };
        // While comparing, scratch lies where the last recording's does.
        let awake = match &self.mode {
            RecorderMode::Compare(previous) => previous.keep_args_awake(call.args),
            _ => self.plan.keep_args_awake(call.args),
        }?;
        let raw = StreamCapture::of_foreign(side, self.rules, |stream| work(stream, call.spans))?;
        // SAFETY: the graph is ours alone.
        let (nodes, graph) = device.run_relaxed(|| unsafe {
            let mut reader = NodeReader::default();
            let nodes = reader.facts_of(RawGraph::nodes_of(raw.raw())?)?;
            call.options.check_not_empty(!nodes.is_empty())?;
            if nodes.is_empty() {
                add_plain_node(raw.raw(), &Action::Empty, &[])?;
                reader.summary.nodes = 1;
            }
            Ok((nodes, RawGraph::new(raw, reader.summary)))
        })?;
        drop(awake);
        self.check_child(&graph.summary)?;
        let read = self.read_call(call, nodes)?;
        Ok(Arc::new(ForeignGraph {
            graph,
            key: call.options.key,
            spans: call.spans.into(),
            facts: read.facts.into_iter().map(|(_, fact)| fact).collect(),
            undeclared: read.undeclared,
        }))
    }

    /// What the last recording captured under the call's key, if every address in it still holds.
    fn take_keyed(&mut self, call: AddressedCall<'_>) -> Option<Arc<ForeignGraph>> {
        let (previous, op) = (
            self.mode.previous()?,
            Op::new(&Action::Foreign(None), call.args),
        );
        let foreign = (self.keyed).take(previous, call.index, call.options.key?, op, call.spans)?;
        let has_moved = regions(&foreign.undeclared).any(|(region, _)| match region.memory {
            MemoryRef::Scratch { index, .. } => {
                self.lent.address_of(index) != Some(previous.address(region, &[]))
                    || self.plan.scratch[index as usize].bytes != region.span.len()
            }
            _ => false,
        });
        (!has_moved).then_some(foreign)
    }

    /// Fails if the call's `nodes` do what no replay could.
    fn read_call(&self, call: AddressedCall<'_>, nodes: Vec<ReadNode>) -> Result<ReadCall> {
        let id = self.plan.id_of(call.index);
        let facts = nodes.into_iter().flat_map(|(_, facts)| facts);
        let facts: Vec<_> = facts.map(|fact| (id, fact)).collect();
        refuse_unsafe_copies(&facts, call.options.allows_pageable)?;
        let declared = regions(call.args).zip(call.spans);
        let declared = declared.map(|((_, access), &(start, len))| (Span::new(start, len), access));
        let scratch_at = |address| {
            let (start, whole) = self.lent.at(address)?;
            self.can_reach(&whole.memory).then_some((start, whole))
        };
        let undeclared = UndeclaredBuffers::new(self.plan.device, declared)
            .in_facts(facts.iter().map(|(_, fact)| fact), scratch_at)
            .map_err(|error| error.at(id))?;
        Ok(ReadCall { facts, undeclared })
    }

    /// Adds the buffers that were found in its nodes to the last operation. Returns whether it had been planned
    /// already, and has gained edges.
    fn declare_late(&mut self, undeclared: &[Arg<'static>]) -> bool {
        if undeclared.is_empty() {
            return false;
        }
        self.note_uses(self.count - 1, undeclared);
        self.with_planner(|planner, plan| planner.add_late_args(plan, undeclared))
    }
}

impl CaptureCursor {
    /// Lets foreign work add its nodes straight to the capture, as its planned node, and reads them.
    fn capture_in_place(
        &mut self,
        plan: &Plan,
        call: AddressedCall<'_>,
        work: ForeignCall<'_>,
    ) -> Result<Vec<ReadNode>> {
        let AddressedCall { index, options, .. } = call;
        options.check_may_capture()?;
        let mut before = self.position_for(plan, index)?;
        self.note_undeclared(&before.deps)?;
        let shared = options.shared_stream.map(|raw| raw as sys::cudaStream_t);
        if let Some(shared) = shared.filter(|&shared| shared != self.capture.raw()) {
            // An earlier call may have left it in the capture, and this one would join what it holds.
            self.refuse_strays(shared, &before, "cudarc's stream")?;
        }
        let watch = InputWatch::of(plan.device, plan.nodes[index].work.op(), &|region| {
            plan.address(region, &[])
        })?;
        self.add_watch(watch.as_ref(), WatchStep::Before, &mut before)?;
        self.capture.move_to(&before.deps, &before.data)?;
        let _awake = plan.keep_args_awake(call.args)?;
        (self.capture).lend(plan.device, self.rules, |raw| work(raw, call.spans))?;
        let mut after = self.capture.position()?;
        let added_nodes = after.deps.iter().any(|node| !before.deps.contains(node));
        options.check_not_empty(added_nodes)?;
        let nodes = self.read_back_from(&after.deps)?;
        self.add_watch(watch.as_ref(), WatchStep::After, &mut after)?;
        self.add_foreign(index, &after, !nodes.is_empty())?;
        Ok(nodes)
    }
}
