//! Ready-made kernels for tests, as PTX. Their twins, the Rust functions that the simulator runs in
//! their place, are already [registered](crate::register).
//!
//! Integer arithmetic wraps. A kernel over `n` elements covers them with any launch shape along x.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use crate::Launch;
use crate::twin::Pair;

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

pub(crate) const TWINS: &[Pair] = &[
    ("add_scalar", |k| with_scalar(k, u32::wrapping_add)),
    ("mul_scalar", |k| with_scalar(k, u32::wrapping_mul)),
    ("axpy", axpy),
    ("mix", mix),
    ("slow_fill", slow_fill),
    ("trap_now", |k| k.trap()),
    ("count_down", count_down),
    ("affine", affine),
    ("blend", blend),
    ("gather", gather),
    ("line", line),
    ("count_launch", |k| {
        k.write::<u32>(k.global("launches"), 1)[0] += 1
    }),
    ("reverse_shared", reverse_shared),
    ("sum_indirect", sum_indirect),
    ("launch_shape", launch_shape),
    ("set_conditional", |k| {
        k.set_conditional(k.arg(0), k.get(k.arg(1)))
    }),
    ("cluster_size", cluster_size),
    ("cluster_of_two", cluster_size),
    ("programmatic_add", |k| with_scalar(k, u32::wrapping_add)),
];

fn with_scalar(k: &Launch<'_>, operation: fn(u32, u32) -> u32) {
    let (a, n): (u32, u32) = (k.arg(1), k.arg(2));
    k.write(k.arg(0), n)
        .iter_mut()
        .for_each(|x| *x = operation(*x, a));
}

fn axpy(k: &Launch<'_>) {
    let (a, n): (f32, u32) = (k.arg(2), k.arg(3));
    let x = k.read::<f32>(k.arg(1), n);
    k.write(k.arg(0), n)
        .iter_mut()
        .zip(x)
        .for_each(|(y, x)| *y = a.mul_add(x, *y));
}

fn mix(k: &Launch<'_>) {
    let (a, b, n): (u32, u32, u32) = (k.arg(2), k.arg(3), k.arg(4));
    let src = k.read::<u32>(k.arg(1), n);
    for (dst, src) in k.write::<u32>(k.arg(0), n).iter_mut().zip(src) {
        *dst = dst.wrapping_mul(a).wrapping_add(src).wrapping_add(b);
    }
}

fn slow_fill(k: &Launch<'_>) {
    k.sleep(Duration::from_millis(k.arg::<u32>(3).into()));
    k.write::<u32>(k.arg(0), k.arg::<u32>(2)).fill(k.arg(1));
}

fn count_down(k: &Launch<'_>) {
    k.set(k.arg(0), k.get::<u32>(k.arg(0)).wrapping_sub(1));
    k.set(k.arg(1), k.get::<u32>(k.arg(1)).wrapping_add(1));
}

fn affine(k: &Launch<'_>) {
    let by: Affine = k.arg(1);
    for x in k.write::<u64>(k.arg(0), by.n).iter_mut() {
        *x = x.wrapping_mul(by.scale.into()).wrapping_add(by.offset);
    }
}

fn blend(k: &Launch<'_>) {
    let b: Blend = k.arg(0);
    let number = (b.number as u32).wrapping_add((b.number >> 32) as u32);
    let src = k.read::<u32>(b.src, b.n);
    let mut dst = k.write::<u32>(b.dst_end - 4 * u64::from(b.n), b.n);
    for (dst, src) in dst.iter_mut().zip(src) {
        *dst = dst
            .wrapping_mul(b.scale)
            .wrapping_add(src)
            .wrapping_add(number);
    }
}

fn gather(k: &Launch<'_>) {
    let [n, sum, rows @ .., bias]: [u64; 6] = k.arg(0);
    let (n, rows) = (n as u32, rows.into_iter().filter(|&row| row != 0));
    let rows: Vec<Vec<u32>> = rows.map(|row| k.read(row, n)).collect();
    for (i, sum) in k.write(sum, n).iter_mut().enumerate() {
        *sum = rows
            .iter()
            .map(|row| row[i])
            .fold(bias as u32, u32::wrapping_add);
    }
}

fn line(k: &Launch<'_>) {
    let [slope, offset]: [u32; 2] = k.get(k.global("coefficients"));
    for x in k.write::<u32>(k.arg(0), k.arg::<u32>(1)).iter_mut() {
        *x = x.wrapping_mul(slope).wrapping_add(offset);
    }
}

fn cluster_size(k: &Launch<'_>) {
    k.set(k.arg(0), k.cluster().iter().product::<u32>())
}

fn reverse_shared(k: &Launch<'_>) {
    let n: u32 = k.arg(1);
    assert!(
        k.shared_bytes() >= 4 * n as usize,
        "too little dynamic shared memory"
    );
    k.write::<u32>(k.arg(0), n).reverse();
}

fn sum_indirect(k: &Launch<'_>) {
    let (rows, n): (u32, u32) = (k.arg(2), k.arg(3));
    let rows: Vec<Vec<u32>> = k
        .read(k.arg(1), rows)
        .into_iter()
        .map(|row| k.read(row, n))
        .collect();
    for (i, dst) in k.write(k.arg(0), n).iter_mut().enumerate() {
        *dst = rows.iter().map(|row| row[i]).fold(0, u32::wrapping_add);
    }
}

fn launch_shape(k: &Launch<'_>) {
    k.write(k.arg(0), 7)
        .copy_from_slice(&[&k.grid()[..], &k.block(), &[k.shared_bytes() as u32]].concat());
}
