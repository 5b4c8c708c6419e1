//! Checked calls, owned handles, and the per-thread state that CUDA calls depend on.

mod call;
mod callback;
mod guard;
mod handle;
mod links;
mod process;

pub(crate) use call::{check, cuda, list, out, pending_error, retry_release};
pub(crate) use callback::{catch, in_callback, run_callback};
pub(crate) use guard::{CurrentDevice, Flag, Relaxed};
pub(crate) use handle::{Handle, Owned, release_orphans};
pub(crate) use links::{copying, unlinking};
pub(crate) use process::{forked, lock, may_call, next_id, watch_forks};
