//! cuda-graph-sim
