//! Device and pinned memory: buffers, views, the pool and its free list, and scratch arenas.

mod arena;
mod buffer;
mod driver_pool;
mod element;
mod free_list;
mod guard;
mod operand;
mod pinned;
mod pinned_cache;
mod pool;
mod pool_options;
mod region;
mod scratch;
mod shelf;
mod view;

pub use arena::Arena;
pub use buffer::DeviceBuffer;
pub(crate) use element::{ALIGNMENT, byte_len};
pub use guard::{ReadGuard, WriteGuard};
pub use operand::{Operand, Operands, Pointers, Slices, Source, Target};
pub(crate) use operand::{for_tuples, sealed};
pub use pinned::PinnedBuffer;
pub(crate) use pinned_cache::{allocate as allocate_pinned, snapshot};
pub use pool::MemoryPool;
pub use pool_options::{PoolOptions, PoolStats};
pub(crate) use region::{Arg, Bytes, Held, Memory, Region};
pub(crate) use scratch::{Ledger, ScratchHandle};
pub use view::{View, ViewMut};
