//! Buffers that grow in place, and sleep.

use cuda_graph::{Contents, GrowingBuffer};

use crate::buffer::{Memory, cgr_buffer};
use crate::handle::{create, get};
use crate::pool::cgr_pool;
use crate::status::{Failure, boundary, cgr_status};

/// Makes an empty buffer that can grow to `capacity` bytes without moving. The capacity costs only addresses.
///
/// As an argument of a kernel or of foreign work, it stands for all that it holds when the graph is launched.
/// A copy, a fill or a slice has the size that it was made with.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_buffer_reserve(
    pool: *const cgr_pool,
    capacity: usize,
    out: *mut *mut cgr_buffer,
) -> cgr_status {
    // SAFETY: the contract.
    unsafe {
        create(out, || {
            Ok(cgr_buffer::of(Memory::Growing(GrowingBuffer::new(
                &get(pool)?.0,
                capacity,
            )?)))
        })
    }
}

/// The whole of a function that changes a growing buffer.
///
/// # Safety
/// As for [`get`].
unsafe fn change(
    buffer: *const cgr_buffer,
    body: impl FnOnce(&mut GrowingBuffer<u8>) -> cuda_graph::Result<()>,
) -> cgr_status {
    // SAFETY: the caller's promise.
    boundary(|| match &mut *unsafe { get(buffer) }?.memory_mut() {
        Memory::Growing(growing) => Ok(body(growing)?),
        _ => Err(Failure::invalid(
            "the buffer did not come from cgr_buffer_reserve",
        )),
    })
}

/// Makes such a buffer at least `bytes` long. The new bytes have unspecified contents. It waits for no work.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_buffer_grow(buffer: *const cgr_buffer, bytes: usize) -> cgr_status {
    // SAFETY: the contract.
    unsafe { change(buffer, |growing| growing.grow_to(bytes)) }
}

/// Waits for the work that uses such a buffer, and gives its memory back to the device. Its contents wait in
/// host memory if `keep` is not 0, and are otherwise lost. Until it wakes, work on it gives `CGR_ASLEEP`.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_buffer_sleep(buffer: *const cgr_buffer, keep: i32) -> cgr_status {
    let contents = if keep == 0 {
        Contents::Discard
    } else {
        Contents::Keep
    };
    // SAFETY: the contract.
    unsafe { change(buffer, |growing| growing.sleep(contents)) }
}

/// Gives it memory again, at the same address. Every graph then works as before.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_buffer_wake(buffer: *const cgr_buffer) -> cgr_status {
    // SAFETY: the contract.
    unsafe { change(buffer, GrowingBuffer::wake) }
}
