//! Helpers for making graphs and reading their results.

use std::fmt::Debug;

use cuda_graph::prelude::*;
use cuda_graph::{Error, ErrorKind, GraphOptions, Refusal, Result, sys};

use crate::rig::Rig;
use crate::support::other::call;

/// Records a graph, and returns the closure's value too.
pub fn record<T>(rig: &Rig, work: impl FnOnce(&mut Queue<'_>) -> Result<T>) -> Result<(Graph, T)> {
    Graph::record_with(&rig.device, GraphOptions::new(), work)
}

/// As [`record`], and instantiates it.
pub fn build<T>(
    rig: &Rig,
    work: impl FnOnce(&mut Queue<'_>) -> Result<T>,
) -> Result<(GraphExec, T)> {
    let (graph, value) = record(rig, work)?;
    Ok((graph.instantiate()?, value))
}

/// The edges, sorted, between nodes numbered in the order of issue.
pub fn edges_of(graph: &Graph) -> Vec<(usize, usize)> {
    let mut edges: Vec<_> = graph
        .inspect()
        .unwrap()
        .edges()
        .iter()
        .map(|(from, to)| (from.index(), to.index()))
        .collect();
    edges.sort_unstable();
    edges
}

/// The nodes that CUDA was given.
pub fn raw_nodes(graph: &Graph) -> Result<Vec<sys::cudaGraphNode_t>> {
    let (mut nodes, mut count) = (vec![std::ptr::null_mut(); 64], 64);
    // SAFETY: the array has room for `count` nodes.
    unsafe {
        call!(cudaGraphGetNodes(
            graph.as_raw(),
            nodes.as_mut_ptr(),
            &mut count
        ))
    }?;
    nodes.truncate(count);
    Ok(nodes)
}

/// The edges that CUDA was given, sorted, each with whether it is programmatic.
pub fn raw_edges(graph: &Graph) -> Result<Vec<(usize, usize, bool)>> {
    let (mut from, mut to) = ([std::ptr::null_mut(); 64], [std::ptr::null_mut(); 64]);
    let (mut data, mut count) = ([sys::cudaGraphEdgeData::default(); 64], 64);
    // SAFETY: each array has room for `count` edges.
    let status = unsafe {
        sys::compat::cudaGraphGetEdges(
            graph.as_raw(),
            from.as_mut_ptr(),
            to.as_mut_ptr(),
            data.as_mut_ptr(),
            &mut count,
        )
    };
    assert_eq!(status.0, 0);
    let nodes = raw_nodes(graph)?;
    let index = |node| nodes.iter().position(|&one| one == node).unwrap();
    let mut edges: Vec<_> = (0..count)
        .map(|at| (index(from[at]), index(to[at]), data[at].type_ != 0))
        .collect();
    edges.sort_unstable();
    Ok(edges)
}

/// A buffer of one element for each value.
pub fn cells<const N: usize>(stream: &Stream, values: [u32; N]) -> [DeviceBuffer<u32>; N] {
    values.map(|value| stream.upload(&[value]).unwrap())
}

/// The first element of each buffer.
pub fn read<const N: usize>(stream: &Stream, buffers: [&DeviceBuffer<u32>; N]) -> [u32; N] {
    buffers.map(|buffer| stream.download(buffer).unwrap()[0])
}

#[track_caller]
pub fn assert_fails<T: Debug>(result: Result<T>, kind: ErrorKind, words: &str) -> Error {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(words), "{error}");
    error
}

#[track_caller]
pub fn assert_refused(result: Result<()>, reason: Refusal, node: Option<NodeId>) {
    let error = assert_fails(result, ErrorKind::Refused, "");
    assert_eq!(
        (error.refusal(), error.node()),
        (Some(reason), node),
        "{error}"
    );
}

/// The bytes that a pool's buffers hold once all work is done.
pub fn settled_use(pool: &MemoryPool) -> Result<usize> {
    pool.device().synchronize()?;
    pool.device().collect()?;
    Ok(pool.stats()?.in_use)
}

pub fn load(rig: &Rig, ptx: &str, name: &str) -> Result<Kernel> {
    // SAFETY: the tests load only PTX that NVRTC wrote.
    unsafe { Module::load(&rig.device, ptx) }?.kernel(name)
}

/// `*left -= 1; *passes += 1`.
pub fn count_down(
    rig: &Rig,
    q: &mut Queue<'_>,
    left: &mut DeviceBuffer<u32>,
    passes: &mut DeviceBuffer<u32>,
) -> Result<NodeId> {
    assert!(!left.is_empty() && !passes.is_empty());
    // SAFETY: the kernel uses one element of each.
    unsafe {
        q.launch(
            &rig.module.kernel("count_down")?,
            LaunchConfig::new(1, 1),
            (left, passes),
        )
    }
}

/// Foreign work that sets every byte of `target`.
pub fn foreign_set(
    q: &mut Queue<'_>,
    options: cuda_graph::ForeignOptions,
    target: &mut DeviceBuffer<u32>,
    byte: impl FnOnce() -> u8,
) -> Result<NodeId> {
    let bytes = 4 * target.len();
    // SAFETY: the call writes the declared buffer, on the given stream. Callers' keys cover the byte.
    unsafe {
        q.foreign_with(options, (target,), |stream, (target,)| {
            match cuda_graph::sys::cudaMemsetAsync(target.cast(), byte().into(), bytes, stream).0 {
                0 => Ok(()),
                code => Err(Error::from_cuda("cudaMemsetAsync", code)),
            }
        })
    }
}

/// A label that tries to leave its quotes in DOT and in JSON.
pub const HOSTILE: &str = "a\"]; n0 -> n0 [x=\"\\N\n\t\0 &lt; }, 节点 \u{1f680}\\";
