/* The C and CUDA code in native/, as bindgen sees it. */
#ifndef CONSUMER_WRAPPER_H
#define CONSUMER_WRAPPER_H

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

/** The `CUDART_VERSION` that the C code was compiled with. */
int consumer_header_version(void);

/** Makes a graph that sets `count` 32-bit words at `words` to `value`. The caller owns it. */
cudaError_t consumer_fill_graph(cudaGraph_t *graph, void *words, size_t count, unsigned int value);

/** Launches `graph` on `stream` `times` times, and waits for it. */
cudaError_t consumer_replay(cudaGraph_t graph, cudaStream_t stream, int times);

/** The address of the kernel `axpy(unsigned n, float a, const float *x, float *y)`, which does
 * `y += a * x`. Defined only where the toolkit has nvcc. */
const void *consumer_axpy_symbol(void);

#ifdef __cplusplus
}
#endif

#endif
