//! cuda-graph-sys
