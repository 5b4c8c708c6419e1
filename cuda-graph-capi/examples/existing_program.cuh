// Ordinary CUDA code that knows nothing of graphs: a bank of filters, whose results are summed.
#include <cuda_runtime.h>

constexpr unsigned THREADS = 128, BLOCKS = 8, N = BLOCKS * THREADS, FILTERS = 8, PASSES = 12;

__global__ void start(float *y, const float *x, float gain) {
    const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    y[i] = gain * x[i];
}

__global__ void smooth(float *y, const float *x, unsigned reach) {
    const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    y[i] = (x[(i + N - reach) % N] + 2 * x[i] + x[(i + reach) % N]) / 4;
}

__global__ void accumulate(float *sum, const float *x) {
    const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    sum[i] += x[i];
}

inline cudaError_t filter_bank(cudaStream_t stream, float *sum, const float *signal) {
    cudaMemsetAsync(sum, 0, N * sizeof(float), stream);
    for (unsigned filter = 1; filter <= FILTERS; filter++) {
        float *current = nullptr, *next = nullptr;
        cudaMallocAsync(&current, N * sizeof(float), stream);
        start<<<BLOCKS, THREADS, 0, stream>>>(current, signal, 1.0f / filter);
        for (unsigned pass = 0; pass < PASSES; pass++) {
            cudaMallocAsync(&next, N * sizeof(float), stream);
            smooth<<<BLOCKS, THREADS, 0, stream>>>(next, current, filter);
            cudaFreeAsync(current, stream);
            current = next;
        }
        accumulate<<<BLOCKS, THREADS, 0, stream>>>(sum, current);
        cudaFreeAsync(current, stream);
    }
    return cudaGetLastError();
}
