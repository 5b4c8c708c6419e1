// A kernel with more, and larger, parameters than most. Its twin is in suite/manager/steady.rs.

typedef unsigned int u32;

struct Hundred {
    u32 values[100];
};

extern "C" __global__ void sum_arguments(u32* sum, Hundred large, u32 a, u32 b, u32 c, u32 d, u32 e, u32 f, u32 g, u32 h,
                                         u32 i, u32 j, u32 k, u32 l, u32 m, u32 n, u32 o, u32 p, u32 q, u32 r) {
    u32 total = a + b + c + d + e + f + g + h + i + j + k + l + m + n + o + p + q + r;
#pragma unroll 1
    for (int at = 0; at < 100; at++) total += large.values[at];
    *sum = total;
}
