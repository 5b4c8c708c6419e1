//! Keeping a capturing stream in step with a recording.
//!
//! The library adds its nodes to the capture's graph itself and then moves the stream past them.
//! So captures and recordings share one translation, and foreign calls on the stream still fall
//! into place between the library's.

use std::collections::HashSet;
use std::mem;

use smallvec::SmallVec;

use super::capturing::Position;
use super::{Capturing, Handles, Plan};
use crate::error::Result;
use crate::op::{Action, Op, add_node, with_params};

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
}

/// A place in the capture.
pub(super) struct Branch {
    position: Position,
    tail: SmallVec<[u32; 4]>,
    outer_forks: usize,
}

impl Live {
    pub(crate) fn new(capturing: Capturing, priority: i32) -> Self {
        Self {
            capturing,
            handles: Handles::default(),
            priority,
            tail: SmallVec::new(),
            forks: Vec::new(),
            outer_forks: 0,
        }
    }

    /// The stream's position, with the planned dependencies of node `index` added.
    pub(super) fn position_for(&mut self, plan: &Plan, index: usize) -> Result<Position> {
        let mut position = self.capturing.position()?;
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
        plan: &Plan,
        index: usize,
        position: &Position,
    ) -> Result<()> {
        self.handles.nodes[index] = match position.deps[..] {
            [last] => last,
            _ => plan.device.run(|| {
                // SAFETY: as in `add`.
                let join = |params: &mut _| unsafe {
                    add_node(position.graph.0, &position.deps, &[], params)
                };
                with_params(
                    Op {
                        action: &Action::Empty,
                        args: &[],
                    },
                    &|_| 0,
                    join,
                )
            })?,
        };
        self.pass(index)
    }

    fn pass(&mut self, index: usize) -> Result<()> {
        self.tail = SmallVec::from_slice(&[index as u32]);
        self.capturing
            .move_to(&self.handles.nodes[index..=index], &[])
    }

    pub(super) fn begin_fork(&mut self) -> Result<Branch> {
        let position = self.capturing.position()?;
        Ok(Branch {
            position,
            tail: self.tail.clone(),
            outer_forks: mem::replace(&mut self.outer_forks, self.forks.len()),
        })
    }

    pub(super) fn end_fork(&mut self, start: Branch) -> Result<()> {
        let end = Branch {
            position: self.capturing.position()?,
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
        let mut deps = self.capturing.position()?.deps;
        for branch in self.forks.drain(self.outer_forks..) {
            deps.extend(branch.position.deps);
            self.tail.extend(branch.tail);
        }
        let mut seen = HashSet::new();
        deps.retain(|node| seen.insert(node.0));
        self.capturing.move_to(&deps, &[])
    }
}
