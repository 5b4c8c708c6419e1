// Kernels for the programs with known answers. Their twins are in suite/graphs/answers.rs.

// Block b adds its equal share of the values to sums[b].
template <typename T> __device__ void add_shares(double* sums, const T* values, unsigned int share) {
    double sum = 0;
    for (unsigned int i = threadIdx.x; i < share; i += blockDim.x) sum += values[blockIdx.x * share + i];
    atomicAdd(&sums[blockIdx.x], sum);
}

extern "C" __global__ void sum_floats(double* sums, const float* values, unsigned int share) {
    add_shares(sums, values, share);
}

extern "C" __global__ void sum_doubles(double* sums, const double* values, unsigned int share) {
    add_shares(sums, values, share);
}

extern "C" __global__ void square_one(int* x) { *x *= *x; }
