//! A device's primary context, to which all of the library's objects belong.
//!
//! CUDA makes each object in whichever context is current on the thread, and other code may leave one of its own
//! there, or none. So every call is made with ours selected, and theirs is put back afterwards. Other code may also
//! end ours, with `cudaDeviceReset`. A handle from before that would crash the driver, so selecting checks for it.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ptr;

use cuda_graph_sys::cudaError_t;
use cuda_graph_sys::driver::{CUcontext, CUctx_st, CUresult};
use once_cell::sync::OnceCell;

use super::{RawHandle, driver, driver_table, out};
use crate::error::{Error, ErrorKind, Result};

thread_local! {
    static SELECTED: Cell<Option<&'static PrimaryContext>> = const { Cell::new(None) };
}

pub(crate) struct PrimaryContext {
    ordinal: i32,
    /// The context and its number, retained on first use and never released. A reset keeps the handle and changes the number.
    retained: OnceCell<(RawHandle<CUctx_st>, u64)>,
}

/// Makes a context current, and restores the caller's.
pub(crate) struct CurrentContext {
    /// The context to restore, if it differs from ours. It is null if the thread had none.
    previous: Option<CUcontext>,
    thread: PhantomData<*const ()>,
}

/// Makes a primary context current, and so the owner of the handles that are made meanwhile.
pub(crate) struct SelectedContext {
    outer: Option<&'static PrimaryContext>,
    _current: CurrentContext,
}

impl PrimaryContext {
    pub(crate) const fn new(ordinal: i32) -> Self {
        Self {
            ordinal,
            retained: OnceCell::new(),
        }
    }

    /// The one that this thread has selected, if it is inside a call of the library's.
    pub(super) fn selected() -> Option<&'static Self> {
        SELECTED.get()
    }

    /// The context's handle. Fails if other code has ended the context.
    #[inline]
    pub(crate) fn raw(&self) -> Result<CUcontext> {
        let &(raw, id) = self.retained.get_or_try_init(|| self.retain())?;
        match id_of(raw.0) {
            Ok(now) if now == id => Ok(raw.0),
            other => Err(explain_end(other.err())),
        }
    }

    #[cold]
    fn retain(&self) -> Result<(RawHandle<CUctx_st>, u64)> {
        // SAFETY: the output is a valid place.
        let raw = out(|raw| unsafe { driver!(cuDevicePrimaryCtxRetain(raw, self.ordinal)) })?;
        Ok((RawHandle(raw), id_of(raw)?))
    }

    #[inline]
    pub(crate) fn select(&'static self) -> Result<SelectedContext> {
        let current = if self.is_current() {
            CurrentContext {
                previous: None,
                thread: PhantomData,
            }
        } else {
            self.enter()?
        };
        Ok(SelectedContext {
            outer: SELECTED.replace(Some(self)),
            _current: current,
        })
    }

    /// Every launch asks this, so it is one question. No other context, and none after a reset, has the same number.
    #[inline]
    fn is_current(&self) -> bool {
        let (Some(&(_, ours)), Some(ask)) = (
            self.retained.get(),
            driver_table().ok().and_then(|table| table.cuCtxGetId),
        ) else {
            return false;
        };
        let mut current = 0;
        // SAFETY: null stands for the current context, and the output is a valid place.
        let status = unsafe { ask(ptr::null_mut(), &mut current) };
        status == CUresult::CUDA_SUCCESS && current == ours
    }

    #[inline(never)]
    fn enter(&self) -> Result<CurrentContext> {
        // SAFETY: the context is retained.
        let mut current = unsafe { CurrentContext::enter(self.raw()?) }?;
        // A thread with no context would get that of device 0 from its first call of the runtime anyway.
        current
            .previous
            .take_if(|previous| previous.is_null() && self.ordinal == 0);
        Ok(current)
    }
}

#[inline]
fn id_of(context: CUcontext) -> Result<u64> {
    // SAFETY: the handle of a retained primary context stays valid, even after a reset. The output is a valid place.
    out(|id| unsafe { driver!(cuCtxGetId(context, id)) })
}

#[cold]
fn explain_end(error: Option<Error>) -> Error {
    match error {
        Some(error)
            if !error.is(cudaError_t::cudaErrorContextIsDestroyed)
                && !error.is(cudaError_t::cudaErrorDeviceUninitialized) =>
        {
            error
        }
        _ => Error::new(
            ErrorKind::DeviceLost,
            "other code has reset the device, as cudaDeviceReset does, which ended all of its streams, memory and \
             graphs; the library cannot use it again in this process",
        ),
    }
}

impl CurrentContext {
    /// # Safety
    /// `context` is live.
    #[inline]
    pub(crate) unsafe fn enter(context: CUcontext) -> Result<Self> {
        // SAFETY: the caller's promise; the output is a valid place.
        unsafe {
            let previous = Some(out(|current| driver!(cuCtxGetCurrent(current)))?)
                .filter(|&previous| previous != context);
            if previous.is_some() {
                driver!(cuCtxSetCurrent(context))?;
            }
            Ok(Self {
                previous,
                thread: PhantomData,
            })
        }
    }
}

impl Drop for CurrentContext {
    #[inline]
    fn drop(&mut self) {
        if let Some(previous) = self.previous {
            // SAFETY: it was current on this thread, or is null.
            let _ = unsafe { driver!(cuCtxSetCurrent(previous)) };
        }
    }
}

impl Drop for SelectedContext {
    #[inline]
    fn drop(&mut self) {
        SELECTED.set(self.outer);
    }
}
