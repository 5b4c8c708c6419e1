//! Buffers.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

use cuda_graph::{DeviceBuffer, View, ViewMut};

use crate::handle::{create, destroy, device_of, get, put, raw_bytes};
use crate::owner::{Owner, cgr_destructor};
use crate::pool::cgr_pool;
use crate::status::{Failure, Result, boundary, cgr_status};
use crate::stream::cgr_stream;

/// Bytes of device memory.
pub struct cgr_buffer {
    /// Never borrowed mutably: C may pass it twice to one launch, or use it on two threads.
    whole: Arc<DeviceBuffer<u8>>,
    range: Range<usize>,
}

impl cgr_buffer {
    fn of(whole: DeviceBuffer<u8>) -> Self {
        Self {
            range: 0..whole.len(),
            whole: Arc::new(whole),
        }
    }

    pub(crate) fn read(&self) -> Result<View<'_, u8>> {
        Ok(self.whole.view(self.range.clone())?)
    }

    pub(crate) fn write(&self) -> Result<ViewMut<'_, u8>> {
        // SAFETY: it is device memory, which neither a host function nor a host guard can reach.
        Ok(unsafe { self.read()?.assume_mut() })
    }
}

/// Allocates a buffer with unspecified contents, as an operation on `stream`. It can then be used on
/// any stream.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_buffer_alloc(
    pool: *const cgr_pool,
    stream: *const cgr_stream,
    bytes: usize,
    out: *mut *mut cgr_buffer,
) -> cgr_status {
    // SAFETY: the contract.
    unsafe {
        create(out, || {
            let pool = get(pool)?;
            let whole = get(stream)?.shared(|stream| pool.0.alloc(stream, bytes))?;
            Ok(cgr_buffer::of(whole))
        })
    }
}

/// Wraps device memory that other code allocated, which must stay valid until `destructor(user)`.
/// That is called once the handle, and every slice, graph and launch that uses it, is gone.
///
/// Other code's accesses, and those through another wrapping of the same bytes, are the caller's to
/// order, for example by sharing a stream.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_buffer_wrap(
    device: i32,
    address: *mut c_void,
    bytes: usize,
    destructor: cgr_destructor,
    user: *mut c_void,
    out: *mut *mut cgr_buffer,
) -> cgr_status {
    // SAFETY: the contract.
    unsafe {
        let owner = Owner::new(destructor, user);
        create(out, || {
            let whole = DeviceBuffer::from_raw(&device_of(device)?, address.cast(), bytes, owner)?;
            Ok(cgr_buffer::of(whole))
        })
    }
}

/// Makes a handle to part of a buffer, which keeps the whole alive. Work on parts that do not
/// overlap can run at once.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_buffer_slice(
    buffer: *const cgr_buffer,
    offset: usize,
    bytes: usize,
    out: *mut *mut cgr_buffer,
) -> cgr_status {
    let slice = |buffer: &cgr_buffer| {
        let has = buffer.range.len();
        if offset > has || bytes > has - offset {
            return Err(Failure::invalid(format!(
                "{bytes} bytes at offset {offset} are out of bounds for a buffer of {has}"
            )));
        }
        let start = buffer.range.start + offset;
        Ok(cgr_buffer {
            whole: buffer.whole.clone(),
            range: start..start + bytes,
        })
    };
    // SAFETY: the contract.
    unsafe { create(out, || slice(&*get(buffer)?)) }
}

/// Gives its device address, which never changes. Declare accesses through it with `cgr_use_buffer`.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_buffer_address(
    buffer: *const cgr_buffer,
    out: *mut *mut c_void,
) -> cgr_status {
    // SAFETY: the contract.
    boundary(|| unsafe {
        let buffer = get(buffer)?;
        let address = buffer.whole.as_raw().wrapping_add(buffer.range.start);
        put(out, address.cast())
    })
}

/// Waits for `stream` and for whatever writes the buffer, and copies it to `host`. `bytes` must be
/// the buffer's size.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_buffer_download(
    buffer: *const cgr_buffer,
    stream: *const cgr_stream,
    host: *mut c_void,
    bytes: usize,
) -> cgr_status {
    // SAFETY: the contract. The host's bytes are only written.
    boundary(|| unsafe {
        let buffer = get(buffer)?;
        let (source, host) = (buffer.read()?, raw_bytes(host, bytes, "host memory")?);
        get(stream)?.shared(|stream| stream.download_into(&source, &mut *host))
    })
}

/// Destroys the handle. The memory lives on while a slice, a graph or running work uses it.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_buffer_destroy(buffer: *mut cgr_buffer) -> cgr_status {
    // SAFETY: the contract.
    unsafe { destroy(buffer) }
}
