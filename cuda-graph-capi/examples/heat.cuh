// Ordinary CUDA code that knows nothing of graphs: Jacobi's method for the steady heat in a plate with cold edges.
#include <cuda_runtime.h>

constexpr unsigned SIDE = 64, CELLS = SIDE * SIDE, SWEEPS = 16;

__device__ inline float at(const float *u, unsigned x, unsigned y) {
    return x < SIDE && y < SIDE ? u[y * SIDE + x] : 0;
}

__global__ void sweep(float *next, const float *u, const float *source) {
    const unsigned x = threadIdx.x, y = blockIdx.x;
    const float around = at(u, x - 1, y) + at(u, x + 1, y) + at(u, x, y - 1) + at(u, x, y + 1);
    next[y * SIDE + x] = (around + source[y * SIDE + x]) / 4;
}

// Floats that are not negative have the order of their bits.
__global__ void measure(float *change, const float *a, const float *b) {
    const unsigned i = blockIdx.x * SIDE + threadIdx.x;
    atomicMax(reinterpret_cast<unsigned *>(change), __float_as_uint(fabsf(a[i] - b[i])));
}

// Sweeps `u` some times, and leaves in `change` the most that the last sweep has changed a cell.
inline cudaError_t relax(cudaStream_t stream, float *u, float *change, const float *source) {
    float *other = nullptr;
    cudaMallocAsync(&other, CELLS * sizeof(float), stream);
    for (unsigned i = 0; i < SWEEPS; i += 2) {
        sweep<<<SIDE, SIDE, 0, stream>>>(other, u, source);
        sweep<<<SIDE, SIDE, 0, stream>>>(u, other, source);
    }
    cudaMemsetAsync(change, 0, sizeof(float), stream);
    measure<<<SIDE, SIDE, 0, stream>>>(change, u, other);
    cudaFreeAsync(other, stream);
    return cudaGetLastError();
}

// Sets the source for one moment in time.
__global__ void warm(float *source, float time) { source[blockIdx.x * SIDE + threadIdx.x] = 1e-3f * (2 + sinf(time)); }
