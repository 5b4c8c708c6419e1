//! Making graphs from steps, and looking at them.

use std::ffi::{c_char, c_void};
use std::ptr;

use cuda_graph::{FindingKind, Graph, ImportReport};

use crate::handle::{create, destroy, device_of, get, put};
use crate::options::{Choices, cgr_options};
use crate::queue::{cgr_work, lend};
use crate::status::{Failure, Result, boundary, cgr_status};
use crate::stream::cgr_stream;
use crate::string::give_string;
use crate::wording::in_c;

/// A finished graph, which never changes and keeps alive everything that its nodes point at.
pub struct cgr_graph {
    pub(crate) graph: Graph,
    pub(crate) import: Option<ImportReport>,
}

impl cgr_graph {
    pub(crate) fn of(graph: Graph) -> Self {
        Self {
            graph,
            import: None,
        }
    }

    fn stat(&self, figure: cgr_graph_figure) -> Result<usize> {
        let graph = &self.graph;
        let import = || {
            self.import
                .ok_or_else(|| Failure::invalid("the graph was not imported"))
        };
        let found = |kind| {
            graph
                .audit()
                .map(|audit| audit.find(kind).map_or(0, |finding| finding.count))
        };
        Ok(match figure {
            CGR_GRAPH_NODES => graph.len(),
            CGR_GRAPH_EDGES => graph.inspect()?.edges().len(),
            CGR_GRAPH_DEPTH => graph.inspect()?.depth(),
            CGR_GRAPH_SCRATCH_BYTES => graph.memory().scratch,
            CGR_GRAPH_BUFFER_BYTES => graph.memory().buffers,
            CGR_GRAPH_ALLOCATED_BYTES => graph.memory().allocation_nodes,
            CGR_GRAPH_CAPTURED_NODES => import()?.nodes_before,
            CGR_GRAPH_CAPTURED_DEPTH => import()?.depth_before,
            CGR_GRAPH_FREED_ALLOCATIONS => found(FindingKind::FreedAllocation)?,
            CGR_GRAPH_OUTSIDE_ALLOCATIONS => found(FindingKind::OutsideAllocation)?,
            CGR_GRAPH_PAGEABLE_COPIES => found(FindingKind::PageableCopy)?,
            _ => return Err(Failure::invalid(format!("a graph has no figure {figure}"))),
        })
    }
}

/// A figure that `cgr_graph_stat` reads.
pub type cgr_graph_figure = i32;
/// The number of nodes.
pub const CGR_GRAPH_NODES: cgr_graph_figure = 1;
/// The number of edges.
pub const CGR_GRAPH_EDGES: cgr_graph_figure = 2;
/// The number of nodes on the longest path.
pub const CGR_GRAPH_DEPTH: cgr_graph_figure = 3;
/// The bytes that its scratch takes.
pub const CGR_GRAPH_SCRATCH_BYTES: cgr_graph_figure = 4;
/// The bytes of the device buffers that it keeps alive.
pub const CGR_GRAPH_BUFFER_BYTES: cgr_graph_figure = 5;
/// The bytes that foreign work allocates inside it.
pub const CGR_GRAPH_ALLOCATED_BYTES: cgr_graph_figure = 6;
/// For an imported graph, the nodes that its capture had.
pub const CGR_GRAPH_CAPTURED_NODES: cgr_graph_figure = 7;
/// For an imported graph, the depth that its capture had.
pub const CGR_GRAPH_CAPTURED_DEPTH: cgr_graph_figure = 8;
/// How many allocations its foreign work points at that have been freed. A launch would then go wrong.
pub const CGR_GRAPH_FREED_ALLOCATIONS: cgr_graph_figure = 9;
/// How many live allocations its foreign work points at that it does not keep alive.
pub const CGR_GRAPH_OUTSIDE_ALLOCATIONS: cgr_graph_figure = 10;
/// How many of its foreign work's copies use host memory that is not pinned.
pub const CGR_GRAPH_PAGEABLE_COPIES: cgr_graph_figure = 11;

/// Records what `work` issues, with edges that follow from its reads and writes. Nothing runs.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_graph_record(
    device: i32,
    work: cgr_work,
    user: *mut c_void,
    out: *mut *mut cgr_graph,
) -> cgr_status {
    // SAFETY: the contract.
    unsafe { cgr_graph_record_with(device, ptr::null(), work, user, out) }
}

/// The same with options.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_graph_record_with(
    device: i32,
    options: *const cgr_options,
    work: cgr_work,
    user: *mut c_void,
    out: *mut *mut cgr_graph,
) -> cgr_status {
    // SAFETY: the contract.
    unsafe {
        create(out, || {
            let (device, options) = (device_of(device)?, Choices::of(options)?.graph);
            let (graph, ()) = Graph::record_with(&device, options, |q| lend(q, work, user))?;
            Ok(cgr_graph::of(graph))
        })
    }
}

/// Captures what `work` issues, in stream order and in thread-local mode. Nothing runs, and the
/// capture ends whatever happens. The legacy default stream cannot be captured.
///
/// Until it ends, other calls that would use the stream give `CGR_BUSY`, but `cgr_stream_raw` works.
/// Allocate before the capture, or on another stream.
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
    unsafe { cgr_graph_capture_with(stream, ptr::null(), work, user, out) }
}

/// The same with options.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_graph_capture_with(
    stream: *const cgr_stream,
    options: *const cgr_options,
    work: cgr_work,
    user: *mut c_void,
    out: *mut *mut cgr_graph,
) -> cgr_status {
    // SAFETY: the contract.
    unsafe {
        create(out, || {
            let graph =
                get(stream)?.capture(Choices::of(options)?.graph, |q| lend(q, work, user))?;
            Ok(cgr_graph::of(graph))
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
    boundary(|| unsafe { put(out, get(graph)?.stat(figure)? as u64) })
}

/// Gives a picture of it in Graphviz's DOT language, with the buffer behind each edge.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_graph_dot(
    graph: *const cgr_graph,
    out: *mut *mut c_char,
) -> cgr_status {
    // SAFETY: the contract.
    unsafe { give_string(out, || Ok(get(graph)?.graph.to_dot()?)) }
}

/// Says, for people to read, what could go wrong with the memory that its foreign work points at.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_graph_audit(
    graph: *const cgr_graph,
    out: *mut *mut c_char,
) -> cgr_status {
    // SAFETY: the contract.
    unsafe { give_string(out, || Ok(in_c(&get(graph)?.graph.audit()?.to_string()))) }
}

/// Destroys the handle. Execs made from the graph are unaffected.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_graph_destroy(graph: *mut cgr_graph) -> cgr_status {
    // SAFETY: the contract.
    unsafe { destroy(graph) }
}
