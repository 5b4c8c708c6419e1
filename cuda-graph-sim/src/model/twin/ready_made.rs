//! Twins of the kernels in [`crate::kernels`].

use std::time::Duration;

use super::{Launch, Pair};
use crate::kernels::{Affine, Blend};

pub const TWINS: &[Pair] = &[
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
    for x in k.write(k.arg(0), n).iter_mut() {
        *x = operation(*x, a);
    }
}

fn axpy(k: &Launch<'_>) {
    let (a, n): (f32, u32) = (k.arg(2), k.arg(3));
    let x = k.read::<f32>(k.arg(1), n);
    for (y, x) in k.write(k.arg(0), n).iter_mut().zip(x) {
        *y = a.mul_add(x, *y);
    }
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
