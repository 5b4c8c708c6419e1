//! The caller's objects, which the library keeps alive.

use std::ffi::c_void;

/// Releases something of the caller's. It may be null.
///
/// It is called exactly once, even if the call that it was given to fails, on any thread that is
/// inside the library at the time. It may call CUDA and destroy handles, but must issue no work.
/// To be sure that it has run, synchronize the streams and call `cgr_collect`.
pub type cgr_destructor = Option<unsafe extern "C" fn(user: *mut c_void)>;

pub(crate) struct Owner(cgr_destructor, *mut c_void);

// SAFETY: `new` requires it.
unsafe impl Send for Owner {}

impl Owner {
    /// # Safety
    /// `destructor` can be called once with `user`, on any thread.
    pub(crate) unsafe fn new(destructor: cgr_destructor, user: *mut c_void) -> Self {
        Self(destructor, user)
    }

    pub(crate) fn user(&self) -> *mut c_void {
        self.1
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if let Some(destructor) = self.0 {
            // SAFETY: the promise made to `new`.
            unsafe { destructor(self.1) }
        }
    }
}
