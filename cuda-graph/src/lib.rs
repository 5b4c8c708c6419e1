//! cuda-graph
