//! A matrix product, as cuBLAS is asked for it.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Shape {
    pub(crate) transposes: [u32; 2],
    pub(crate) sizes: [i32; 3],
    pub(crate) batch: i32,
    pub(crate) compute: u32,
    pub(crate) algorithm: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Matrix {
    pub(crate) element: u32,
    pub(crate) leading: i32,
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
