//! Finding out which [`Shape`] runs an exec's graph faster.
//!
//! Lanes save about a microsecond a node, and can cost any amount of time if they make slow kernels take turns. Only
//! a launch shows which is so. An exec whose lanes have added edges therefore times a few launches now and then,
//! without ever waiting for one. Once the other shape could have saved as much time as it takes to build, the exec
//! tries it, and keeps the faster.

use std::time::Duration;

use super::exec::ExecState;
use super::instance::Instance;
use super::measure::{event_pair, record_on};
use crate::device::Timeline;
use crate::error::{ErrorKind, Result};
use crate::plan::{EventPair, Plan, Shape};

/// How many launches in a row are timed, and the most that go by between two such measurements.
const TIMED: u32 = 3;
const LONGEST_PAUSE: u32 = 1024;

/// About the least and the most that a launch pays for a short chain, which an edge of a lane saves.
const CHAIN_COST: [Duration; 2] = [Duration::from_nanos(500), Duration::from_micros(2)];
/// About what building takes for each node, and for each pair of chains.
const NODE_PRICE: Duration = Duration::from_micros(4);
const PAIR_PRICE: Duration = Duration::from_nanos(2);

/// Lanes cost the host less, so they stay unless they take this many times as long.
const LANES_MARGIN: f64 = 1.1;
/// A verdict stands until launches take this many times more or less than they did.
const DRIFT: f64 = 1.25;

/// The search for the better shape of one instance, which the instances that it leads to take over.
pub(super) struct ShapeSearch {
    /// How many launches go by before the next is timed.
    pause: u32,
    /// The events around the timed launches, and how many of the pairs this measurement has used.
    events: [EventPair; TIMED as usize],
    timed: usize,
    judge: Judge,
}

/// Decides from the times of launches. It knows nothing of CUDA.
struct Judge {
    lane_edges: u32,
    /// How much time the other shape must have been able to save before it is tried, and how much it has.
    price: Duration,
    could_have_saved: Duration,
    /// How many launches the next measurement stands for.
    launches: u32,
    stage: Stage,
}

#[derive(Clone, Copy)]
enum Stage {
    Undecided,
    /// The exec has just changed its shape, and took this long in the other.
    Trying(Duration),
    /// The exec has the shape that was faster, when it took this long.
    Decided(Duration),
}

impl ShapeSearch {
    /// `None` if both shapes of `plan` are the same, or it cannot be built again.
    pub(super) fn of(plan: &Plan) -> Result<Option<Box<Self>>> {
        let lane_edges = plan.lane_edges();
        if lane_edges == 0 {
            return Ok(None);
        }
        let pair = || event_pair(plan.device);
        Ok(Some(Box::new(Self {
            // The first launch also uploads the graph, and may be the only one.
            pause: 1,
            events: [pair()?, pair()?, pair()?],
            timed: 0,
            judge: Judge::new(plan.summary().nodes as u32, lane_edges as u32),
        })))
    }

    /// Whether the next launch is timed, or asks for the times of earlier ones.
    #[inline]
    pub(super) fn is_measuring(&self) -> bool {
        self.pause == 0
    }

    /// Runs `launch`, and times it if it is due for that.
    #[inline]
    pub(super) fn watch(
        &mut self,
        line: &Timeline,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let Some([start, end]) = self.events.get(self.timed).filter(|_| self.is_measuring()) else {
            self.pause = self.pause.saturating_sub(1);
            return launch();
        };
        record_on(line, start)?;
        launch()?;
        // The launch has happened, so a failure now costs only the sample.
        self.timed += usize::from(line.device().note(record_on(line, end)).is_ok());
        Ok(())
    }

    /// Ends the measurement if its launches have finished, and says whether the exec should leave `shape`.
    fn wants_change(&mut self, shape: Shape) -> bool {
        // Launches of one exec finish in their order.
        let [.., [_, last]] = &self.events;
        if self.timed < self.events.len() || !matches!(last.is_complete(), Ok(true)) {
            return false;
        }
        self.timed = 0;
        let times = self
            .events
            .each_ref()
            .map(|[start, end]| end.elapsed_since(start).ok());
        // Other work on the device can only make a launch slower.
        let Some(time) = times.into_iter().flatten().min() else {
            return false;
        };
        let changes;
        (changes, self.pause) = self.judge.after(shape, time);
        changes
    }
}

impl Judge {
    fn new(nodes: u32, lane_edges: u32) -> Self {
        Self {
            lane_edges,
            price: NODE_PRICE * nodes + PAIR_PRICE * lane_edges * lane_edges,
            could_have_saved: Duration::ZERO,
            launches: 0,
            stage: Stage::Undecided,
        }
    }

    /// Takes the `time` of a launch in `shape`. Returns whether to change the shape, and the next pause.
    fn after(&mut self, shape: Shape, time: Duration) -> (bool, u32) {
        match self.stage {
            Stage::Trying(other) => {
                let changes = match shape {
                    Shape::Lanes => time > other.mul_f64(LANES_MARGIN),
                    Shape::Open => other <= time.mul_f64(LANES_MARGIN),
                };
                self.stage = Stage::Decided(if changes { other } else { time });
                // Work whose length keeps changing is tried ever more rarely.
                self.price = self.price.saturating_mul(4);
                return (changes, LONGEST_PAUSE);
            }
            Stage::Decided(then) if time.max(then) <= time.min(then).mul_f64(DRIFT) => {
                return (false, LONGEST_PAUSE);
            }
            Stage::Decided(_) => (self.stage, self.launches) = (Stage::Undecided, LONGEST_PAUSE),
            Stage::Undecided => {}
        }
        let [least, most] = CHAIN_COST.map(|cost| cost * self.lane_edges);
        let could_save = match shape {
            Shape::Lanes => time.saturating_sub(least),
            Shape::Open => time.min(most),
        };
        self.could_have_saved += could_save * (self.launches + TIMED);
        let missing = self.price.saturating_sub(self.could_have_saved);
        if missing.is_zero() {
            (self.stage, self.could_have_saved) = (Stage::Trying(time), Duration::ZERO);
            return (true, 1);
        }
        let launches = missing.as_nanos().checked_div(could_save.as_nanos());
        self.launches =
            launches.map_or(LONGEST_PAUSE, |some| some.min(LONGEST_PAUSE.into()) as u32);
        (false, self.launches)
    }
}

impl ExecState {
    /// Gives the exec an instance of the other shape, if its timed launches have finished and call for that.
    /// The user has changed nothing, so this counts as no rebuild.
    #[cold]
    pub(super) fn change_shape_if_due(&mut self) {
        let (plan, old) = (self.description.plan(), &mut self.instance);
        let Some(mut search) = old.search.take_if(|search| search.wants_change(old.shape)) else {
            return;
        };
        let shape = match old.shape {
            Shape::Lanes => Shape::Open,
            Shape::Open => Shape::Lanes,
        };
        match Instance::build(plan, shape, self.description.disabled(), &self.options) {
            Ok(new) => {
                old.retire(plan, &self.uses);
                *old = new;
                old.search = Some(search);
            }
            // Later launches, with the memory awake, are judged afresh.
            Err(error) if error.kind() == ErrorKind::Asleep => {
                search.judge.stage = Stage::Undecided;
                old.search = Some(search);
            }
            // The exec works as it is, and the launch meets any error that matters to it.
            Err(error) => log::debug!("an exec keeps its shape: {error}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The launches at which a graph of 1,000 nodes and 500 lane edges changes its shape. `micros` gives the time of
    /// a launch by its number, in lanes and open.
    fn changes(launches: u32, micros: impl Fn(u32) -> [u64; 2]) -> Vec<u32> {
        let (mut judge, mut shape, mut changes) = (Judge::new(1000, 500), Shape::Lanes, Vec::new());
        let mut launch = 1 + TIMED;
        while launch < launches {
            let time = Duration::from_micros(micros(launch)[shape as usize]);
            let (is_change, pause) = judge.after(shape, time);
            if is_change {
                changes.push(launch);
                shape = [Shape::Open, Shape::Lanes][shape as usize];
            }
            launch += pause + TIMED;
        }
        changes
    }

    #[test]
    fn lanes_that_no_shape_could_beat_are_never_left() {
        assert!(changes(100_000, |_| [200, 1000]).is_empty());
    }

    #[test]
    fn slow_lanes_are_left_at_once_and_for_good() {
        assert_eq!(changes(100_000, |_| [8000, 650]), [4]);
    }

    #[test]
    fn the_less_there_is_to_gain_the_later_the_one_trial_comes() {
        assert_eq!(changes(100_000, |_| [8000, 7900]), [4, 8]);
        assert_eq!(changes(100_000, |_| [300, 1000]), [94, 98]);
    }

    #[test]
    fn kernels_that_become_slow_and_fast_again_are_noticed() {
        let micros = |launch| match launch {
            50_000..60_000 => [8000, 1500],
            _ => [200, 1000],
        };
        let changes = changes(100_000, micros);
        assert!(
            matches!(changes[..], [50_000..52_000, 60_000..62_000]),
            "{changes:?}"
        );
    }

    #[test]
    fn work_whose_length_keeps_changing_is_seldom_built_again() {
        let micros = |launch: u32| [1000 + u64::from(launch * 7 % 13) * 500; 2];
        assert!(changes(1_000_000, micros).len() <= 24);
    }
}
