//! Guards that change a setting of this thread and put it back.

use std::cell::Cell;
use std::marker::PhantomData;
use std::thread::LocalKey;

use cuda_graph_sys::cudaStreamCaptureMode;

use super::{cuda, out, retry_once};
use crate::error::Result;

/// Lets this thread allocate, free, query and wait without ruining anybody's capture.
pub(crate) struct Relaxed(cudaStreamCaptureMode, PhantomData<*const ()>);

impl Relaxed {
    pub(crate) fn enter() -> Result<Self> {
        exchange(cudaStreamCaptureMode::cudaStreamCaptureModeRelaxed)
            .map(|mode| Self(mode, PhantomData))
    }

    /// For releases, which have nobody to report a passing failure to.
    pub(crate) fn insist() -> Result<Self> {
        retry_once(Self::enter)
    }
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        let _ = retry_once(|| exchange(self.0));
    }
}

fn exchange(mut mode: cudaStreamCaptureMode) -> Result<cudaStreamCaptureMode> {
    // SAFETY: `mode` is a valid place.
    unsafe { cuda!(cudaThreadExchangeStreamCaptureMode(&mut mode)) }?;
    Ok(mode)
}

/// Makes a device current, and restores the caller's.
pub(crate) struct CurrentDevice(Option<i32>, PhantomData<*const ()>);

impl CurrentDevice {
    pub(crate) fn get() -> Result<i32> {
        // SAFETY: the output is a valid place.
        out(|ordinal| unsafe { cuda!(cudaGetDevice(ordinal)) })
    }

    pub(crate) fn set(ordinal: i32) -> Result<()> {
        // SAFETY: takes no pointers.
        unsafe { cuda!(cudaSetDevice(ordinal)) }
    }

    pub(crate) fn enter(ordinal: i32) -> Result<Self> {
        let previous = Some(Self::get()?).filter(|&previous| previous != ordinal);
        if previous.is_some() {
            Self::set(ordinal)?;
        }
        Ok(Self(previous, PhantomData))
    }
}

impl Drop for CurrentDevice {
    fn drop(&mut self) {
        if let Some(previous) = self.0 {
            let _ = retry_once(|| Self::set(previous));
        }
    }
}

/// Raises a thread-local flag. Such flags have no destructor, so they work at thread exit too.
pub(crate) struct ThreadFlag {
    key: &'static LocalKey<Cell<bool>>,
    was: bool,
    thread: PhantomData<*const ()>,
}

impl ThreadFlag {
    #[inline]
    pub(crate) fn raise(key: &'static LocalKey<Cell<bool>>) -> Self {
        Self {
            key,
            was: key.replace(true),
            thread: PhantomData,
        }
    }

    pub(crate) fn is_outermost(&self) -> bool {
        !self.was
    }
}

impl Drop for ThreadFlag {
    #[inline]
    fn drop(&mut self) {
        self.key.set(self.was);
    }
}
