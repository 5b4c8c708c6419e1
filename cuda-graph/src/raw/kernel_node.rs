//! Reading a kernel node through the driver. The runtime can read only its own `__global__`
//! functions, and not kernels from a module or from cuBLAS.

use std::ffi::{CStr, c_void};
use std::ops::Range;
use std::slice;

use cuda_graph_sys::cudaError_t;
use cuda_graph_sys::driver::{
    CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT as BUFFER_POINTER,
    CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT as BUFFER_SIZE, CU_LAUNCH_PARAM_END_AS_INT as END,
    CUDA_KERNEL_NODE_PARAMS_v2 as KernelParams,
};

use super::RawNode;
use crate::error::Result;
use crate::kernel::LaunchConfig;
use crate::runtime::{RawHandle, driver, out};

/// What a kernel node launches. It points into the node.
pub(crate) struct KernelNode(KernelParams);

impl KernelNode {
    /// # Safety
    /// `node` is a kernel node. While the result is used, it is live and no other thread uses its graph.
    pub(crate) unsafe fn read(node: RawNode) -> Result<Self> {
        // SAFETY: the caller's promise; the output is a valid place.
        out(|params| unsafe { driver!(cuGraphKernelNodeGetParams(node.0, params)) }).map(Self)
    }

    /// The driver's `CUfunction`.
    pub(crate) fn function(&self) -> RawHandle<c_void> {
        RawHandle(self.0.func.cast())
    }

    /// Its shape, without any attributes.
    pub(crate) fn config(&self) -> LaunchConfig {
        let node = &self.0;
        let grid = [node.gridDimX, node.gridDimY, node.gridDimZ];
        let block = [node.blockDimX, node.blockDimY, node.blockDimZ];
        LaunchConfig::new(grid, block).shared_memory(node.sharedMemBytes as _)
    }

    pub(crate) fn name(&self) -> Result<String> {
        // SAFETY: the function is that of a live node. The name is a C string that the driver owns.
        unsafe {
            let name = out(|name| driver!(cuFuncGetName(name, self.0.func)))?;
            Ok(CStr::from_ptr(name).to_string_lossy().into_owned())
        }
    }

    /// Where each parameter lies when the arguments are packed into one block.
    pub(crate) fn parameters(&self) -> Result<Vec<Range<usize>>> {
        let mut places = Vec::new();
        loop {
            let (mut offset, mut bytes) = (0, 0);
            // SAFETY: the function is that of a live node, and the outputs are valid places.
            match unsafe {
                driver!(cuFuncGetParamInfo(
                    self.0.func,
                    places.len(),
                    &mut offset,
                    &mut bytes
                ))
            } {
                Ok(()) => places.push(offset..offset + bytes),
                // CUDA has no other way to count them.
                Err(error) if error.is(cudaError_t::cudaErrorInvalidValue) => return Ok(places),
                Err(error) => return Err(error),
            }
        }
    }

    /// Visits the bytes of each argument.
    ///
    /// # Safety
    /// `places` are this kernel's [`parameters`](Self::parameters).
    pub(crate) unsafe fn for_each_argument(
        &self,
        places: &[Range<usize>],
        mut visit: impl FnMut(&[u8]),
    ) {
        if let Some(block) = self.packed_arguments() {
            // The block may stop short of padding at the end of the last parameter.
            let mut block = block.to_vec();
            block.resize(places.last().map_or(0, |last| last.end), 0);
            places.iter().for_each(|place| visit(&block[place.clone()]));
        } else if !self.0.kernelParams.is_null() {
            for (index, place) in places.iter().enumerate() {
                // SAFETY: the node owns a copy of each argument, and an array of pointers to them.
                visit(unsafe {
                    slice::from_raw_parts((*self.0.kernelParams.add(index)).cast(), place.len())
                });
            }
        }
    }

    /// Every word of its arguments that is placed as a pointer would be.
    pub(super) fn argument_words(&self) -> Result<Vec<usize>> {
        let (places, mut words) = (self.parameters()?, Vec::new());
        let add = |bytes: &[u8]| {
            words.extend(
                bytes
                    .as_chunks()
                    .0
                    .iter()
                    .copied()
                    .map(usize::from_ne_bytes),
            )
        };
        // SAFETY: the places are this kernel's.
        unsafe { self.for_each_argument(&places, add) };
        Ok(words)
    }

    /// The arguments, if they were passed as one block, as cuBLAS does for some kernels.
    fn packed_arguments(&self) -> Option<&[u8]> {
        let (mut extra, mut start, mut bytes) = (self.0.extra, None, None);
        // SAFETY: `extra` is null, or pairs of keys and values in any order, which a lone key ends. The node owns
        // the block that they describe.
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
            Some(slice::from_raw_parts(
                start.filter(|start| !start.is_null())?.cast(),
                bytes?,
            ))
        }
    }
}

/// The name of a node's kernel, or `None` if the driver does not say.
///
/// # Safety
/// `node` is a live kernel node, and no other thread uses its graph.
pub(crate) unsafe fn kernel_name(node: RawNode) -> Option<String> {
    // SAFETY: the caller's promise.
    unsafe { KernelNode::read(node) }.ok()?.name().ok()
}
