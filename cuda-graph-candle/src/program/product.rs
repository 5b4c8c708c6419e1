//! A matrix product, as cuBLAS is asked for it.

/// The arguments of a product that belong to no single matrix. cuBLAS's enums are kept as their numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Shape {
    pub(crate) transposes: [u32; 2],
    /// cuBLAS's `m`, `n` and `k`.
    pub(crate) sizes: [i32; 3],
    pub(crate) batch: i32,
    pub(crate) compute: u32,
    pub(crate) algorithm: i32,
}

/// How one of a product's three matrices lies in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Matrix {
    /// A `cudaDataType_t`.
    pub(crate) element: u32,
    /// The number of elements from one column to the next.
    pub(crate) leading: i32,
    /// The number of elements from one matrix of a batch to the next.
    pub(crate) stride: i64,
}

/// All that decides what a call of `cublasGemmStridedBatchedEx` launches, apart from its addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Product {
    pub(crate) shape: Shape,
    pub(crate) matrices: [Matrix; 3],
    /// The bytes of alpha and beta.
    pub(crate) scalars: [u32; 2],
    pub(crate) math_mode: u32,
}
