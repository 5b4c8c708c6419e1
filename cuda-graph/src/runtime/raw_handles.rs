//! Raw CUDA handles, with and without ownership.

use std::mem::{self, ManuallyDrop};
use std::sync::Mutex;

use cuda_graph_sys as sys;

use super::{PrimaryContext, Relaxed, cuda, forked, in_callback, lock, retry_once, unlinking};
use crate::error::{ErrorKind, Result};

/// A raw handle that may cross threads. It owns nothing.
#[repr(transparent)]
pub(crate) struct RawHandle<T>(pub(crate) *mut T);

// SAFETY: CUDA handles are not tied to a thread, and using one takes an `unsafe` call.
unsafe impl<T> Send for RawHandle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for RawHandle<T> {}

impl<T> Clone for RawHandle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for RawHandle<T> {}

impl<T> PartialEq for RawHandle<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

/// An opaque CUDA type and the call that destroys it.
pub(crate) trait CudaObject: 'static {
    /// # Safety
    /// `raw` is live, and is not used again.
    unsafe fn destroy(raw: *mut Self) -> Result<()>;
}

macro_rules! objects {
    ($($object:ident => $destroy:ident $(while $lock:ident)?,)*) => {$(
        impl CudaObject for sys::$object {
            unsafe fn destroy(raw: *mut Self) -> Result<()> {
                // SAFETY: the caller's promise.
                let destroy = || unsafe { cuda!($destroy(raw)) };
                $(let destroy = || $lock(destroy);)?
                destroy()
            }
        }
    )*};
}

objects! {
    CUstream_st => cudaStreamDestroy,
    CUevent_st => cudaEventDestroy,
    CUgraph_st => cudaGraphDestroy while unlinking,
    CUgraphExec_st => cudaGraphExecDestroy while unlinking,
    CUmemPoolHandle_st => cudaMemPoolDestroy,
    CUlib_st => cudaLibraryUnload,
}

/// A handle that is destroyed on drop, wherever that happens. It is made while its context is selected.
pub(crate) struct Owned<T: CudaObject>(RawHandle<T>, Option<&'static PrimaryContext>);

/// Handles dropped inside a callback, where CUDA cannot be called.
static ORPHANS: Mutex<Vec<Box<dyn Send>>> = Mutex::new(Vec::new());

impl<T: CudaObject> Owned<T> {
    /// # Safety
    /// `raw` is live, and nothing else destroys it.
    pub(crate) unsafe fn adopt(raw: *mut T) -> Self {
        Self(RawHandle(raw), PrimaryContext::selected())
    }

    /// # Safety
    /// When it succeeds, `create` stores a new handle that nothing else destroys.
    pub(crate) unsafe fn create(create: impl FnOnce(&mut *mut T) -> Result<()>) -> Result<Self> {
        super::out(create).map(|raw| Self(RawHandle(raw), PrimaryContext::selected()))
    }

    pub(crate) fn raw(&self) -> *mut T {
        self.0.0
    }

    pub(crate) fn into_raw(self) -> *mut T {
        ManuallyDrop::new(self).raw()
    }
}

impl<T: CudaObject> Drop for Owned<T> {
    fn drop(&mut self) {
        if forked() {
            return;
        }
        if in_callback() {
            return lock(&ORPHANS).push(Box::new(Self(self.0, self.1)));
        }
        // A handle goes with its context, if that has ended.
        let destroyed = self
            .1
            .map(PrimaryContext::select)
            .transpose()
            .and_then(|_selected| {
                // Without the guard, leaking is better than ruining a capture.
                let _relaxed = Relaxed::insist()?;
                // SAFETY: we own the handle, and this is its last use.
                retry_once(|| unsafe { T::destroy(self.raw()) })
            });
        if let Err(error) = destroyed
            && !matches!(error.kind(), ErrorKind::DeviceLost | ErrorKind::Unavailable)
        {
            log::warn!("a handle was not released: {error}");
        }
    }
}

pub(crate) fn release_orphans() {
    let orphans = mem::take(&mut *lock(&ORPHANS));
    drop(orphans);
}
