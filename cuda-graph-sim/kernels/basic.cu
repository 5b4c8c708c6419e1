// Kernels for tests. src/kernels.rs describes them, and their twins are in src/model/twin/ready_made.rs.

typedef unsigned int u32;
typedef unsigned long long u64;

// Any launch shape along x covers all n elements.
#define EACH(i, n) \
    for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < (n); i += (u64)gridDim.x * blockDim.x)

extern "C" __global__ void add_scalar(u32* x, u32 a, u32 n) { EACH(i, n) x[i] += a; }

extern "C" __global__ void mul_scalar(u32* x, u32 a, u32 n) { EACH(i, n) x[i] *= a; }

extern "C" __global__ void axpy(float* y, const float* x, float a, u32 n) {
    EACH(i, n) y[i] = fmaf(a, x[i], y[i]);
}

extern "C" __global__ void mix(u32* dst, const u32* src, u32 a, u32 b, u32 n) {
    EACH(i, n) dst[i] = dst[i] * a + src[i] + b;
}

__device__ u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now) : : "memory");
    return now;
}

extern "C" __global__ void slow_fill(u32* dst, u32 value, u32 n, u32 milliseconds) {
    for (u64 end = nanoseconds() + milliseconds * 1000000ull; nanoseconds() < end;) __nanosleep(100000);
    EACH(i, n) dst[i] = value;
}

extern "C" __global__ void trap_now() { __trap(); }

extern "C" __global__ void count_down(u32* counter, u32* passes) {
    EACH(i, 1) {
        *counter -= 1;
        *passes += 1;
    }
}

struct Affine {
    u64 offset;
    u32 scale;
    u32 n;
};

extern "C" __global__ void affine(u64* x, Affine by) { EACH(i, by.n) x[i] = x[i] * by.scale + by.offset; }

struct Blend {
    u32 scale;
    u32 n;
    u32* dst_end;
    u64 number;
    const u32* src;
};

extern "C" __global__ void blend(Blend b) {
    u32* dst = b.dst_end - b.n;
    EACH(i, b.n) dst[i] = dst[i] * b.scale + b.src[i] + (u32)b.number + (u32)(b.number >> 32);
}

struct Gather {
    u32 n;
    u32* sum;
    const u32* rows[3];
    u32 bias;
};

extern "C" __global__ void gather(Gather g) {
    EACH(i, g.n) {
        u32 sum = g.bias;
        for (const u32* row : g.rows) sum += row ? row[i] : 0;
        g.sum[i] = sum;
    }
}

extern "C" __global__ void reverse_shared(u32* x, u32 n) {
    extern __shared__ u32 tile[];
    if (blockIdx.x != 0) return;
    for (u32 i = threadIdx.x; i < n; i += blockDim.x) tile[i] = x[i];
    __syncthreads();
    for (u32 i = threadIdx.x; i < n; i += blockDim.x) x[i] = tile[n - 1 - i];
}

extern "C" __global__ void sum_indirect(u32* dst, const u32* const* table, u32 rows, u32 n) {
    EACH(i, n) {
        u32 sum = 0;
        for (u32 row = 0; row < rows; row++) sum += table[row][i];
        dst[i] = sum;
    }
}

extern "C" __global__ void launch_shape(u32* out) {
    u32 shared;
    asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(shared));
    u32 shape[] = {gridDim.x, gridDim.y, gridDim.z, blockDim.x, blockDim.y, blockDim.z, shared};
    if (blockIdx.x + blockIdx.y + blockIdx.z + threadIdx.x + threadIdx.y + threadIdx.z == 0)
        for (int i = 0; i < 7; i++) out[i] = shape[i];
}
