//! Devices and streams.

use std::sync::{RwLock, TryLockError, TryLockResult};

use cuda_graph::binding::blocking_stream;
use cuda_graph::sys::CUstream_st;
use cuda_graph::{
    BorrowedStream, CaptureStream, ForeignOptions, Graph, GraphOptions, Priority, Queue, Stream,
};

use crate::handle::{create, destroy, device_of, get, put};
use crate::status::{CGR_BUSY, Failure, Result, boundary, cgr_status};

/// An ordered lane of work on one device. The library adds the waits between streams that share a
/// buffer.
pub struct cgr_stream {
    stream: RwLock<Held>,
    /// Outside the lock, so that a capture's callback can ask for it.
    raw: *mut CUstream_st,
    /// Foreign work's options that name the stream. They too are wanted while it is being captured.
    pub(crate) as_own: ForeignOptions,
}

enum Held {
    Owned(Stream),
    Wrapped(BorrowedStream<'static>),
}

impl Held {
    fn get(&self) -> &Stream {
        match self {
            Self::Owned(stream) => stream,
            Self::Wrapped(stream) => stream,
        }
    }
}

impl cgr_stream {
    fn of(stream: Held) -> Self {
        Self {
            raw: stream.get().as_raw(),
            as_own: ForeignOptions::new().stream(stream.get()),
            stream: RwLock::new(stream),
        }
    }

    pub(crate) fn shared<T, E>(
        &self,
        f: impl FnOnce(&Stream) -> std::result::Result<T, E>,
    ) -> Result<T>
    where
        Failure: From<E>,
    {
        let why = "the stream is being captured; use the capture's queue, or another stream";
        let stream = locked(self.stream.try_read(), why)?;
        Ok(f(stream.get())?)
    }

    pub(crate) fn capture(
        &self,
        options: GraphOptions,
        work: impl FnOnce(&mut Queue<'_>) -> Result,
    ) -> Result<Graph> {
        let why = "another call is using the stream, so it cannot be captured";
        let (graph, ()) = match &mut *locked(self.stream.try_write(), why)? {
            Held::Owned(stream) => stream.capture_with(options, work),
            Held::Wrapped(stream) => stream.capture_with(options, work),
        }?;
        Ok(graph)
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

/// Counts the devices. Where none can be used it gives 0 and `CGR_UNAVAILABLE`, whose message says why.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_device_count(out: *mut i32) -> cgr_status {
    boundary(|| {
        // SAFETY: the contract.
        unsafe { put(out, cuda_graph::devices().len() as i32) }?;
        Ok(cuda_graph::availability()?)
    })
}

/// Makes a stream as `cudaStreamCreate` does. Work on stream 0, such as a `cudaMemcpy`, waits for its work, and it
/// waits for that.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_stream_create(device: i32, out: *mut *mut cgr_stream) -> cgr_status {
    // SAFETY: the contract.
    unsafe { cgr_stream_create_with_priority(device, 0, out) }
}

/// The same with one of CUDA's priorities: 0 is normal, and lower is more urgent. It is clamped to
/// the device's range, so `INT32_MIN` gives the highest.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_stream_create_with_priority(
    device: i32,
    priority: i32,
    out: *mut *mut cgr_stream,
) -> cgr_status {
    let make = || {
        let stream = blocking_stream(&device_of(device)?, Priority::Level(priority))?;
        Ok(cgr_stream::of(Held::Owned(stream)))
    };
    // SAFETY: the contract.
    unsafe { create(out, make) }
}

/// The same for a stream that is not ordered with stream 0, as with `cudaStreamNonBlocking`.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_stream_create_non_blocking(
    device: i32,
    priority: i32,
    out: *mut *mut cgr_stream,
) -> cgr_status {
    let make = || {
        let stream = Stream::with_priority(&device_of(device)?, Priority::Level(priority))?;
        Ok(cgr_stream::of(Held::Owned(stream)))
    };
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
    unsafe {
        create(out, || {
            Ok(cgr_stream::of(Held::Wrapped(Stream::borrow_raw(raw)?)))
        })
    }
}

/// Gives its `cudaStream_t`. Do not destroy that, or begin a capture on it, unless it is your own.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_stream_raw(
    stream: *const cgr_stream,
    out: *mut *mut CUstream_st,
) -> cgr_status {
    // SAFETY: the contract.
    boundary(|| unsafe { put(out, get(stream)?.raw) })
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
