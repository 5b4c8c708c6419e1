//! Lets a wrapper see which caches a call is for.
//!
//! A frozen function does not run, so a cache cannot tell it that the window has grown, nor learn that a call has
//! failed. So the wrapper looks for the positions that a cache has given out among its inputs.

use std::cell::RefCell;
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, LazyLock, Mutex, Weak};

use candle_core::{Result, Tensor, TensorId};

use super::Shared;
use crate::lock;

/// How many of its latest reservations a cache recognises. Callers make a few before they use the first.
const MOST_PUBLISHED: usize = 64;

/// Each cache, by the positions that it has given out lately.
static PUBLISHED: LazyLock<Mutex<HashMap<TensorId, Weak<Shared>>>> = LazyLock::new(Mutex::default);

thread_local! {
    /// The windows of the call that this thread is running, whose function has only a copy of the positions.
    static WINDOWS: RefCell<Option<Vec<(u64, usize)>>> = const { RefCell::new(None) };
}

impl Shared {
    /// Makes `positions` the last that this cache has given out.
    pub(super) fn publish(self: &Arc<Self>, positions: &Tensor) {
        let (mut all, mut own) = (lock(&PUBLISHED), lock(&self.published));
        if own.len() == MOST_PUBLISHED {
            all.remove(&own.remove(0));
        }
        own.push(positions.id());
        all.insert(positions.id(), Arc::downgrade(self));
    }

    /// Takes all positions so far to be from elsewhere, since the window may no longer cover them.
    pub(super) fn forget_positions(&self) {
        let mut all = lock(&PUBLISHED);
        for id in lock(&self.published).drain(..) {
            all.remove(&id);
        }
    }

    /// The window that covers `positions`. Gives `None` for positions from elsewhere, which may be any.
    pub(super) fn window_for(&self, positions: &Tensor) -> Option<usize> {
        WINDOWS.with_borrow(|windows| match windows {
            // A graph must not depend on a window that is no part of its key.
            Some(windows) => windows
                .iter()
                .find_map(|&(id, window)| (id == self.id).then_some(window)),
            None => {
                let is_own = lock(&self.published).contains(&positions.id());
                is_own.then(|| lock(&self.rows).window())
            }
        })
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.forget_positions();
    }
}

/// The positions among a call's inputs, with their caches.
pub(crate) struct Reservations(Vec<(Arc<Shared>, TensorId)>);

impl Reservations {
    pub(crate) fn among(inputs: &[&Tensor]) -> Self {
        let all = lock(&PUBLISHED);
        let find = |input: &&Tensor| Some((all.get(&input.id())?.upgrade()?, input.id()));
        Self(inputs.iter().filter_map(find).collect())
    }

    /// Makes the call, and tells each cache that has reserved nothing since whether it has failed or panicked.
    pub(crate) fn watch<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let outcome = catch_unwind(AssertUnwindSafe(call));
        for (cache, positions) in &self.0 {
            let mut rows = lock(&cache.rows);
            if lock(&cache.published).last() == Some(positions) {
                rows.has_failed = !matches!(outcome, Ok(Ok(_)));
            }
        }
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// The id and the window of each cache.
    #[cfg(feature = "cuda")]
    pub(crate) fn windows(&self) -> Vec<(u64, usize)> {
        self.0
            .iter()
            .map(|(cache, _)| (cache.id, lock(&cache.rows).window()))
            .collect()
    }
}

/// Runs `work` with these windows, and with the whole capacity for any other cache.
#[cfg(feature = "cuda")]
pub(crate) fn with_windows<T>(windows: &[(u64, usize)], work: impl FnOnce() -> T) -> T {
    struct Restore(Option<Vec<(u64, usize)>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            WINDOWS.set(self.0.take());
        }
    }
    let _restore = Restore(WINDOWS.replace(Some(windows.to_vec())));
    work()
}
