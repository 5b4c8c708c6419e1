//! One lock over the links between graphs.
//!
//! The driver links each exec, clone and embedded child with the graph that it was made from, and
//! does not lock those links: destroying one of them while another thread copies its original
//! crashes driver 580. Nothing but the one CUDA call may run under this lock.

use std::sync::{PoisonError, RwLock};

static LINKS: RwLock<()> = RwLock::new(());

/// For a call that only adds a link to a graph that the caller has locked.
pub(crate) fn copying<T>(call: impl FnOnce() -> T) -> T {
    let _shared = LINKS.read().unwrap_or_else(PoisonError::into_inner);
    call()
}

/// For a call that may remove links, from graphs that the caller knows nothing of.
pub(crate) fn unlinking<T>(call: impl FnOnce() -> T) -> T {
    let _alone = LINKS.write().unwrap_or_else(PoisonError::into_inner);
    call()
}
