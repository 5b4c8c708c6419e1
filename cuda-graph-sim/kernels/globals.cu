// Kernels for tests that use a module's variables. Their twins are in src/model/twin/ready_made.rs.

typedef unsigned int u32;

__constant__ u32 coefficients[2];
__device__ u32 launches = 100;

extern "C" __global__ void line(u32* x, u32 n) {
    for (u32 i = threadIdx.x; i < n; i += blockDim.x) x[i] = coefficients[0] * x[i] + coefficients[1];
}

extern "C" __global__ void count_launch() {
    if (threadIdx.x == 0) launches += 1;
}
