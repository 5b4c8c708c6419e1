//! Calling CUDA: checked calls, owned handles, and the state of the thread that those calls depend on.
//!
//! Runtime calls go through `cuda!`, and driver calls through `driver!`. Both turn a status into a
//! `Result`. Nothing links the driver: its functions are looked up once, through the runtime.
//!
//! # Invariants
//!
//! - A failed call leaves no error behind for other code's `cudaGetLastError` to find.
//! - A guard that changes the thread's context or capture mode puts the old one back.
//! - No CUDA call is made inside a CUDA callback, or in the child of a `fork`; `may_call` refuses both.
//! - An [`Owned`] handle is destroyed once.

mod call;
mod callback;
mod context;
mod driver;
mod driver_log;
mod guard;
mod links;
mod process;
mod raw_handles;
mod raw_stream;

pub(crate) use call::{
    cuda, first_or_null, list, out, pending_error, retry_once, status_to_result,
};
pub(crate) use callback::{catch, in_callback, run_callback};
pub(crate) use context::{CurrentContext, PrimaryContext, SelectedContext};
pub(crate) use driver::{driver, driver_status_to_result, driver_table};
pub(crate) use driver_log::DriverLog;
pub(crate) use guard::{Relaxed, ThreadFlag};
pub(crate) use links::{copying, unlinking};
pub(crate) use process::{
    check_mode, forked, lock, lock_unless_forked, may_call, next_id, watch_forks,
};
pub(crate) use raw_handles::{Owned, RawHandle, release_orphans};
pub(crate) use raw_stream::{fork_to, new_stream, order_streams};
