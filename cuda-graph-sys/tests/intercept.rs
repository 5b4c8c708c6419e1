//! The order in which a call meets the observer, its slot, the exclusive hook and the runtime.

use std::ffi::{CStr, c_int};
use std::sync::Mutex;

use cuda_graph_sys::*;

static SEEN: Mutex<Vec<&str>> = Mutex::new(Vec::new());

fn note(name: &'static str) {
    SEEN.lock().unwrap().push(name);
}

fn take_seen() -> Vec<&'static str> {
    std::mem::take(&mut SEEN.lock().unwrap())
}

/// # Safety
///
/// `properties` must be valid for writes.
unsafe fn fake_properties(properties: *mut cudaDeviceProp, device: c_int) -> cudaError_t {
    // SAFETY: by the caller's promise.
    unsafe { (*properties).major = 40 + device };
    cudaError_t::cudaSuccess
}

fn major_of_device_2() -> (cudaError_t, c_int) {
    let mut properties = cudaDeviceProp::default();
    // SAFETY: `properties` is valid for writes.
    let status = unsafe { compat::cudaGetDeviceProperties(&mut properties, 2) };
    (status, properties.major)
}

// One test, as the state belongs to the process and exclusive mode cannot be left.
#[test]
fn a_call_goes_to_the_first_that_answers() {
    let real = major_of_device_2();

    intercept::compat_slots::cudaGetDeviceProperties.set(fake_properties);
    assert_eq!(major_of_device_2(), (cudaError_t::cudaSuccess, 42));

    intercept::set_observer(Some(|_| Some(cudaError_t::cudaErrorMemoryAllocation)));
    assert_eq!(
        major_of_device_2(),
        (cudaError_t::cudaErrorMemoryAllocation, 0)
    );

    intercept::set_observer(Some(|name| {
        note(name);
        None
    }));
    assert_eq!(major_of_device_2(), (cudaError_t::cudaSuccess, 42));
    intercept::compat_slots::cudaGetDeviceProperties.clear();
    assert_eq!(major_of_device_2(), real);
    // SAFETY: the function takes any code.
    unsafe { cudaGetErrorName(cudaError_t::cudaSuccess) };
    assert_eq!(take_seen(), ["cudaGetDeviceProperties"; 2]);

    intercept::set_observer(None);
    intercept::set_exclusive(note);
    assert!(load_error().is_none());
    // SAFETY: neither function has a precondition, and the second returns a static C string.
    let text = unsafe { CStr::from_ptr(cudaGetErrorString(cudaDeviceSynchronize())) };
    assert_eq!(text, c"operation not supported");
    assert_eq!(take_seen(), ["cudaDeviceSynchronize", "cudaGetErrorString"]);
}
