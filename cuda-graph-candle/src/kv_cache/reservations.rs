//! Lets a wrapper see which caches a call is for.
//!
//! A frozen function does not run, so a cache cannot tell it that the window has grown, nor learn that a call has
//! failed. So the wrapper looks for the positions that a cache last gave out among its inputs.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, Weak};

use candle_core::{Tensor, TensorId};

use super::Shared;
use crate::lock;

/// Each cache, by the last positions that it gave out.
static LAST_POSITIONS: LazyLock<Mutex<HashMap<TensorId, Weak<Shared>>>> =
    LazyLock::new(Mutex::default);

thread_local! {
    /// The windows of the call that this thread is running, whose function has only a copy of the positions.
    static WINDOWS: RefCell<Option<Vec<(u64, usize)>>> = const { RefCell::new(None) };
}

impl Shared {
    /// Makes `positions` the last that this cache has given out.
    pub(super) fn publish(self: &Arc<Self>, positions: &Tensor) {
        let mut all = lock(&LAST_POSITIONS);
        if let Some(old) = lock(&self.last_positions).replace(positions.id()) {
            all.remove(&old);
        }
        all.insert(positions.id(), Arc::downgrade(self));
    }

    /// Gives `None` for positions from elsewhere, which may be any.
    pub(super) fn window_for(&self, positions: &Tensor) -> Option<usize> {
        WINDOWS.with_borrow(|windows| match windows {
            // A graph must not depend on a window that is no part of its key.
            Some(windows) => windows.iter().find(|one| one.0 == self.id).map(|one| one.1),
            None => {
                let is_last = *lock(&self.last_positions) == Some(positions.id());
                is_last.then(|| lock(&self.rows).window())
            }
        })
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let last = lock(&self.last_positions).take();
        if let Some(last) = last {
            lock(&LAST_POSITIONS).remove(&last);
        }
    }
}

/// The caches whose last positions are among a call's inputs.
pub(crate) struct Reservations(Vec<Arc<Shared>>);

impl Reservations {
    pub(crate) fn among(inputs: &[&Tensor]) -> Self {
        let all = lock(&LAST_POSITIONS);
        Self(
            inputs
                .iter()
                .filter_map(|input| all.get(&input.id())?.upgrade())
                .collect(),
        )
    }

    pub(crate) fn set_failed(&self, has_failed: bool) {
        for cache in &self.0 {
            lock(&cache.rows).has_failed = has_failed;
        }
    }

    /// The number and the window of each cache.
    #[cfg(feature = "cuda")]
    pub(crate) fn windows(&self) -> Vec<(u64, usize)> {
        self.0
            .iter()
            .map(|cache| (cache.id, lock(&cache.rows).window()))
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
