//! Reading a capture's nodes and edges, and refusing any of which something would be lost.

use cuda_graph_sys::{self as sys, cudaLaunchAttributeID};
use smallvec::SmallVec;

use super::node::{CapturedEdge, CapturedNode};
use crate::device::Device;
use crate::error::Result;
use crate::kernel::readable_name;
use crate::raw::{ForeignNode, ForeignWork, NodeReader, RawGraph, WORD};

/// The nodes of `graph` in the order of issue, without so many at the start and at the end.
///
/// # Safety
/// `graph` is live, and no other thread uses it.
pub(super) unsafe fn read_capture(
    device: Device,
    graph: sys::cudaGraph_t,
    [before, after]: [usize; 2],
) -> Result<Vec<CapturedNode>> {
    // SAFETY: the caller's promise.
    let all = unsafe { RawGraph::nodes_of(graph) }?;
    let handles = &all[before..all.len() - after];
    // SAFETY: as above.
    let edges = unsafe { RawGraph::edges_among(graph, handles) }?;
    // SAFETY: as above.
    let read = unsafe { NodeReader::with_all_attributes().read(handles, 0) }?;
    let mut nodes = Vec::with_capacity(read.len());
    for (index, node) in read.into_iter().enumerate() {
        let (objection, sources) = (objection_to(device, &node), SmallVec::new());
        nodes.push(CapturedNode {
            index,
            node,
            sources,
        });
        if let Some(reason) = objection {
            return Err(nodes[index].refusal(reason));
        }
    }
    for (from, to, data) in edges {
        add_edge(&mut nodes[to], from, data)?;
    }
    for node in &mut nodes {
        node.sources.sort_unstable();
    }
    Ok(nodes)
}

/// Why a recording on `device` cannot stand for `node`, if it cannot.
fn objection_to(device: Device, node: &ForeignNode) -> Option<&'static str> {
    let updatable = cudaLaunchAttributeID::cudaLaunchAttributeDeviceUpdatableKernelNode;
    Some(match &node.work {
        ForeignWork::Kernel(kernel) if readable_name(&kernel.function.name).starts_with("nccl") => {
            "NCCL's kernels share state that their arguments do not show"
        }
        ForeignWork::Kernel(kernel) if kernel.attributes.iter().any(|&(id, _)| id == updatable) => {
            "other kernels may change it, through a handle that only the capture's own node has"
        }
        ForeignWork::Copy(copy) if copy.layers > 1 || node.word(0) == 0 || node.word(WORD) == 0 => {
            "it has three dimensions, or one side is a CUDA array"
        }
        ForeignWork::Allocate { device: owner, .. } if *owner != Some(device.raw()) => {
            "it is not for this device alone, as scratch is"
        }
        ForeignWork::Child(_) | ForeignWork::Other(_) => {
            "only kernels, copies, fills, allocations and frees can be imported. Import the work around it, and \
             record the parts as children"
        }
        _ => return None,
    })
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
