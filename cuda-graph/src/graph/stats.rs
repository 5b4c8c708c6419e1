//! What an exec has done, and what it holds.

use std::sync::Arc;

use super::exec::State;
use super::{GraphExec, Timings};
use crate::device::{Place, Resource};
use crate::error::Result;
use crate::foreign::allocated_bytes;

/// The bytes that graphs keep alive, whether or not anything else does too.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct GraphMemory {
    /// In device buffers.
    pub buffers: usize,
    /// In arena blocks.
    pub scratch: usize,
    /// In pinned buffers and snapshots.
    pub pinned: usize,
    /// In the allocations that foreign work makes on each launch. Bytes that a graph uses again count
    /// once. The driver may share them between graphs; see
    /// [`Device::allocation_node_bytes`](crate::Device::allocation_node_bytes).
    pub allocation_nodes: usize,
}

impl GraphMemory {
    pub(crate) fn of<'a>(
        resources: impl Iterator<Item = &'a Resource>,
        allocation_nodes: usize,
    ) -> Self {
        let mut memory = Self {
            allocation_nodes,
            ..Self::default()
        };
        for resource in resources {
            match resource.place {
                Place::Device => memory.buffers += resource.bytes,
                Place::Arena => memory.scratch += resource.bytes,
                Place::Pinned | Place::Snapshot => memory.pinned += resource.bytes,
                Place::Token => {}
            }
        }
        memory
    }
}

/// An exec's figures at one moment.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ExecStats {
    /// Launches.
    pub launches: u64,
    /// Launches that repeated the one before, with nothing changed in between.
    pub replays: u64,
    /// Patches and updates made in place.
    pub patches: u64,
    /// Times that it was instantiated anew.
    pub rebuilds: u64,
    /// What it keeps alive.
    pub memory: GraphMemory,
    /// If [timed](crate::ExecOptions::timed): how long finished launches took on the GPU.
    pub gpu_time: Option<Timings>,
    /// If timed: how long the host spent in `cudaGraphLaunch`.
    pub enqueue_time: Option<Timings>,
}

impl GraphExec {
    /// Its figures now. It waits for no launch.
    pub fn stats(&self) -> Result<ExecStats> {
        Ok(self.lock()?.figures(|_| {}))
    }

    pub(crate) fn stats_and_resources(
        &self,
        visit: impl FnMut(&Arc<Resource>),
    ) -> Result<ExecStats> {
        Ok(self.lock()?.figures(visit))
    }

    /// Its figures at the last such call, and now.
    pub(crate) fn hand_over_stats(&self) -> Result<[ExecStats; 2]> {
        let mut state = self.lock()?;
        let now = state.figures(|_| {});
        Ok([std::mem::replace(&mut *state.handed_over, now.clone()), now])
    }
}

impl State {
    fn figures(&mut self, mut visit: impl FnMut(&Arc<Resource>)) -> ExecStats {
        let mut stats = self.stats.clone();
        stats.memory = GraphMemory::of(
            self.footprint
                .iter()
                .inspect(|(resource, _)| visit(resource))
                .map(|(resource, _)| &**resource),
            allocated_bytes(&self.plan.facts),
        );
        if let Some(timer) = &mut self.timer {
            timer.harvest();
            (stats.gpu_time, stats.enqueue_time) = (timer.gpu.timings(), timer.enqueue.timings());
        }
        stats
    }
}
