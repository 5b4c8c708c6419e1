//! A recording's edges, lanes and scratch.

mod budget;
mod edges;
mod lanes;
mod scratch;
mod slow_kernels;
