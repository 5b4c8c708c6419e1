// arch: compute_90
// Stands in for a kernel that may start early. What follows it must still follow what precedes it.

extern "C" __global__ void cuda_graph_relay() { asm volatile("griddepcontrol.wait;" : : : "memory"); }
