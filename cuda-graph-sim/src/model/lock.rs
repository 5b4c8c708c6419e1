//! The lock around the whole model, and the calls that wait.

use std::ops::{Deref, DerefMut};
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use super::Sim;
use super::error::{Code, Result};
use super::schedule::Point;
use crate::{Config, Violation, ViolationKind};

/// How long the end of a test waits for host functions.
const SETTLING_TIME: Duration = Duration::from_secs(30);

static SIM: OnceLock<Mutex<Sim>> = OnceLock::new();
static CHANGED: Condvar = Condvar::new();

/// Holds the lock, except while it waits.
pub struct Lock(Option<MutexGuard<'static, Sim>>);

impl Lock {
    pub fn create(config: Config, seed: u64) {
        SIM.get_or_init(|| Mutex::new(Sim::new(config, seed)));
    }

    pub fn take() -> Self {
        Self(Some(
            SIM.wait().lock().unwrap_or_else(PoisonError::into_inner),
        ))
    }

    pub fn unlocked(&mut self, action: impl FnOnce()) {
        *self = Self(None);
        action();
        *self = Self::take();
    }

    fn wake_others(&self) {
        if self.0.as_ref().is_some_and(|sim| sim.waiters > 0) {
            CHANGED.notify_all();
        }
    }

    fn pause(&mut self) {
        self.waiters += 1;
        self.0 = self.0.take().map(|guard| {
            CHANGED
                .wait_timeout(guard, Duration::from_secs(1))
                .unwrap_or_else(PoisonError::into_inner)
                .0
        });
        self.waiters -= 1;
    }

    /// Runs what `points` need and no more. Fails as soon as `device` is lost.
    pub fn wait(&mut self, points: &[Point], device: usize) -> Result {
        for point in points {
            self.schedule.demand(point);
        }
        self.drive();
        self.wake_others();
        for point in points {
            while point.passed().is_none() {
                self.check_device(device)?;
                self.pause();
            }
            self.schedule.chains.host_step(point.passed());
        }
        self.release_spare_memory();
        self.check_device(device)
    }

    pub fn wait_for_device(&mut self, device: usize) -> Result {
        let tails = self.tails(Some(device));
        self.wait(&tails, device)
    }

    /// Denies a few times that `point` has passed, unless the host knows, and then lets it.
    pub fn query(&mut self, point: &Point, device: usize) -> Result {
        let known = point
            .passed()
            .is_some_and(|moment| self.schedule.chains.host.follows(moment.stamp));
        if !known && (self.holding_back || point.deny()) {
            return Err(Code::cudaErrorNotReady.into());
        }
        self.schedule.demand(point);
        self.drive();
        self.check_device(device)?;
        self.schedule
            .chains
            .host_step(Some(point.passed().ok_or(Code::cudaErrorNotReady)?));
        Ok(())
    }

    /// Runs everything, so that what is wrong with it comes out. The host learns nothing from that.
    pub fn settle(&mut self) {
        for tail in &self.tails(None) {
            self.schedule.demand(tail);
        }
        self.drive();
        self.wake_others();
        let deadline = Instant::now() + SETTLING_TIME;
        while !self.host.is_idle() {
            if Instant::now() > deadline {
                return self.violations.push(Violation::new(
                    ViolationKind::Stuck,
                    "a host function does not return",
                ));
            }
            self.pause();
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        self.wake_others();
    }
}

impl Deref for Lock {
    type Target = Sim;

    fn deref(&self) -> &Sim {
        self.0.as_ref().expect("the lock is held")
    }
}

impl DerefMut for Lock {
    fn deref_mut(&mut self) -> &mut Sim {
        self.0.as_mut().expect("the lock is held")
    }
}
