//! To do.

mod profile;
mod samples;
mod stats;
mod timer;

pub use profile::{NodeTime, Profile};
pub use samples::{Timings, Trend};
pub(crate) use stats::ExecCounters;
pub use stats::ExecStats;
pub(crate) use timer::{LaunchTimer, event_pair};
