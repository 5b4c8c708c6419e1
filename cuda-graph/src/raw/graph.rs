//! A finished `cudaGraph_t`, and what can be learned by asking CUDA about its nodes.

use std::ptr;
use std::sync::{Arc, Mutex};

use cuda_graph_sys::{self as sys, CUgraph_st, CUgraphNode_st, cudaGraphNodeType as Type};

use crate::error::{Error, Result, bail};
use crate::kernel::{Attributes, CapturedLaunch, Dim3};
use crate::limits::{MAX_NESTING, MAX_NODES};
use crate::runtime::{Owned, RawHandle, cuda, list, lock, out};

pub(crate) type RawNode = RawHandle<CUgraphNode_st>;

pub(crate) struct RawGraph {
    raw: Owned<CUgraph_st>,
    /// CUDA's graph objects are not thread-safe, even to read. It holds whether the graph has been
    /// copied, after which the driver may have a link to it.
    copied: Mutex<bool>,
    pub(crate) summary: GraphSummary,
}

/// What decides where a graph may be used. Children count.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct GraphSummary {
    pub(crate) nodes: usize,
    pub(crate) nesting: usize,
    pub(crate) allocates: bool,
    pub(crate) conditional: bool,
    /// It has a host, event or other node that a conditional's body cannot hold.
    pub(crate) leaves_device: bool,
    pub(crate) prioritized: bool,
    /// By position, since an update may report success and yet keep the old ones.
    pub(crate) attributes: Vec<(usize, Attributes, Option<Arc<CapturedLaunch>>)>,
}

impl RawGraph {
    pub(crate) fn new(raw: Owned<CUgraph_st>, summary: GraphSummary) -> Arc<Self> {
        Arc::new(Self {
            raw,
            copied: Mutex::new(false),
            summary,
        })
    }

    /// Takes a graph that other code built.
    pub(crate) fn survey(raw: Owned<CUgraph_st>) -> Result<Arc<Self>> {
        let mut summary = GraphSummary::default();
        // SAFETY: the graph is ours, and its nodes live as long.
        unsafe {
            Self::nodes_of(raw.raw())?
                .into_iter()
                .try_for_each(|node| summary.add_raw(node, 0).map(drop))
        }?;
        Ok(Self::new(raw, summary))
    }

    pub(crate) fn with<T>(&self, calls: impl FnOnce(sys::cudaGraph_t) -> T) -> T {
        let _locked = lock(&self.copied);
        calls(self.raw.raw())
    }

    /// [`with`](Self::with) for a call that instantiates it, embeds it or updates from it.
    pub(crate) fn copy_with<T>(&self, call: impl FnOnce(sys::cudaGraph_t) -> T) -> T {
        let mut copied = lock(&self.copied);
        *copied = true;
        call(self.raw.raw())
    }

    pub(crate) fn was_copied(&self) -> bool {
        *lock(&self.copied)
    }

    pub(crate) fn as_raw(&self) -> sys::cudaGraph_t {
        self.raw.raw()
    }

    pub(crate) fn into_owned(self) -> Owned<CUgraph_st> {
        self.raw
    }

    /// # Safety
    /// `graph` is live, and no other thread uses it.
    pub(crate) unsafe fn nodes_of(graph: sys::cudaGraph_t) -> Result<Vec<RawNode>> {
        // SAFETY: the caller's promise; `list` provides room for `count` nodes.
        let nodes = list(|nodes, count| unsafe { cuda!(cudaGraphGetNodes(graph, nodes, count)) })?;
        Ok(nodes.into_iter().map(RawHandle).collect())
    }

    /// # Safety
    /// As for [`nodes_of`](Self::nodes_of).
    pub(crate) unsafe fn edges_of(
        graph: sys::cudaGraph_t,
    ) -> Result<Vec<(RawNode, RawNode, sys::cudaGraphEdgeData)>> {
        let (mut to, mut data) = (Vec::new(), Vec::new());
        let from = list(|from: *mut sys::cudaGraphNode_t, count| {
            // Leaving out the edge data is an error if any edge has some.
            let (to, data) = if from.is_null() {
                (std::ptr::null_mut(), std::ptr::null_mut())
            } else {
                (to, data) = (
                    vec![std::ptr::null_mut(); *count],
                    vec![sys::cudaGraphEdgeData::default(); *count],
                );
                (to.as_mut_ptr(), data.as_mut_ptr())
            };
            // SAFETY: the caller's promise; each array is null or has room for `count` edges.
            unsafe { cuda!(compat::cudaGraphGetEdges(graph, from, to, data, count)) }
        })?;
        let edge = |((from, to), data)| (RawHandle(from), RawHandle(to), data);
        Ok(from.into_iter().zip(to).zip(data).map(edge).collect())
    }
}

/// # Safety
/// `node` is live, and no other thread uses its graph.
pub(super) unsafe fn dependencies_of(node: RawNode) -> Result<impl Iterator<Item = RawNode>> {
    let nodes = list(|nodes: *mut sys::cudaGraphNode_t, count| {
        // Leaving out the edge data is an error if any edge has some.
        let mut edges = vec![sys::cudaGraphEdgeData::default(); *count];
        let edges = if nodes.is_null() {
            ptr::null_mut()
        } else {
            edges.as_mut_ptr()
        };
        // SAFETY: the caller's promise; each array is null or has room for `count` entries.
        unsafe {
            cuda!(compat::cudaGraphNodeGetDependencies(
                node.0, nodes, edges, count
            ))
        }
    })?;
    Ok(nodes.into_iter().map(RawHandle))
}

/// Makes `node` follow each of `earlier`.
///
/// # Safety
/// All are nodes of `graph`, which no other thread uses, and no path leads from `node` to the others.
pub(crate) unsafe fn add_missing_edges(
    graph: sys::cudaGraph_t,
    earlier: &[RawNode],
    node: RawNode,
) -> Result<()> {
    // SAFETY: the caller's promise; each array has the one entry that is passed.
    unsafe {
        let has: Vec<RawNode> = dependencies_of(node)?.collect();
        for from in earlier.iter().filter(|from| !has.contains(from)) {
            let (from, to, full) = (&from.0, &node.0, ptr::null());
            cuda!(compat::cudaGraphAddDependencies(graph, from, to, full, 1))?;
        }
    }
    Ok(())
}

/// The address that a free node frees.
///
/// # Safety
/// `node` is a live free node, and no other thread uses its graph.
pub(crate) unsafe fn freed_address(node: RawNode) -> Result<usize> {
    out(|address: &mut usize| {
        let address = ptr::from_mut(address).cast();
        // SAFETY: the caller's promise; the output has room for a pointer.
        unsafe { cuda!(cudaGraphMemFreeNodeGetParams(node.0, address)) }
    })
}

/// # Safety
/// `node` is live, and no other thread uses its graph.
pub(crate) unsafe fn node_type(node: RawNode) -> Result<Type> {
    let ask = || {
        let mut kind = Type::cudaGraphNodeTypeEmpty;
        // SAFETY: the caller's promise; the output is a valid place.
        unsafe { cuda!(cudaGraphNodeGetType(node.0, &mut kind)) }.map(|()| kind)
    };
    // The runtime has no name for the driver's batch memory operations, and always fails on them.
    const BATCH: Type = Type(12);
    let unknown = |error: &Error| error.is(sys::cudaError_t::cudaErrorUnknown);
    match ask() {
        Err(error) if unknown(&error) => ask().or_else(|error| {
            if unknown(&error) {
                Ok(BATCH)
            } else {
                Err(error)
            }
        }),
        result => result,
    }
}

impl GraphSummary {
    /// CUDA cannot clone or nest such a graph, and allows it one exec at a time.
    pub(crate) fn is_unique(&self) -> bool {
        self.allocates || self.conditional
    }

    pub(crate) fn add_kernel(
        &mut self,
        attributes: Attributes,
        captured: Option<&Arc<CapturedLaunch>>,
    ) {
        if !attributes.is_plain() || captured.is_some() {
            self.attributes
                .push((self.nodes, attributes, captured.cloned()));
            self.prioritized |= attributes.priority.is_some()
                || captured.is_some_and(|captured| captured.has_priority());
        }
    }

    /// Adds a child that lies `level` levels down.
    pub(crate) fn add_child(&mut self, child: &Self, level: usize) {
        for (at, attributes, captured) in &child.attributes {
            self.attributes
                .push((self.nodes + at, *attributes, captured.clone()));
        }
        self.nodes += child.nodes;
        self.nesting = self.nesting.max(level + 1 + child.nesting);
        self.leaves_device |= child.leaves_device;
        self.prioritized |= child.prioritized;
    }

    pub(crate) fn check_limits(nodes: usize, nesting: usize) -> Result<()> {
        if nodes > MAX_NODES {
            bail!(
                LimitExceeded,
                "the graph has more than {MAX_NODES} nodes, those of its children included"
            );
        }
        if nesting > MAX_NESTING {
            bail!(
                LimitExceeded,
                "child graphs and conditionals are nested more than {MAX_NESTING} deep"
            );
        }
        Ok(())
    }

    /// Adds a node that other code made, `level` levels down, and returns its type.
    ///
    /// # Safety
    /// As for [`node_type`].
    pub(crate) unsafe fn add_raw(&mut self, node: RawNode, level: usize) -> Result<Type> {
        // SAFETY: the caller's promise, which covers a child graph too; the outputs are valid places.
        unsafe {
            let kind = node_type(node)?;
            match kind {
                Type::cudaGraphNodeTypeKernel => {
                    let read = |id| {
                        out(|value: &mut sys::cudaLaunchAttributeValue| {
                            cuda!(cudaGraphKernelNodeGetAttribute(node.0, id, value))
                        })
                    };
                    let size =
                        read(sys::cudaLaunchAttributeID::cudaLaunchAttributeClusterDimension)?
                            .clusterDim;
                    let cluster =
                        Some(Dim3([size.x, size.y, size.z])).filter(|cluster| cluster.volume() > 1);
                    self.add_kernel(
                        Attributes {
                            cluster,
                            ..Attributes::default()
                        },
                        None,
                    );
                    self.prioritized |=
                        read(sys::cudaLaunchAttributeID::cudaLaunchAttributePriority)?.priority
                            != 0;
                }
                Type::cudaGraphNodeTypeGraph => {
                    self.nesting = self.nesting.max(level + 1);
                    Self::check_limits(self.nodes, self.nesting)?;
                    for inner in RawGraph::nodes_of(out(|child| {
                        cuda!(cudaGraphChildGraphNodeGetGraph(node.0, child))
                    })?)? {
                        self.add_raw(inner, level + 1)?;
                    }
                }
                Type::cudaGraphNodeTypeMemAlloc | Type::cudaGraphNodeTypeMemFree => {
                    self.allocates = true
                }
                Type::cudaGraphNodeTypeConditional => self.conditional = true,
                Type::cudaGraphNodeTypeMemcpy
                | Type::cudaGraphNodeTypeMemset
                | Type::cudaGraphNodeTypeEmpty => {}
                _ => self.leaves_device = true,
            }
            self.nodes += 1;
            Self::check_limits(self.nodes, self.nesting).map(|()| kind)
        }
    }
}
