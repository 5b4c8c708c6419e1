//! Counting and timing what an exec does.
//!
//! [`ExecCounters`] counts launches and patches, and may own a [`LaunchTimer`]. A [`Profile`] holds the times
//! of the nodes in one launch. The exec makes the launches, and this folder turns their events into figures.
//!
//! # Invariants
//!
//! - A timed launch never waits for a timing; when too many are pending, it goes untimed.
//! - The memory for statistics does not grow with the number of launches.

mod profile;
mod samples;
mod stats;
mod timer;

pub use profile::{NodeTime, Profile};
pub use samples::{Timings, Trend};
pub(crate) use stats::ExecCounters;
pub use stats::ExecStats;
pub(crate) use timer::{LaunchTimer, event_pair, record_on};
