//! Reading graphs back.

use std::iter;

use cuda_graph_sys::{
    compat, cudaGraph_t, cudaGraphEdgeData, cudaGraphNode_t, cudaGraphNodeType,
    cudaKernelNodeParams, cudaLaunchAttributeID as Id, cudaLaunchAttributeValue,
    cudaLaunchMemSyncDomain, cudaMemAllocNodeParams, cudaMemcpy3DParms, cudaMemcpyKind,
    cudaMemsetParams,
};

use super::argument::{Out, pointer};
use super::graph::kernel_of;
use crate::model::Lock;
use crate::model::error::{Code, INVALID, Result, ensure};
use crate::model::graph::{Kind, is_plain, node_handle, split_node};
use crate::model::handle::Handle;
use crate::model::work::Work;

/// Fills `out` with handles, and what is left of it with nulls.
///
/// # Safety
///
/// `out` is null or has room for `room` elements.
unsafe fn list(
    out: &Out<cudaGraphNode_t>,
    room: usize,
    graph: Handle,
    indices: impl Iterator<Item = usize>,
) {
    let handles = indices
        .map(|index| node_handle(graph, index))
        .chain(iter::repeat(0));
    // SAFETY: the caller's promise.
    unsafe { out.offer_all(room, handles.map(pointer)) };
}

/// # Safety
///
/// `out` is null or has room for `count` elements.
pub unsafe fn nodes(
    sim: &mut Lock,
    graph: Handle,
    out: Out<cudaGraphNode_t>,
    count: Option<&mut usize>,
) -> Result {
    let (count, len) = (count.ok_or(INVALID)?, sim.graphs.get(graph)?.nodes.len());
    // SAFETY: the caller's promise.
    unsafe { list(&out, *count, graph, 0..len) };
    *count = if out.is_wanted() {
        len.min(*count)
    } else {
        len
    };
    Ok(())
}

/// # Safety
///
/// Each array is null or has room for `count` elements.
pub unsafe fn edges(
    sim: &mut Lock,
    graph: Handle,
    from: Out<cudaGraphNode_t>,
    to: Out<cudaGraphNode_t>,
    data: Out<cudaGraphEdgeData>,
    count: Option<&mut usize>,
) -> Result {
    let count = count.ok_or(INVALID)?;
    let nodes = sim.graphs.get(graph)?.nodes.iter().enumerate();
    let edges: Vec<_> = nodes
        .flat_map(|(to, node)| node.edges.iter().map(move |edge| (edge, to)))
        .collect();
    ensure(
        from.is_wanted() == to.is_wanted() && (from.is_wanted() || !data.is_wanted()),
        INVALID,
    )?;
    let lossless =
        data.is_wanted() || !from.is_wanted() || edges.iter().all(|(edge, _)| is_plain(&edge.data));
    ensure(lossless, Code::cudaErrorLossyQuery)?;
    // SAFETY: the caller's promise.
    unsafe {
        list(
            &from,
            *count,
            graph,
            edges.iter().map(|(edge, _)| edge.from),
        );
        list(&to, *count, graph, edges.iter().map(|&(_, to)| to));
        data.offer_all(*count, edges.iter().map(|(edge, _)| edge.data));
    }
    *count = if from.is_wanted() {
        edges.len().min(*count)
    } else {
        edges.len()
    };
    Ok(())
}

/// # Safety
///
/// Each array is null or has room for `count` elements.
pub unsafe fn dependencies(
    sim: &mut Lock,
    node: Handle,
    out: Out<cudaGraphNode_t>,
    data: Out<cudaGraphEdgeData>,
    count: Option<&mut usize>,
) -> Result {
    let (count, edges) = (count.ok_or(INVALID)?, &sim.node(node)?.edges);
    ensure(out.is_wanted() || !data.is_wanted(), INVALID)?;
    let lossless =
        data.is_wanted() || !out.is_wanted() || edges.iter().all(|edge| is_plain(&edge.data));
    ensure(lossless, Code::cudaErrorLossyQuery)?;
    // SAFETY: the caller's promise.
    unsafe {
        list(
            &out,
            *count,
            split_node(node).0,
            edges.iter().map(|edge| edge.from),
        );
        data.offer_all(*count, edges.iter().map(|edge| edge.data));
    }
    *count = edges
        .len()
        .min(if out.is_wanted() { *count } else { usize::MAX });
    Ok(())
}

/// Gives only the addresses and the shape.
pub fn copy(sim: &mut Lock, node: Handle, out: Out<cudaMemcpy3DParms>) -> Result {
    let Kind::Work(Work::Copy(copy)) = &sim.node(node)?.kind else {
        return Err(INVALID.into());
    };
    let mut params = cudaMemcpy3DParms {
        kind: cudaMemcpyKind::cudaMemcpyDefault,
        ..Default::default()
    };
    (params.srcPtr.ptr, params.dstPtr.ptr) = (pointer(copy.from.address), pointer(copy.to.address));
    (params.srcPtr.pitch, params.dstPtr.pitch) = (copy.from.pitch, copy.to.pitch);
    let extent = &mut params.extent;
    (extent.width, extent.height, extent.depth) = (copy.shape.width, copy.shape.height, 1);
    out.set(params)
}

pub fn fill(sim: &mut Lock, node: Handle, out: Out<cudaMemsetParams>) -> Result {
    let Kind::Work(Work::Fill(fill)) = &sim.node(node)?.kind else {
        return Err(INVALID.into());
    };
    out.set(cudaMemsetParams {
        dst: pointer(fill.to.address),
        pitch: fill.to.pitch,
        value: fill.value,
        elementSize: fill.element as u32,
        width: fill.shape.width / fill.element,
        height: fill.shape.height,
    })
}

pub fn node_type(sim: &mut Lock, node: Handle, out: Out<cudaGraphNodeType>) -> Result {
    out.set(sim.node(node)?.kind.node_type())
}

pub fn child(sim: &mut Lock, node: Handle, out: Out<cudaGraph_t>) -> Result {
    match sim.node(node)?.kind {
        Kind::Child(graph) => out.set_pointer(graph),
        _ => Err(INVALID.into()),
    }
}

/// The runtime reads back only its own `__global__` functions, and all kernels here are from modules.
pub fn kernel_params(sim: &mut Lock, node: Handle, _: Out<cudaKernelNodeParams>) -> Result {
    kernel_of(sim, node)?;
    Err(Code::cudaErrorInvalidDeviceFunction.into())
}

pub fn kernel_attribute(
    sim: &mut Lock,
    node: Handle,
    id: Id,
    out: Out<cudaLaunchAttributeValue>,
) -> Result {
    let attributes = kernel_of(sim, node)?.attributes;
    let mut value = cudaLaunchAttributeValue::default();
    match id {
        Id::cudaLaunchAttributeCooperative => value.cooperative = attributes.cooperative.into(),
        Id::cudaLaunchAttributePriority => value.priority = attributes.priority,
        Id::cudaLaunchAttributeClusterDimension => {
            [value.clusterDim.x, value.clusterDim.y, value.clusterDim.z] =
                attributes.cluster.unwrap_or_default();
        }
        Id::cudaLaunchAttributeMemSyncDomain => {
            value.memSyncDomain = cudaLaunchMemSyncDomain(attributes.sync_domain)
        }
        // The driver refuses an attribute that nodes do not have, and the model's nodes have no others.
        _ => return Err(INVALID.into()),
    }
    out.set(value)
}

/// Gives only the address, the size and the device.
pub fn allocation(sim: &mut Lock, node: Handle, out: Out<cudaMemAllocNodeParams>) -> Result {
    let Kind::Work(Work::Allocate(address)) = sim.node(node)?.kind else {
        return Err(INVALID.into());
    };
    let block = sim.memory.block(address);
    let mut params = cudaMemAllocNodeParams {
        dptr: pointer(address),
        bytesize: block.len,
        ..Default::default()
    };
    params.poolProps.location = compat::device_location(block.device as i32);
    out.set(params)
}

/// # Safety
///
/// `out` has room for a pointer.
pub unsafe fn freed_address(sim: &mut Lock, node: Handle, out: *mut std::ffi::c_void) -> Result {
    let Kind::Work(Work::Free(address)) = sim.node(node)?.kind else {
        return Err(INVALID.into());
    };
    // SAFETY: the caller's promise.
    unsafe { out.cast::<usize>().write(address) };
    Ok(())
}
