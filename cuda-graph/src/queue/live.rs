//! Keeping a capturing stream in step with a recording.
//!
//! The library adds its nodes to the capture's graph itself and then moves the stream past them.
//! So captures and recordings share one translation, and foreign calls on the stream still fall
//! into place between the library's.

use std::collections::HashSet;
use std::mem;

use cuda_graph_sys::{self as sys, CUgraph_st};
use smallvec::SmallVec;

use super::capturing::Position;
use super::{Capturing, Handles, Plan};
use crate::device::Device;
use crate::error::{Result, bail};
use crate::foreign::{Fact, NodeReader, RawNode, ReadNode};
use crate::op::{Action, Op, add_node, with_params};
use crate::runtime::Handle;

pub(crate) struct Live {
    pub(crate) capturing: Capturing,
    pub(crate) handles: Handles,
    pub(crate) priority: i32,
    /// Our nodes that the stream is known to be past.
    pub(super) tail: SmallVec<[u32; 4]>,
    /// The ends of the branches not yet joined.
    forks: Vec<Branch>,
    /// How many of them were made outside the fork being recorded.
    outer_forks: usize,
    device: Device,
    pub(crate) reading: CaptureReading,
}

/// How far a capture has got with reading the nodes that other code made.
#[derive(Default)]
pub(crate) struct CaptureReading {
    pub(crate) reader: NodeReader,
    /// The nodes found so far that came into the capture outside every call of ours.
    pub(crate) undeclared: Vec<ReadNode>,
}

/// A place in the capture.
pub(super) struct Branch {
    position: Position,
    tail: SmallVec<[u32; 4]>,
    outer_forks: usize,
}

impl Live {
    pub(crate) fn new(device: Device, capturing: Capturing, priority: i32) -> Self {
        Self {
            capturing,
            handles: Handles::default(),
            priority,
            tail: SmallVec::new(),
            forks: Vec::new(),
            outer_forks: 0,
            device,
            reading: CaptureReading::default(),
        }
    }

    /// Where the next node goes. Fails if the capture is broken, or safe code has added work to it.
    pub(crate) fn position(&mut self) -> Result<Position> {
        let position = self.capturing.position()?;
        if self.capturing.private_stream().is_some() {
            self.refuse_strays(self.capturing.raw(), &position, "the per-thread stream")?;
            self.note_undeclared(&position.deps)?;
        }
        Ok(position)
    }

    /// Fails if there is new work on `stream`, which other crates reach with no `unsafe`. Nobody has
    /// vouched that what such work uses will still be there at a launch.
    pub(super) fn refuse_strays(
        &mut self,
        stream: sys::cudaStream_t,
        position: &Position,
        name: &str,
    ) -> Result<()> {
        let last = self.capturing.last_nodes_on(stream, position)?;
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
        (self.device).run_relaxed(|| unsafe { self.reading.reader.read_back_from(last) })
    }

    /// The stream's position, with the planned dependencies of node `index` added.
    pub(super) fn position_for(&mut self, plan: &Plan, index: usize) -> Result<Position> {
        let mut position = self.position()?;
        plan.device
            // SAFETY: the graph is live while it is captured, and the session has the stream to itself.
            .run(|| unsafe { self.handles.prepare(plan, position.graph.0) })?;
        let tail = self
            .tail
            .iter()
            .map(|&node| self.handles.nodes[node as usize].0);
        let ours = match position.deps[..] {
            [only] => tail.eq([only.0]),
            ref deps => tail.collect::<HashSet<_>>() == deps.iter().map(|node| node.0).collect(),
        };
        if ours {
            // With no foreign call in between, use exactly the plan's edges, so that the same graph
            // can be built from the plan again.
            position.deps = plan.nodes[index]
                .deps
                .iter()
                .map(|&dep| self.handles.nodes[dep as usize])
                .collect();
            position.data.clear();
            return Ok(position);
        }
        let others = plan.nodes[index]
            .deps
            .iter()
            .filter(|dep| !self.tail.contains(dep));
        position.extend(others.map(|&dep| self.handles.nodes[dep as usize]));
        Ok(position)
    }

    /// Adds the planned node `index`.
    pub(super) fn add(&mut self, plan: &Plan, index: usize) -> Result<()> {
        let Position { graph, deps, data } = self.position_for(plan, index)?;
        plan.device
            // SAFETY: as in `position_for`; the dependencies are that graph's.
            .run_relaxed(|| unsafe { self.handles.add(plan, graph.0, index, &deps, &data) })?;
        self.pass(index)
    }

    /// Makes node `index` stand for the foreign work that has brought the stream to `position`.
    pub(super) fn add_foreign(
        &mut self,
        index: usize,
        position: &Position,
        added_nodes: bool,
    ) -> Result<()> {
        self.handles.nodes[index] = match position.deps[..] {
            [last] if added_nodes => last,
            // SAFETY: as in `add`.
            _ => (self.device).run(|| unsafe { add_empty_node(position.graph, &position.deps) })?,
        };
        self.pass(index)
    }

    fn pass(&mut self, index: usize) -> Result<()> {
        self.tail = SmallVec::from_slice(&[index as u32]);
        self.reading.reader.skip(&self.handles.nodes[index..=index]);
        self.capturing
            .move_to(&self.handles.nodes[index..=index], &[])
    }

    pub(super) fn begin_fork(&mut self) -> Result<Branch> {
        let position = self.position()?;
        Ok(Branch {
            position,
            tail: self.tail.clone(),
            outer_forks: mem::replace(&mut self.outer_forks, self.forks.len()),
        })
    }

    pub(super) fn end_fork(&mut self, start: Branch) -> Result<()> {
        let end = Branch {
            position: self.position()?,
            tail: mem::replace(&mut self.tail, start.tail),
            outer_forks: 0,
        };
        self.forks.push(end);
        self.outer_forks = start.outer_forks;
        self.capturing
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
        self.capturing.move_to(&deps, &[])
    }
}

/// # Safety
/// `graph` is live, no other thread uses it, and `deps` are its nodes.
pub(super) unsafe fn add_empty_node(
    graph: Handle<CUgraph_st>,
    deps: &[RawNode],
) -> Result<RawNode> {
    let empty = Op {
        action: &Action::Empty,
        args: &[],
    };
    // SAFETY: the caller's promise.
    with_params(empty, &|_| 0, |params| unsafe {
        add_node(graph.0, deps, &[], params)
    })
}
