//! The one executor. All work is a task in one DAG, and runs only once something demands it.

use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, OnceLock};

use super::clock::{Chains, Moment};
use super::handle::Handle;
use super::plan::Plan;
use super::random::Random;
use super::work::Work;

/// The logical time that a call, or a piece of work, takes.
pub const TICK_NS: u64 = 2000;

/// The end of a task.
#[derive(Clone)]
pub struct Point(Arc<PointState>);

struct PointState {
    /// Where the task is, until it has passed.
    slot: usize,
    passed: OnceLock<Moment>,
    /// How many more queries are told that it has not.
    denials: AtomicU8,
}

impl Point {
    pub fn passed_at(moment: Moment) -> Self {
        Self(Arc::new(PointState {
            slot: usize::MAX,
            passed: moment.into(),
            denials: 0.into(),
        }))
    }

    pub fn passed(&self) -> Option<&Moment> {
        self.0.passed.get()
    }

    /// Uses up one denial, if any is left.
    pub fn deny(&self) -> bool {
        self.0
            .denials
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| {
                left.checked_sub(1)
            })
            .is_ok()
    }
}

/// Where a task was issued.
#[derive(Clone)]
pub struct Origin {
    pub device: usize,
    pub stream: Handle,
    /// The launch that it is part of.
    pub plan: Option<Arc<Plan>>,
    /// The priority that kernels get in place of their own.
    pub priority: Option<i32>,
    /// What the host had waited for by then.
    pub host: Moment,
}

pub struct Task {
    pub work: Work,
    pub origin: Origin,
    /// How often a loop has come round.
    pub turns: u32,
    point: Point,
    after: Vec<Point>,
    waiting_for: usize,
    dependents: Vec<usize>,
    demanded: bool,
}

pub struct Schedule {
    slots: Vec<Option<Task>>,
    vacant: Vec<usize>,
    /// Demanded, and waiting for nothing.
    ready: Vec<usize>,
    pub chains: Chains,
    pub random: Random,
}

impl Schedule {
    pub fn new(seed: u64) -> Self {
        Self {
            slots: Vec::new(),
            vacant: Vec::new(),
            ready: Vec::new(),
            chains: Chains::new(),
            random: Random(seed),
        }
    }

    pub fn add(&mut self, work: Work, origin: Origin, after: Vec<Point>) -> Point {
        let slot = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        let denials = (1 + self.random.below(3) as u8).into();
        let point = Point(Arc::new(PointState {
            slot,
            passed: OnceLock::new(),
            denials,
        }));
        let waiting_for = self.subscribe(slot, &after);
        let dependents = Vec::new();
        let task = Task {
            work,
            origin,
            turns: 0,
            point: point.clone(),
            after,
            waiting_for,
            dependents,
            demanded: false,
        };
        self.slots[slot] = Some(task);
        point
    }

    fn subscribe(&mut self, slot: usize, after: &[Point]) -> usize {
        let unfinished = after.iter().filter(|point| point.passed().is_none());
        unfinished
            .map(|point| self.task(point.0.slot).dependents.push(slot))
            .count()
    }

    pub fn task(&mut self, slot: usize) -> &mut Task {
        self.slots[slot]
            .as_mut()
            .expect("a task keeps its slot until it has passed")
    }

    pub fn pending(&self) -> usize {
        self.slots.len() - self.vacant.len()
    }

    /// Lets `point`, and all that it waits for, run.
    pub fn demand(&mut self, point: &Point) {
        let mut stack = Vec::from_iter(point.passed().is_none().then_some(point.0.slot));
        while let Some(slot) = stack.pop() {
            let task = self.task(slot);
            if !std::mem::replace(&mut task.demanded, true) {
                stack.extend(
                    task.after
                        .iter()
                        .filter(|point| point.passed().is_none())
                        .map(|point| point.0.slot),
                );
                if task.waiting_for == 0 {
                    self.ready.push(slot);
                }
            }
        }
    }

    /// Picks any task that may run, and gives it its place in the order of events.
    pub fn start_next(&mut self) -> Option<(usize, Moment)> {
        let index = (!self.ready.is_empty()).then(|| self.random.below(self.ready.len()))?;
        let slot = self.ready.swap_remove(index);
        let task = self.slots[slot].as_ref()?;
        let earlier: Vec<_> = task
            .after
            .iter()
            .filter_map(Point::passed)
            .chain([&task.origin.host])
            .collect();
        let mut moment = self.chains.step(&earlier);
        moment.time += TICK_NS;
        Some((slot, moment))
    }

    /// Makes a started task start again, as `work`, once `after` has passed.
    pub fn postpone(&mut self, slot: usize, work: Work, after: Point) {
        let after = vec![after];
        let waiting_for = self.subscribe(slot, &after);
        let task = self.task(slot);
        (task.work, task.after, task.waiting_for, task.demanded) =
            (work, after, waiting_for, false);
        task.turns += 1;
        let point = task.point.clone();
        self.demand(&point);
    }

    pub fn finish(&mut self, slot: usize, moment: Moment) {
        let task = self.slots[slot].take().expect("a task finishes once");
        self.vacant.push(slot);
        task.point.0.passed.get_or_init(|| moment);
        for slot in task.dependents {
            let dependent = self.task(slot);
            dependent.waiting_for -= 1;
            if dependent.waiting_for == 0 && dependent.demanded {
                self.ready.push(slot);
            }
        }
    }
}
