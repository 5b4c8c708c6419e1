// The kernels of one decoding step. Activations have a row for each sequence. Every sum has a fixed
// order, so a sequence's result depends neither on the batch nor on how the step was launched.

const unsigned MOST_SEQUENCES = 8;
const unsigned ALL_LANES = 0xffffffffu;
const float LOWEST = -3.402823466e38f;

struct Sum {
    __device__ float operator()(float a, float b) const { return a + b; }
};
struct Max {
    __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

template <class Op> __device__ float warp_reduce(float value, Op op) {
    for (int lanes = 16; lanes > 0; lanes /= 2) value = op(value, __shfl_xor_sync(ALL_LANES, value, lanes));
    return value;
}

// Gives every thread the result. It is also a barrier.
template <class Op> __device__ float block_reduce(float value, Op op) {
    __shared__ float of_warp[32];
    value = warp_reduce(value, op);
    __syncthreads();  // An earlier call may still be reading.
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warp[0];
    for (unsigned warp = 1; warp < blockDim.x / 32; warp++) value = op(value, of_warp[warp]);
    return value;
}

__device__ float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

// A token's row of `words` plus its position's row of `places`. A block for each sequence.
extern "C" __global__ void embed(float* x, const unsigned* tokens, const float* words, const float* places,
                                 unsigned vocabulary, unsigned width, unsigned position) {
    const float* place = places + position * width;
    const float* word = words + min(tokens[blockIdx.x], vocabulary - 1) * width;
    for (unsigned i = threadIdx.x; i < width; i += blockDim.x) x[blockIdx.x * width + i] = word[i] + place[i];
}

// A block for each sequence.
extern "C" __global__ void rms_norm(float* out, const float* x, const float* gain, unsigned width) {
    out += blockIdx.x * width;
    x += blockIdx.x * width;
    float squares = 0;
    for (unsigned i = threadIdx.x; i < width; i += blockDim.x) squares += x[i] * x[i];
    float scale = rsqrtf(block_reduce(squares, Sum()) / width + 1e-5f);
    for (unsigned i = threadIdx.x; i < width; i += blockDim.x) out[i] = x[i] * scale * gain[i];
}

// out = x weights^T, or with `add` out += that. A warp for each output, which reads its weights once
// for the whole batch. `inputs` is a multiple of 4.
extern "C" __global__ void linear(float* __restrict__ out, const float4* __restrict__ x,
                                  const float4* __restrict__ weights, unsigned batch, unsigned inputs,
                                  unsigned outputs, unsigned add) {
    unsigned output = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32, quads = inputs / 4;
    if (output >= outputs) return;
    float sums[MOST_SEQUENCES] = {};
#pragma unroll 2
    for (unsigned i = lane; i < quads; i += 32) {
        float4 weight = weights[output * quads + i];
#pragma unroll
        for (unsigned row = 0; row < MOST_SEQUENCES; row++)
            if (row < batch) sums[row] += dot(weight, x[row * quads + i]);
    }
    float mine = 0;
#pragma unroll
    for (unsigned row = 0; row < MOST_SEQUENCES; row++) {
        float sum = warp_reduce(sums[row], Sum());
        if (row == lane) mine = sum;
    }
    if (lane < batch) out[lane * outputs + output] = add ? out[lane * outputs + output] + mine : mine;
}

// Puts this position's key and value in the cache, and attends over the cache up to there.
// The grid is (heads, sequences). `qkv` is [sequence][3][head][size], and `cache` is
// [position][sequence][2][head][size], with `stride` floats from one position to the next. `size` is a
// multiple of 4 and divides the block. The shared memory has a float for each thread and each position.
extern "C" __global__ void attend(float* out, float* cache, const float* qkv, unsigned size, unsigned stride,
                                  unsigned position) {
    extern __shared__ float partial[];
    float* scores = partial + blockDim.x;
    unsigned width = gridDim.x * size, head = blockIdx.y * gridDim.x + blockIdx.x, thread = threadIdx.x;
    const float* query = qkv + blockIdx.y * 3 * width + blockIdx.x * size;
    float* keys = cache + blockIdx.y * 2 * width + blockIdx.x * size;
    float* values = keys + width;
    if (thread < size) {
        keys[position * stride + thread] = query[width + thread];
        values[position * stride + thread] = query[2 * width + thread];
    }
    __syncthreads();

    float highest = LOWEST;
    for (unsigned t = thread; t <= position; t += blockDim.x) {
        const float4* key = (const float4*)(keys + t * stride);
        float score = 0;
#pragma unroll 8
        for (unsigned i = 0; i < size / 4; i++) score += dot(((const float4*)query)[i], key[i]);
        scores[t] = score * rsqrtf((float)size);
        highest = fmaxf(highest, scores[t]);
    }
    highest = block_reduce(highest, Max());
    float total = 0;
    for (unsigned t = thread; t <= position; t += blockDim.x) {
        scores[t] = expf(scores[t] - highest);
        total += scores[t];
    }
    total = block_reduce(total, Sum());

    // Each group of `size` threads takes its share of the positions.
    float sum = 0;
#pragma unroll 8
    for (unsigned t = thread / size; t <= position; t += blockDim.x / size)
        sum += scores[t] * values[t * stride + thread % size];
    partial[thread] = sum;
    __syncthreads();
    if (thread < size) {
        for (unsigned other = thread + size; other < blockDim.x; other += size) sum += partial[other];
        out[head * size + thread] = sum / total;
    }
}

// silu(gate) * up, where a row of `both` is `width` gates and then `width` ups. `n` counts the outputs.
extern "C" __global__ void swiglu(float* out, const float* both, unsigned width, unsigned n) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    const float* gate = both + i / width * 2 * width + i % width;
    out[i] = gate[0] / (1.0f + expf(-gate[0])) * gate[width];
}

// The first of the highest logits. A block for each sequence.
extern "C" __global__ void argmax(unsigned* tokens, const float* logits, unsigned vocabulary) {
    logits += blockIdx.x * vocabulary;
    float best = LOWEST;
    unsigned token = 0;
    for (unsigned i = threadIdx.x; i < vocabulary; i += blockDim.x)
        if (logits[i] > best) best = logits[i], token = i;
    // A float holds any token below 2^24 exactly, and the highest negated one is the first.
    bool is_best = best == block_reduce(best, Max());
    float first = -block_reduce(is_best ? -(float)token : LOWEST, Max());
    if (threadIdx.x == 0) tokens[blockIdx.x] = (unsigned)first;
}
