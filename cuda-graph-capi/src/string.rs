//! Text that the library hands to the caller.

use std::ffi::{CString, c_char};
use std::ptr;

use crate::handle::put;
use crate::status::{Result, boundary, c_string, cgr_status};

/// The whole of a function that gives text. `out` is null after a failure.
///
/// # Safety
/// `out` is null or valid for writes.
pub(crate) unsafe fn give_string(
    out: *mut *mut c_char,
    make: impl FnOnce() -> Result<String>,
) -> cgr_status {
    // SAFETY: the caller's promise.
    boundary(|| unsafe {
        put(out, ptr::null_mut())?;
        put(out, c_string(&make()?).into_raw())
    })
}

/// Frees the UTF-8 text that a call gave through a `char **`. Null is fine.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_string_free(string: *mut c_char) {
    if !string.is_null() {
        // SAFETY: the contract: it came from `give_string`, and has its first length.
        drop(unsafe { CString::from_raw(string) });
    }
}
