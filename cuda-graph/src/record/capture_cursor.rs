//! Keeping a capturing stream in step with a recording.
//!
//! The library adds its nodes to the capture's graph itself and then moves the stream past them.
//! So captures and recordings share one translation, and foreign calls on the stream still fall
//! into place between the library's.

use std::collections::HashSet;
use std::mem;

use cuda_graph_sys as sys;
use smallvec::SmallVec;

use super::capture_rules::DefaultStreamTrap;
use super::stream_capture::CapturePosition;
use super::{CaptureRules, StreamCapture};
use crate::device::{Device, Priority};
use crate::error::{Result, bail};
use crate::op::{Action, InputWatch, WatchStep};
use crate::plan::{
    EdgeKind, EdgeOrigin, Node, NodeHandles, Plan, Vertex, add_plain_node, edge_data,
};
use crate::raw::{Fact, NodeReader, RawNode, ReadNode, add_missing_edges};

/// A capture, and where in it the next node goes.
pub(crate) struct CaptureCursor {
    pub(crate) capture: StreamCapture,
    pub(crate) handles: NodeHandles,
    /// The stream's.
    priority: i32,
    /// Our nodes that the stream is known to be past.
    tail: SmallVec<[u32; 4]>,
    /// The ends of the branches not yet joined.
    forks: Vec<CaptureBranch>,
    /// How many of them were made outside the fork being recorded.
    outer_forks: usize,
    device: Device,
    pub(crate) reading: CaptureReading,
    pub(super) rules: CaptureRules,
    /// Set once other code can add work outside any foreign call.
    trap: Option<DefaultStreamTrap>,
}

/// How far a capture has got with reading the nodes that other code made.
#[derive(Default)]
pub(crate) struct CaptureReading {
    pub(crate) reader: NodeReader,
    /// The nodes found so far that came into the capture outside every call of ours.
    pub(crate) undeclared: Vec<ReadNode>,
}

/// A place in the capture, at which a fork begins or ends.
pub(crate) struct CaptureBranch {
    position: CapturePosition,
    tail: SmallVec<[u32; 4]>,
    outer_forks: usize,
}

impl CaptureCursor {
    pub(crate) fn new(
        device: Device,
        capture: StreamCapture,
        priority: i32,
        rules: CaptureRules,
    ) -> Self {
        Self {
            capture,
            handles: NodeHandles::default(),
            priority,
            tail: SmallVec::new(),
            forks: Vec::new(),
            outer_forks: 0,
            device,
            reading: CaptureReading::default(),
            rules,
            trap: None,
        }
    }

    /// Notes that other code has the stream, so that work which it leaves on stream 0 fails the capture.
    pub(crate) fn expect_raw_calls(&mut self) -> Result<()> {
        if self.trap.is_none() {
            self.trap = DefaultStreamTrap::set(self.device, self.rules)?;
        }
        Ok(())
    }

    /// Makes a new node follow the stream's last ones, and run at the stream's priority.
    pub(super) fn apply_stream_order(&self, node: &mut Node) {
        if node.scope == 0 {
            node.add_edges(
                EdgeOrigin::Added,
                self.tail.iter().copied().map(Vertex::Node),
            );
        }
        if let Action::Kernel(_, config) = &mut node.work.action
            && self.priority != 0
        {
            let priority = &mut config.attributes.priority;
            priority.get_or_insert(Priority::Level(self.priority));
        }
    }

    /// Where the next node goes. Fails if the capture is broken, or safe code has added work to it.
    pub(crate) fn position(&mut self) -> Result<CapturePosition> {
        let position = self.capture.position()?;
        if let Some(trap) = &self.trap {
            trap.check()?;
        }
        if let Some(private) = self.capture.private_stream() {
            let raw_calls = self.capture.last_nodes_on(private, &position)?;
            self.note_undeclared(&raw_calls)?;
            let known = self.reading.undeclared.len();
            self.refuse_strays(self.capture.raw(), &position, "the per-thread stream")?;
            // What is new there and no stray only frees memory, which those raw calls may still use.
            for &(free, _) in &self.reading.undeclared[known..] {
                // SAFETY: as in `read_back_from`. It came after them, or it would have been read with them.
                let order = || unsafe { add_missing_edges(position.graph.0, &raw_calls, free) };
                self.device.run_relaxed(order)?;
            }
        }
        Ok(position)
    }

    /// Fails if there is new work on `stream`, which other crates reach with no `unsafe`. Nobody has
    /// vouched that what such work uses will still be there at a launch.
    pub(super) fn refuse_strays(
        &mut self,
        stream: sys::cudaStream_t,
        position: &CapturePosition,
        name: &str,
    ) -> Result<()> {
        let last = self.capture.last_nodes_on(stream, position)?;
        let strays = self.note_undeclared(&last)?;
        if strays > 0 {
            bail!(
                Capture,
                "other code put {strays} node(s) on {name} during the capture, and no call declared \
                 them, so nothing would keep their memory alive; issue that work inside Queue::foreign \
                 or Queue::cudarc, or outside the capture"
            );
        }
        Ok(())
    }

    /// Reads the new nodes up to `last` as undeclared, and counts those that use memory.
    pub(super) fn note_undeclared(&mut self, last: &[RawNode]) -> Result<usize> {
        let nodes = self.read_back_from(last)?;
        let count = (nodes.iter())
            .filter(|(_, facts)| Fact::need_declaring(facts))
            .count();
        self.reading.undeclared.extend(nodes);
        Ok(count)
    }

    pub(super) fn read_back_from(&mut self, last: &[RawNode]) -> Result<Vec<ReadNode>> {
        // SAFETY: the graph is live while it is captured, and the session has the stream to itself.
        (self.device).run_relaxed(|| unsafe { self.reading.reader.facts_back_from(last) })
    }

    /// The stream's position, with the planned dependencies of node `index` added.
    pub(super) fn position_for(&mut self, plan: &Plan, index: usize) -> Result<CapturePosition> {
        let mut position = self.position()?;
        plan.device
            // SAFETY: the graph is live while it is captured, and the session has the stream to itself.
            .run(|| unsafe { self.handles.prepare(plan, position.graph.0) })?;
        let handle = |node: u32| self.handles.nodes[node as usize];
        let tail = self.tail.iter().map(|&node| handle(node).0);
        let no_foreign_call_since = match position.deps[..] {
            [only] => tail.eq([only.0]),
            ref deps => tail.collect::<HashSet<_>>() == deps.iter().map(|node| node.0).collect(),
        };
        let deps = plan.deps(&plan.nodes[index]).into_iter();
        if no_foreign_call_since {
            // Exactly the plan's edges, so that the same graph can be built from the plan again.
            position.deps = deps.map(handle).collect();
            position.data.clear();
        } else {
            position.extend(deps.filter(|dep| !self.tail.contains(dep)).map(handle));
        }
        Ok(position)
    }

    /// Adds the planned node `index`.
    pub(super) fn add(&mut self, plan: &Plan, index: usize) -> Result<()> {
        let CapturePosition {
            graph,
            deps,
            mut data,
        } = self.position_for(plan, index)?;
        // SAFETY: as in `position_for`; the dependencies are that graph's.
        plan.device.run_relaxed(|| unsafe {
            if plan.nodes[index].work.edge_kind() == EdgeKind::Programmatic {
                data = edge_data(&deps, |_| true)?;
            }
            self.handles.add(plan, graph.0, index, &deps, &data)
        })?;
        self.move_past(index)
    }

    /// Gives the nodes of the foreign work `index` the edges that its node has gained since they were captured.
    pub(super) fn add_late_edges(
        &self,
        plan: &Plan,
        index: usize,
        nodes: &[RawNode],
    ) -> Result<()> {
        let graph = self.capture.position()?.graph;
        let deps = plan.deps(&plan.nodes[index]).into_iter();
        let earlier: Vec<_> = deps.map(|dep| self.handles.nodes[dep as usize]).collect();
        for &node in nodes {
            // SAFETY: as in `add`; the dependencies were made before the foreign work.
            let order = || unsafe { add_missing_edges(graph.0, &earlier, node) };
            self.device.run_relaxed(order)?;
        }
        Ok(())
    }

    /// Moves `position` past one step of `watch`, if there is one.
    pub(super) fn add_watch(
        &mut self,
        watch: Option<&InputWatch>,
        step: WatchStep,
        position: &mut CapturePosition,
    ) -> Result<()> {
        if let Some(watch) = watch {
            // SAFETY: as in `add`; the plan keeps the buffers.
            let add = || unsafe { watch.add_node(step, position.graph.0, &position.deps) };
            (position.deps, position.data) = (vec![self.device.run_relaxed(add)?], Vec::new());
            self.reading.reader.skip(&position.deps);
            self.reading.reader.summary.nodes += 1;
        }
        Ok(())
    }

    /// Makes node `index` stand for the foreign work that has brought the stream to `position`.
    pub(super) fn add_foreign(
        &mut self,
        index: usize,
        position: &CapturePosition,
        added_nodes: bool,
    ) -> Result<()> {
        self.handles.nodes[index] = match position.deps[..] {
            [last] if added_nodes => last,
            _ => {
                self.reading.reader.summary.nodes += 1;
                // SAFETY: as in `add`.
                (self.device).run(|| unsafe {
                    add_plain_node(position.graph.0, &Action::Empty, &position.deps)
                })?
            }
        };
        self.move_past(index)
    }

    fn move_past(&mut self, index: usize) -> Result<()> {
        self.tail = SmallVec::from_slice(&[index as u32]);
        self.reading.reader.skip(&self.handles.nodes[index..=index]);
        self.capture
            .move_to(&self.handles.nodes[index..=index], &[])
    }

    pub(crate) fn begin_fork(&mut self) -> Result<CaptureBranch> {
        let position = self.position()?;
        Ok(CaptureBranch {
            position,
            tail: self.tail.clone(),
            outer_forks: mem::replace(&mut self.outer_forks, self.forks.len()),
        })
    }

    pub(crate) fn end_fork(&mut self, start: CaptureBranch) -> Result<()> {
        let end = CaptureBranch {
            position: self.position()?,
            tail: mem::replace(&mut self.tail, start.tail),
            outer_forks: 0,
        };
        self.forks.push(end);
        self.outer_forks = start.outer_forks;
        self.capture
            .move_to(&start.position.deps, &start.position.data)
    }

    pub(crate) fn join(&mut self) -> Result<()> {
        if self.forks.len() == self.outer_forks {
            return Ok(());
        }
        let mut deps = self.position()?.deps;
        for branch in self.forks.drain(self.outer_forks..) {
            deps.extend(branch.position.deps);
            self.tail.extend(branch.tail);
        }
        let mut seen = HashSet::new();
        deps.retain(|node| seen.insert(node.0));
        self.capture.move_to(&deps, &[])
    }
}
