//! The behaviour of the public API. It runs on a GPU if there is one, and otherwise on the simulator.

mod device;
mod exec;
mod graph;
mod heap;
mod interop;
mod kernel;
mod manager;
mod memory;
mod mistakes;
mod model;
mod modes;
mod plan;
mod queue;
mod regressions;
mod rig;
mod stress;
mod support;
