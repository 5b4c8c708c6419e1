// Finds the edges in an image of `n` pixels, and counts its shades.

// How much each pixel differs from the one `stride` further on.
extern "C" __global__ void gradient(unsigned char* out, const unsigned char* image, unsigned stride, unsigned n) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = abs(image[i] - image[(i + stride) % n]);
}

extern "C" __global__ void strongest(unsigned char* out, const unsigned char* a, const unsigned char* b, unsigned n) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = a[i] > b[i] ? a[i] : b[i];
}

// Adds to 256 counts.
extern "C" __global__ void histogram(unsigned* counts, const unsigned char* image, unsigned n) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) atomicAdd(&counts[image[i]], 1u);
}
