//! Counts, logs and fails CUDA calls, on either back end and on every thread.
//!
//! Those are the runtime's calls, and on the simulator also the driver's for virtual memory.

use cuda_graph_sys::intercept;

use super::exclusive::exclusive;
use crate::watch::{Fault, Watch, observe, watches};

fn watch<R>(watch: Watch, body: impl FnOnce() -> R) -> (R, Watch) {
    exclusive(|| {
        watches().push(watch);
        intercept::set_observer(Some(observe));
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
        let watch = watches().pop().unwrap_or_default();
        if watches().is_empty() {
            intercept::set_observer(None);
        }
        (
            result.unwrap_or_else(|payload| std::panic::resume_unwind(payload)),
            watch,
        )
    })
}

/// Runs `body`, and returns its value and the number of CUDA calls made meanwhile on any thread.
/// Counting a call allocates nothing.
pub fn count_calls<R>(body: impl FnOnce() -> R) -> (R, usize) {
    let (value, watch) = watch(Watch::default(), body);
    (value, watch.count)
}

/// Runs `body`, and returns its value and the CUDA calls made meanwhile on any thread, under their
/// CUDA 13 names.
pub fn log_calls<R>(body: impl FnOnce() -> R) -> (R, Vec<&'static str>) {
    let (value, watch) = watch(
        Watch {
            log: Some(Vec::new()),
            ..Watch::default()
        },
        body,
    );
    (value, watch.log.unwrap_or_default())
}

impl Fault {
    /// Runs `body` with the fault in effect. Returns the value of `body`, and the name of the call
    /// that was made to fail, if any was.
    #[must_use = "check that the fault struck"]
    pub fn during<R>(self, body: impl FnOnce() -> R) -> (R, Option<&'static str>) {
        let (value, watch) = watch(
            Watch {
                fault: Some(self),
                ..Watch::default()
            },
            body,
        );
        (value, watch.struck)
    }
}
