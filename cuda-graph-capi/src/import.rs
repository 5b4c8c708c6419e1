//! Other code's work and graphs as ours, and ours as its.

use std::ffi::c_void;
use std::ptr;

use cuda_graph::Graph;
use cuda_graph::binding::WithAddresses;
use cuda_graph::sys::CUgraph_st;

use crate::buffer::cgr_buffer;
use crate::foreign::{cgr_addressed_work, cgr_foreign_flags, options_of, result_of_work};
use crate::graph::cgr_graph;
use crate::handle::{create, device_of, get, put};
use crate::options::{Choices, cgr_options};
use crate::pending::{Pending, cgr_access};
use crate::status::{Failure, boundary, cgr_status};

/// Turns unchanged code, such as `<<<>>>` launches, cuBLAS and `cudaMallocAsync`, into an ordinary graph. Its
/// allocations become scratch, and its operations keep their order unless `CGR_OPTION_OVERLAP` is set.
/// `buffers` and `accesses` declare `count` buffers, which an exec can then rebind. Nothing runs.
///
/// `work` is called at least twice, with other addresses each time. It must free all that it allocates, and pass
/// the addresses that it gets only to its kernels, copies and fills. Work that differs between the calls gives
/// `CGR_VARIES`, as a struct's unset padding does without `CGR_OPTION_SAME_WORK`. Anything else that cannot be
/// imported gives `CGR_UNSUPPORTED`, with the reason.
///
/// No argument may be a number that is computed from those addresses, such as the distance between two
/// temporaries. Do not rebind a buffer that the work also reaches through an older address, as in a texture
/// object. All else that the work uses, such as weights, modules and handles, must outlast the last launch.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_graph_import(
    device: i32,
    options: *const cgr_options,
    buffers: *const *const cgr_buffer,
    accesses: *const cgr_access,
    count: usize,
    work: cgr_addressed_work,
    user: *mut c_void,
    out: *mut *mut cgr_graph,
) -> cgr_status {
    // SAFETY: the contract.
    unsafe {
        create(out, || {
            let work = work.ok_or_else(|| Failure::invalid("the callback to import is null"))?;
            let (device, choices) = (device_of(device)?, Choices::of(options)?);
            let options = choices.import.graph(choices.graph);
            let (graph, report) =
                Pending::of_arrays(buffers, accesses, count)?.consume(|buffers| {
                    Graph::import(
                        &device,
                        options,
                        WithAddresses(buffers),
                        |stream, addresses| {
                            result_of_work(work(stream, addresses.as_ptr().cast(), user))
                        },
                    )
                })?;
            Ok(cgr_graph {
                graph,
                import: Some(report),
            })
        })
    }
}

/// Takes over a `cudaGraph_t`, which the library then destroys. After a failure it is still the caller's.
/// `buffers` and `accesses` declare the `count` buffers that it uses; the rest of its memory must outlive it.
/// Its launches keep their order with all other foreign work.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_graph_adopt(
    device: i32,
    raw: *mut CUgraph_st,
    buffers: *const *const cgr_buffer,
    accesses: *const cgr_access,
    count: usize,
    out: *mut *mut cgr_graph,
) -> cgr_status {
    // SAFETY: the contract.
    unsafe { cgr_graph_adopt_with(device, 0, raw, buffers, accesses, count, out) }
}

/// `cgr_graph_adopt` with flags, of which `CGR_FOREIGN_UNORDERED` and `CGR_FOREIGN_ALLOW_PAGEABLE` apply.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_graph_adopt_with(
    device: i32,
    flags: cgr_foreign_flags,
    raw: *mut CUgraph_st,
    buffers: *const *const cgr_buffer,
    accesses: *const cgr_access,
    count: usize,
    out: *mut *mut cgr_graph,
) -> cgr_status {
    // SAFETY: the contract.
    unsafe {
        create(out, || {
            let (device, options) = (
                device_of(device)?,
                options_of(Default::default(), 0, flags)?,
            );
            let mut declared = Pending::of_arrays(buffers, accesses, count)?;
            declared
                .consume(|buffers| Graph::from_raw_with(&device, options, raw, buffers))
                .map(cgr_graph::of)
        })
    }
}

/// Gives a copy as a `cudaGraph_t`, which the caller destroys. What it points at lives until CUDA has finished
/// with it and its execs, but their launches are the caller's to order. CUDA cannot copy a graph that has
/// conditionals, or foreign work that allocates.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_graph_export(
    graph: *const cgr_graph,
    out: *mut *mut CUgraph_st,
) -> cgr_status {
    // SAFETY: the contract.
    boundary(|| unsafe {
        put(out, ptr::null_mut())?;
        put(out, get(graph)?.graph.clone().into_raw()?)
    })
}
