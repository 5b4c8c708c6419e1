//! Streams.

use std::ops::DerefMut;
use std::sync::{RwLock, TryLockError, TryLockResult};

use cuda_graph::Stream;
use cuda_graph::sys::CUstream_st;

use crate::handle::{create, destroy, device_of, get, put};
use crate::status::{CGR_BUSY, Failure, Result, boundary, cgr_status};

/// An ordered lane of work on one device. The library adds the waits between streams that share a
/// buffer.
pub struct cgr_stream(RwLock<Box<dyn DerefMut<Target = Stream>>>);

impl cgr_stream {
    fn of(stream: impl DerefMut<Target = Stream> + 'static) -> Self {
        Self(RwLock::new(Box::new(stream)))
    }

    pub(crate) fn shared<T, E>(
        &self,
        f: impl FnOnce(&Stream) -> std::result::Result<T, E>,
    ) -> Result<T>
    where
        Failure: From<E>,
    {
        let why = "the stream is being captured; use the capture's queue, or another stream";
        let stream = locked(self.0.try_read(), why)?;
        Ok(f(&stream)?)
    }

    pub(crate) fn exclusive<T>(&self, f: impl FnOnce(&mut Stream) -> Result<T>) -> Result<T> {
        let why = "another call is using the stream, so it cannot be captured";
        let mut stream = locked(self.0.try_write(), why)?;
        f(&mut stream)
    }
}

/// Never waits, since the holder may be this thread, further up its stack.
fn locked<G>(attempt: TryLockResult<G>, why: &str) -> Result<G> {
    match attempt {
        Ok(guard) => Ok(guard),
        // A capture ends even in a panic.
        Err(TryLockError::Poisoned(error)) => Ok(error.into_inner()),
        Err(TryLockError::WouldBlock) => Err(Failure::new(CGR_BUSY, why)),
    }
}

/// Makes a stream that does not synchronize with the legacy default stream.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_stream_create(device: i32, out: *mut *mut cgr_stream) -> cgr_status {
    let make = || Ok(cgr_stream::of(Box::new(Stream::new(&device_of(device)?)?)));
    // SAFETY: the contract.
    unsafe { create(out, make) }
}

/// Borrows the caller's `cudaStream_t`, of a device's primary context. It must be live in every
/// call that names the result. Null and `cudaStreamPerThread` mean those of the current device.
///
/// Wrap a stream once and keep the handle: each handle counts as a different stream.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_stream_wrap(
    raw: *mut CUstream_st,
    out: *mut *mut cgr_stream,
) -> cgr_status {
    // SAFETY: the contract.
    unsafe { create(out, || Ok(cgr_stream::of(Stream::borrow_raw(raw)?))) }
}

/// Gives its `cudaStream_t`. Do not destroy that, or begin a capture on it, unless it is your own.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_stream_raw(
    stream: *const cgr_stream,
    out: *mut *mut CUstream_st,
) -> cgr_status {
    // SAFETY: the contract.
    boundary(|| unsafe { get(stream)?.shared(|stream| put(out, stream.as_raw())) })
}

/// Waits for everything issued on the stream.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_stream_synchronize(stream: *const cgr_stream) -> cgr_status {
    // SAFETY: the contract.
    boundary(|| unsafe { get(stream) }?.shared(Stream::synchronize))
}

/// Destroys the handle, and the stream unless it was wrapped. Its work goes on.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_stream_destroy(stream: *mut cgr_stream) -> cgr_status {
    // SAFETY: the contract.
    unsafe { destroy(stream) }
}
