//! Fields that later releases wrap in anonymous unions.
//!
//! Their offsets are part of the ABI while bindgen's names for them are not, so they are reached by
//! offset. `tests/abi.rs` checks that against the C compiler.

use core::ffi::c_int;
#[cfg(cuda_12_2)]
use core::ffi::c_void;
use core::ptr;

#[cfg(cuda_12_2)]
use crate::cudaKernelNodeParamsV2;
use crate::{cudaMemLocation, cudaMemLocationType};

/// The location that stands for the device `ordinal`.
pub fn device_location(ordinal: c_int) -> cudaMemLocation {
    let mut location = cudaMemLocation {
        type_: cudaMemLocationType::cudaMemLocationTypeDevice,
        ..Default::default()
    };
    // SAFETY: `id` is the `int` after `type`, itself the size of an `int`.
    unsafe {
        ptr::from_mut(&mut location)
            .cast::<c_int>()
            .add(1)
            .write(ordinal)
    };
    location
}

/// `location.id`, which is in a union from CUDA 13.3.
pub fn location_id(location: &cudaMemLocation) -> c_int {
    // SAFETY: `id` is the `int` after `type`, itself the size of an `int`. `Default` and the
    // runtime both initialise all of it.
    unsafe { ptr::from_ref(location).cast::<c_int>().add(1).read() }
}

/// `params.func`, which is in a union from CUDA 13.2.
#[cfg(cuda_12_2)]
pub fn kernel_node_func(params: &cudaKernelNodeParamsV2) -> *mut c_void {
    // SAFETY: the first field is a pointer, or a union of pointers.
    unsafe { ptr::from_ref(params).cast::<*mut c_void>().read() }
}

/// Sets `params.func`, which is in a union from CUDA 13.2.
#[cfg(cuda_12_2)]
pub fn set_kernel_node_func(params: &mut cudaKernelNodeParamsV2, func: *mut c_void) {
    // SAFETY: the first field is a pointer, or a union of pointers.
    *unsafe { &mut *ptr::from_mut(params).cast::<*mut c_void>() } = func;
}
