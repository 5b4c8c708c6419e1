// Small matrix products. They add in another order than cuBLAS does. This follows `prelude.cuh`.

template <class T> struct __align__(16) Vector { T at[16 / sizeof(T)]; };

// c[n][m] = a[m] . b[n], for rows of K elements that are whole vectors. A block makes TILE_N x TILE_M results, and each
// thread takes a part of each row. It loads its first part of `a` early if that is a weight.
template <class T, u32 M, u32 N, u32 K, u32 TILE_M, u32 TILE_N, u32 THREADS, bool IS_WEIGHT, class Wait>
INLINE void multiply_rows(const T* a, u32 a_stride, const T* b, u32 b_stride, T* c, u32 c_stride, Wait wait) {
    const u32 LEN = 16 / sizeof(T), VECTORS = K / LEN, TILE = TILE_M * TILE_N, lane = threadIdx.x % 32;
    __shared__ f32 partial[THREADS / 32][TILE];
    f32 sums[TILE] = {};
    if (!IS_WEIGHT) wait();
    for (u32 round = 0; round < (VECTORS + THREADS - 1) / THREADS; round++) {
        const u32 vector = min(round * THREADS + threadIdx.x, VECTORS - 1);
        Vector<T> left[TILE_M], right[TILE_N];
        EACH(m, TILE_M) left[m] = ((const Vector<T>*)(a + min(blockIdx.x * TILE_M + m, M - 1) * a_stride))[vector];
        if (IS_WEIGHT && round == 0) wait();
        EACH(n, TILE_N) right[n] = ((const Vector<T>*)(b + min(blockIdx.y * TILE_N + n, N - 1) * b_stride))[vector];
        if (round * THREADS + threadIdx.x < VECTORS)
            EACH(n, TILE_N) EACH(m, TILE_M) EACH(k, LEN)
                sums[n * TILE_M + m] = fmaf(wide(left[m].at[k]), wide(right[n].at[k]), sums[n * TILE_M + m]);
    }
    // Each exchange halves the number of sums that a thread holds, until it has one.
    u32 which = 0;
    EACH(step, 5) {
        const u32 distance = 16 >> step, half = TILE >> (step + 1);
        const bool is_upper = lane & distance;
        if (half == 0) sums[0] += __shfl_xor_sync(~0u, sums[0], distance);
        EACH(at, TILE / 2) if (at < half) {
            const f32 kept = is_upper ? sums[at + half] : sums[at], sent = is_upper ? sums[at] : sums[at + half];
            sums[at] = kept + __shfl_xor_sync(~0u, sent, distance);
        }
        which += is_upper ? half : 0;
    }
    if (lane % (32 / TILE) == 0) partial[threadIdx.x / 32][which] = sums[0];
    __syncthreads();
    const u32 m = blockIdx.x * TILE_M + threadIdx.x % TILE_M, n = blockIdx.y * TILE_N + threadIdx.x / TILE_M;
    if (threadIdx.x >= TILE || m >= M || n >= N) return;
    f32 sum = 0;
    EACH(warp, THREADS / 32) sum += partial[warp][threadIdx.x];
    c[n * c_stride + m] = to<T>(sum);
}

// The strides of a matrix in a batch: between matrices, between results, and along a sum.
struct Strides { u32 batch, outer, inner; };

// Any product. SPLIT threads of a block of 256 share each result, and neighbours read neighbouring elements of `a`.
template <class T, u32 M, u32 N, u32 K, u32 BATCH, u32 SPLIT>
INLINE void multiply_any(const T* a, Strides of_a, const T* b, Strides of_b, T* c, Strides of_c) {
    const u32 RESULTS = 256 / SPLIT, t = threadIdx.x;
    const u32 own = of_a.inner == 1 ? t / SPLIT : t % RESULTS, part = of_a.inner == 1 ? t % SPLIT : t / RESULTS;
    const u32 result = min(blockIdx.x * RESULTS + own, M * N * BATCH - 1);
    __shared__ f32 partial[RESULTS][SPLIT + 1];
    a += result / (M * N) * of_a.batch + result % M * of_a.outer;
    b += result / (M * N) * of_b.batch + result / M % N * of_b.outer;
    f32 sum = 0;
#pragma unroll 8
    for (u32 round = 0; round < (K + SPLIT - 1) / SPLIT; round++) {
        const u32 k = round * SPLIT + part;
        if (k < K) sum = fmaf(wide(a[k * of_a.inner]), wide(b[k * of_b.inner]), sum);
    }
    partial[own][part] = sum;
    __syncthreads();
    const u32 at = blockIdx.x * RESULTS + t;
    if (t >= RESULTS || at >= M * N * BATCH) return;
    f32 sums[4] = {};
    EACH(other, SPLIT) sums[other % 4] += partial[t][other];
    c[at / (M * N) * of_c.batch + at / M % N * of_c.outer + at % M] = to<T>((sums[0] + sums[1]) + (sums[2] + sums[3]));
}
