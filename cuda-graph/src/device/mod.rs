//! Devices, streams and events, and the machinery that orders work and releases what it used.
//!
//! Each stream has a [`Timeline`], which numbers its operations. A [`Point`] is a timeline and a number. To
//! learn whether a point has passed, the timeline records an event, called a *mark*, at or after it.
//!
//! Whatever work can use is a [`Resource`], and has a *slot* in its device's tracker. The slot remembers the
//! points at which the resource was last read and written, and the execs that use it. An eager operation
//! (`issue.rs`) goes through four steps:
//!
//! 1. Under the tracker's lock it finds the points that it conflicts with, and *holds* its resources.
//! 2. It makes its stream wait for those points.
//! 3. It enqueues its work.
//! 4. It writes its own point into the slots, and lets go.
//!
//! An exec's launches skip all that while nothing else touches its resources (`exec_ordering.rs`). A dropped
//! value is *retired*: it waits in `release.rs` until the points of its last uses have passed. A call that
//! finds no memory hurries that along, and asks caches for theirs (`pressure.rs`).
//!
//! Three smaller parts catch mistakes: work that would overtake a step that is being recorded (`step.rs`), nodes
//! on memory that sleeps (`awake.rs`), and buffers that are used by their addresses alone (`exposed.rs`).
//!
//! # Invariants
//!
//! - Two conflicting operations never hold a resource at once, so they are ordered as they were issued.
//! - Nothing is released while a point that uses it may not have passed. If that cannot be known, it leaks.
//! - No user code runs, and no work is enqueued, under the tracker's lock.
//! - Locks are taken in this order: an exec's state, a device's tracker, an exec's [`ExecOrdering`], a
//!   timeline's marks. A graph's own lock comes before the one over the links between graphs. A stream's
//!   capture, and a graph's dropped exec, are destroyed under their own locks, which come before all these.

mod allocation;
mod awake;
mod borrowed;
mod changed_inputs;
mod completion;
mod device;
mod discover;
mod event;
mod exec_ordering;
mod exposed;
#[cfg(test)]
mod growth_tests;
mod idle_scratch;
mod issue;
mod limits;
mod memory_kind;
mod panics;
mod peer;
mod pressure;
mod release;
mod resource;
mod slot_execs;
mod step;
mod stream;
mod stream_pool;
mod timeline;
mod tracker;

pub(crate) use allocation::Allocation;
pub(crate) use awake::KeptAwake;
pub use borrowed::BorrowedStream;
pub use completion::Completion;
pub use device::{Device, MemoryInfo};
pub(crate) use discover::PerDevice;
pub use discover::{Versions, availability, devices, is_available, versions};
pub use event::Event;
pub(crate) use exec_ordering::{ExecOrdering, Footprint};
pub(crate) use exposed::{Exposure, is_exposed};
pub(crate) use idle_scratch::{Holds, IdleScratch};
pub(crate) use issue::{EnqueueKind, ResourceUse, SharedUse, UseOf, in_foreign};
pub use limits::DeviceLimits;
pub(crate) use memory_kind::MemoryKind;
pub(crate) use peer::issue_across_devices;
pub(crate) use pressure::{MemoryRequest, PoolId, Spare, SpareHolder, is_device_full};
pub(crate) use release::{ReleaseAfter, UserValue};
pub(crate) use resource::{Backing, Block, BlockCache, Owner, Resource};
pub(crate) use step::{Awaitable, RecordedUses, Step, StepKind, may_be_recording};
pub use stream::{Priority, Stream};
pub use stream_pool::{StreamId, StreamPool};
pub(crate) use timeline::{Point, Points, Timeline};
