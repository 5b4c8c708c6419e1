//! Guards that change a setting of this thread and put it back.

use std::cell::Cell;
use std::marker::PhantomData;
use std::thread::LocalKey;

use cuda_graph_sys::cudaStreamCaptureMode;

use super::{cuda, retry_once};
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
