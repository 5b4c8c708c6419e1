//! Device and pinned memory: buffers, views, the pool and its free list, and scratch arenas.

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
