//! Keeps calls that wait for the whole device apart from guards.
//!
//! Such a call fails if any stream is being captured, and breaks that capture too. Safe candle code makes some: the
//! first `randn` after a seed, and dropping a `Device`. While one is waiting here, every wrapped call closes its
//! guard at its next operation, and opens no new one. So a wrapped call itself never waits at the gate.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use super::stream::Context;
use crate::lock;

/// A wrapped closure may itself be waiting for the thread that is at the gate, so that thread gives up in the end.
const PATIENCE: Duration = Duration::from_secs(5);

/// The gate of one context.
#[derive(Default)]
pub(super) struct Gate {
    state: Mutex<State>,
    no_permits: Condvar,
    /// How many calls are waiting or running. It rises only under the lock.
    wanted: AtomicUsize,
}

#[derive(Default)]
struct State {
    permits: usize,
    /// Run by the thread that drops the last permit.
    jobs: Vec<Box<dyn FnOnce() + Send>>,
}

/// Allows captures for as long as it lives.
pub(super) struct Permit(&'static Gate);

impl Gate {
    pub(super) fn of(context: Context) -> &'static Self {
        static GATES: Mutex<BTreeMap<Context, &'static Gate>> = Mutex::new(BTreeMap::new());
        let new = || &*Box::leak(Box::default());
        lock(&GATES).entry(context).or_insert_with(new)
    }

    pub(super) fn is_wanted(&self) -> bool {
        self.wanted.load(Ordering::Acquire) > 0
    }

    /// Gives `None` while the gate [is wanted](Self::is_wanted).
    pub(super) fn permit(&'static self) -> Option<Permit> {
        let mut state = lock(&self.state);
        (!self.is_wanted()).then(|| {
            state.permits += 1;
            Permit(self)
        })
    }

    /// Runs `job` now if no guard is open, and otherwise when the last one closes.
    pub(super) fn once_unguarded(&self, job: impl FnOnce() + Send + 'static) {
        let mut state = lock(&self.state);
        self.wanted.fetch_add(1, Ordering::Relaxed);
        if state.permits > 0 {
            state.jobs.push(Box::new(job));
            return;
        }
        drop(state);
        job();
        self.wanted.fetch_sub(1, Ordering::Release);
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let Self(gate) = self;
        let mut state = lock(&gate.state);
        state.permits -= 1;
        if state.permits > 0 || !gate.is_wanted() {
            return;
        }
        let jobs = std::mem::take(&mut state.jobs);
        drop(state);
        gate.no_permits.notify_all();
        for job in jobs {
            job();
            gate.wanted.fetch_sub(1, Ordering::Release);
        }
    }
}

/// Waits until no guard is open in the current context, and makes `call`. Gives `None` if one stays open for too long.
pub(super) fn without_guards<T>(call: impl FnOnce() -> T) -> Option<T> {
    let gate = Gate::of(Context::current());
    let state = lock(&gate.state);
    gate.wanted.fetch_add(1, Ordering::Relaxed);
    let waited = (gate.no_permits).wait_timeout_while(state, PATIENCE, |state| state.permits > 0);
    let is_clear = waited.unwrap_or_else(PoisonError::into_inner).0.permits == 0;
    let result = is_clear.then(call);
    gate.wanted.fetch_sub(1, Ordering::Release);
    if result.is_none() {
        log::error!(
            "a call that waits for the whole GPU has failed, because another thread has been idle inside \
             Traced::call for {PATIENCE:?}. Wait outside that closure, or use Traced::without_graphs"
        );
    }
    result
}
