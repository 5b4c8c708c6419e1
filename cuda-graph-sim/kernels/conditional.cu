// A kernel for tests that sets a conditional handle. Its twin is in src/model/twin/ready_made.rs.

extern "C" __device__ void cudaGraphSetConditional(unsigned long long handle, unsigned int value);

extern "C" __global__ void set_conditional(unsigned long long handle, const unsigned int* value) {
    if (blockIdx.x == 0 && threadIdx.x == 0) cudaGraphSetConditional(handle, *value);
}
