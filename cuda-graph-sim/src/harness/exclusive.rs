//! Gives a test the process's CUDA state to itself, and judges what it did.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Mutex, PoisonError};

use super::backend::{is_simulated, reseed, seed, seed_from_environment};
use super::child;
use crate::Violation;
use crate::model::Lock;
use crate::watch::TURN_IS_OVER;

static TURN: Mutex<()> = Mutex::new(());

thread_local! {
    static HAS_TURN: Cell<bool> = const { Cell::new(false) };
}

/// Runs a test's `body` while no other thread is in such a call, so that the test has the process's
/// CUDA state to itself. On the simulator, it then runs all work that is still pending.
///
/// Calls may nest on one thread. Threads that `body` starts must not call this. What the calling
/// thread does afterwards, as its thread-local destructors run, is not counted, logged or failed by
/// another thread's test.
///
/// # Panics
/// On the simulator, if there was any [`Violation`], or if a device was lost outside a
/// [`Child`](crate::Child).
#[track_caller]
pub fn exclusive<R>(body: impl FnOnce() -> R) -> R {
    let simulated = is_simulated();
    if HAS_TURN.get() {
        return body();
    }
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    reseed(seed_from_environment());
    let faults_before = simulated.then(lost_devices);
    HAS_TURN.set(true);
    TURN_IS_OVER.set(false);
    let result = panic::catch_unwind(AssertUnwindSafe(body));
    HAS_TURN.set(false);
    TURN_IS_OVER.set(true);

    let mut complaints: Vec<_> = take_violations().iter().map(Violation::to_string).collect();
    if !child::is_child() && faults_before.is_some_and(|before| lost_devices() > before) {
        complaints.push("a device is lost to every later test: fault only in a `Child`".into());
    }
    let report = format!(
        "on the simulator, with seed {}:\n  {}",
        seed(),
        complaints.join("\n  ")
    );
    match result {
        Ok(value) if complaints.is_empty() => value,
        Ok(_) => panic!("{report}"),
        Err(payload) => {
            if simulated {
                eprintln!("{}", report.trim_end_matches([':', '\n', ' ']));
                abandon_captures();
            }
            panic::resume_unwind(payload)
        }
    }
}

/// Runs all pending work, and returns and clears the violations so far. Use it in a test that
/// causes a violation on purpose. On a GPU the list is always empty.
pub fn take_violations() -> Vec<Violation> {
    if !is_simulated() {
        return Vec::new();
    }
    let mut sim = Lock::take();
    sim.settle();
    std::mem::take(&mut sim.violations)
}

fn lost_devices() -> usize {
    Lock::take()
        .devices
        .iter()
        .filter(|device| device.fault.is_some())
        .count()
}

/// A capture that a failed test left open would fail the next ones too.
fn abandon_captures() {
    let mut sim = Lock::take();
    let open: Vec<_> = sim.captures.iter().map(|(capture, _)| capture).collect();
    for capture in open {
        sim.abandon_capture(capture);
    }
}
