// arch: compute_50
// Takes a node's place, or its turn, and does nothing.

extern "C" __global__ void cuda_graph_idle() {}
