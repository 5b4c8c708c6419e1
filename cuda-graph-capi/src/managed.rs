//! Managed memory.

use cuda_graph::{Location, ManagedBuffer};

use crate::buffer::{Memory, cgr_buffer};
use crate::handle::{create, device_of, get};
use crate::status::{boundary, cgr_status};
use crate::stream::cgr_stream;

/// Allocates memory with unspecified contents, whose pages move to whichever of the host and the device touches them.
///
/// The host uses it through `cgr_buffer_address`, after `cgr_buffer_wait`. Where the host may not touch such memory
/// while any kernel runs, as under Windows, that wait gives `CGR_UNSUPPORTED`: upload and download instead.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_buffer_alloc_managed(
    device: i32,
    bytes: usize,
    out: *mut *mut cgr_buffer,
) -> cgr_status {
    let make = || {
        let managed = ManagedBuffer::alloc(&device_of(device)?, bytes)?;
        Ok(cgr_buffer::of(Memory::Managed(managed)))
    };
    // SAFETY: the contract.
    unsafe { create(out, make) }
}

/// Moves the pages of such a buffer to its device, or to the host if `to_host` is not 0, after the work that writes
/// them. A graph cannot hold this, so call it before the launch.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_buffer_prefetch(
    buffer: *const cgr_buffer,
    stream: *const cgr_stream,
    to_host: i32,
) -> cgr_status {
    let to = if to_host == 0 {
        Location::Device
    } else {
        Location::Host
    };
    boundary(|| {
        // SAFETY: the contract.
        let (buffer, stream) = unsafe { (get(buffer)?, get(stream)?) };
        stream.shared(|stream| stream.prefetch(&buffer.read(), to))
    })
}
