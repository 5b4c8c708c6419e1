//! Devices, streams and events, and the core that orders work and releases what it used.
//!
//! Locks are taken in this order: an exec's state, a device's tracker, an exec's runs, a
//! timeline's marks. Every other lock is a leaf, except that a graph's own comes before that over
//! the links between graphs.

mod borrowed;
mod completion;
mod device;
mod discover;
mod event;
mod exec_ordering;
mod issue;
mod panics;
mod release;
mod resource;
mod stream;
mod stream_pool;
mod timeline;
mod tracker;

pub use borrowed::BorrowedStream;
pub use completion::Completion;
pub use device::{Device, MemoryInfo};
pub(crate) use discover::PerDevice;
pub use discover::{Versions, availability, devices, is_available, versions};
pub use event::Event;
pub(crate) use exec_ordering::{ExecOrdering, Footprint};
pub(crate) use issue::{EnqueueKind, ResourceUse, SharedUse, UseOf, in_foreign};
pub(crate) use release::{ReleaseAfter, UserValue};
pub(crate) use resource::{Block, BlockCache, MemoryKind, Resource};
pub use stream::{Priority, Stream};
pub use stream_pool::{StreamId, StreamPool};
pub(crate) use timeline::{Point, Points, Timeline};
