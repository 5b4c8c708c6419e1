//! Graphs and execs.

use std::ffi::c_void;

use cuda_graph::{Graph, GraphExec, GraphOptions};

use crate::handle::{create, destroy, device_of, get, put};
use crate::queue::{cgr_work, lend};
use crate::status::{Failure, boundary, cgr_status};
use crate::stream::cgr_stream;

/// A finished graph, which never changes and keeps alive everything that its nodes point at.
pub struct cgr_graph(Graph);

/// A graph that is ready to launch.
pub struct cgr_exec(GraphExec);

/// A figure that `cgr_graph_stat` reads.
pub type cgr_graph_figure = i32;
/// The number of nodes.
pub const CGR_GRAPH_NODES: cgr_graph_figure = 1;
/// The number of edges.
pub const CGR_GRAPH_EDGES: cgr_graph_figure = 2;

/// Records what `work` issues, with only the edges that its reads and writes need. Nothing runs.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_graph_record(
    device: i32,
    work: cgr_work,
    user: *mut c_void,
    out: *mut *mut cgr_graph,
) -> cgr_status {
    // SAFETY: the contract.
    unsafe {
        create(out, || {
            let (device, options) = (device_of(device)?, GraphOptions::new());
            let (graph, ()) = Graph::record_with(&device, options, |q| lend(q, work, user))?;
            Ok(cgr_graph(graph))
        })
    }
}

/// Captures what `work` issues, in stream order and in thread-local mode. Nothing runs, and the
/// capture ends whatever happens. The legacy default stream cannot be captured.
///
/// What `work` issues directly on the `cudaStream_t` is captured too, but the library neither orders
/// nor keeps alive the buffers that it uses; `cgr_foreign` declares them.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_graph_capture(
    stream: *const cgr_stream,
    work: cgr_work,
    user: *mut c_void,
    out: *mut *mut cgr_graph,
) -> cgr_status {
    // SAFETY: the contract.
    unsafe {
        create(out, || {
            let graph = get(stream)?.capture(|q| lend(q, work, user))?;
            Ok(cgr_graph(graph))
        })
    }
}

/// Reads one of the graph's figures.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_graph_stat(
    graph: *const cgr_graph,
    figure: cgr_graph_figure,
    out: *mut u64,
) -> cgr_status {
    // SAFETY: the contract.
    boundary(|| unsafe {
        let graph = get(graph)?;
        let value = match figure {
            CGR_GRAPH_NODES => graph.0.len(),
            CGR_GRAPH_EDGES => graph.0.inspect()?.edges().len(),
            _ => return Err(Failure::invalid(format!("a graph has no figure {figure}"))),
        };
        put(out, value as u64)
    })
}

/// Destroys the handle. Execs made from the graph are unaffected.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_graph_destroy(graph: *mut cgr_graph) -> cgr_status {
    // SAFETY: the contract.
    unsafe { destroy(graph) }
}

/// Instantiates a graph.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_exec_create(
    graph: *const cgr_graph,
    out: *mut *mut cgr_exec,
) -> cgr_status {
    // SAFETY: the contract.
    unsafe { create(out, || Ok(cgr_exec(get(graph)?.0.instantiate()?))) }
}

/// Launches it on `stream`, after earlier work on any stream that it shares data with.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_exec_launch(
    exec: *const cgr_exec,
    stream: *const cgr_stream,
) -> cgr_status {
    boundary(|| {
        // SAFETY: the contract.
        let (exec, stream) = unsafe { (get(exec)?, get(stream)?) };
        stream.shared(|stream| exec.0.launch(stream))
    })
}

/// Makes later launches do what `graph` does. A graph of another shape gives `CGR_REFUSED`.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_exec_update(
    exec: *const cgr_exec,
    graph: *const cgr_graph,
) -> cgr_status {
    // SAFETY: the contract.
    boundary(|| unsafe { Ok(get(exec)?.0.update(&get(graph)?.0)?) })
}

/// Destroys the handle. Launches that were issued go on.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_exec_destroy(exec: *mut cgr_exec) -> cgr_status {
    // SAFETY: the contract.
    unsafe { destroy(exec) }
}
