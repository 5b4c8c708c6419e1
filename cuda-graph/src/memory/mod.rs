//! Device, pinned and managed memory: buffers, views, pools and scratch arenas.
//!
//! A buffer is a typed handle on a `Resource`, or on a recording's scratch, which has no address yet. A
//! [`Region`] is some bytes of either, with the type erased.
//!
//! When the last owner of a pooled resource goes, its memory becomes a *block* on a free list. The block keeps
//! its slot in the tracker, so its next owner is ordered after the last one's work.
//!
//! A growing buffer, and an arena that graphs share, lie in a *reserved range* of addresses instead (`range.rs`).
//! Pages are mapped behind its start as it grows, and unmapped when it shrinks or sleeps. They count against a
//! pool's limit as blocks do.
//!
//! # Invariants
//!
//! - Memory goes back to CUDA only after the work that uses it has finished, or in stream order behind that work.
//! - Work on memory that is asleep is refused, as if the host held a guard on it.
//! - An arena's lock comes before that of its leases, then its range's, then its pool's inventory's. Nothing
//!   looks for spare memory under any of them, since that runs users' destructors.
//! - A block is reused at once only by the stream that last used it. Any other waits until that work is done.
//! - While the host has a guard on pinned or managed memory, work that would conflict with it is refused.

mod access;
mod arena;
mod arena_range;
mod buffer;
mod driver_pool;
mod element;
mod free_list;
mod free_on_drop;
mod growing;
mod guard;
mod host_access;
mod managed;
mod pages;
mod pinned;
mod pinned_cache;
mod pool;
mod pool_inventory;
mod pool_options;
mod range;
mod region;
mod registered;
mod rejected;
mod scratch_log;
#[cfg(unix)]
mod sharing;
mod view;
mod wrapped;

pub(crate) use access::sealed;
pub use access::{Source, Target};
pub use arena::Arena;
pub(crate) use arena::ScratchNeed;
pub(crate) use arena_range::{ArenaRange, Lease};
pub use buffer::DeviceBuffer;
pub(crate) use element::{ALIGNMENT, byte_len};
pub(crate) use free_on_drop::{Allocator, FreeOnDrop};
pub use growing::{Contents, GrowingBuffer};
pub use guard::{ReadGuard, WriteGuard};
pub use managed::{Advice, Location, ManagedBuffer};
pub use pinned::PinnedBuffer;
pub(crate) use pinned_cache::{allocate_pinned, snapshot};
pub(crate) use pool::Eviction;
pub use pool::MemoryPool;
pub use pool_options::{PoolOptions, PoolStats};
pub(crate) use region::{MemoryRef, Region, SharedRef};
pub use rejected::Rejected;
pub(crate) use scratch_log::{ScratchHandle, ScratchLog};
#[cfg(unix)]
pub use sharing::ImportedPool;
pub use view::{View, ViewMut};
