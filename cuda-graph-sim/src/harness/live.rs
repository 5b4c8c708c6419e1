//! Counts what a program has made and not released.

use super::backend::is_simulated;
use super::exclusive::exclusive;
use crate::model::Lock;
use crate::model::host::UserObject;
use crate::model::stream::Role;

/// Counts of the CUDA objects that exist in the simulator, on all devices. [`live`] returns them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Live {
    /// Streams, other than the default ones.
    pub streams: usize,
    /// Events that have not been destroyed.
    pub events: usize,
    /// Captures that have not ended.
    pub captures: usize,
    /// Graphs, other than those that a node owns.
    pub graphs: usize,
    /// Executable graphs.
    pub execs: usize,
    /// Loaded modules.
    pub modules: usize,
    /// Memory pools, other than the default ones.
    pub pools: usize,
    /// User objects whose destructor has not run.
    pub user_objects: usize,
    /// Allocations of device memory, and reserved ranges.
    pub device_allocations: usize,
    /// The total size of the device allocations.
    pub device_bytes: usize,
    /// Allocations of physical memory, which `cuMemCreate` makes.
    pub physical_allocations: usize,
    /// Allocations of pinned or managed memory, and registered ranges.
    pub pinned_allocations: usize,
    /// The total size of the pinned allocations.
    pub pinned_bytes: usize,
}

/// Counts the CUDA objects that exist in the simulator, or returns `None` on a GPU. It runs no
/// pending work.
pub fn live() -> Option<Live> {
    let sim = is_simulated().then(Lock::take)?;
    let blocks = |pinned| {
        sim.memory
            .owned_blocks()
            .filter(move |block| pinned == block.source.is_on_host())
    };
    Some(Live {
        streams: sim
            .streams
            .values()
            .filter(|s| matches!(s.role, Role::Blocking | Role::NonBlocking))
            .count(),
        events: sim.events.values().count(),
        captures: sim.captures.values().count(),
        graphs: sim
            .graphs
            .values()
            .filter(|graph| graph.parent.is_none())
            .count(),
        execs: sim.execs.values().count(),
        modules: sim.libraries.values().count(),
        pools: sim
            .pools
            .values()
            .filter(|pool| pool.created && !pool.destroyed)
            .count(),
        user_objects: UserObject::count(),
        device_allocations: blocks(false).count(),
        device_bytes: blocks(false).map(|block| block.backed()).sum(),
        physical_allocations: sim.physical.values().count(),
        pinned_allocations: blocks(true).count(),
        pinned_bytes: blocks(true).map(|block| block.len).sum(),
    })
}

/// Runs `body` under [`exclusive`], and checks that it leaks no CUDA object.
///
/// `cuda-graph` creates some objects on first use and keeps them, such as a device's pool, and it
/// caches memory. Those would count as leaks. So run the work once before this call, and call
/// `Device::synchronize` and `Device::trim` both after that run and at the end of `body`.
///
/// # Panics
/// As [`exclusive`] does, and on the simulator if the counts from [`live`] after `body` differ from
/// those before it.
#[track_caller]
pub fn leak_checked<R>(body: impl FnOnce() -> R) -> R {
    let settled = || {
        if is_simulated() {
            Lock::take().settle();
        }
        live()
    };
    exclusive(|| {
        let before = settled();
        let value = body();
        assert_eq!(
            before,
            settled(),
            "leak: the live objects before (left) and after (right)"
        );
        value
    })
}
