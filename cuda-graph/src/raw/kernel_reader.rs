//! Reading a kernel node through the driver. The runtime can read only its own `__global__`
//! functions, and not kernels from a module or from cuBLAS.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{mem, slice};

use cuda_graph_sys::driver::{
    CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT as BUFFER_POINTER,
    CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT as BUFFER_SIZE, CU_LAUNCH_PARAM_END_AS_INT as END,
    CUDA_KERNEL_NODE_PARAMS_v2 as KernelParams,
};
use cuda_graph_sys::{cudaError_t, cudaLaunchAttributeID as Id, cudaLaunchAttributeValue as Value};
use rustc_hash::FxHashMap;

use super::{ForeignKernel, RawNode};
use crate::error::Result;
use crate::kernel::{Dim3, DriverFunction, LaunchConfig, RawAttribute};
use crate::runtime::{cuda, driver, out};

/// CUDA cannot list a node's attributes, so every number below this is tried. CUDA 13.0 uses half of them.
const ATTRIBUTE_IDS: u32 = 32;

/// A bit for each number in the upper half that CUDA has refused, and so does not use. A refusal takes far longer
/// than an answer.
static REFUSED_IDS: AtomicU32 = AtomicU32::new(0);

pub(super) struct KernelReader {
    /// The functions so far, by the addresses of their handles.
    functions: FxHashMap<usize, Arc<DriverFunction>>,
    /// The attributes that are wanted, less those that CUDA has refused to read.
    attribute_ids: Vec<Id>,
}

/// By default only the attributes are read that decide how a graph is instantiated and updated.
impl Default for KernelReader {
    fn default() -> Self {
        Self {
            functions: FxHashMap::default(),
            attribute_ids: vec![
                Id::cudaLaunchAttributeClusterDimension,
                Id::cudaLaunchAttributePriority,
            ],
        }
    }
}

impl KernelReader {
    pub(super) fn with_all_attributes() -> Self {
        let refused = REFUSED_IDS.load(Ordering::Relaxed);
        let ids = (1..ATTRIBUTE_IDS).filter(|id| refused >> id & 1 == 0);
        Self {
            attribute_ids: ids.map(|id| Id(id as _)).collect(),
            ..Self::default()
        }
    }

    /// What `node` launches, and its arguments end to end.
    ///
    /// # Safety
    /// `node` is a live kernel node, and no other thread uses its graph.
    pub(super) unsafe fn read(&mut self, node: RawNode) -> Result<(ForeignKernel, Vec<u8>)> {
        // SAFETY: the caller's promise. The node keeps its function loaded, and owns its arguments.
        unsafe {
            let launch: KernelParams =
                out(|launch| driver!(cuGraphKernelNodeGetParams(node.0, launch)))?;
            let function = match self.functions.entry(launch.func.addr()) {
                Entry::Occupied(known) => known.get().clone(),
                Entry::Vacant(new) => new
                    .insert(Arc::new(DriverFunction::of(launch.func)?))
                    .clone(),
            };
            let grid = [launch.gridDimX, launch.gridDimY, launch.gridDimZ];
            let block = [launch.blockDimX, launch.blockDimY, launch.blockDimZ];
            let mut config =
                LaunchConfig::new(grid, block).shared_memory(launch.sharedMemBytes as _);
            let attributes = self.read_attributes(node, &mut config)?;
            let arguments = arguments_of(&launch, &function);
            Ok((
                ForeignKernel {
                    function,
                    config,
                    attributes,
                },
                arguments,
            ))
        }
    }

    /// Puts into `config` the attributes that it can hold, and returns the others that are not at their default.
    ///
    /// # Safety
    /// As for [`read`](Self::read).
    unsafe fn read_attributes(
        &mut self,
        node: RawNode,
        config: &mut LaunchConfig,
    ) -> Result<Vec<RawAttribute>> {
        let (mut others, mut at) = (Vec::new(), 0);
        while let Some(&id) = self.attribute_ids.get(at) {
            // SAFETY: the caller's promise; the output is a valid place.
            let value = match out(|value| unsafe {
                cuda!(cudaGraphKernelNodeGetAttribute(node.0, id, value))
            }) {
                Err(error) if error.is(cudaError_t::cudaErrorInvalidValue) => {
                    self.attribute_ids.remove(at);
                    if id.0 > ATTRIBUTE_IDS / 2 {
                        REFUSED_IDS.fetch_or(1 << id.0, Ordering::Relaxed);
                    }
                    continue;
                }
                result => result?,
            };
            // SAFETY: the value started as zeros, so all its bytes are initialised.
            let bytes = unsafe { mem::transmute::<Value, [u8; size_of::<Value>()]>(value) };
            match id {
                _ if bytes == default_value(id) => {}
                Id::cudaLaunchAttributeCooperative => config.attributes.cooperative = true,
                Id::cudaLaunchAttributeClusterDimension => {
                    let sizes = bytemuck::pod_read_unaligned(&bytes[..size_of::<[u32; 3]>()]);
                    config.attributes.cluster = Some(Dim3(sizes));
                }
                _ => others.push((id, bytes)),
            }
            at += 1;
        }
        Ok(others)
    }
}

/// What an H100 gives for an attribute that was not set. On a device with other defaults, those are set again.
fn default_value(id: Id) -> [u8; size_of::<Value>()] {
    let mut bytes = [0; size_of::<Value>()];
    match id {
        Id::cudaLaunchAttributeClusterSchedulingPolicyPreference => bytes[0] = 1,
        Id::cudaLaunchAttributeMemSyncDomainMap => bytes[1] = 1,
        _ => {}
    }
    bytes
}

/// The arguments end to end, with no padding between them.
///
/// # Safety
/// `launch` was read from a node of `function` that is still live.
unsafe fn arguments_of(launch: &KernelParams, function: &DriverFunction) -> Vec<u8> {
    // SAFETY: the caller's promise.
    let (packed, mut all) = (unsafe { packed_arguments(launch) }, Vec::new());
    for (index, parameter) in function.parameters.iter().enumerate() {
        let end = all.len() + parameter.len();
        if let Some(block) = packed {
            all.extend(block.iter().skip(parameter.start).take(parameter.len()));
        } else if !launch.kernelParams.is_null() {
            // SAFETY: the node owns a copy of each argument, and an array of pointers to them.
            all.extend(unsafe {
                slice::from_raw_parts(
                    (*launch.kernelParams.add(index)).cast::<u8>(),
                    parameter.len(),
                )
            });
        }
        // A block may stop short of the padding at the end of the last parameter.
        all.resize(end, 0);
    }
    all
}

/// The arguments, if they were passed as one block, as cuBLAS does for some kernels.
///
/// # Safety
/// `launch` was read from a node that is still live.
unsafe fn packed_arguments(launch: &KernelParams) -> Option<&[u8]> {
    let (mut extra, mut start, mut bytes) = (launch.extra, None, None);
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

/// The name of a node's kernel, or `None` if the driver does not say.
///
/// # Safety
/// `node` is a live kernel node, and no other thread uses its graph.
pub(crate) unsafe fn kernel_name(node: RawNode) -> Option<String> {
    // SAFETY: the caller's promise. The node keeps its function loaded.
    unsafe {
        let launch: KernelParams =
            out(|launch| driver!(cuGraphKernelNodeGetParams(node.0, launch))).ok()?;
        DriverFunction::name_of(launch.func).ok()
    }
}
