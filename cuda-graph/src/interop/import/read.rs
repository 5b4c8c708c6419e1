//! Copying a capture's nodes out of CUDA, and refusing those of which something would be lost.

use std::mem;
use std::ops::Range;
use std::sync::Arc;

use cuda_graph_sys::{
    self as sys, cudaError_t, cudaGraphNodeType as Type, cudaLaunchAttributeID as Id,
    cudaLaunchAttributeValue as Value,
};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::node::{CapturedEdge, CapturedKernel, CapturedNode, CapturedWork, FillRows, refusal};
use crate::device::Device;
use crate::error::Result;
use crate::kernel::{CapturedLaunch, Dim3, KernelInfo, LaunchConfig, RawAttribute};
use crate::op::CopyRows;
use crate::raw::{GraphSummary, KernelNode, RawGraph, RawNode, freed_address, node_type};
use crate::runtime::{cuda, out};

/// CUDA cannot list a node's attributes, so every number below this is tried. CUDA 13.0 uses half of them.
const ATTRIBUTE_IDS: u32 = 32;

/// Reads the captures of one import.
pub(super) struct CaptureReader {
    device: Device,
    /// By its handle, each kernel and where its parameters lie in a packed block.
    functions: FxHashMap<usize, (Arc<KernelInfo>, Vec<Range<usize>>)>,
    /// The attributes that CUDA has not yet refused to read.
    attribute_ids: Vec<Id>,
}

impl CaptureReader {
    pub(super) fn new(device: Device) -> Self {
        Self {
            device,
            functions: FxHashMap::default(),
            attribute_ids: (1..ATTRIBUTE_IDS).map(|id| Id(id as _)).collect(),
        }
    }

    /// The nodes in the order of issue, without so many at the start and at the end.
    ///
    /// # Safety
    /// `graph` is live, and no other thread uses it.
    pub(super) unsafe fn read(
        &mut self,
        graph: sys::cudaGraph_t,
        [before, after]: [usize; 2],
    ) -> Result<Vec<CapturedNode>> {
        // SAFETY: the caller's promise.
        let (all, edges) = unsafe { (RawGraph::nodes_of(graph)?, RawGraph::edges_of(graph)?) };
        let raw = &all[before..all.len() - after];
        GraphSummary::check_limits(raw.len(), 0)?;
        let mut nodes = Vec::with_capacity(raw.len());
        for (index, &node) in raw.iter().enumerate() {
            // SAFETY: the caller's promise.
            let (work, arguments) = unsafe { self.read_work(index, node) }?;
            nodes.push(CapturedNode {
                index,
                work,
                arguments,
                sources: SmallVec::new(),
            });
        }
        let indices: FxHashMap<_, usize> = raw.iter().map(|node| node.0).zip(0..).collect();
        for (from, to, data) in edges {
            if let (Some(&from), Some(&to)) = (indices.get(&from.0), indices.get(&to.0)) {
                add_edge(&mut nodes[to], from, data)?;
            }
        }
        nodes
            .iter_mut()
            .for_each(|node| node.sources.sort_unstable());
        Ok(nodes)
    }

    /// # Safety
    /// `node` is live, and no other thread uses its graph.
    unsafe fn read_work(&mut self, index: usize, node: RawNode) -> Result<(CapturedWork, Vec<u8>)> {
        let words = |words: &[usize]| bytemuck::cast_slice(words).to_vec();
        // SAFETY: the caller's promise; each call is for the node's type, and the outputs are valid places.
        unsafe {
            Ok(match node_type(node)? {
                Type::cudaGraphNodeTypeKernel => self.read_kernel(index, node)?,
                Type::cudaGraphNodeTypeMemcpy => {
                    let copy = out(|copy| cuda!(cudaGraphMemcpyNodeGetParams(node.0, copy)))?;
                    let (rows, addresses) = copy_rows(index, &copy)?;
                    (CapturedWork::Copy(rows), words(&addresses))
                }
                Type::cudaGraphNodeTypeMemset => {
                    let fill: sys::cudaMemsetParams =
                        out(|fill| cuda!(cudaGraphMemsetNodeGetParams(node.0, fill)))?;
                    let rows = FillRows {
                        value: fill.value,
                        element: fill.elementSize,
                        width: fill.width,
                        height: fill.height,
                        pitch: fill.pitch,
                    };
                    (CapturedWork::Fill(rows), words(&[fill.dst.addr()]))
                }
                Type::cudaGraphNodeTypeMemAlloc => {
                    let params: sys::cudaMemAllocNodeParams =
                        out(|params| cuda!(cudaGraphMemAllocNodeGetParams(node.0, params)))?;
                    let (bytes, location) = (params.bytesize, &params.poolProps.location);
                    let work = CapturedWork::Allocate { bytes };
                    if location.type_ != sys::cudaMemLocationType::cudaMemLocationTypeDevice
                        || sys::compat::location_id(location) != self.device.raw()
                        || params.accessDescCount > 0
                    {
                        let reason = "it is not for this device alone, as scratch is";
                        return Err(refusal(index, work, reason));
                    }
                    (work, words(&[params.dptr.addr()]))
                }
                Type::cudaGraphNodeTypeMemFree => {
                    let address = freed_address(node)?;
                    (CapturedWork::Free, words(&[address]))
                }
                Type::cudaGraphNodeTypeEmpty => (CapturedWork::Empty, Vec::new()),
                other => {
                    let reason = "only kernels, copies, fills, allocations and frees can be imported. \
                                  Import the work around it, and record the parts as children";
                    return Err(refusal(index, describe(other), reason));
                }
            })
        }
    }

    /// # Safety
    /// `node` is a live kernel node, and no other thread uses its graph.
    unsafe fn read_kernel(
        &mut self,
        index: usize,
        node: RawNode,
    ) -> Result<(CapturedWork, Vec<u8>)> {
        // SAFETY: the caller's promise.
        let (launch, mut attributes) = unsafe { (KernelNode::read(node)?, self.attributes(node)?) };
        let handle = launch.function();
        if !self.functions.contains_key(&handle.0.addr()) {
            let (name, places) = (launch.name()?, launch.parameters()?);
            if is_of_nccl(&name) {
                let reason = "NCCL's kernels share state that their arguments do not show";
                return Err(refusal(index, format_args!("kernel {name:?}"), reason));
            }
            let sizes: Vec<usize> = places.iter().map(Range::len).collect();
            let plain = CapturedLaunch::default();
            let function = KernelInfo::of_capture(self.device, handle, &name, &sizes, plain);
            self.functions
                .insert(handle.0.addr(), (Arc::new(function), places));
        }
        let (function, places) = &self.functions[&handle.0.addr()];
        let mut arguments = Vec::with_capacity(function.parameters.iter().sum());
        // SAFETY: the places are this kernel's.
        unsafe { launch.for_each_argument(places, |bytes| arguments.extend_from_slice(bytes)) };
        let mut config = launch.config();
        attributes.retain(|attribute| !move_into(&mut config, attribute));
        let is_updated_on_device = (attributes.iter())
            .any(|&(id, _)| id == Id::cudaLaunchAttributeDeviceUpdatableKernelNode);
        let work = CapturedWork::Kernel(CapturedKernel {
            function: function.clone(),
            config,
            attributes,
        });
        if is_updated_on_device {
            let reason = "other kernels may change it, through a handle that only the capture's own node has";
            return Err(refusal(index, work, reason));
        }
        Ok((work, arguments))
    }

    /// Those that do not have their default value.
    ///
    /// # Safety
    /// `node` is a live kernel node, and no other thread uses its graph.
    unsafe fn attributes(&mut self, node: RawNode) -> Result<Vec<RawAttribute>> {
        let (mut attributes, mut at) = (Vec::new(), 0);
        while let Some(&id) = self.attribute_ids.get(at) {
            // SAFETY: the caller's promise. The value starts as zeros, so all its bytes are initialised.
            let read = unsafe {
                out(|value| cuda!(cudaGraphKernelNodeGetAttribute(node.0, id, value)))
                    .map(|value| mem::transmute::<Value, [u8; size_of::<Value>()]>(value))
            };
            match read {
                Ok(bytes) => {
                    attributes.extend((bytes != default_value(id)).then_some((id, bytes)));
                    at += 1;
                }
                Err(error) if error.is(cudaError_t::cudaErrorInvalidValue) => {
                    self.attribute_ids.remove(at);
                }
                Err(error) => return Err(error),
            }
        }
        Ok(attributes)
    }
}

/// NCCL's kernels are global functions whose names start with `nccl`. Mangling puts `_Z` and a length before that.
fn is_of_nccl(name: &str) -> bool {
    let name = name.strip_prefix("_Z").unwrap_or(name);
    name.trim_start_matches(|digit: char| digit.is_ascii_digit())
        .starts_with("nccl")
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

/// Gives `config` the attribute, and returns true, if it is one that a config can hold.
fn move_into(config: &mut LaunchConfig, (id, bytes): &RawAttribute) -> bool {
    match *id {
        Id::cudaLaunchAttributeCooperative => config.attributes.cooperative = true,
        Id::cudaLaunchAttributeClusterDimension => {
            let sizes = bytemuck::pod_read_unaligned(&bytes[..size_of::<[u32; 3]>()]);
            config.attributes.cluster = Some(Dim3(sizes));
        }
        _ => return false,
    }
    true
}

/// The shape of a copy, and the first address of its source and of its target.
fn copy_rows(index: usize, copy: &sys::cudaMemcpy3DParms) -> Result<(CopyRows, [usize; 2])> {
    let sides = [(copy.srcPtr, copy.srcPos), (copy.dstPtr, copy.dstPos)];
    if copy.extent.depth > 1 || sides.iter().any(|(side, _)| side.ptr.is_null()) {
        let reason = "it has three dimensions, or one side is a CUDA array";
        return Err(refusal(index, "a copy", reason));
    }
    let rows = CopyRows {
        width: copy.extent.width,
        height: copy.extent.height,
        source_pitch: copy.srcPtr.pitch,
        target_pitch: copy.dstPtr.pitch,
    };
    let start = |(side, at): (sys::cudaPitchedPtr, sys::cudaPos)| {
        side.ptr.addr() + (at.z * side.ysize + at.y) * side.pitch + at.x
    };
    Ok((rows, sides.map(start)))
}

fn add_edge(node: &mut CapturedNode, from: usize, data: sys::cudaGraphEdgeData) -> Result<()> {
    if from >= node.index {
        return Err(node.refusal(format_args!(
            "it follows node {from}, which was added after it"
        )));
    }
    let is_programmatic = match u32::from(data.from_port) {
        sys::cudaGraphKernelNodePortDefault => false,
        sys::cudaGraphKernelNodePortProgrammatic => true,
        _ => {
            return Err(node.refusal(format_args!(
                "it waits only for node {from} to start, through a launch completion event"
            )));
        }
    };
    node.sources.push(CapturedEdge {
        from,
        is_programmatic,
    });
    Ok(())
}

fn describe(kind: Type) -> &'static str {
    match kind {
        Type::cudaGraphNodeTypeHost => "a host function",
        Type::cudaGraphNodeTypeGraph => "a child graph",
        Type::cudaGraphNodeTypeEventRecord | Type::cudaGraphNodeTypeWaitEvent => {
            "an external event"
        }
        Type::cudaGraphNodeTypeConditional => "a conditional",
        _ => "a semaphore or a stream memory operation",
    }
}
