//! Ready-made kernels for tests, as PTX. Their twins, the Rust functions that the simulator runs in
//! their place, are already [registered](crate::register).
//!
//! Integer arithmetic wraps. A kernel over `n` elements covers them with any launch shape along x.

use bytemuck::{Pod, Zeroable};

/// Kernels for any GPU from compute capability 7.5.
///
/// | Kernel | Effect |
/// |---|---|
/// | `add_scalar(u32* x, u32 a, u32 n)` | `x[i] += a` |
/// | `mul_scalar(u32* x, u32 a, u32 n)` | `x[i] *= a` |
/// | `axpy(f32* y, const f32* x, f32 a, u32 n)` | `y[i] = a.mul_add(x[i], y[i])` |
/// | `mix(u32* dst, const u32* src, u32 a, u32 b, u32 n)` | `dst[i] = dst[i] * a + src[i] + b` |
/// | `slow_fill(u32* dst, u32 value, u32 n, u32 ms)` | sleeps, then `dst[i] = value` |
/// | `trap_now()` | faults |
/// | `count_down(u32* counter, u32* passes)` | `*counter -= 1; *passes += 1` |
/// | `affine(u64* x, Affine by)` | `x[i] = x[i] * by.scale + by.offset` |
/// | `blend(Blend b)` | `dst[i] = dst[i] * b.scale + b.src[i]`, plus both halves of `b.number` |
/// | `gather(struct { u32 n; u32* sum; const u32* rows[3]; u32 bias; })` | `sum[i]` = `bias` plus `row[i]` of each row that is not null |
/// | `reverse_shared(u32* x, u32 n)` | reverses `x` through `4 * n` bytes of dynamic shared memory |
/// | `sum_indirect(u32* dst, const u32** table, u32 rows, u32 n)` | `dst[i]` = the sum of `table[row][i]` |
/// | `launch_shape(u32* out)` | writes seven numbers: the grid, the block, the dynamic shared bytes |
pub const BASIC: &str = include_str!("../kernels/basic.ptx");

/// PTX with one kernel, `set_conditional(u64 handle, const u32* value)`, which sets a conditional
/// handle to `*value`.
pub const CONDITIONAL: &str = include_str!("../kernels/conditional.ptx");

/// Kernels with `__constant__ u32 coefficients[2]` and `__device__ u32 launches = 100`.
///
/// | Kernel | Effect |
/// |---|---|
/// | `line(u32* x, u32 n)` | `x[i] = coefficients[0] * x[i] + coefficients[1]`, in one block |
/// | `count_launch()` | `launches += 1`, in one block |
pub const GLOBALS: &str = include_str!("../kernels/globals.ptx");

/// Kernels that need compute capability 9.0.
///
/// | Kernel | Effect |
/// |---|---|
/// | `cluster_size(u32* out)` | `*out` = the number of blocks in a cluster |
/// | `cluster_of_two(u32* out)` | the same, compiled for clusters of two |
/// | `programmatic_add(u32* x, u32 a, u32 n)` | lets dependents start, waits for its predecessor, then `x[i] += a` |
pub const SM90: &str = include_str!("../kernels/sm90.ptx");

/// The second argument of the kernel `affine`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Affine {
    /// What to add.
    pub offset: u64,
    /// What to multiply by.
    pub scale: u32,
    /// The number of elements.
    pub n: u32,
}

// SAFETY: all its fields are integers.
unsafe impl Zeroable for Affine {}
// SAFETY: all its fields are integers, and it is `repr(C)` with no padding.
unsafe impl Pod for Affine {}

/// The argument of the kernel `blend`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Blend {
    /// What to multiply by.
    pub scale: u32,
    /// The number of elements.
    pub n: u32,
    /// The address just past the last element that is written.
    pub dst_end: u64,
    /// A number that may look like an address.
    pub number: u64,
    /// The address of the first element that is added.
    pub src: u64,
}

// SAFETY: all its fields are integers.
unsafe impl Zeroable for Blend {}
// SAFETY: all its fields are integers, and it is `repr(C)` with no padding.
unsafe impl Pod for Blend {}
