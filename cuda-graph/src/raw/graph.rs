//! A finished `cudaGraph_t`, and its nodes and edges as handles.

use std::ptr;
use std::sync::{Arc, Mutex};

use cuda_graph_sys::{self as sys, CUgraph_st, CUgraphNode_st, cudaGraphNodeType as Type};
use rustc_hash::FxHashMap;

use super::GraphSummary;
use crate::error::{Error, Result};
use crate::runtime::{Owned, RawHandle, cuda, list, lock};

pub(crate) type RawNode = RawHandle<CUgraphNode_st>;

pub(crate) struct RawGraph {
    raw: Owned<CUgraph_st>,
    /// CUDA's graph objects are not thread-safe, even to read. The lock holds whether the graph has been
    /// copied, after which the driver may have a link to it.
    copied: Mutex<bool>,
    pub(crate) summary: GraphSummary,
}

impl RawGraph {
    pub(crate) fn new(raw: Owned<CUgraph_st>, summary: GraphSummary) -> Arc<Self> {
        Arc::new(Self {
            raw,
            copied: Mutex::new(false),
            summary,
        })
    }

    pub(crate) fn with<T>(&self, calls: impl FnOnce(sys::cudaGraph_t) -> T) -> T {
        let _locked = lock(&self.copied);
        calls(self.raw.raw())
    }

    /// [`with`](Self::with) for a call that instantiates the graph, embeds it or updates from it.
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

    /// The edges that lead from one of `nodes` to another, by their positions there.
    ///
    /// # Safety
    /// As for [`nodes_of`](Self::nodes_of).
    pub(crate) unsafe fn edges_among(
        graph: sys::cudaGraph_t,
        nodes: &[RawNode],
    ) -> Result<Vec<(usize, usize, sys::cudaGraphEdgeData)>> {
        let (mut to, mut data) = (Vec::new(), Vec::new());
        let from = list(|from: *mut sys::cudaGraphNode_t, count| {
            // Leaving out the edge data is an error if any edge has some.
            let (to, data) = if from.is_null() {
                (ptr::null_mut(), ptr::null_mut())
            } else {
                (to, data) = (
                    vec![ptr::null_mut(); *count],
                    vec![sys::cudaGraphEdgeData::default(); *count],
                );
                (to.as_mut_ptr(), data.as_mut_ptr())
            };
            // SAFETY: the caller's promise; each array is null or has room for `count` edges.
            unsafe { cuda!(compat::cudaGraphGetEdges(graph, from, to, data, count)) }
        })?;
        let positions: FxHashMap<_, usize> = nodes.iter().map(|node| node.0).zip(0..).collect();
        let edge = |((from, to), data)| Some((*positions.get(&from)?, *positions.get(&to)?, data));
        let all = from.into_iter().zip(to).zip(data);
        Ok(all.filter_map(edge).collect())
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
