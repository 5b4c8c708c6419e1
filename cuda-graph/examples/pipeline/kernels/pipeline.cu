// Stands in for real work: `rounds` sets how long it takes.
extern "C" __global__ void scramble(unsigned* out, const unsigned* in, unsigned rounds, unsigned n) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    unsigned x = in[i];
    for (unsigned round = 0; round < rounds; round++) x = (x ^ (x >> 15)) * 0x2c1b3c6du + 1;
    out[i] = x;
}
