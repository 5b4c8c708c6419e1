//! Reads `cudaGraphNodeParams`, for the kinds of node that own no graph.

use std::sync::Arc;

use cuda_graph_sys::{
    compat, cudaGraphNodeParams, cudaGraphNodeType as Type, cudaMemcpy3DParms, cudaPitchedPtr,
    cudaPos,
};

use super::argument::extent;
use super::{copy, launch};
use crate::model::Lock;
use crate::model::error::{INVALID, Result, ensure, unmodelled};
use crate::model::graph::Kind;
use crate::model::kernel::{Attributes, Geometry};
use crate::model::transfer::{Fill, Shape, Transfer};
use crate::model::work::{HostFunction, Work};

/// A kernel gets `attributes`, which the parameters do not include.
///
/// # Safety
///
/// The member that `params.type_` names is initialised, and valid as `cudaGraphAddNode` requires.
pub unsafe fn read(
    sim: &Lock,
    params: &cudaGraphNodeParams,
    attributes: Attributes,
) -> Result<Kind> {
    ensure(params.reserved0 == [0; 3] && params.reserved2 == 0, INVALID)?;
    let members = &params.__bindgen_anon_1;
    let event =
        |event: cuda_graph_sys::cudaEvent_t| sim.events.get(event.addr()).map(|_| event.addr());
    // SAFETY: each arm reads the member that the type names, whose pointers the caller vouches for.
    unsafe {
        Ok(Kind::Work(match params.type_ {
            Type::cudaGraphNodeTypeEmpty => Work::Nothing,
            Type::cudaGraphNodeTypeEventRecord => {
                return event(members.eventRecord.event).map(Kind::Record);
            }
            Type::cudaGraphNodeTypeWaitEvent => {
                return event(members.eventWait.event).map(Kind::Wait);
            }
            Type::cudaGraphNodeTypeMemcpy => transfer(sim, &members.memcpy.copyParams)?,
            Type::cudaGraphNodeTypeKernel if !members.kernel.extra.is_null() => {
                return unmodelled("extra");
            }
            Type::cudaGraphNodeTypeKernel => {
                let kernel = &members.kernel;
                let (grid, block) = (extent(kernel.gridDim), extent(kernel.blockDim));
                let geometry = Geometry {
                    grid,
                    block,
                    shared: kernel.sharedMemBytes as usize,
                };
                let function = compat::kernel_node_func(kernel).addr();
                launch::prepare(sim, function, geometry, attributes, kernel.kernelParams)?
            }
            Type::cudaGraphNodeTypeMemset => {
                let (fill, element) = (&members.memset, members.memset.elementSize as usize);
                let shape = Shape {
                    width: fill.width.saturating_mul(element),
                    height: fill.height,
                };
                let to = (fill.dst.addr(), fill.pitch);
                let fill = Fill::new(&sim.memory, to, shape, fill.value, element)?;
                ensure(!fill.to.lacks_memory(&sim.memory), INVALID)?;
                Work::Fill(fill)
            }
            Type::cudaGraphNodeTypeHost => {
                let data = members.host.userData.expose_provenance();
                Work::Host(HostFunction {
                    function: members.host.fn_.ok_or(INVALID)?,
                    data,
                })
            }
            other => return unmodelled(other),
        }))
    }
}

/// # Safety
///
/// A pageable side is valid during every launch.
unsafe fn transfer(sim: &Lock, params: &cudaMemcpy3DParms) -> Result<Work> {
    if !params.srcArray.is_null() || !params.dstArray.is_null() || params.extent.depth > 1 {
        return unmodelled("a copy of an array or in three dimensions");
    }
    ensure(params.extent.depth == 1, INVALID)?;
    let side = |base: cudaPitchedPtr, at: cudaPos| {
        (
            base.ptr.expose_provenance() + (at.z * base.ysize + at.y) * base.pitch + at.x,
            base.pitch,
        )
    };
    let (to, from) = (
        side(params.dstPtr, params.dstPos),
        side(params.srcPtr, params.srcPos),
    );
    let shape = Shape {
        width: params.extent.width,
        height: params.extent.height,
    };
    // SAFETY: the caller's promise.
    let transfer = unsafe { Transfer::new(&sim.memory, to, from, shape) }?;
    copy::check_direction(&transfer, params.kind)?;
    Ok(Work::Copy(Arc::new(transfer)))
}
