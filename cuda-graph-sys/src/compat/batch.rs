//! CUDA 12's batched copies, without the `failIdx` argument that CUDA 13 dropped.

use core::ffi::{c_ulonglong, c_void};

use crate::{cudaError_t, cudaMemcpy3DBatchOp, cudaMemcpyAttributes, cudaStream_t};

/// Enqueues a batch of copies.
///
/// # Safety
///
/// As for the CUDA 13 function of this name.
#[allow(clippy::too_many_arguments)]
pub unsafe fn cudaMemcpyBatchAsync(
    dsts: *const *mut c_void,
    srcs: *const *const c_void,
    sizes: *const usize,
    count: usize,
    attrs: *mut cudaMemcpyAttributes,
    attrsIdxs: *mut usize,
    numAttrs: usize,
    stream: cudaStream_t,
) -> cudaError_t {
    let (dsts, srcs, sizes) = (dsts.cast_mut(), srcs.cast_mut().cast(), sizes.cast_mut());
    // SAFETY: the caller upholds the contract. The three arrays are only read, though CUDA 12 does
    // not declare them `const`.
    unsafe {
        crate::cudaMemcpyBatchAsync(
            dsts, srcs, sizes, count, attrs, attrsIdxs, numAttrs, &mut 0, stream,
        )
    }
}

/// Enqueues a batch of 3D copies.
///
/// # Safety
///
/// As for the CUDA 13 function of this name.
pub unsafe fn cudaMemcpy3DBatchAsync(
    numOps: usize,
    opList: *mut cudaMemcpy3DBatchOp,
    flags: c_ulonglong,
    stream: cudaStream_t,
) -> cudaError_t {
    // SAFETY: the caller upholds the contract.
    unsafe { crate::cudaMemcpy3DBatchAsync(numOps, opList, &mut 0, flags, stream) }
}
