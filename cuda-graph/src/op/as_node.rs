//! An operation, as the parameters of a node.

use std::ffi::c_void;

use cuda_graph_sys::driver::{CUDA_KERNEL_NODE_PARAMS_v2 as DriverKernelParams, CUfunction};
use cuda_graph_sys::{self as sys, cudaGraphNodeParams as Params, cudaGraphNodeType as Type};

use super::kernel_call::{launch_attributes, with_fill_launch, with_pointers};
use super::{Action, Arg, ConditionalKind, HostCall, Op};
use crate::error::{Error, Refusal, Result};
use crate::kernel::{DriverFunction, KernelInfo, LaunchConfig, as_attribute};
use crate::memory::Region;
use crate::raw::{CopyRows, RawNode};
use crate::runtime::{RawHandle, cuda, driver, first_or_null, out, unlinking};

/// What a node does.
pub(crate) enum NodeParams<'a> {
    /// A launch, which goes to the runtime or to the driver.
    Kernel(KernelNode<'a>),
    Other(&'a mut Params),
}

pub(crate) struct KernelNode<'a> {
    kernel: &'a KernelInfo,
    config: &'a LaunchConfig,
    args: *mut *mut c_void,
}

/// Lends `call` the parameters, for adding a node or for setting one.
pub(crate) fn with_params<T>(
    op: Op<'_>,
    address: &impl Fn(&Region<'_>) -> usize,
    call: impl FnOnce(NodeParams<'_>) -> Result<T>,
) -> Result<T> {
    let pointer = |index| address(op.region(index)) as *mut c_void;
    let mut params = Params::default();
    let body = &mut params.__bindgen_anon_1;
    params.type_ = match (op.action, op.args) {
        _ if op.does_nothing() => Type::cudaGraphNodeTypeEmpty,
        (Action::Kernel(kernel, config), args) => {
            return with_pointers(args, address, |args| {
                call(NodeParams::Kernel(KernelNode {
                    kernel,
                    config,
                    args,
                }))
            });
        }
        (Action::Fill(Some(fill)), _) => {
            return with_fill_launch(op, fill, address, |config, args| {
                call(NodeParams::Kernel(KernelNode {
                    kernel: &fill.0,
                    config,
                    args,
                }))
            });
        }
        (Action::Fill(None), [_, Arg::Value(pattern), ..]) => {
            let mut value = [0; 4];
            value[..pattern.len()].copy_from_slice(pattern);
            let mut fill = sys::cudaMemsetParamsV2::default();
            (fill.dst, fill.value, fill.elementSize) =
                (pointer(0), u32::from_le_bytes(value), pattern.len() as u32);
            (fill.width, fill.height) = (op.region(0).span.len() / pattern.len(), 1);
            body.memset = fill;
            Type::cudaGraphNodeTypeMemset
        }
        (Action::Copy(rows), _) => {
            let len = op.region(0).span.len();
            // A pitch of 0 is how CUDA spells a flat copy, which has no limit on its width.
            let rows = rows.unwrap_or(CopyRows {
                width: len,
                height: 1,
                source_pitch: 0,
                target_pitch: 0,
            });
            let CopyRows { width, height, .. } = rows;
            let pitched = |ptr, pitch| sys::cudaPitchedPtr {
                ptr,
                pitch,
                xsize: width,
                ysize: height,
            };
            let mut copy = sys::cudaMemcpyNodeParams::default();
            copy.copyParams.srcPtr = pitched(pointer(0), rows.source_pitch);
            copy.copyParams.dstPtr = pitched(pointer(1), rows.target_pitch);
            copy.copyParams.extent = sys::cudaExtent {
                width,
                height,
                depth: 1,
            };
            copy.copyParams.kind = sys::cudaMemcpyKind::cudaMemcpyDefault;
            body.memcpy = copy;
            Type::cudaGraphNodeTypeMemcpy
        }
        (Action::Host(host), _) => {
            body.host.fn_ = Some(HostCall::trampoline);
            body.host.userData = host.user_data();
            Type::cudaGraphNodeTypeHost
        }
        (Action::Record(event), _) => {
            body.eventRecord.event = event.as_raw();
            Type::cudaGraphNodeTypeEventRecord
        }
        (Action::Wait(event), _) => {
            body.eventWait.event = event.as_raw();
            Type::cudaGraphNodeTypeWaitEvent
        }
        (Action::Conditional(branching, bodies), _) => {
            let mut node = sys::cudaConditionalNodeParams::default();
            (node.handle, node.size) = (pointer(0) as _, bodies.len() as u32);
            node.type_ = match branching {
                ConditionalKind::If => sys::cudaGraphConditionalNodeType::cudaGraphCondTypeIf,
                ConditionalKind::While => sys::cudaGraphConditionalNodeType::cudaGraphCondTypeWhile,
                ConditionalKind::Switch => {
                    sys::cudaGraphConditionalNodeType::cudaGraphCondTypeSwitch
                }
            };
            body.conditional = node;
            Type::cudaGraphNodeTypeConditional
        }
        (action, _) => {
            let unknown = || {
                Error::refused(
                    Refusal::Unsupported,
                    "other code made the node, so its parameters are unknown",
                )
            };
            return action.graph().ok_or_else(unknown)?.copy_with(|child| {
                params.type_ = Type::cudaGraphNodeTypeGraph;
                params.__bindgen_anon_1.graph.graph = child;
                // Setting a child may let go of the old one.
                unlinking(|| call(NodeParams::Other(&mut params)))
            });
        }
    };
    call(NodeParams::Other(&mut params))
}

impl KernelNode<'_> {
    fn for_runtime(&self) -> Params {
        let mut node = sys::cudaKernelNodeParamsV2::default();
        sys::compat::set_kernel_node_func(&mut node, self.kernel.raw.0);
        (node.gridDim, node.blockDim) = (self.config.grid.raw(), self.config.block.raw());
        (node.sharedMemBytes, node.kernelParams) = (self.config.shared_bytes, self.args);
        let mut params = Params {
            type_: Type::cudaGraphNodeTypeKernel,
            ..Default::default()
        };
        params.__bindgen_anon_1.kernel = node;
        params
    }

    #[inline]
    fn for_driver(&self, func: CUfunction) -> DriverKernelParams {
        let mut node = DriverKernelParams {
            func,
            ..Default::default()
        };
        [node.gridDimX, node.gridDimY, node.gridDimZ] = self.config.grid.0;
        [node.blockDimX, node.blockDimY, node.blockDimZ] = self.config.block.0;
        (node.sharedMemBytes, node.kernelParams) = (self.config.shared_bytes, self.args);
        node
    }

    /// # Safety
    /// As for [`NodeParams::add_node`]. The kernel's handle is a `CUfunction`.
    unsafe fn add_with_driver(
        &self,
        graph: sys::cudaGraph_t,
        deps: &[RawNode],
        data: &[sys::cudaGraphEdgeData],
    ) -> Result<sys::cudaGraphNode_t> {
        let params = self.for_driver(self.kernel.raw.0.cast());
        // The driver's call takes no edge data.
        let plain = if data.is_empty() { deps } else { &[] };
        let (from, count) = (first_or_null(plain).cast(), plain.len());
        // SAFETY: the caller's promise; a `RawHandle` has the layout of its pointer.
        unsafe {
            let add =
                || out(|node| driver!(cuGraphAddKernelNode(node, graph, from, count, &params)));
            let node = DriverFunction::with_shared_memory(params.func, params.sharedMemBytes, add)?;
            // One at a time, since CUDA 13.0 can lose the programmatic edges of a call that mixes kinds.
            for (from, data) in deps.iter().zip(data) {
                cuda!(compat::cudaGraphAddDependencies(
                    graph, &from.0, &node, data, 1
                ))?;
            }
            Ok(node)
        }
    }
}

impl NodeParams<'_> {
    /// # Safety
    /// `graph` is live and no other thread uses it, `deps` are its nodes, `data` is empty or as long as
    /// `deps`, and what the parameters point at is valid.
    pub(crate) unsafe fn add_node(
        &mut self,
        graph: sys::cudaGraph_t,
        deps: &[RawNode],
        data: &[sys::cudaGraphEdgeData],
    ) -> Result<RawNode> {
        let (from, data_or_null) = (first_or_null(deps).cast(), first_or_null(data));
        // SAFETY: the caller's promise; a `RawHandle` has the layout of its pointer.
        let node = unsafe {
            let add = |params: &mut Params| {
                out(|node| {
                    cuda!(compat::cudaGraphAddNode(
                        node,
                        graph,
                        from,
                        data_or_null,
                        deps.len(),
                        params
                    ))
                })
            };
            match self {
                Self::Kernel(node) if node.kernel.is_driver_function => {
                    node.add_with_driver(graph, deps, data)
                }
                // Other code can read a node back with the runtime only if the runtime has added it.
                Self::Kernel(node) => add(&mut node.for_runtime()),
                Self::Other(params) => add(params),
            }
        };
        node.map(RawHandle)
    }

    /// # Safety
    /// `node` is of the graph that `exec` was made from, no other thread uses either, and what the parameters
    /// point at is valid.
    #[inline]
    pub(crate) unsafe fn set_node(self, exec: sys::cudaGraphExec_t, node: RawNode) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            let set = |params: &mut Params| cuda!(cudaGraphExecNodeSetParams(exec, node.0, params));
            match self {
                Self::Kernel(launch) => match launch.kernel.function {
                    Some(function) => {
                        let params = launch.for_driver(function.0);
                        DriverFunction::with_shared_memory(
                            params.func,
                            params.sharedMemBytes,
                            || {
                                driver!(cuGraphExecKernelNodeSetParams(exec, node.0, &params)
                                    as cudaGraphExecNodeSetParams)
                            },
                        )
                    }
                    None => set(&mut launch.for_runtime()),
                },
                Self::Other(params) => set(params),
            }
        }
    }
}

/// # Safety
/// `node` was added for `op`, and no other thread uses its graph.
pub(crate) unsafe fn set_attributes(
    node: RawNode,
    op: Op<'_>,
    address: &impl Fn(&Region<'_>) -> usize,
) -> Result<()> {
    let Action::Kernel(function, config) = op.action else {
        return Ok(());
    };
    if config.attributes.is_plain() && function.raw_attributes.is_empty() {
        return Ok(());
    }
    let of_config = launch_attributes(&config.attributes, function.device, op.l2_span(address))?;
    let raw = function.raw_attributes.iter().map(as_attribute);
    for attribute in of_config.into_iter().chain(raw) {
        // SAFETY: the caller's promise.
        unsafe { set_attribute(node, attribute) }?;
    }
    Ok(())
}

/// # Safety
/// `node` is a live kernel node, and no other thread uses its graph.
pub(crate) unsafe fn set_attribute(
    node: RawNode,
    attribute: sys::cudaLaunchAttribute,
) -> Result<()> {
    let (id, value) = (attribute.id, &attribute.val);
    // SAFETY: the caller's promise.
    unsafe { cuda!(cudaGraphKernelNodeSetAttribute(node.0, id, value)) }
}
