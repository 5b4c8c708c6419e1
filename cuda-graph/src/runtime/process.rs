//! State of the whole process.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use super::in_callback;
use crate::error::{Result, bail};

static FORKED: AtomicBool = AtomicBool::new(false);

/// Whether this is a child forked after CUDA started. Check it before any lock, since the thread
/// that held the lock is gone.
#[inline]
pub(crate) fn forked() -> bool {
    FORKED.load(Relaxed)
}

pub(crate) fn watch_forks() {
    #[cfg(unix)]
    {
        extern "C" fn in_child() {
            FORKED.store(true, Relaxed);
        }
        static ONCE: std::sync::Once = std::sync::Once::new();
        // SAFETY: the handler only stores to an atomic, which is safe after a fork.
        ONCE.call_once(|| unsafe {
            libc::pthread_atfork(None, None, Some(in_child));
        });
    }
}

/// Refuses where CUDA cannot be called.
#[inline]
pub(crate) fn may_call() -> Result<()> {
    if forked() {
        bail!(
            WrongContext,
            "CUDA cannot be used in a forked child; fork before the first call, or exec"
        );
    }
    if in_callback() {
        bail!(
            WrongContext,
            "CUDA cannot be used inside a host function; send the work to another thread"
        );
    }
    Ok(())
}

/// Whether `CUDA_GRAPH_CHECK=1` asks for likely faults to be errors.
pub(crate) fn check_mode() -> bool {
    static ON: LazyLock<bool> =
        LazyLock::new(|| std::env::var_os("CUDA_GRAPH_CHECK").is_some_and(|value| value == "1"));
    *ON
}

/// A number that is never 0 and never given out twice.
pub(crate) fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

/// Locks without minding poison: `Drop` must work while a panic unwinds.
#[inline]
pub(crate) fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// [Locks](lock), except in a forked child, where the thread that held the lock may be gone.
#[inline]
pub(crate) fn lock_unless_forked<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    (!forked()).then(|| lock(mutex))
}
