//! The two functions of the driver API that name a node's kernel.

use std::ffi::{CStr, c_char, c_void};

use super::argument::{Argument, Out};
use super::graph::kernel_of;
use super::{enter, library};
use crate::model::Lock;
use crate::model::error::{Code, Result, unmodelled};
use crate::model::handle::Handle;

/// # Safety
///
/// `name` is a C string.
pub unsafe fn entry_point(
    _: &mut Lock,
    name: *const c_char,
    out: Out<*mut c_void>,
    _version: u32,
    _flags: u64,
    _status: Out<cuda_graph_sys::cudaDriverEntryPointQueryResult>,
) -> Result {
    // SAFETY: the caller's promise.
    match unsafe { CStr::from_ptr(name) }.to_bytes() {
        b"cuGraphKernelNodeGetParams" => out.set(node_function as *mut c_void),
        b"cuFuncGetName" => out.set(function_name as *mut c_void),
        name => unmodelled(String::from_utf8_lossy(name)),
    }
}

/// Gives only the first member, which is the function.
///
/// # Safety
///
/// `params` is valid for writes.
unsafe extern "system" fn node_function(node: Handle, params: *mut Handle) -> Code {
    enter("cuGraphKernelNodeGetParams", |sim| {
        let launch = kernel_of(sim, node)?;
        launch.function.check_loaded()?;
        // SAFETY: the caller's promise.
        unsafe { params.write(launch.kernel) };
        Ok(())
    })
}

/// # Safety
///
/// `name` is valid for writes.
unsafe extern "system" fn function_name(name: *mut *const c_char, function: Handle) -> Code {
    // SAFETY: the caller's promise.
    let name = unsafe { Argument::receive(name) };
    enter("cuFuncGetName", |sim| library::name(sim, name, function))
}
