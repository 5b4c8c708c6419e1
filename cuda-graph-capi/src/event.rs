//! Events.

use cuda_graph::Event;
use cuda_graph::sys::CUevent_st;

use crate::handle::{create, destroy, device_of, get, nanoseconds, put};
use crate::status::{boundary, cgr_status};

/// A mark in a stream's work, to wait for or to time. Work that shares a buffer needs none.
pub struct cgr_event(pub(crate) Event);

/// Makes an event, which can be timed if `timed` is not 0. `cgr_record_event` places it.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_event_create(
    device: i32,
    timed: i32,
    out: *mut *mut cgr_event,
) -> cgr_status {
    let new = if timed == 0 {
        Event::new
    } else {
        Event::with_timing
    };
    // SAFETY: the contract.
    unsafe { create(out, || Ok(cgr_event(new(&device_of(device)?)?))) }
}

/// Waits for the work before it.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_event_synchronize(event: *const cgr_event) -> cgr_status {
    // SAFETY: the contract.
    boundary(|| Ok(unsafe { get(event) }?.0.synchronize()?))
}

/// Gives 1 if the work before it is done, and 0 if not.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_event_is_complete(
    event: *const cgr_event,
    out: *mut i32,
) -> cgr_status {
    // SAFETY: the contract.
    boundary(|| unsafe { put(out, get(event)?.0.is_complete()?.into()) })
}

/// Gives the nanoseconds between two timed events, which must both be complete.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_event_elapsed(
    start: *const cgr_event,
    end: *const cgr_event,
    out: *mut u64,
) -> cgr_status {
    // SAFETY: the contract.
    boundary(|| unsafe { put(out, nanoseconds(get(end)?.0.elapsed_since(&get(start)?.0)?)) })
}

/// Gives its `cudaEvent_t`, which stays the library's.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_event_raw(
    event: *const cgr_event,
    out: *mut *mut CUevent_st,
) -> cgr_status {
    // SAFETY: the contract.
    boundary(|| unsafe { put(out, get(event)?.0.as_raw()) })
}

/// Destroys the handle. The event lives on while a graph or running work uses it.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_event_destroy(event: *mut cgr_event) -> cgr_status {
    // SAFETY: the contract.
    unsafe { destroy(event) }
}
