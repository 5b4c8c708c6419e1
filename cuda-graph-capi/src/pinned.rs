//! Pinned host memory.

use std::ffi::c_void;

use cuda_graph::{PinnedBuffer, binding};

use crate::buffer::{Memory, cgr_buffer};
use crate::handle::{create, device_of, get, put, raw_bytes};
use crate::owner::{Owner, cgr_destructor};
use crate::pending::{cgr_access, writes};
use crate::status::{Failure, Result, boundary, cgr_status};

/// Allocates zeroed host memory that the device can reach, so that copies to and from it do not block.
/// The host uses it through `cgr_buffer_address`, after `cgr_buffer_wait`.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_buffer_alloc_pinned(
    device: i32,
    bytes: usize,
    out: *mut *mut cgr_buffer,
) -> cgr_status {
    let make = || {
        Ok(cgr_buffer::of(Memory::Pinned(PinnedBuffer::new(
            &device_of(device)?,
            bytes,
        )?)))
    };
    // SAFETY: the contract.
    unsafe { create(out, make) }
}

struct CallersBytes {
    bytes: *mut [u8],
    _owner: Owner,
}

// SAFETY: they are plain bytes, which the caller has given up until the destructor runs.
unsafe impl Send for CallersBytes {}

impl AsMut<[u8]> for CallersBytes {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: the contract of `cgr_buffer_pin`.
        unsafe { &mut *self.bytes }
    }
}

/// Pins the caller's writable host memory where it lies. It must stay valid until `destructor(user)`.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_buffer_pin(
    device: i32,
    host: *mut c_void,
    bytes: usize,
    destructor: cgr_destructor,
    user: *mut c_void,
    out: *mut *mut cgr_buffer,
) -> cgr_status {
    // SAFETY: the contract.
    unsafe {
        let _owner = Owner::new(destructor, user);
        create(out, || {
            let bytes = raw_bytes(host, bytes, "host memory")?;
            let pinned =
                PinnedBuffer::register(&device_of(device)?, CallersBytes { bytes, _owner });
            Ok(cgr_buffer::of(Memory::Pinned(
                pinned.map_err(|refused| refused.into_error())?,
            )))
        })
    }
}

/// Whether the host can now use the buffer in this way.
fn is_free(buffer: &cgr_buffer, access: cgr_access, wait: bool) -> Result<bool> {
    match &*buffer.memory() {
        Memory::Pinned(pinned) => Ok(binding::is_free(pinned, writes(access)?, wait)?),
        Memory::Managed(managed) => Ok(binding::is_managed_free(managed, writes(access)?, wait)?),
        _ => Err(Failure::invalid(
            "the buffer is not pinned or managed, so the host cannot use it",
        )),
    }
}

/// Waits until the host may read, or write, a pinned or managed buffer: for the work on any stream that
/// conflicts with that, in the whole of the buffer. The host may then do so until such work is next issued.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_buffer_wait(
    buffer: *const cgr_buffer,
    access: cgr_access,
) -> cgr_status {
    // SAFETY: the contract.
    boundary(|| is_free(&*unsafe { get(buffer) }?, access, true).map(drop))
}

/// Gives 1 if `cgr_buffer_wait` would return at once, and 0 if not.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_buffer_is_ready(
    buffer: *const cgr_buffer,
    access: cgr_access,
    out: *mut i32,
) -> cgr_status {
    // SAFETY: the contract.
    boundary(|| unsafe { put(out, is_free(&*get(buffer)?, access, false)?.into()) })
}
