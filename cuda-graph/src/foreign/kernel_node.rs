//! Reading a kernel node through the driver. The runtime can read only its own `__global__`
//! functions, and not kernels from a module or from cuBLAS.

use std::ffi::{CStr, c_void};

use cuda_graph_sys::cudaError_t;
use cuda_graph_sys::driver::{
    CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT as BUFFER_POINTER,
    CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT as BUFFER_SIZE, CU_LAUNCH_PARAM_END_AS_INT as END,
    CUDA_KERNEL_NODE_PARAMS_v2 as KernelParams,
};

use super::RawNode;
use crate::error::Result;
use crate::runtime::{driver, out};

/// # Safety
/// `node` is a live kernel node, and no other thread uses its graph.
unsafe fn params_of(node: RawNode) -> Result<KernelParams> {
    // SAFETY: the caller's promise; the output is a valid place.
    out(|params| unsafe { driver!(cuGraphKernelNodeGetParams(node.0, params)) })
}

/// The name of a node's kernel, or `None` if the driver does not say.
///
/// # Safety
/// `node` is a live kernel node, and no other thread uses its graph.
pub(crate) unsafe fn kernel_name(node: RawNode) -> Option<String> {
    // SAFETY: the caller's promise. The name is a C string that the driver owns.
    unsafe {
        let function = params_of(node).ok()?.func;
        let name = out(|name| driver!(cuFuncGetName(name, function))).ok()?;
        Some(CStr::from_ptr(name).to_string_lossy().into_owned())
    }
}

/// Every word of a node's arguments that is placed as a pointer would be.
///
/// # Safety
/// `node` is a live kernel node, and no other thread uses its graph.
pub(super) unsafe fn argument_words(node: RawNode) -> Result<Vec<usize>> {
    let mut words = Vec::new();
    let mut add = |start: *mut c_void, bytes: usize| {
        for index in 0..bytes / size_of::<usize>() {
            // SAFETY: the node owns a copy of its arguments, in which this one is `bytes` long.
            words.push(unsafe { start.cast::<usize>().add(index).read_unaligned() });
        }
    };
    // SAFETY: the caller's promise. `kernelParams` has a pointer for each parameter.
    unsafe {
        let params = params_of(node)?;
        if let Some((start, bytes)) = packed_arguments(params.extra) {
            add(start, bytes);
        } else if !params.kernelParams.is_null() {
            for index in 0.. {
                let (mut offset, mut bytes) = (0, 0);
                match driver!(cuFuncGetParamInfo(
                    params.func,
                    index,
                    &mut offset,
                    &mut bytes
                )) {
                    Ok(()) => add(*params.kernelParams.add(index), bytes),
                    // CUDA has no other way to count them.
                    Err(error) if error.is(cudaError_t::cudaErrorInvalidValue) => break,
                    Err(error) => return Err(error),
                }
            }
        }
    }
    Ok(words)
}

/// The start and the length of arguments that were passed as one block, as cuBLAS does for some.
///
/// # Safety
/// `extra` is null, or a launch's list of keys and values.
unsafe fn packed_arguments(mut extra: *mut *mut c_void) -> Option<(*mut c_void, usize)> {
    let (mut start, mut bytes) = (None, None);
    // SAFETY: the caller's promise. The pairs come in any order, and a lone key ends them.
    unsafe {
        while !extra.is_null() && (*extra).addr() != END as usize {
            let (key, value) = ((*extra).addr(), *extra.add(1));
            if key == BUFFER_POINTER as usize {
                start = Some(value);
            } else if key == BUFFER_SIZE as usize {
                bytes = Some(*value.cast::<usize>());
            }
            extra = extra.add(2);
        }
    }
    start.zip(bytes)
}
