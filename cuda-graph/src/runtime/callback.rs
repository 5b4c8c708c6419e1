//! Running Rust code on CUDA's threads.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::ThreadFlag;

thread_local! {
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// Whether CUDA called us. CUDA calls are forbidden there, and so is waiting for a thread that
/// may be inside one.
#[inline]
pub(crate) fn in_callback() -> bool {
    IN_CALLBACK.get()
}

/// Runs the body of a C callback, and returns the message if it panics.
pub(crate) fn run_callback(body: impl FnOnce()) -> Result<(), String> {
    let _inside = ThreadFlag::raise(&IN_CALLBACK);
    catch(body)
}

/// Runs user code whose panic must go no further.
pub(crate) fn catch(body: impl FnOnce()) -> Result<(), String> {
    catch_unwind(AssertUnwindSafe(body)).map_err(|payload| {
        let message = match (
            payload.downcast_ref::<&str>(),
            payload.downcast_ref::<String>(),
        ) {
            (Some(text), _) => (*text).to_owned(),
            (_, Some(text)) => text.clone(),
            _ => "a value that is not text".to_owned(),
        };
        // The payload's destructor is user code too.
        if let Err(second) = catch_unwind(AssertUnwindSafe(|| drop(payload))) {
            std::mem::forget(second);
        }
        message
    })
}
