//! Launching, patching and updating execs.

mod disabling;
mod launching;
mod rebinding;
mod replay_cost;
mod setters;
mod updates;
