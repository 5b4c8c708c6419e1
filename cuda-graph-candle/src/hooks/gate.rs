//! Keeps calls that wait for the whole device apart from guards.
//!
//! Such a call fails if any stream is being captured, and breaks that capture too. Safe candle code makes some: the
//! first `randn` after a seed, and dropping a `Device`. While one is waiting here, every wrapped call closes its
//! guard at its next operation, and opens no new one. So a wrapped call itself never waits at the gate.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::lock;

/// A wrapped closure may itself be waiting for the thread that is at the gate, so that thread gives up in the end.
const PATIENCE: Duration = Duration::from_secs(5);

type Job = Box<dyn FnOnce() + Send>;

struct State {
    permits: usize,
    /// Run by the thread that drops the last permit.
    jobs: Vec<Job>,
}

static STATE: Mutex<State> = Mutex::new(State {
    permits: 0,
    jobs: Vec::new(),
});
static NO_PERMITS: Condvar = Condvar::new();

/// How many calls are waiting or running. It rises only under the lock.
static WANTED: AtomicUsize = AtomicUsize::new(0);

/// Allows captures for as long as it lives.
pub(super) struct Permit(());

impl Permit {
    /// Gives `None` while the gate [is wanted](is_wanted).
    pub(super) fn take() -> Option<Self> {
        let mut state = lock(&STATE);
        (!is_wanted()).then(|| {
            state.permits += 1;
            Self(())
        })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut state = lock(&STATE);
        state.permits -= 1;
        if state.permits > 0 || !is_wanted() {
            return;
        }
        let jobs = std::mem::take(&mut state.jobs);
        drop(state);
        NO_PERMITS.notify_all();
        for job in jobs {
            job();
            WANTED.fetch_sub(1, Ordering::Release);
        }
    }
}

pub(super) fn is_wanted() -> bool {
    WANTED.load(Ordering::Acquire) > 0
}

/// Waits until no guard is open, and makes `call`. Gives `None` if a guard stays open for too long.
pub(super) fn without_guards<T>(call: impl FnOnce() -> T) -> Option<T> {
    let state = lock(&STATE);
    WANTED.fetch_add(1, Ordering::Relaxed);
    let waited = NO_PERMITS.wait_timeout_while(state, PATIENCE, |state| state.permits > 0);
    let is_clear = waited.unwrap_or_else(PoisonError::into_inner).0.permits == 0;
    let result = is_clear.then(call);
    WANTED.fetch_sub(1, Ordering::Release);
    if result.is_none() {
        log::error!(
            "a call that waits for the whole GPU has failed, because another thread has been idle inside \
             Traced::call for {PATIENCE:?}. Wait outside that closure, or use Traced::without_graphs"
        );
    }
    result
}

/// Runs `job` now if no guard is open, and otherwise when the last one closes.
pub(super) fn once_unguarded(job: impl FnOnce() + Send + 'static) {
    let mut state = lock(&STATE);
    WANTED.fetch_add(1, Ordering::Relaxed);
    if state.permits > 0 {
        state.jobs.push(Box::new(job));
        return;
    }
    drop(state);
    job();
    WANTED.fetch_sub(1, Ordering::Release);
}
