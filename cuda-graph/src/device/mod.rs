//! Devices, streams and events, and the core that orders work and releases what it used.
//!
//! Locks are taken in this order: an exec's state, a device's tracker, an exec's runs, a
//! timeline's marks. Every other lock is a leaf, except that a graph's own comes before that over
//! the links between graphs.

mod borrowed;
mod completion;
mod discover;
mod event;
mod handle;
mod issue;
mod panics;
mod resource;
mod retire;
mod runs;
mod stream;
mod stream_pool;
mod timeline;
mod tracker;

pub use borrowed::BorrowedStream;
pub use completion::Completion;
pub(crate) use discover::PerDevice;
pub use discover::{Versions, availability, devices, is_available, versions};
pub use event::Event;
pub use handle::{Device, MemoryInfo};
pub(crate) use issue::{Mode, Use, in_foreign};
pub(crate) use resource::{Block, Home, Place, Resource};
pub(crate) use retire::{After, Kept};
pub(crate) use runs::{Footprint, Runs};
pub use stream::{Priority, Stream};
pub use stream_pool::{StreamId, StreamPool};
pub(crate) use timeline::{Point, Points, Timeline};
