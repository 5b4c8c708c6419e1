//! Modules and kernels.

use std::ffi::{c_char, c_void};

use cuda_graph::sys::CUkern_st;
use cuda_graph::{Kernel, Module};

use crate::buffer::{Memory, cgr_buffer};
use crate::handle::{create, destroy, device_of, get, raw_bytes, text_of};
use crate::status::{Failure, cgr_status};

/// Compiled device code, loaded on one device.
pub struct cgr_module(Module);

/// A `__global__` function, with the sizes of its parameters.
pub struct cgr_kernel(pub(crate) Kernel);

/// Loads PTX, or a cubin or fatbin that a CUDA compiler wrote. The image is copied.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_module_load(
    device: i32,
    image: *const c_void,
    bytes: usize,
    out: *mut *mut cgr_module,
) -> cgr_status {
    // SAFETY: the contract.
    unsafe {
        create(out, || {
            let image = &*raw_bytes(image, bytes, "image")?;
            Ok(cgr_module(Module::load(&device_of(device)?, image)?))
        })
    }
}

/// Finds a kernel by its name, which is mangled unless the kernel is `extern "C"`.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_module_kernel(
    module: *const cgr_module,
    name: *const c_char,
    out: *mut *mut cgr_kernel,
) -> cgr_status {
    // SAFETY: the contract.
    unsafe {
        create(out, || {
            let name = text_of(name, "kernel's name")?;
            Ok(cgr_kernel(get(module)?.0.kernel(&name)?))
        })
    }
}

/// Gives a `__device__` or `__constant__` variable of exactly `bytes` as a buffer, one at a time. Work on it is
/// ordered with the module's kernels that use it.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_module_global(
    module: *const cgr_module,
    name: *const c_char,
    bytes: usize,
    out: *mut *mut cgr_buffer,
) -> cgr_status {
    // SAFETY: the contract.
    unsafe {
        create(out, || {
            let variable = get(module)?
                .0
                .global(&text_of(name, "variable's name")?, bytes)?;
            Ok(cgr_buffer::of(Memory::Device(variable)))
        })
    }
}

/// Destroys the handle. The code stays loaded while a kernel, a graph or running work uses it.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_module_destroy(module: *mut cgr_module) -> cgr_status {
    // SAFETY: the contract.
    unsafe { destroy(module) }
}

/// Borrows a `cudaKernel_t` or `CUkernel`, which must stay loaded while anything uses it.
///
/// For one of the program's own `__global__` functions, pass what `cudaGetKernel` gives. The
/// function's address is refused: only the program's own copy of the CUDA runtime knows it.
/// The library cannot read such a kernel's code, so declare the variables that it uses with `cgr_use_buffer`.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_kernel_wrap(
    device: i32,
    raw: *mut CUkern_st,
    out: *mut *mut cgr_kernel,
) -> cgr_status {
    let raw = raw.cast_const().cast();
    // SAFETY: the contract.
    unsafe {
        create(out, || {
            // A runtime that does not know an address takes it for a handle, and reads through it.
            if is_in_a_program(raw) {
                return Err(Failure::invalid(
                    "that is a function's address; pass the handle that cudaGetKernel gives for it",
                ));
            }
            Ok(cgr_kernel(Kernel::from_symbol(&device_of(device)?, raw)?))
        })
    }
}

/// Destroys the handle. Graphs that launch the kernel are unaffected.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_kernel_destroy(kernel: *mut cgr_kernel) -> cgr_status {
    // SAFETY: the contract.
    unsafe { destroy(kernel) }
}

/// Whether it lies in an executable or a shared library. The driver's handles are on the heap.
#[cfg(unix)]
fn is_in_a_program(address: *const c_void) -> bool {
    let mut info = std::mem::MaybeUninit::uninit();
    // SAFETY: the address is only compared, and the output is a valid place.
    unsafe { libc::dladdr(address, info.as_mut_ptr()) != 0 }
}

#[cfg(not(unix))]
fn is_in_a_program(_: *const c_void) -> bool {
    false
}
