//! What an exec has done.

use std::mem;

use super::{LaunchTimer, Timings};
use crate::graph::GraphMemory;

/// A snapshot of an exec's statistics, from [`GraphExec::stats`](crate::GraphExec::stats).
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ExecStats {
    /// How often the exec was launched.
    pub launches: u64,
    /// The number of launches for which nothing had changed since the launch before.
    pub replays: u64,
    /// The number of patches and updates that were made in place.
    pub patches: u64,
    /// How often the exec had to be instantiated again.
    pub rebuilds: u64,
    /// The memory that the exec keeps alive.
    pub memory: GraphMemory,
    /// How long finished launches took on the GPU, if the exec is
    /// [timed](crate::ExecOptions::timed).
    pub gpu_time: Option<Timings>,
    /// How long the host spent in `cudaGraphLaunch`, if the exec is timed.
    pub enqueue_time: Option<Timings>,
}

/// What an exec has done so far.
#[derive(Default)]
pub(crate) struct ExecCounters {
    counts: ExecStats,
    /// What a manager that no longer keeps the exec has already counted.
    handed_over: Box<ExecStats>,
    /// Whether the exec has been launched since it was built or last changed.
    is_replay: bool,
    timer: Option<Box<LaunchTimer>>,
}

impl ExecCounters {
    pub(crate) fn new(timed: bool) -> Self {
        let timer = timed.then(Box::default);
        Self {
            timer,
            ..Self::default()
        }
    }

    #[inline]
    pub(crate) fn timer(&mut self) -> Option<&mut LaunchTimer> {
        self.timer.as_deref_mut()
    }

    /// Returns the number of launches.
    #[inline]
    pub(crate) fn count_launch(&mut self) -> u64 {
        self.counts.replays += u64::from(mem::replace(&mut self.is_replay, true));
        self.counts.launches += 1;
        self.counts.launches
    }

    #[inline]
    pub(crate) fn count_patch(&mut self) {
        self.counts.patches += 1;
        self.is_replay = false;
    }

    pub(crate) fn count_rebuild(&mut self) {
        self.counts.rebuilds += 1;
        self.is_replay = false;
    }

    pub(crate) fn stats(&mut self, memory: GraphMemory) -> ExecStats {
        let (gpu_time, enqueue_time) = self.timer().map(LaunchTimer::timings).unwrap_or_default();
        ExecStats {
            memory,
            gpu_time,
            enqueue_time,
            ..self.counts.clone()
        }
    }

    /// Notes that a manager has counted `now`, and returns what it had counted before.
    pub(crate) fn hand_over(&mut self, now: ExecStats) -> ExecStats {
        mem::replace(&mut *self.handed_over, now)
    }
}
