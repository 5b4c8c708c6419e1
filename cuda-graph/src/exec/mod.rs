//! [`GraphExec`]: launching a graph, and changing what it does.
//!
//! An exec's state, which one lock guards, has these parts:
//!
//! | Part | Holds |
//! |---|---|
//! | `ExecDescription` | what it is meant to do: a plan, and the nodes that are off |
//! | `Instance` | CUDA's exec, which does that |
//! | `ExecUses` | the resources that its launches use, and their place in program order |
//! | `ExecCounters` | its statistics |
//!
//! Setters, rebinding, disabling, updates and the manager each check what they were asked for, and put it as
//! an `Edit`. Then `ExecState::apply`, in `change.rs`, makes it:
//!
//! 1. It swaps the edit into the description.
//! 2. It makes the instance follow, by setting nodes or with a new instance. If that fails, it swaps back.
//! 3. It brings the uses up to date, and retires whatever was replaced.
//!
//! A launch may also replace the instance, with one that does the same in a faster shape (`shape.rs`).
//!
//! # Invariants
//!
//! - At every launch the instance does what the description says. Nodes that a failed patch left otherwise
//!   are *stale*, and are set again first.
//! - What a launch uses is kept until that launch has finished, even if the exec is changed or dropped.
//! - No user's destructor runs under the lock: `GraphExec::change` holds releases back until it is given up.

mod change;
mod description;
mod disable;
mod exec;
mod instance;
mod measure;
mod options;
mod profile;
mod rebind;
mod set_launches;
mod setters;
mod shape;
mod spare;
mod update;
mod uses;

pub use exec::GraphExec;
pub use measure::{ExecStats, NodeTime, Profile, Timings, Trend};
pub use options::ExecOptions;
pub use update::Outcome;
