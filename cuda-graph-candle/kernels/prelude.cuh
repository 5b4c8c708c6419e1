// What generated kernels are made of. It includes no header, since a machine with NVRTC need not have any.
//
// Each function rounds exactly as candle's kernel of that name does. Arithmetic is inline PTX with its rounding stated,
// so that no compiler contracts a product and a sum from two of candle's kernels into one instruction.

#define INLINE __device__ __forceinline__
#define EACH(name, count) _Pragma("unroll") for (unsigned name = 0; name < (count); name++)

typedef unsigned char u8;
typedef unsigned u32;
typedef long long i64;
typedef float f32;
struct f16 { unsigned short bits; };
struct bf16 { unsigned short bits; };

// ---- Programmatic launch ----

// Lets the next kernel start, up to its own wait.
INLINE void let_next_start() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }
// Until this returns, a kernel reads only memory that nothing in its graph writes.
INLINE void wait_for_earlier() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Each block asks the L2 cache for 32 KiB.
INLINE void prefetch(const u8* start, u32 bytes, u32 block) {
    const u32 at = block * 32768 + threadIdx.x * 4096;
    if (threadIdx.x < 8 && at < bytes)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start + at), "r"(min(4096u, bytes - at)));
}

// ---- Conversions ----

template <class T> INLINE T from_bits(unsigned long long bits) { return (T)bits; }
template <> INLINE f32 from_bits(unsigned long long bits) { return __uint_as_float(bits); }
template <> INLINE f16 from_bits(unsigned long long bits) { return {(unsigned short)bits}; }
template <> INLINE bf16 from_bits(unsigned long long bits) { return {(unsigned short)bits}; }

// The same value, in a type that C++ can compute with.
template <class T> INLINE T wide(T x) { return x; }
INLINE f32 wide(bf16 x) { return __uint_as_float((u32)x.bits << 16); }
INLINE f32 wide(f16 x) { f32 r; asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(x.bits)); return r; }

template <class T> INLINE T to(f32 x);
template <> INLINE f32 to(f32 x) { return x; }
template <> INLINE f16 to(f32 x) { f16 r; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(r.bits) : "f"(x)); return r; }
template <> INLINE bf16 to(f32 x) { bf16 r; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(r.bits) : "f"(x)); return r; }
template <> INLINE u8 to(f32 x) { return (u8)__float2uint_rz(x); }
template <> INLINE u32 to(f32 x) { return __float2uint_rz(x); }
template <> INLINE i64 to(f32 x) { return __float2ll_rz(x); }

// Rounding toward zero and marking an inexact result keeps a second rounding right.
INLINE f32 for_second_rounding(i64 x) {
    const f32 cut = __ll2float_rz(x);
    return __uint_as_float(__float_as_uint(cut) | ((i64)cut != x));
}
template <class T> INLINE T from_integer(i64 x) { return (T)x; }
template <> INLINE f16 from_integer(i64 x) { return to<f16>(for_second_rounding(x)); }
template <> INLINE bf16 from_integer(i64 x) { return to<bf16>(for_second_rounding(x)); }

template <class T, class From> INLINE T convert(From x) { return from_integer<T>(x); }
template <class T> INLINE T convert(f32 x) { return to<T>(x); }
template <class T> INLINE T convert(f16 x) { return to<T>(wide(x)); }
template <class T> INLINE T convert(bf16 x) { return to<T>(wide(x)); }

// ---- Arithmetic ----

template <class T> INLINE T add(T a, T b) { return a + b; }
template <class T> INLINE T sub(T a, T b) { return a - b; }
template <class T> INLINE T mul(T a, T b) { return a * b; }
template <class T> INLINE T mul_add(T a, T b, T c) { return a * b + c; }
template <class T> INLINE T larger(T a, T b) { return a > b ? a : b; }
template <class T> INLINE T smaller(T a, T b) { return a < b ? a : b; }

#define UNARY_F32(name, instruction) \
    INLINE f32 name(f32 a) { f32 r; asm(instruction " %0, %1;" : "=f"(r) : "f"(a)); return r; }
#define BINARY_F32(name, instruction) \
    INLINE f32 name(f32 a, f32 b) { f32 r; asm(instruction " %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b)); return r; }

BINARY_F32(add, "add.rn.f32")
BINARY_F32(sub, "sub.rn.f32")
BINARY_F32(mul, "mul.rn.f32")
BINARY_F32(divide, "div.rn.f32")
BINARY_F32(rough_divide, "div.approx.f32")
BINARY_F32(larger, "max.f32")
BINARY_F32(smaller, "min.f32")
UNARY_F32(root, "sqrt.rn.f32")
UNARY_F32(rough_root, "sqrt.approx.f32")
UNARY_F32(rough_inverse_root, "rsqrt.approx.f32")
UNARY_F32(rough_inverse, "rcp.approx.ftz.f32")
UNARY_F32(rough_exp2, "ex2.approx.f32")
UNARY_F32(rough_log2, "lg2.approx.f32")
INLINE f32 mul_add(f32 a, f32 b, f32 c) {
    f32 r;
    asm("fma.rn.f32 %0, %1, %2, %3;" : "=f"(r) : "f"(a), "f"(b), "f"(c));
    return r;
}
// The hardware negates by subtracting, which gives every NaN the same bits.
INLINE f32 negate(f32 a) { return sub(-0.f, a); }
INLINE f32 magnitude(f32 a) { return add(fabsf(a), -0.f); }

// For 16-bit types a NaN wins, where for f32 it loses.
INLINE f32 larger_or_nan(f32 a, f32 b) { return a != a || b != b ? __uint_as_float(0x7fffffff) : larger(a, b); }
INLINE f32 smaller_or_nan(f32 a, f32 b) { return a != a || b != b ? __uint_as_float(0x7fffffff) : smaller(a, b); }

#define HALF_ARITHMETIC(T, ONE) \
    INLINE T mul_add(T a, T b, T c) { \
        T r; \
        asm("fma.rn." #T " %0, %1, %2, %3;" : "=h"(r.bits) : "h"(a.bits), "h"(b.bits), "h"(c.bits)); \
        return r; \
    } \
    INLINE T add(T a, T b) { return mul_add(a, T{ONE}, b); } \
    INLINE T sub(T a, T b) { return mul_add(b, T{0x8000 | ONE}, a); } \
    INLINE T mul(T a, T b) { return mul_add(a, b, T{0x8000}); } \
    INLINE T negate(T a) { return to<T>(negate(wide(a))); } \
    INLINE T magnitude(T a) { return to<T>(magnitude(wide(a))); } \
    INLINE T larger(T a, T b) { return to<T>(larger_or_nan(wide(a), wide(b))); } \
    INLINE T smaller(T a, T b) { return to<T>(smaller_or_nan(wide(a), wide(b))); } \
    INLINE T root(T a) { return to<T>(rough_root(wide(a))); }

HALF_ARITHMETIC(f16, 0x3c00)
HALF_ARITHMETIC(bf16, 0x3f80)

// The rough division gives 0 for a divisor from 2^126 up, so that is scaled down first.
INLINE bf16 divide(bf16 a, bf16 b) {
    const f32 scale = fabsf(wide(b)) >= 0x1p126f ? 0.25f : 1.f;
    return to<bf16>(mul(rough_divide(wide(a), mul(wide(b), scale)), scale));
}

// The smallest quotients get a step of Newton's method.
INLINE f16 divide(f16 a, f16 b) {
    const f32 inverse = rough_inverse(wide(b)), quotient = mul(inverse, wide(a));
    const u32 size = to<f16>(quotient).bits & 0x7fff;
    const f32 better = mul_add(inverse, mul_add(-wide(b), quotient, wide(a)), quotient);
    return to<f16>(size > 0 && size < 0x8f ? better : quotient);
}

// ---- Functions ----

INLINE f32 exponential(f32 x) { return expf(x); }
INLINE bf16 exponential(bf16 x) { return to<bf16>(rough_exp2(mul(wide(x), __uint_as_float(0x3fb8aa3c)))); }
// The rough formula misses the nearest f16 for four inputs, by one step.
INLINE f16 exponential(f16 x) {
    f16 r = to<f16>(rough_exp2(mul(wide(x), __uint_as_float(0x3fb8aa3b))));
    r.bits += (x.bits == 0xc13b || x.bits == 0xc1ef) - (x.bits == 0x1f79 || x.bits == 0x25cf);
    return r;
}

INLINE f32 logarithm(f32 x) { return logf(x); }
INLINE bf16 logarithm(bf16 x) { return to<bf16>(mul(rough_log2(wide(x)), __uint_as_float(0x3f317218))); }

template <class T> INLINE T inverse(T x) { return divide(to<T>(1.f), x); }
template <class T> INLINE T silu(T x) { return divide(x, add(to<T>(1.f), exponential(negate(x)))); }
template <class T> INLINE T sigmoid(T x) { return inverse(add(to<T>(1.f), exponential(negate(x)))); }
INLINE bf16 silu(bf16 x) { return to<bf16>(silu(wide(x))); }
INLINE bf16 sigmoid(bf16 x) { return to<bf16>(sigmoid(wide(x))); }

template <class T> INLINE T gelu(T x) {
    const T inner = mul(to<T>(0.7978845608028654f), mul_add(mul(mul(x, x), x), to<T>(0.044715f), x));
    return mul(mul(to<T>(0.5f), x), add(to<T>(1.f), to<T>(tanhf(wide(inner)))));
}

// ---- Indices ----

// candle takes the largest index of a type to mean "none".
INLINE bool is_index(u8 index) { return index != 0xff; }
INLINE bool is_index(u32 index) { return index != 0xffffffff; }
INLINE bool is_index(i64 index) { return index != 0x7fffffffffffffff; }

template <class I> INLINE u32 checked(I index, u32 size) {
    assert(!is_index(index) || (unsigned long long)index < size);
    return (unsigned long long)index < size ? (u32)index : 0;
}

// ---- Reductions ----

struct Sum {
    static INLINE f32 start() { return 0.f; }
    static INLINE f32 join(f32 a, f32 b) { return add(a, b); }
    static INLINE f32 take(f32 so_far, f32 x) { return add(so_far, x); }
};
struct SumOfSquares : Sum {
    static INLINE f32 take(f32 so_far, f32 x) { return mul_add(x, x, so_far); }
};
#define EXTREME(Name, function, START) \
    struct Name { \
        static INLINE f32 start() { return __uint_as_float(START); } \
        static INLINE f32 join(f32 a, f32 b) { return function(a, b); } \
        static INLINE f32 take(f32 so_far, f32 x) { return function(so_far, x); } \
    };
EXTREME(Largest, larger, 0xff800000)
EXTREME(LargestOrNan, larger_or_nan, 0xff800000)
EXTREME(Smallest, smaller, 0x7f800000)
EXTREME(SmallestOrNan, smaller_or_nan, 0x7f800000)

// A *team* is the threads that share a row.
template <u32 TEAM> INLINE void sync_team() {
    if (TEAM == 32) __syncwarp(); else __syncthreads();
}

template <class Fold> INLINE f32 across_warp(f32 x) {
    EACH(step, 5) x = Fold::join(x, __shfl_xor_sync(~0u, x, 16 >> step));
    return x;
}

// What thread `lane` of candle's LANES makes of a row. Those read VECTOR elements at once, except before the first
// multiple of that in the whole tensor and after the last. `first` is the row's place there.
template <class Fold, u32 COLUMNS, u32 LANES, u32 VECTOR>
INLINE f32 fold_lane(const f32* row, u32 first, u32 lane) {
    const u32 head = COLUMNS % VECTOR ? (VECTOR - first % VECTOR) % VECTOR : 0, vectors = (COLUMNS - head) / VECTOR;
    f32 x = Fold::start();
    if (lane < head) x = Fold::take(x, row[lane]);
#pragma unroll 32
    for (u32 round = 0; round < (COLUMNS / VECTOR + LANES - 1) / LANES; round++) {
        const u32 vector = round * LANES + lane;
        const f32* part = row + head + vector * VECTOR;
        if (vector >= vectors) continue;
        // Four f32 are added up by themselves first.
        if (VECTOR == 4) x = Fold::take(x, add(add(add(part[0], part[1]), part[2]), part[3]));
        else EACH(at, VECTOR) x = Fold::take(x, part[at]);
    }
    if (head + vectors * VECTOR + lane < COLUMNS) x = Fold::take(x, row[head + vectors * VECTOR + lane]);
    return x;
}

// Folds a row in shared memory in the order of candle's kernel, for every thread of its team. The team's warps take
// turns to stand for candle's. `partial` has room for a value of each.
template <class Fold, u32 COLUMNS, u32 LANES, u32 VECTOR, u32 TEAM>
INLINE f32 reduce(const f32* row, f32* partial, u32 first, u32 member) {
    const u32 lane = member % 32, WARPS = (LANES + 31) / 32;
    if (LANES == 1) return fold_lane<Fold, COLUMNS, 1, 1>(row, first, 0);
    if (LANES == 32 && TEAM == 32) return across_warp<Fold>(fold_lane<Fold, COLUMNS, 32, VECTOR>(row, first, lane));
    for (u32 warp = member / 32; warp < WARPS; warp += TEAM / 32) {
        const f32 x = across_warp<Fold>(fold_lane<Fold, COLUMNS, LANES, VECTOR>(row, first, warp * 32 + lane));
        if (lane == 0) partial[warp] = x;
    }
    sync_team<TEAM>();
    return WARPS == 1 ? partial[0] : across_warp<Fold>(lane < WARPS ? partial[lane] : Fold::start());
}
