//! The passes, the comparison and `verify`, with no CUDA and no simulator.

mod draft;
mod growth;
mod lanes;
mod passes;
mod patches;
mod programs;
