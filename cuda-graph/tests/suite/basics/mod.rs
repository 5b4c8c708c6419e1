//! Devices, streams, memory, kernels, capture and launch.

mod capture;
mod devices;
mod drops;
mod guards;
mod lifetimes;
mod ordering;
mod pool;
mod replay_cost;
mod support;
