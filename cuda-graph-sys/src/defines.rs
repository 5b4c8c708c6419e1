//! The C macros that bindgen cannot translate. `tests/abi.rs` compares them with the headers.

use core::ffi::c_int;
use core::ptr::without_provenance_mut;

use crate::types::{cudaLaunchAttributeID, cudaLaunchAttributeValue, cudaStream_t};

/// The default stream that synchronises with every blocking stream.
pub const cudaStreamLegacy: cudaStream_t = without_provenance_mut(1);
/// The calling thread's own default stream.
pub const cudaStreamPerThread: cudaStream_t = without_provenance_mut(2);

/// The device ordinal that stands for the CPU.
pub const cudaCpuDeviceId: c_int = -1;
/// The device ordinal that stands for no device.
pub const cudaInvalidDeviceId: c_int = -2;

/// Names an attribute of a stream.
pub type cudaStreamAttrID = cudaLaunchAttributeID;
/// The value of an attribute of a stream.
pub type cudaStreamAttrValue = cudaLaunchAttributeValue;
/// Names an attribute of a kernel node.
pub type cudaKernelNodeAttrID = cudaLaunchAttributeID;
/// The value of an attribute of a kernel node.
pub type cudaKernelNodeAttrValue = cudaLaunchAttributeValue;
