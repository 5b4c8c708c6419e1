//! A queue's operations on memory and events.

use std::ffi::c_void;
use std::ptr;

use cuda_graph::{Strides, binding};

use crate::buffer::{Memory, cgr_buffer};
use crate::event::cgr_event;
use crate::handle::{get, new_handle, put, raw_bytes};
use crate::queue::{cgr_queue, issue, on_queue};
use crate::status::cgr_status;

/// Copies between buffers of the same size that do not overlap. As in `memcpy`, the target is first.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_copy(
    queue: *mut cgr_queue,
    target: *const cgr_buffer,
    source: *const cgr_buffer,
) -> cgr_status {
    issue(queue, |queue, _| {
        // SAFETY: the contract.
        let (target, source) = unsafe { (get(target)?, get(source)?) };
        Ok(queue.copy(&source.read(), &mut target.write())?)
    })
}

/// Copies `height` rows of `width` bytes, as `cudaMemcpy2DAsync` does. A pitch is the bytes from the start of one
/// row to the start of the next. For the order of work, the gaps between the rows count as used too.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_copy_2d(
    queue: *mut cgr_queue,
    target: *const cgr_buffer,
    target_pitch: usize,
    source: *const cgr_buffer,
    source_pitch: usize,
    width: usize,
    height: usize,
) -> cgr_status {
    issue(queue, |queue, _| {
        // SAFETY: the contract.
        let (target, source) = unsafe { (get(target)?, get(source)?) };
        let strides = Strides::new(width, height)
            .source_pitch(source_pitch)
            .target_pitch(target_pitch);
        Ok(queue.copy_2d(&source.read(), &mut target.write(), strides)?)
    })
}

/// Sets every byte of a buffer to `value`.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_fill(
    queue: *mut cgr_queue,
    target: *const cgr_buffer,
    value: u8,
) -> cgr_status {
    issue(queue, |queue, _| {
        // SAFETY: the contract.
        Ok(queue.fill(&mut unsafe { get(target) }?.write(), value)?)
    })
}

/// Repeats an element of any size through a buffer, which must hold a whole number of them.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_fill_elements(
    queue: *mut cgr_queue,
    target: *const cgr_buffer,
    element: *const c_void,
    element_bytes: usize,
) -> cgr_status {
    issue(queue, |queue, _| {
        // SAFETY: the contract.
        let (target, element) = unsafe {
            (
                get(target)?,
                &*raw_bytes(element, element_bytes, "element")?,
            )
        };
        Ok(binding::fill(queue, &target.write(), element)?)
    })
}

/// Copies what `host` holds now to a buffer of exactly `bytes`. A graph keeps a snapshot, which
/// every launch uploads.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_upload(
    queue: *mut cgr_queue,
    target: *const cgr_buffer,
    host: *const c_void,
    bytes: usize,
) -> cgr_status {
    issue(queue, |queue, _| {
        // SAFETY: the contract.
        let (target, host) = unsafe { (get(target)?, &*raw_bytes(host, bytes, "host memory")?) };
        Ok(queue.upload(host, &mut target.write())?)
    })
}

/// Makes a temporary buffer with unspecified contents, for this callback's operations alone. Destroy the handle
/// after its last use. A graph keeps its scratch in an arena, where temporaries share memory.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_scratch(
    queue: *mut cgr_queue,
    bytes: usize,
    out: *mut *mut cgr_buffer,
) -> cgr_status {
    // SAFETY: the contract. The output is cleared first, since a queue that has failed runs nothing.
    unsafe {
        let cleared = put(out, ptr::null_mut());
        on_queue(queue, |queue, _| {
            cleared?;
            put(
                out,
                new_handle(cgr_buffer::of(Memory::Device(queue.scratch(bytes)?))),
            )
        })
    }
}

/// Places an event after the work so far.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_record_event(
    queue: *mut cgr_queue,
    event: *const cgr_event,
) -> cgr_status {
    issue(queue, |queue, _| {
        // SAFETY: the contract.
        Ok(queue.record_event(&unsafe { get(event) }?.0)?)
    })
}

/// Makes later work wait for what the event was last placed after.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_wait_event(
    queue: *mut cgr_queue,
    event: *const cgr_event,
) -> cgr_status {
    issue(queue, |queue, _| {
        // SAFETY: the contract.
        Ok(queue.wait_event(&unsafe { get(event) }?.0)?)
    })
}
