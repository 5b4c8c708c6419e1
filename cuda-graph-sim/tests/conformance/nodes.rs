//! Building graphs node by node, and reading them back.

use std::ffi::{CStr, c_void};
use std::ptr::{null, null_mut};

use crate::rig::*;

pub type Graph = cudaGraph_t;
pub type Node = cudaGraphNode_t;
pub type Type = cudaGraphNodeType;
pub type Reason = cudaGraphExecUpdateResult;

/// A node's parameters, with what they point at.
pub struct Params {
    pub raw: cudaGraphNodeParams,
    _arguments: (Vec<u64>, Vec<*mut c_void>),
}

impl Params {
    pub fn of(type_: Type, fill: impl FnOnce(&mut cudaGraphNodeParams__bindgen_ty_1)) -> Self {
        let mut raw = cudaGraphNodeParams {
            type_,
            ..Default::default()
        };
        fill(&mut raw.__bindgen_anon_1);
        Self {
            raw,
            _arguments: Default::default(),
        }
    }

    pub fn empty() -> Self {
        Self::of(Type::cudaGraphNodeTypeEmpty, |_| {})
    }

    pub fn kernel(name: &CStr, arguments: &[u64]) -> Self {
        let arguments = arguments.to_vec();
        let mut pointers = pointers(&arguments);
        let mut params = cudaKernelNodeParamsV2::default();
        (params.gridDim, params.blockDim, params.kernelParams) =
            (dim(1), dim(1), pointers.as_mut_ptr());
        compat::set_kernel_node_func(&mut params, kernel(name));
        let raw = Self::of(Type::cudaGraphNodeTypeKernel, |members| {
            members.kernel = params
        })
        .raw;
        Self {
            raw,
            _arguments: (arguments, pointers),
        }
    }

    pub fn add(word: Words, amount: u32) -> Self {
        Self::kernel(c"add_scalar", &[word as u64, amount.into(), 1])
    }

    pub fn copy(to: Words, from: Words, words: usize) -> Self {
        Self::copy_rows((to, words), (from, words), words, 1)
    }

    /// Pitches and the width are in words.
    pub fn copy_rows(
        to: (Words, usize),
        from: (Words, usize),
        width: usize,
        height: usize,
    ) -> Self {
        let side = |(start, pitch): (Words, usize)| cudaPitchedPtr {
            ptr: start.cast(),
            pitch: 4 * pitch,
            xsize: 4 * width,
            ysize: height,
        };
        let mut copy = cudaMemcpy3DParms {
            dstPtr: side(to),
            srcPtr: side(from),
            kind: ANY_WAY,
            ..Default::default()
        };
        copy.extent = cudaExtent {
            width: 4 * width,
            height,
            depth: 1,
        };
        Self::of(Type::cudaGraphNodeTypeMemcpy, |members| {
            members.memcpy.copyParams = copy
        })
    }

    pub fn fill(to: Words, value: u32, element: u32, count: usize) -> Self {
        let mut fill = cudaMemsetParamsV2::default();
        (
            fill.dst,
            fill.value,
            fill.elementSize,
            fill.width,
            fill.height,
        ) = (to.cast(), value, element, count, 1);
        Self::of(Type::cudaGraphNodeTypeMemset, |members| {
            members.memset = fill
        })
    }

    pub fn host((function, data): (cudaHostFn_t, *mut c_void)) -> Self {
        Self::of(Type::cudaGraphNodeTypeHost, |members| {
            (members.host.fn_, members.host.userData) = (function, data)
        })
    }

    pub fn child(graph: Graph) -> Self {
        Self::of(Type::cudaGraphNodeTypeGraph, |members| {
            members.graph.graph = graph
        })
    }

    pub fn try_add(&mut self, graph: Graph, after: &[Node]) -> Result<Node, Code> {
        let (mut node, first) = (
            null_mut(),
            if after.is_empty() {
                null()
            } else {
                after.as_ptr()
            },
        );
        let code = code!(compat::cudaGraphAddNode(
            &mut node,
            graph,
            first,
            null(),
            after.len(),
            &mut self.raw
        ));
        if code == OK { Ok(node) } else { Err(code) }
    }

    #[track_caller]
    pub fn add_to(mut self, graph: Graph, after: &[Node]) -> Node {
        self.try_add(graph, after).unwrap()
    }

    pub fn set(mut self, exec: cudaGraphExec_t, node: Node) -> Code {
        code!(cudaGraphExecNodeSetParams(exec, node, &mut self.raw))
    }
}

/// A handle that starts each launch at `value`.
pub fn condition(graph: Graph, value: u32) -> u64 {
    let flags = cudaGraphConditionalHandleFlags::cudaGraphCondAssignDefault.0;
    make!(cudaGraphConditionalHandleCreate(_, graph, value, flags))
}

/// Adds a conditional node, and gives its bodies.
pub fn branch<const N: usize>(
    graph: Graph,
    after: &[Node],
    type_: cudaGraphConditionalNodeType,
    handle: u64,
) -> [Graph; N] {
    let mut conditional = cudaConditionalNodeParams::default();
    (conditional.handle, conditional.type_, conditional.size) = (handle, type_, N as u32);
    let mut params = Params::of(Type::cudaGraphNodeTypeConditional, |members| {
        members.conditional = conditional
    });
    params.try_add(graph, after).unwrap();
    // SAFETY: the call has pointed this member at `N` graphs.
    unsafe {
        params
            .raw
            .__bindgen_anon_1
            .conditional
            .phGraph_out
            .cast::<[Graph; N]>()
            .read()
    }
}

pub fn nodes(graph: Graph) -> Vec<Node> {
    let mut count = 0;
    ok!(cudaGraphGetNodes(graph, null_mut(), &mut count));
    let mut nodes = vec![null_mut(); count];
    if count > 0 {
        ok!(cudaGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count));
    }
    nodes
}

pub fn types(graph: Graph) -> Vec<Type> {
    let type_of = |node| {
        let mut type_ = Type::default();
        ok!(cudaGraphNodeGetType(node, &mut type_));
        type_
    };
    nodes(graph).into_iter().map(type_of).collect()
}

/// Each edge as the indices of its nodes and its type, sorted.
pub fn edges(graph: Graph) -> Vec<(usize, usize, u8)> {
    let mut count = 0;
    ok!(compat::cudaGraphGetEdges(
        graph,
        null_mut(),
        null_mut(),
        null_mut(),
        &mut count
    ));
    let (mut from, mut to) = (vec![null_mut(); count], vec![null_mut(); count]);
    let mut data = vec![cudaGraphEdgeData::default(); count];
    if count > 0 {
        ok!(compat::cudaGraphGetEdges(
            graph,
            from.as_mut_ptr(),
            to.as_mut_ptr(),
            data.as_mut_ptr(),
            &mut count
        ));
    }
    let nodes = nodes(graph);
    let index = |node| nodes.iter().position(|&other| other == node).unwrap();
    let mut edges: Vec<_> = (0..count)
        .map(|i| (index(from[i]), index(to[i]), data[i].type_))
        .collect();
    edges.sort_unstable();
    edges
}

pub fn update(exec: cudaGraphExec_t, graph: Graph) -> Result<(), Reason> {
    let mut info = cudaGraphExecUpdateResultInfo::default();
    match code!(cudaGraphExecUpdate(exec, graph, &mut info)) {
        OK => Ok(()),
        Code::cudaErrorGraphExecUpdateFailure => Err(info.result),
        other => panic!("cudaGraphExecUpdate gave {other:?}"),
    }
}

pub fn try_instantiate(graph: Graph) -> Code {
    let mut exec = null_mut();
    let code = code!(cudaGraphInstantiateWithFlags(&mut exec, graph, 0));
    if code == OK {
        ok!(cudaGraphExecDestroy(exec));
    }
    code
}

/// The codes of cloning `graph`, of nesting it, and of instantiating it.
pub fn try_to_duplicate(rig: &Rig, graph: Graph) -> [Code; 3] {
    let nested = Params::child(graph)
        .try_add(rig.graph(), &[])
        .err()
        .unwrap_or(OK);
    [
        code!(cudaGraphClone(&mut null_mut(), graph)),
        nested,
        try_instantiate(graph),
    ]
}
