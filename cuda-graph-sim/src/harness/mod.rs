//! Runs tests on a GPU or on the simulator.

pub mod backend;
pub mod calls;
pub mod child;
pub mod exclusive;
pub mod live;
