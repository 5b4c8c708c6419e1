//! Moving tensors in and out of the fixed ones that a graph uses.

use candle_core::backend::BackendStorage;
use candle_core::{
    CpuStorage, CudaStorage, DType, Device, InplaceOp2, Layout, Result, Shape, Tensor,
};

/// The shape and the type of each of some tensors.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Signature(Vec<(Vec<usize>, DType)>);

impl Signature {
    pub(super) fn of<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Self {
        let describe = |tensor: &Tensor| (tensor.dims().to_vec(), tensor.dtype());
        Self(tensors.into_iter().map(describe).collect())
    }

    pub(super) fn zeros(&self, device: &Device) -> Result<Vec<Tensor>> {
        let zeros = |(dims, dtype): &(Vec<usize>, DType)| {
            Tensor::zeros(Shape::from_dims(dims), *dtype, device)
        };
        self.0.iter().map(zeros).collect()
    }
}

/// Contiguous copies that share no memory with the originals.
pub(super) fn copies<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<Vec<Tensor>> {
    let copy = |tensor: &Tensor| tensor.detach().force_contiguous();
    tensors.into_iter().map(copy).collect()
}

/// Overwrites each contiguous tensor of `targets` with its counterpart in `sources`.
pub(super) fn copy_into<'a>(
    targets: &[Tensor],
    sources: impl IntoIterator<Item = &'a Tensor>,
) -> Result<()> {
    let mut pairs = targets.iter().zip(sources);
    pairs.try_for_each(|(target, source)| target.inplace_op2(source, &Overwrite))
}

/// Whether each tensor holds the same bits as its counterpart. It downloads both.
pub(super) fn same_bits(these: &[&Tensor], those: &[Tensor]) -> Result<bool> {
    for (this, that) in these.iter().zip(those) {
        let (mut these_bytes, mut those_bytes) = (Vec::new(), Vec::new());
        this.write_bytes(&mut these_bytes)?;
        that.write_bytes(&mut those_bytes)?;
        if these_bytes != those_bytes {
            return Ok(false);
        }
    }
    Ok(true)
}

/// `slice_set` would do, but it takes neither every type nor a source with strides.
struct Overwrite;

impl InplaceOp2 for Overwrite {
    fn name(&self) -> &'static str {
        "overwrite"
    }

    fn cpu_fwd(
        &self,
        to: &mut CpuStorage,
        at: &Layout,
        from: &CpuStorage,
        layout: &Layout,
    ) -> Result<()> {
        from.copy_strided_src(to, at.start_offset(), layout)
    }

    fn cuda_fwd(
        &self,
        to: &mut CudaStorage,
        at: &Layout,
        from: &CudaStorage,
        layout: &Layout,
    ) -> Result<()> {
        from.copy_strided_src(to, at.start_offset(), layout)
    }
}
