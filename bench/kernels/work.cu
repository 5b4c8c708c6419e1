// The work that every side of every row runs. Arithmetic is spelled so that the host can repeat it
// bit for bit; see src/model.rs.

typedef unsigned int u32;

static __device__ u32 element() { return blockIdx.x * blockDim.x + threadIdx.x; }

static __device__ float churn(float value, u32 rounds) {
    for (u32 round = 0; round < rounds; round++) value = fmaf(value, 0.999f, 0.001f);
    return value;
}

extern "C" __global__ void step(float* x, float a, u32 n) {
    u32 i = element();
    if (i < n) x[i] = fmaf(x[i], 0.999f, a);
}

extern "C" __global__ void weigh(float* x, const float* weights, u32 n) {
    u32 i = element();
    if (i < n) x[i] = fmaf(x[i], 0.999f, weights[i]);
}

extern "C" __global__ void heavy(float* x, u32 rounds, u32 n) {
    u32 i = element();
    if (i < n) x[i] = churn(x[i], rounds);
}

extern "C" __global__ void heavy_into(float* to, const float* from, u32 rounds, u32 n) {
    u32 i = element();
    if (i < n) to[i] = churn(from[i], rounds);
}

// Stands for any layer of a model: two inputs and an output, each of its own length.
extern "C" __global__ void combine(float* to, u32 n, const float* a, u32 a_len, const float* b, u32 b_len) {
    u32 i = element();
    if (i < n) to[i] = (a[i % a_len] - b[b_len - 1 - i % b_len]) * 0.75f;
}

static __device__ unsigned long long nanoseconds() {
    unsigned long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// `combine`, which first lets some microseconds go by.
extern "C" __global__ void combine_slowly(float* to, u32 n, const float* a, u32 a_len, const float* b, u32 b_len, u32 micros) {
    unsigned long long end = nanoseconds() + 1000ull * micros;
    while (nanoseconds() < end) {}
    u32 i = element();
    if (i < n) to[i] = (a[i % a_len] - b[b_len - 1 - i % b_len]) * 0.75f;
}

extern "C" __global__ void decrement(u32* left) { *left -= 1; }
