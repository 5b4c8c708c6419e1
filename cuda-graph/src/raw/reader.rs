//! The one walk that copies other code's nodes out of CUDA.

use std::ptr;

use cuda_graph_sys::{self as sys, cudaError_t, cudaGraphNodeType as Type};
use rustc_hash::FxHashSet;

use super::facts::FactFinder;
use super::graph::dependencies_of;
use super::kernel_reader::KernelReader;
use super::{
    CopyRows, Fact, FillRows, ForeignCopy, ForeignNode, ForeignWork, GraphSummary, RawGraph,
    RawNode, node_type,
};
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::{cuda, out};

/// A node, and what was found in it. The facts of a child's nodes count as the child's.
pub(crate) type ReadNode = (RawNode, Vec<Fact>);

/// Reads each node of one graph once, while a capture may still be adding more.
#[derive(Default)]
pub(crate) struct NodeReader {
    /// The addresses of the handles of nodes that have been read, or that the library made.
    known: FxHashSet<usize>,
    kernels: KernelReader,
    facts: FactFinder,
    /// A summary of the nodes that have been read.
    pub(crate) summary: GraphSummary,
}

impl NodeReader {
    /// A reader that takes the time to read every launch attribute, so that a kernel can be launched again.
    pub(crate) fn with_all_attributes() -> Self {
        Self {
            kernels: KernelReader::with_all_attributes(),
            ..Self::default()
        }
    }

    /// Leaves these nodes out, since the library made them.
    pub(crate) fn skip(&mut self, nodes: &[RawNode]) {
        self.known.extend(nodes.iter().map(|node| node.0.addr()));
    }

    /// The facts about the new nodes among `last` and the nodes before them.
    ///
    /// Listing a whole graph takes time in proportion to its size, so a capture of many foreign calls
    /// finds each call's nodes by walking back from where the call left the stream.
    ///
    /// # Safety
    /// As for [`read`](Self::read).
    pub(crate) unsafe fn facts_back_from(&mut self, last: &[RawNode]) -> Result<Vec<ReadNode>> {
        let (mut pending, mut nodes) = (last.to_vec(), Vec::new());
        while let Some(node) = pending.pop() {
            if self.known.insert(node.0.addr()) {
                nodes.push(node);
                // SAFETY: the caller's promise.
                pending.extend(unsafe { dependencies_of(node) }?);
            }
        }
        nodes.reverse();
        // SAFETY: the caller's promise.
        let nodes = unsafe { self.read(&nodes, 0) }?;
        self.facts.in_nodes(&nodes)
    }

    /// The facts about the new nodes among `nodes`.
    ///
    /// # Safety
    /// As for [`read`](Self::read).
    pub(crate) unsafe fn facts_of(&mut self, mut nodes: Vec<RawNode>) -> Result<Vec<ReadNode>> {
        nodes.retain(|node| self.known.insert(node.0.addr()));
        // SAFETY: the caller's promise.
        let nodes = unsafe { self.read(&nodes, 0) }?;
        self.facts.in_nodes(&nodes)
    }

    /// Copies out `nodes`, which lie inside `level` children.
    ///
    /// # Safety
    /// The nodes are live, and no other thread uses their graph.
    pub(crate) unsafe fn read(
        &mut self,
        nodes: &[RawNode],
        level: usize,
    ) -> Result<Vec<ForeignNode>> {
        self.summary.nesting = self.summary.nesting.max(level);
        GraphSummary::check_limits(self.summary.nodes + nodes.len(), level)?;
        let mut all = Vec::with_capacity(nodes.len());
        for &handle in nodes {
            // SAFETY: the caller's promise.
            let kind = unsafe { node_type(handle) }?;
            // SAFETY: as above.
            let (work, arguments) = match unsafe { self.read_work(handle, kind, level) } {
                // A node that CUDA will not describe must not stop a right program.
                Err(error) if is_undescribed(&error) => (ForeignWork::Other(kind), Vec::new()),
                result => result?,
            };
            self.summary.add_foreign(&work);
            all.push(ForeignNode {
                handle,
                work,
                arguments,
            });
        }
        Ok(all)
    }

    /// # Safety
    /// `node` is live and of this `kind`, and no other thread uses its graph.
    unsafe fn read_work(
        &mut self,
        node: RawNode,
        kind: Type,
        level: usize,
    ) -> Result<(ForeignWork, Vec<u8>)> {
        let bytes = |addresses: &[usize]| bytemuck::cast_slice(addresses).to_vec();
        // SAFETY: the caller's promise, which covers a child too. Each output is a place of the right type.
        unsafe {
            Ok(match kind {
                Type::cudaGraphNodeTypeKernel => {
                    let (kernel, arguments) = self.kernels.read(node)?;
                    (ForeignWork::Kernel(kernel), arguments)
                }
                Type::cudaGraphNodeTypeMemcpy => {
                    let copy = out(|copy| cuda!(cudaGraphMemcpyNodeGetParams(node.0, copy)))?;
                    let (copy, addresses) = describe_copy(&copy);
                    (ForeignWork::Copy(copy), bytes(&addresses))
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
                    (ForeignWork::Fill(rows), bytes(&[fill.dst.addr()]))
                }
                Type::cudaGraphNodeTypeMemAlloc => {
                    let params: sys::cudaMemAllocNodeParams =
                        out(|params| cuda!(cudaGraphMemAllocNodeGetParams(node.0, params)))?;
                    let location = &params.poolProps.location;
                    let is_for_one_device = params.accessDescCount == 0
                        && location.type_ == sys::cudaMemLocationType::cudaMemLocationTypeDevice;
                    let work = ForeignWork::Allocate {
                        bytes: params.bytesize,
                        device: is_for_one_device.then(|| sys::compat::location_id(location)),
                    };
                    (work, bytes(&[params.dptr.addr()]))
                }
                Type::cudaGraphNodeTypeMemFree => {
                    let mut address = 0usize;
                    let place = ptr::from_mut(&mut address).cast();
                    cuda!(cudaGraphMemFreeNodeGetParams(node.0, place))?;
                    (ForeignWork::Free, bytes(&[address]))
                }
                Type::cudaGraphNodeTypeGraph => {
                    let child = out(|child| cuda!(cudaGraphChildGraphNodeGetGraph(node.0, child)))?;
                    let nodes = self.read(&RawGraph::nodes_of(child)?, level + 1)?;
                    (ForeignWork::Child(nodes), Vec::new())
                }
                Type::cudaGraphNodeTypeEmpty => (ForeignWork::Empty, Vec::new()),
                other => (ForeignWork::Other(other), Vec::new()),
            })
        }
    }
}

/// The sizes of a copy, and the first address of its source and of its target.
fn describe_copy(copy: &sys::cudaMemcpy3DParms) -> (ForeignCopy, [usize; 2]) {
    let sys::cudaExtent {
        width,
        height,
        depth,
    } = copy.extent;
    let offset = |side: sys::cudaPitchedPtr, x, y, z| x + (y + z * side.ysize) * side.pitch;
    let extent = |side| offset(side, width, height.max(1) - 1, depth.max(1) - 1);
    let start = |side: sys::cudaPitchedPtr, at: sys::cudaPos| match side.ptr.addr() {
        0 => 0,
        address => address + offset(side, at.x, at.y, at.z),
    };
    let described = ForeignCopy {
        rows: CopyRows {
            width,
            height,
            source_pitch: copy.srcPtr.pitch,
            target_pitch: copy.dstPtr.pitch,
        },
        layers: depth,
        extents: [copy.srcPtr, copy.dstPtr].map(extent),
        direction: copy.kind,
    };
    (
        described,
        [
            start(copy.srcPtr, copy.srcPos),
            start(copy.dstPtr, copy.dstPos),
        ],
    )
}

fn is_undescribed(error: &Error) -> bool {
    error.kind() == ErrorKind::Unsupported
        || error.is(cudaError_t::cudaErrorInvalidValue)
        || error.is(cudaError_t::cudaErrorInvalidResourceHandle)
}
