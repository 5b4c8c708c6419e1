// The counter of a loop whose own kernels set its condition.

extern "C" __device__ void cudaGraphSetConditional(unsigned long long handle, unsigned int value);

extern "C" __global__ void subtract_and_test(unsigned int* left, unsigned int by, unsigned long long handle) {
    *left -= by;
    cudaGraphSetConditional(handle, *left != 0);
}
