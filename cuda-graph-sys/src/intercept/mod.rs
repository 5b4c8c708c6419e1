//! Replaces the runtime's functions for the whole process. For test equipment only: unlike the
//! rest of the crate, it may change in any release.
//!
//! A call goes to the first of these that applies, and takes no lock and allocates nothing:
//!
//! 1. the [observer](set_observer), if it returns a code;
//! 2. the function in its [slot](slots);
//! 3. the hook of [`set_exclusive`];
//! 4. the real runtime.
//!
//! C code that is linked into the program is not affected.
//!
//! ```
//! use cuda_graph_sys::{cudaError_t, cudaGetDeviceCount, intercept};
//!
//! unsafe fn eight_devices(count: *mut i32) -> cudaError_t {
//!     // SAFETY: callers of `cudaGetDeviceCount` pass a pointer that is valid for writes.
//!     unsafe { count.write(8) };
//!     cudaError_t::cudaSuccess
//! }
//! intercept::slots::cudaGetDeviceCount.set(eight_devices);
//!
//! let mut count = 0;
//! // SAFETY: `count` is valid for writes.
//! unsafe { cudaGetDeviceCount(&mut count) };
//! assert_eq!(count, 8);
//! ```

pub(crate) mod functions;
mod slot;
pub mod slots;

#[doc(inline)]
pub use crate::compat::renamed::slots as compat_slots;
use crate::cudaError_t;
pub use slot::Slot;

/// Sees the name of a function that is about to run, and may answer in its place.
pub type Observer = fn(name: &'static str) -> Option<cudaError_t>;

static OBSERVER: Slot<Observer> = Slot::empty();
static ON_UNMODELLED: Slot<fn(&'static str)> = Slot::empty();

/// Cuts the process off from the real runtime, for good.
///
/// From now on a function whose slot is empty calls `on_unmodelled` with its name, and then returns
/// `cudaErrorNotSupported`.
pub fn set_exclusive(on_unmodelled: fn(&'static str)) {
    ON_UNMODELLED.set(on_unmodelled);
}

/// Installs or removes a function that is called before each one that returns `cudaError_t`.
///
/// If it returns a code, the call returns that code without running. It is given the CUDA 13 name,
/// without the `_v2` or `_v3` that some functions have in CUDA 12.
pub fn set_observer(observer: Option<Observer>) {
    match observer {
        Some(observer) => OBSERVER.set(observer),
        None => OBSERVER.clear(),
    }
}

pub(crate) fn is_exclusive() -> bool {
    ON_UNMODELLED.get().is_some()
}
