// arch: compute_90
// Kernels for tests that need compute capability 9.0. Their twins are in src/model/twin/ready_made.rs.

typedef unsigned int u32;
typedef unsigned long long u64;

extern "C" __global__ void cluster_size(u32* out) {
    u32 blocks;
    asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(blocks));
    if (blockIdx.x == 0 && threadIdx.x == 0) *out = blocks;
}

extern "C" __global__ void __cluster_dims__(2, 1, 1) cluster_of_two(u32* out) {
    if (blockIdx.x == 0 && threadIdx.x == 0) asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(*out));
}

extern "C" __global__ void programmatic_add(u32* x, u32 a, u32 n) {
    asm volatile("griddepcontrol.launch_dependents;");
    asm volatile("griddepcontrol.wait;" : : : "memory");
    for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < n; i += (u64)gridDim.x * blockDim.x) x[i] += a;
}
