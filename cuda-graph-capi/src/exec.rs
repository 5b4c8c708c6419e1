//! Execs.

use std::ptr;

use cuda_graph::{GraphExec, Timings};

use crate::graph::cgr_graph;
use crate::handle::{create, destroy, get, nanoseconds, put};
use crate::options::{Choices, cgr_options};
use crate::status::{Failure, Result, boundary, cgr_status};
use crate::stream::cgr_stream;

/// A graph that is ready to launch.
pub struct cgr_exec(pub(crate) GraphExec);

/// A figure that `cgr_exec_stat` reads.
pub type cgr_exec_figure = i32;
/// How often it has been launched.
pub const CGR_EXEC_LAUNCHES: cgr_exec_figure = 1;
/// How often it has been changed in place.
pub const CGR_EXEC_PATCHES: cgr_exec_figure = 2;
/// With `CGR_OPTION_TIMED`: how many launches have ended and been timed.
pub const CGR_EXEC_TIMED_LAUNCHES: cgr_exec_figure = 3;
/// The median of their times on the device, in nanoseconds; 0 if there are none.
pub const CGR_EXEC_MEDIAN_TIME: cgr_exec_figure = 4;
/// The 99th percentile of those times.
pub const CGR_EXEC_P99_TIME: cgr_exec_figure = 5;

impl cgr_exec {
    fn stat(&self, figure: cgr_exec_figure) -> Result<u64> {
        let stats = self.0.stats()?;
        let timed = |read: fn(&Timings) -> u64| stats.gpu_time.as_ref().map_or(0, read);
        Ok(match figure {
            CGR_EXEC_LAUNCHES => stats.launches,
            CGR_EXEC_PATCHES => stats.patches,
            CGR_EXEC_TIMED_LAUNCHES => timed(|times| times.count),
            CGR_EXEC_MEDIAN_TIME => timed(|times| nanoseconds(times.p50)),
            CGR_EXEC_P99_TIME => timed(|times| nanoseconds(times.p99)),
            _ => return Err(Failure::invalid(format!("an exec has no figure {figure}"))),
        })
    }
}

/// Instantiates a graph.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_exec_create(
    graph: *const cgr_graph,
    out: *mut *mut cgr_exec,
) -> cgr_status {
    // SAFETY: the contract.
    unsafe { cgr_exec_create_with(graph, ptr::null(), out) }
}

/// The same with options.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_exec_create_with(
    graph: *const cgr_graph,
    options: *const cgr_options,
    out: *mut *mut cgr_exec,
) -> cgr_status {
    // SAFETY: the contract.
    unsafe {
        create(out, || {
            Ok(cgr_exec(
                get(graph)?
                    .graph
                    .instantiate_with(Choices::of(options)?.exec)?,
            ))
        })
    }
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
    boundary(|| unsafe { Ok(get(exec)?.0.update(&get(graph)?.graph)?) })
}

/// Reads one of the exec's figures.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_exec_stat(
    exec: *const cgr_exec,
    figure: cgr_exec_figure,
    out: *mut u64,
) -> cgr_status {
    // SAFETY: the contract.
    boundary(|| unsafe { put(out, get(exec)?.stat(figure)?) })
}

/// Destroys the handle. Launches that were issued go on.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_exec_destroy(exec: *mut cgr_exec) -> cgr_status {
    // SAFETY: the contract.
    unsafe { destroy(exec) }
}
