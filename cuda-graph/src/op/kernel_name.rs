//! The name of the kernel in a node that other code made.
//!
//! The runtime can read back only its own `__global__` functions, and not kernels from a module or
//! from cuBLAS, so this asks the driver.

use std::ffi::{CStr, c_char, c_void};
use std::mem::transmute;
use std::ptr;

use cuda_graph_sys as sys;

use super::RawNode;
use crate::error::Result;
use crate::runtime::{cuda, out};

/// The first release with both functions. Asking for it fixes their signatures.
const ABI: u32 = 12030;

/// `CUDA_KERNEL_NODE_PARAMS_v2`.
#[repr(C)]
struct Params {
    function: *mut c_void,
    rest: [u64; 8],
}

type GetParams = unsafe extern "system" fn(sys::cudaGraphNode_t, *mut Params) -> u32;
type GetName = unsafe extern "system" fn(*mut *const c_char, *mut c_void) -> u32;

/// None if the driver does not say.
///
/// # Safety
/// `node` is a live kernel node, and no other thread uses its graph.
pub(crate) unsafe fn kernel_name(node: RawNode) -> Result<Option<String>> {
    let (get_params, get_name) = (
        driver_function(c"cuGraphKernelNodeGetParams")?,
        driver_function(c"cuFuncGetName")?,
    );
    let mut name = ptr::null();
    let mut params = Params {
        function: ptr::null_mut(),
        rest: [0; 8],
    };
    // SAFETY: each is null or has this signature. The caller vouches for the node, the outputs are
    // valid places, and the name is a C string that the driver owns.
    unsafe {
        let named = transmute::<*mut c_void, Option<GetParams>>(get_params)
            .zip(transmute::<*mut c_void, Option<GetName>>(get_name))
            .is_some_and(|(get_params, get_name)| {
                get_params(node.0, &mut params) == 0 && get_name(&mut name, params.function) == 0
            });
        Ok(named.then(|| CStr::from_ptr(name).to_string_lossy().into_owned()))
    }
}

fn driver_function(name: &CStr) -> Result<*mut c_void> {
    // SAFETY: the name is a C string, the output is a valid place, and the status is optional.
    out(|function| unsafe {
        cuda!(cudaGetDriverEntryPointByVersion(
            name.as_ptr(),
            function,
            ABI,
            0,
            ptr::null_mut()
        ))
    })
}
