//! Beginning, steering and ending a capture.

use cuda_graph_sys::{
    cudaGraph_t, cudaGraphEdgeData, cudaGraphNode_t, cudaStreamCaptureMode as Mode,
    cudaStreamCaptureStatus as Status, cudaStreamUpdateCaptureDependenciesFlags as Flags,
};

use super::argument::{Out, pointer};
use super::graph::dependencies;
use crate::model::capture::{Capture, Frontier};
use crate::model::error::{Code, INVALID, Result, ensure};
use crate::model::graph::{Edge, Graph, is_plain, node_handle};
use crate::model::handle::{Handle, serial};
use crate::model::stream::Role;
use crate::model::{Lock, thread};

fn check_mode(mode: Mode) -> Result {
    ensure(mode.0 <= Mode::cudaStreamCaptureModeRelaxed.0, INVALID)
}

pub fn exchange_mode(_: &mut Lock, mode: Option<&mut Mode>) -> Result {
    let mode = mode.ok_or(INVALID)?;
    check_mode(*mode)?;
    *mode = thread::CAPTURE_MODE.replace(*mode);
    Ok(())
}

fn start(
    sim: &mut Lock,
    stream: Handle,
    into: Option<Handle>,
    after: &[Edge],
    mode: Mode,
) -> Result {
    check_mode(mode)?;
    let stream = sim.resolve(stream)?;
    sim.check_device(sim.streams[stream].device)?;
    ensure(
        sim.streams[stream].role != Role::Legacy,
        Code::cudaErrorStreamCaptureUnsupported,
    )?;
    ensure(
        sim.capture_of(stream).is_none(),
        Code::cudaErrorIllegalState,
    )?;
    let graph = into.unwrap_or_else(|| sim.graphs.insert(Graph::default()));
    let (borrowed, thread, streams) = (into.is_some(), thread::id(), vec![stream]);
    let capture = sim.captures.insert(Capture {
        graph,
        borrowed,
        mode,
        thread,
        streams,
        invalidated: false,
    });
    let frontier = sim.streams[stream].capture.insert(Frontier::new(capture));
    frontier.extend(
        after
            .iter()
            .map(|edge| (node_handle(graph, edge.from), edge.data)),
    );
    Ok(())
}

pub fn begin(sim: &mut Lock, stream: Handle, mode: Mode) -> Result {
    start(sim, stream, None, &[], mode)
}

/// # Safety
///
/// `after`, and `data` unless it is null, hold `count` elements.
pub unsafe fn begin_to_graph(
    sim: &mut Lock,
    stream: Handle,
    graph: Handle,
    after: *const cudaGraphNode_t,
    data: *const cudaGraphEdgeData,
    count: usize,
    mode: Mode,
) -> Result {
    // SAFETY: the caller's promise.
    let after = unsafe { dependencies(sim, graph, after, data, count) }?;
    start(sim, stream, Some(graph), &after, mode)
}

pub fn end(sim: &mut Lock, stream: Handle, out: Out<cudaGraph_t>) -> Result {
    out.offer(pointer(0));
    let stream = sim.resolve(stream)?;
    let capture = sim.frontier(stream)?.capture;
    if sim.captures[capture].streams[0] != stream {
        return sim.invalidate(&[capture], Code::cudaErrorStreamCaptureUnmatched);
    }
    let healthy = sim.check_device(sim.streams[stream].device);
    sim.captures[capture].invalidated |= healthy.is_err();
    out.offer(pointer(healthy.and(sim.end_capture(capture))?));
    Ok(())
}

/// The stream that a handle means, and the state of its capture.
fn state(sim: &mut Lock, stream: Handle) -> Result<(Handle, Status)> {
    let stream = sim.resolve(stream)?;
    sim.check_device(sim.streams[stream].device)?;
    ensure(
        sim.captures_blocking(stream).is_empty(),
        Code::cudaErrorStreamCaptureImplicit,
    )?;
    let status = match sim.capturing(stream) {
        Ok(false) => Status::cudaStreamCaptureStatusNone,
        Ok(true) => Status::cudaStreamCaptureStatusActive,
        Err(_) => Status::cudaStreamCaptureStatusInvalidated,
    };
    Ok((stream, status))
}

pub fn status(sim: &mut Lock, stream: Handle, out: Out<Status>) -> Result {
    out.set(state(sim, stream)?.1)
}

#[allow(clippy::too_many_arguments)]
pub fn info(
    sim: &mut Lock,
    stream: Handle,
    status_out: Out<Status>,
    id: Out<u64>,
    graph: Out<cudaGraph_t>,
    nodes: Out<*const cudaGraphNode_t>,
    data: Out<*const cudaGraphEdgeData>,
    count: Out<usize>,
) -> Result {
    let (stream, status) = state(sim, stream)?;
    ensure(nodes.is_wanted() || !data.is_wanted(), INVALID)?;
    status_out.set(status)?;
    if status == Status::cudaStreamCaptureStatusActive {
        let frontier = sim.frontier(stream)?;
        let lossless = data.is_wanted() || !nodes.is_wanted() || frontier.data.iter().all(is_plain);
        ensure(lossless, Code::cudaErrorLossyQuery)?;
        nodes.offer(frontier.nodes.as_ptr().cast());
        data.offer(frontier.data.as_ptr());
        count.offer(frontier.nodes.len());
        let capture = frontier.capture;
        id.offer(u64::from(serial(capture)) + 1);
        graph.offer(pointer(sim.captures[capture].graph));
    }
    Ok(())
}

/// # Safety
///
/// `nodes`, and `data` unless it is null, hold `count` elements.
pub unsafe fn update_dependencies(
    sim: &mut Lock,
    stream: Handle,
    nodes: *mut cudaGraphNode_t,
    data: *const cudaGraphEdgeData,
    count: usize,
    flags: u32,
) -> Result {
    let stream = sim.usable(stream)?;
    sim.capturing(stream)?;
    let capture = sim.frontier(stream)?.capture;
    let graph = sim.captures[capture].graph;
    // SAFETY: the caller's promise.
    let edges = unsafe { dependencies(sim, graph, nodes, data, count) }?;
    let frontier = sim.frontier(stream)?;
    match Flags(flags) {
        Flags::cudaStreamSetCaptureDependencies => *frontier = Frontier::new(capture),
        Flags::cudaStreamAddCaptureDependencies => {}
        _ => return Err(INVALID.into()),
    }
    frontier.extend(
        edges
            .iter()
            .map(|edge| (node_handle(graph, edge.from), edge.data)),
    );
    Ok(())
}
