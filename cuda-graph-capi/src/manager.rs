//! The graph manager.

use std::ffi::c_void;

use cuda_graph::{GraphManager, ManagerOptions, Outcome};

use crate::handle::{create, destroy, device_of, get, put, raw_bytes};
use crate::options::{Choices, cgr_options};
use crate::queue::{cgr_work, lend};
use crate::status::{CGR_NOT_FOUND, Failure, boundary, cgr_status};
use crate::stream::cgr_stream;

/// Graphs under keys, which it keeps up to date. A key is any bytes, and is copied.
pub struct cgr_manager(GraphManager<Vec<u8>>);

/// What `cgr_manager_run` had to do before it launched. Later releases may add values.
pub type cgr_outcome = i32;
/// There was no graph under the key yet.
pub const CGR_OUTCOME_BUILT: cgr_outcome = 1;
/// Nothing had changed.
pub const CGR_OUTCOME_UNCHANGED: cgr_outcome = 2;
/// Arguments had changed, and were set in place.
pub const CGR_OUTCOME_PATCHED: cgr_outcome = 3;
/// The shape had changed, and the graph was instantiated anew.
pub const CGR_OUTCOME_REBUILT: cgr_outcome = 4;
/// No graph was used, as `CUDA_GRAPH_EAGER=1` asks.
pub const CGR_OUTCOME_EAGER: cgr_outcome = 5;

/// A figure that `cgr_manager_stat` reads.
pub type cgr_manager_figure = i32;
/// The graphs that it holds.
pub const CGR_MANAGER_GRAPHS: cgr_manager_figure = 1;
/// The launches of all its graphs so far.
pub const CGR_MANAGER_LAUNCHES: cgr_manager_figure = 2;
/// How often it has built a graph for a new key.
pub const CGR_MANAGER_BUILDS: cgr_manager_figure = 3;
/// How often it has changed a graph in place.
pub const CGR_MANAGER_PATCHES: cgr_manager_figure = 4;
/// How often it has had to instantiate a key's graph anew.
pub const CGR_MANAGER_REBUILDS: cgr_manager_figure = 5;
/// How many graphs it has evicted.
pub const CGR_MANAGER_EVICTIONS: cgr_manager_figure = 6;
/// The bytes that its graphs' scratch takes.
pub const CGR_MANAGER_SCRATCH_BYTES: cgr_manager_figure = 7;

/// Makes a manager that keeps at most `capacity` graphs, and evicts the one used longest ago.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_manager_create(
    device: i32,
    capacity: usize,
    out: *mut *mut cgr_manager,
) -> cgr_status {
    // SAFETY: the contract.
    unsafe { cgr_manager_create_with(device, capacity, std::ptr::null(), out) }
}

/// The same with options, which hold for all its graphs and execs.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_manager_create_with(
    device: i32,
    capacity: usize,
    options: *const cgr_options,
    out: *mut *mut cgr_manager,
) -> cgr_status {
    // SAFETY: the contract.
    unsafe {
        create(out, || {
            let choices = Choices::of(options)?;
            let options = ManagerOptions::new().capacity(capacity);
            let options = options.graph(choices.graph).exec(choices.exec);
            Ok(cgr_manager(GraphManager::with_options(
                &device_of(device)?,
                options,
            )?))
        })
    }
}

/// Runs `work` on `stream`, exactly once, as the graph under the key.
///
/// `work` is called every time, to record; the manager then replays, patches or rebuilds. The result
/// is that of `cgr_stream_run`, except that a failed recording runs nothing. `outcome` may be null.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_manager_run(
    manager: *const cgr_manager,
    key: *const c_void,
    key_bytes: usize,
    stream: *const cgr_stream,
    work: cgr_work,
    user: *mut c_void,
    outcome: *mut cgr_outcome,
) -> cgr_status {
    // SAFETY: the contract.
    boundary(|| unsafe {
        let manager = get(manager)?;
        // Copied, since the key may lie in what `work` changes through `user`.
        let key = smallvec::SmallVec::<[u8; 64]>::from_slice(&*raw_bytes(key, key_bytes, "key")?);
        let (done, ()) = get(stream)?
            .shared(|stream| manager.0.run_with(&*key, stream, |q| lend(q, work, user)))?;
        if outcome.is_null() {
            return Ok(());
        }
        let done = match done {
            Outcome::Built => CGR_OUTCOME_BUILT,
            Outcome::Unchanged => CGR_OUTCOME_UNCHANGED,
            Outcome::Patched { .. } => CGR_OUTCOME_PATCHED,
            Outcome::Eager => CGR_OUTCOME_EAGER,
            _ => CGR_OUTCOME_REBUILT,
        };
        put(outcome, done)
    })
}

/// Launches the graph under the key as it last ran, without recording. Eager runs make no graph.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_manager_launch(
    manager: *const cgr_manager,
    key: *const c_void,
    key_bytes: usize,
    stream: *const cgr_stream,
) -> cgr_status {
    // SAFETY: the contract.
    boundary(|| unsafe {
        let (manager, key) = (get(manager)?, &*raw_bytes(key, key_bytes, "key")?);
        get(stream)?.shared(|stream| manager.0.launch(key, stream))
    })
}

/// Removes the graph under the key, which lets go of its buffers once its launches are done.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_manager_remove(
    manager: *const cgr_manager,
    key: *const c_void,
    key_bytes: usize,
) -> cgr_status {
    boundary(|| {
        // SAFETY: the contract.
        let removed = unsafe { get(manager)?.0.remove(&*raw_bytes(key, key_bytes, "key")?) };
        let absent = || Failure::new(CGR_NOT_FOUND, "the manager has no graph under this key");
        removed.map(drop).ok_or_else(absent)
    })
}

/// Reads one of the manager's figures.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_manager_stat(
    manager: *const cgr_manager,
    figure: cgr_manager_figure,
    out: *mut u64,
) -> cgr_status {
    boundary(|| {
        // SAFETY: the contract.
        let stats = unsafe { get(manager) }?.0.stats()?;
        let value = match figure {
            CGR_MANAGER_GRAPHS => stats.graphs.len() as u64,
            CGR_MANAGER_LAUNCHES => stats.launches,
            CGR_MANAGER_BUILDS => stats.builds,
            CGR_MANAGER_PATCHES => stats.patches,
            CGR_MANAGER_REBUILDS => stats.rebuilds,
            CGR_MANAGER_EVICTIONS => stats.evictions,
            CGR_MANAGER_SCRATCH_BYTES => stats.memory.scratch as u64,
            _ => {
                return Err(Failure::invalid(format!(
                    "a manager has no figure {figure}"
                )));
            }
        };
        // SAFETY: the contract.
        unsafe { put(out, value) }
    })
}

/// Destroys the handle and its graphs. Launches that were issued go on.
#[doc = contract!()]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cgr_manager_destroy(manager: *mut cgr_manager) -> cgr_status {
    // SAFETY: the contract.
    unsafe { destroy(manager) }
}
