#include "../wrapper.h"

static __global__ void axpy(unsigned n, float a, const float *x, float *y) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}

const void *consumer_axpy_symbol(void) { return (const void *)axpy; }
