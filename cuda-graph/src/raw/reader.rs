//! [`NodeReader`].

use cuda_graph_sys::{
    self as sys, cudaError_t, cudaGraphNodeType as Type, cudaMemcpyKind as Direction,
};
use rustc_hash::FxHashSet;

use super::graph::dependencies_of;
use super::{Fact, KernelNode, RawGraph, RawNode, freed_address, node_type};
use crate::device::Resource;
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::{cuda, out};
use crate::track::{Access, Hazards, Span};

/// No system maps memory below this, so smaller words are not worth a question to the driver.
pub(crate) const LOWEST_ADDRESS: usize = 1 << 16;

/// A node, and what was read from it. What a child's nodes give is counted as the child's.
pub(crate) type ReadNode = (RawNode, Vec<Fact>);

/// Reads each node of one graph once, while a capture may still be adding more.
#[derive(Default)]
pub(crate) struct NodeReader {
    /// The addresses of the handles of nodes that need no reading, or no more.
    known: FxHashSet<usize>,
    /// What the graph's own nodes allocate. The driver does not know those addresses until a launch.
    allocated: Hazards<u32>,
}

impl NodeReader {
    /// Leaves these nodes out, since the library made them.
    pub(crate) fn skip(&mut self, nodes: &[RawNode]) {
        self.known.extend(nodes.iter().map(|node| node.0.addr()));
    }

    /// Reads those of `last`, and of the nodes before them, that are new.
    ///
    /// Listing a whole graph takes time in proportion to its size, so a capture of many foreign calls
    /// finds each call's nodes by walking back from where the call left the stream.
    ///
    /// # Safety
    /// The nodes are live, and no other thread uses their graph.
    pub(crate) unsafe fn read_back_from(&mut self, last: &[RawNode]) -> Result<Vec<ReadNode>> {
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
        unsafe { self.read_all(&nodes) }
    }

    /// Reads those of `nodes` that are new.
    ///
    /// # Safety
    /// As for [`read_back_from`](Self::read_back_from).
    pub(crate) unsafe fn read(&mut self, mut nodes: Vec<RawNode>) -> Result<Vec<ReadNode>> {
        nodes.retain(|node| self.known.insert(node.0.addr()));
        // SAFETY: the caller's promise.
        unsafe { self.read_all(&nodes) }
    }

    /// # Safety
    /// As for [`read_back_from`](Self::read_back_from).
    unsafe fn read_all(&mut self, nodes: &[RawNode]) -> Result<Vec<ReadNode>> {
        // SAFETY: the caller's promise, which covers children too; the outputs are valid places.
        unsafe {
            let mut typed = (nodes.iter())
                .map(|&node| Ok((node, node_type(node)?)))
                .collect::<Result<Vec<_>>>()?;
            // A copy may come before its allocation in the list, though never in the graph.
            typed.sort_by_key(|&(_, kind)| kind != Type::cudaGraphNodeTypeMemAlloc);
            let mut all = Vec::new();
            for (node, kind) in typed {
                let mut facts = Vec::new();
                match self.read_one(node, kind, &mut facts) {
                    // A node that CUDA will not describe must not stop a right program.
                    Err(error) if is_undescribed(&error) => facts.push(Fact::RunsCode),
                    result => result?,
                }
                all.push((node, facts));
            }
            Ok(all)
        }
    }

    /// # Safety
    /// `node` is live and of this `kind`, and no other thread uses its graph.
    unsafe fn read_one(&mut self, node: RawNode, kind: Type, facts: &mut Vec<Fact>) -> Result<()> {
        // SAFETY: the caller's promise, which covers a child too; the outputs are valid places.
        unsafe {
            match kind {
                Type::cudaGraphNodeTypeKernel => {
                    let mut words = KernelNode::read(node)?.argument_words()?;
                    words.retain(|&word| word >= LOWEST_ADDRESS);
                    words.sort_unstable();
                    words.dedup();
                    facts.push(Fact::RunsCode);
                    for word in words {
                        facts.extend(self.classify(word, None)?);
                    }
                }
                Type::cudaGraphNodeTypeMemcpy => {
                    let copy = out(|copy| cuda!(cudaGraphMemcpyNodeGetParams(node.0, copy)))?;
                    self.read_copy(&copy, facts)?;
                }
                Type::cudaGraphNodeTypeMemset => {
                    let fill: sys::cudaMemsetParams =
                        out(|fill| cuda!(cudaGraphMemsetNodeGetParams(node.0, fill)))?;
                    let bytes = fill.width * fill.height * fill.elementSize as usize;
                    let unknown = Fact::UsesUnallocated { bytes };
                    let reach = fill.height.saturating_sub(1) * fill.pitch
                        + fill.width * fill.elementSize as usize;
                    let target = Span::new(fill.dst.addr(), reach);
                    self.read_operand(target, Access::Write, unknown, facts)?;
                }
                Type::cudaGraphNodeTypeMemAlloc => {
                    let params: sys::cudaMemAllocNodeParams =
                        out(|params| cuda!(cudaGraphMemAllocNodeGetParams(node.0, params)))?;
                    let span = Span::new(params.dptr.addr(), params.bytesize);
                    self.allocated.merge(span, Access::Write, &0, |_| false);
                    facts.push(Fact::Allocates(span));
                }
                Type::cudaGraphNodeTypeMemFree => {
                    facts.push(Fact::Frees(freed_address(node)?));
                }
                Type::cudaGraphNodeTypeGraph => {
                    let child = out(|child| cuda!(cudaGraphChildGraphNodeGetGraph(node.0, child)))?;
                    let inner = self.read_all(&RawGraph::nodes_of(child)?)?;
                    facts.extend(inner.into_iter().flat_map(|(_, facts)| facts));
                }
                Type::cudaGraphNodeTypeEmpty => {}
                _ => facts.push(Fact::RunsCode),
            }
        }
        Ok(())
    }

    fn read_copy(&self, copy: &sys::cudaMemcpy3DParms, facts: &mut Vec<Fact>) -> Result<()> {
        let bytes = copy.extent.width * copy.extent.height * copy.extent.depth;
        let both_on_device = copy.kind == Direction::cudaMemcpyDeviceToDevice;
        let sides = [
            (copy.srcPtr, copy.srcPos, Access::Read),
            (copy.dstPtr, copy.dstPos, Access::Write),
        ];
        for (side, position, access) in sides {
            if side.ptr.is_null() {
                // It is an array, which has no address.
                facts.push(Fact::RunsCode);
                continue;
            }
            let with_host = match access {
                Access::Read => Direction::cudaMemcpyDeviceToHost,
                Access::Write => Direction::cudaMemcpyHostToDevice,
            };
            let unknown = if both_on_device || copy.kind == with_host {
                Fact::UsesUnallocated { bytes }
            } else {
                Fact::CopiesPageable { bytes }
            };
            let offset = |x, y, z| x + (y + z * side.ysize) * side.pitch;
            let start = side.ptr.addr() + offset(position.x, position.y, position.z);
            let [rows, layers] = [copy.extent.height, copy.extent.depth].map(|n| n.max(1) - 1);
            let reach = offset(copy.extent.width, rows, layers);
            self.read_operand(Span::new(start, reach), access, unknown, facts)?;
        }
        Ok(())
    }

    /// Adds the facts about both ends of what a copy or a fill uses, which may lie in different buffers or mappings.
    fn read_operand(
        &self,
        operand: Span,
        access: Access,
        unknown: Fact,
        facts: &mut Vec<Fact>,
    ) -> Result<()> {
        let last = operand.start + operand.len().saturating_sub(1);
        facts.extend(self.classify(operand.start, Some(unknown))?);
        facts.extend(self.classify(last, None)?);
        if access == Access::Write {
            facts.extend([operand.start, last].map(Fact::Writes));
        }
        Ok(())
    }

    /// What it means that a node holds `address`. That is `unknown` if nobody has allocated it.
    fn classify(&self, address: usize, unknown: Option<Fact>) -> Result<Option<Fact>> {
        let mut is_the_graphs = false;
        let byte = Span::new(address.min(usize::MAX - 1), 1);
        (self.allocated).conflicts(byte, Access::Read, |_| is_the_graphs = true);
        if is_the_graphs {
            return Ok(None);
        }
        match (Fact::of_word(address)?, unknown) {
            // The driver accepts such a copy, and crashes at the launch.
            (Some(Fact::PointsIntoUnmapped(_)), Some(_)) => {
                Resource::exposed_at(address).map_or(Ok(()), |buffer| buffer.check_awake())?;
                Ok(Some(Fact::UsesUnallocated { bytes: 0 }))
            }
            (fact, _) => Ok(fact.or(unknown)),
        }
    }
}

fn is_undescribed(error: &Error) -> bool {
    error.kind() == ErrorKind::Unsupported
        || error.is(cudaError_t::cudaErrorInvalidValue)
        || error.is(cudaError_t::cudaErrorInvalidResourceHandle)
}
