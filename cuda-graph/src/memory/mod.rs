//! Device and pinned memory: buffers, views, pools and scratch arenas.
//!
//! A buffer is a typed handle on a `Resource`, or on a recording's scratch, which has no address yet. A
//! [`Region`] is some bytes of either, with the type erased.
//!
//! When the last owner of a pooled resource goes, its memory becomes a *block* on a free list. The block keeps
//! its slot in the tracker, so its next owner is ordered after the last one's work.
//!
//! # Invariants
//!
//! - Memory goes back to CUDA only through [`FreeOnDrop`], after the work that uses it has finished, or in
//!   stream order behind that work.
//! - A block is reused at once only by the stream that last used it. Any other waits until that work is done.
//! - While the host has a guard on pinned memory, work that would conflict with it is refused.

mod access;
mod allocation;
mod arena;
mod buffer;
mod driver_pool;
mod element;
mod free_list;
mod free_on_drop;
mod guard;
mod pinned;
mod pinned_cache;
mod pool;
mod pool_inventory;
mod pool_options;
mod region;
mod scratch_log;
mod view;

pub(crate) use access::sealed;
pub use access::{Source, Target};
pub(crate) use allocation::Allocation;
pub use arena::Arena;
pub use buffer::DeviceBuffer;
pub(crate) use element::{ALIGNMENT, byte_len};
pub(crate) use free_on_drop::{Allocator, FreeOnDrop};
pub use guard::{ReadGuard, WriteGuard};
pub use pinned::PinnedBuffer;
pub(crate) use pinned_cache::{allocate_pinned, snapshot};
pub use pool::MemoryPool;
pub use pool_options::{PoolOptions, PoolStats};
pub(crate) use region::{MemoryRef, Region, SharedRef};
pub(crate) use scratch_log::{ScratchHandle, ScratchLog};
pub use view::{View, ViewMut};
