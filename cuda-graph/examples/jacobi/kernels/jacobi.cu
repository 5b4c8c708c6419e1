// Jacobi's method for A x = b. Both kernels take blocks of one warp, and sum in a fixed order.

__device__ double warp_sum(double value) {
    for (int lanes = 16; lanes > 0; lanes /= 2) value += __shfl_xor_sync(0xffffffffu, value, lanes);
    return value;
}

// One iteration, with a block for each row.
extern "C" __global__ void sweep(double* next, const double* x, const double* a, const double* b, unsigned n) {
    unsigned row = blockIdx.x;
    double product = 0;
    for (unsigned i = threadIdx.x; i < n; i += 32) product += a[row * n + i] * x[i];
    product = warp_sum(product);
    if (threadIdx.x == 0) next[row] = x[row] + (b[row] - product) / a[row * n + row];
}

// Counts the iteration, and says whether another is needed. It takes one block.
extern "C" __global__ void judge(unsigned* again, unsigned* iterations, const double* next, const double* x,
                                 double tolerance, unsigned n) {
    double change = 0;
    for (unsigned i = threadIdx.x; i < n; i += 32) change += fabs(next[i] - x[i]);
    change = warp_sum(change);
    if (threadIdx.x == 0) {
        *again = change > tolerance;
        *iterations += 1;
    }
}
