//! [`GraphManager`]: execs under keys, which it records, patches and evicts.
//!
//! `run.rs` calls the user's closure with a recorder that compares it with the exec's plan, and then has the
//! exec take the differences and launch. `keyed.rs` keeps graphs that the user replays without a closure.
//!
//! # Invariants
//!
//! - A run launches exactly the work that its closure issued: no other thread can patch the exec in between.
//! - The closure never runs under the manager's lock.
//! - Only an exec that `run` made, and that nobody else has a handle on, is evicted for want of memory (`kept.rs`).
//! - An evicted exec's launches go on, and its figures stay in the totals.

mod buckets;
mod kept;
mod keyed;
mod options;
mod run;
mod stats;
mod store;

pub use buckets::Buckets;
pub use keyed::KeyedCapture;
pub use options::ManagerOptions;
pub use stats::ManagerStats;
pub use store::GraphManager;
