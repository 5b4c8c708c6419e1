//! Graphs and execs.

use std::ptr::{self, null, null_mut};

use anyhow::Result;
use cuda_graph_sys::*;

use super::stream::THREAD_LOCAL;
use super::{Call, Owned, Stream};

/// A node, which is valid while its graph lives.
#[derive(Clone, Copy)]
pub struct Node(cudaGraphNode_t);

pub struct Graph(pub(super) Owned<CUgraph_st>);

impl Graph {
    pub fn new() -> Result<Self> {
        // SAFETY: the graph is destroyed once.
        unsafe { create!(cudaGraphDestroy, cudaGraphCreate, 0) }.map(Self)
    }

    /// A graph of one chain.
    pub fn of(calls: impl Iterator<Item = Call>) -> Result<Self> {
        let graph = Self::new()?;
        graph.add_chain(calls)?;
        Ok(graph)
    }

    /// Adds kernels that each follow the one before.
    pub fn add_chain(&self, calls: impl Iterator<Item = Call>) -> Result<Vec<Node>> {
        let mut nodes: Vec<Node> = Vec::with_capacity(calls.size_hint().0);
        for call in calls {
            nodes.push(call.as_node(|params| self.add(nodes.last(), params))?);
        }
        Ok(nodes)
    }

    /// Adds kernels that each may start once the one before lets it.
    pub fn add_programmatic_chain(&self, calls: impl Iterator<Item = Call>) -> Result<()> {
        let edge = cudaGraphEdgeData {
            from_port: cudaGraphKernelNodePortProgrammatic as u8,
            type_: cudaGraphDependencyType::cudaGraphDependencyTypeProgrammatic.0 as u8,
            ..Default::default()
        };
        let mut last = None;
        for call in calls {
            let node = call.as_node(|params| self.add(None, params))?;
            if let Some(Node(from)) = last.replace(node) {
                // SAFETY: each pointer is to one value, and both nodes are of this graph.
                unsafe {
                    call!(
                        compat::cudaGraphAddDependencies,
                        self.0.raw,
                        &from,
                        &node.0,
                        &edge,
                        1
                    )
                }?;
            }
        }
        Ok(())
    }

    /// Adds a loop that runs at least once. `body` issues it on `stream`, and sets the condition.
    pub fn add_while(
        &self,
        stream: &Stream,
        body: impl FnOnce(cudaGraphConditionalHandle) -> Result<()>,
    ) -> Result<()> {
        let mut conditional = cudaConditionalNodeParams {
            type_: cudaGraphConditionalNodeType::cudaGraphCondTypeWhile,
            size: 1,
            ..Default::default()
        };
        let flags = cudaGraphConditionalHandleFlags::cudaGraphCondAssignDefault.0 as _;
        // SAFETY: the graph is live, and the handle is valid for writes.
        unsafe {
            call!(
                cudaGraphConditionalHandleCreate,
                &mut conditional.handle,
                self.0.raw,
                1,
                flags
            )
        }?;
        let mut params = cudaGraphNodeParams {
            type_: cudaGraphNodeType::cudaGraphNodeTypeConditional,
            ..Default::default()
        };
        params.__bindgen_anon_1.conditional = conditional;
        self.add(None, &mut params)?;
        // SAFETY: adding the node has pointed `phGraph_out` at its one body.
        unsafe {
            let inner = *params.__bindgen_anon_1.conditional.phGraph_out;
            call!(
                cudaStreamBeginCaptureToGraph,
                stream.0.raw,
                inner,
                null(),
                null(),
                0,
                THREAD_LOCAL
            )
        }?;
        let issued = body(conditional.handle);
        // SAFETY: the stream is live. The graph that comes back stays the node's.
        issued.and(unsafe { call!(cudaStreamEndCapture, stream.0.raw, &mut null_mut()) })
    }

    fn add(&self, after: Option<&Node>, params: &mut cudaGraphNodeParams) -> Result<Node> {
        let mut node = null_mut();
        let (edges, count) = after.map_or((null(), 0), |node| (ptr::from_ref(&node.0), 1));
        // SAFETY: `edges` is `count` nodes of this graph, and callers fill in `params` for its type.
        unsafe {
            call!(
                compat::cudaGraphAddNode,
                &mut node,
                self.0.raw,
                edges,
                null(),
                count,
                params
            )
        }?;
        Ok(Node(node))
    }

    pub fn instantiate(&self) -> Result<Exec> {
        // SAFETY: the graph is live, and the exec is destroyed once.
        unsafe { create!(cudaGraphExecDestroy, cudaGraphInstantiate, self.0.raw, 0) }.map(Exec)
    }
}

pub struct Exec(Owned<CUgraphExec_st>);

impl Exec {
    /// # Safety
    ///
    /// The kernels and the memory of its nodes live until it is done.
    pub unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the caller upholds the contract.
        unsafe { call!(cudaGraphLaunch, self.0.raw, stream.0.raw) }
    }

    /// # Safety
    ///
    /// `node` is of the graph that this was instantiated from, which still lives.
    pub unsafe fn set(&self, node: Node, call: Call) -> Result<()> {
        // SAFETY: the caller upholds the contract.
        call.as_node(|params| unsafe {
            call!(cudaGraphExecNodeSetParams, self.0.raw, node.0, params)
        })
    }

    pub fn update(&self, graph: &Graph) -> Result<()> {
        // SAFETY: both are live, and the report is valid for writes.
        unsafe {
            call!(
                cudaGraphExecUpdate,
                self.0.raw,
                graph.0.raw,
                &mut cudaGraphExecUpdateResultInfo::default()
            )
        }
    }
}
