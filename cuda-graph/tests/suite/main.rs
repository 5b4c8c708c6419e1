//! The behaviour of the public API. It runs on a GPU if there is one, and otherwise on the simulator.

mod basics;
mod foreign;
mod graphs;
mod heap;
mod import;
mod kernels;
mod manager;
mod memory;
mod mistakes;
mod model;
mod modes;
mod regressions;
mod rig;
mod stress;
