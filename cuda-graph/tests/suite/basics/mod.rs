//! Devices, streams, memory, kernels, capture and launch.

mod bad_input;
mod capture;
mod completion;
mod devices;
mod drops;
mod guards;
mod guest;
mod hazards;
mod host_functions;
mod lifetimes;
mod modules;
mod ordering;
mod pool;
mod raw_streams;
mod replay_cost;
mod reuse;
mod scratch;
mod streams;
pub mod support;
mod update;
