//! A `-sys` crate of C and CUDA code that shares its types and its runtime with `cuda-graph`.
//!
//! It is the recipe for other such crates: see `build.rs`. It is empty when there is no toolkit.

#[cfg(doctest)]
mod manual;

#[cfg(native)]
use cuda_graph_sys::{cudaError_t, cudaGraph_t, cudaStream_t};

#[cfg(native)]
include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
