//! Matrix products of our own, for a few rows. Their code is in `kernels/products.cuh`.
//!
//! In cuBLAS's terms a product is `c[n][m]`, the sum over `k` of `a(m, k) * b(n, k)`. In a linear layer, `a` is the
//! weights, and `n` counts the rows of the input.

use candle_core::DType;
use candle_core::cuda::cudarc::cublas::sys::{
    cublasComputeType_t as Compute, cudaDataType_t as Element,
};

use super::print::{Printed, Target};
use crate::program::{Access, Matrix, Place, Product};

const MOST_ROWS: u32 = 16;

/// The strides between matrices, between results, and along a sum.
type Strides = [u32; 3];

fn element_type(product: &Product) -> Option<DType> {
    let types = [
        (Element::CUDA_R_32F, DType::F32),
        (Element::CUDA_R_16F, DType::F16),
        (Element::CUDA_R_16BF, DType::BF16),
    ];
    let is_all = |element: Element| {
        product
            .matrices
            .iter()
            .all(|matrix| matrix.element == element as u32)
    };
    types
        .into_iter()
        .find(|&(element, _)| is_all(element))
        .map(|(_, ours)| ours)
}

/// The bytes of `a`, if that is a single matrix.
pub(super) fn weight_bytes(product: &Product) -> Option<usize> {
    let [m, _, k] = product.shape.sizes.map(|size| size as usize);
    let bytes = m * k * element_type(product)?.size_in_bytes();
    (product.shape.batch == 1 || product.matrices[0].stride == 0).then_some(bytes)
}

/// Gives `None` for a product that is to stay cuBLAS's.
pub(super) fn print(product: &Product, places: [Place; 3], target: &Target<'_>) -> Option<Printed> {
    // The bits of 1, in the type in which cuBLAS takes alpha.
    let one = if product.shape.compute == Compute::CUBLAS_COMPUTE_16F as u32 {
        0x3c00
    } else {
        1f32.to_bits()
    };
    let element = element_type(product).filter(|_| product.scalars == [one, 0])?;
    let positive = |size: i32| u32::try_from(size).ok().filter(|&size| size > 0);
    let [m, n, k] = product.shape.sizes.map(positive);
    let batch = positive(product.shape.batch)?;
    let (m, n, k) = (m?, n.filter(|&n| n <= MOST_ROWS)?, k?);
    let strides = |matrix: Matrix, is_along_sum: bool, sizes: [u32; 2]| {
        let between = u32::try_from(if batch == 1 { 0 } else { matrix.stride }).ok()?;
        let leading = positive(matrix.leading)?;
        let strides: Strides = if is_along_sum {
            [between, leading, 1]
        } else {
            [between, 1, leading]
        };
        let reach = [batch, sizes[0], sizes[1]]
            .into_iter()
            .zip(strides)
            .map(|(size, stride)| u64::from(size) * u64::from(stride));
        (reach.sum::<u64>() < 1 << 31).then_some(strides)
    };
    let [a, b, c] = product.matrices;
    let [transposes_a, transposes_b] = product.shape.transposes;
    let a = strides(a, transposes_a != 0, [m, k])?;
    let b = strides(b, transposes_b == 0, [n, k])?;
    let c = strides(c, true, [n, m])?;

    let name = element.as_str();
    let size = element.size_in_bytes() as u32;
    let (start, wait) = if target.starts_early {
        ("let_next_start();", "wait_for_earlier();")
    } else {
        ("", "")
    };
    let is_in_vectors = |place: Place, strides: Strides| {
        strides[2] == 1 && place.offset % 16 == 0 && (strides[1] * size).is_multiple_of(16)
    };
    let (body, grid, threads) = if batch == 1
        && (k * size).is_multiple_of(16)
        && k * size >= 512
        && is_in_vectors(places[0], a)
        && is_in_vectors(places[1], b)
    {
        let threads = (k * size / 16).next_multiple_of(32).min(512);
        let tile_n = n.next_power_of_two().min(8);
        let tile_m = if m > 4096 && tile_n <= 4 { 8 } else { 4 };
        let is_weight = (target.is_constant)(places[0].memory);
        let call = format!(
            "multiply_rows<{name}, {m}, {n}, {k}, {tile_m}, {tile_n}, {threads}, {is_weight}>"
        );
        (
            format!(
                "{call}(a, {}, b, {}, c, {}, [] {{ {wait} }});",
                a[1], b[1], c[1]
            ),
            [m.div_ceil(tile_m), n.div_ceil(tile_n)],
            threads,
        )
    } else {
        let split = k.div_ceil(8).next_power_of_two().min(64);
        let [a, b, c] =
            [a, b, c].map(|[batch, outer, inner]| format!("{{{batch}, {outer}, {inner}}}"));
        let call = format!("multiply_any<{name}, {m}, {n}, {k}, {batch}, {split}>");
        let results = batch
            .checked_mul(m)?
            .checked_mul(n)
            .filter(|&results| results < 1 << 30)?;
        (
            format!("{wait}\n    {call}(a, {a}, b, {b}, c, {c});"),
            [results.div_ceil(256 / split), 1],
            256,
        )
    };
    Some(Printed {
        text: format!(
            "(const {name}* a, const {name}* b, {name}* c) {{\n    {start}\n    {body}\n}}\n"
        ),
        grid,
        threads,
        pointers: places
            .into_iter()
            .zip([Access::Read, Access::Read, Access::Write])
            .collect(),
    })
}
