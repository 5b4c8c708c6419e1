//! Checked calls, owned handles, and the per-thread state that CUDA calls depend on.

mod call;
mod callback;
mod driver;
mod guard;
mod links;
mod process;
mod raw_handles;
mod raw_stream;

pub(crate) use call::{check, cuda, list, out, pending_error, retry_once};
pub(crate) use callback::{catch, in_callback, run_callback};
pub(crate) use driver::{check_driver, driver, driver_table};
pub(crate) use guard::{CurrentDevice, Relaxed, ThreadFlag};
pub(crate) use links::{copying, unlinking};
pub(crate) use process::{check_mode, forked, lock, may_call, next_id, watch_forks};
pub(crate) use raw_handles::{Owned, RawHandle, release_orphans};
pub(crate) use raw_stream::{new_stream, order_streams};
