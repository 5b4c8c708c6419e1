//! Tensors' shapes, where they lie, and overwriting them.

use candle_core::backend::BackendStorage;
use candle_core::cuda::CudaStorageSlice as Slice;
use candle_core::cuda::cudarc::driver::{CudaSlice, DevicePtr};
use candle_core::{
    CpuStorage, CudaStorage, DType, Device, InplaceOp2, Layout, Result, Shape, Storage, Tensor,
};

use crate::hooks::Extent;

/// The shape and the type of each of some tensors.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Signature(Vec<(Vec<usize>, DType)>);

impl Signature {
    pub(super) fn of<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Self {
        let describe = |tensor: &Tensor| (tensor.dims().to_vec(), tensor.dtype());
        Self(tensors.into_iter().map(describe).collect())
    }

    /// Uninitialised tensors with these shapes and types.
    ///
    /// # Safety
    /// Each tensor is written before it is read.
    pub(super) unsafe fn empty(&self, device: &Device) -> Result<Vec<Tensor>> {
        // SAFETY: the caller's promise.
        let empty = |(dims, dtype): &(Vec<usize>, DType)| unsafe {
            Tensor::empty(Shape::from_dims(dims), *dtype, device)
        };
        self.0.iter().map(empty).collect()
    }
}

/// The bytes from a tensor's first element to its last. One on another kind of device has none.
pub(super) fn extent_of(tensor: &Tensor) -> Extent {
    fn start<T>(slice: &CudaSlice<T>) -> u64 {
        slice.device_ptr(slice.stream()).0
    }
    let (storage, layout) = tensor.storage_and_layout();
    let (Storage::Cuda(storage), 1..) = (&*storage, tensor.elem_count()) else {
        return Extent { start: 0, bytes: 0 };
    };
    let base = match &storage.slice {
        Slice::U8(slice)
        | Slice::F6E2M3(slice)
        | Slice::F6E3M2(slice)
        | Slice::F4(slice)
        | Slice::F8E8M0(slice) => start(slice),
        Slice::U32(slice) => start(slice),
        Slice::I16(slice) => start(slice),
        Slice::I32(slice) => start(slice),
        Slice::I64(slice) => start(slice),
        Slice::BF16(slice) => start(slice),
        Slice::F16(slice) => start(slice),
        Slice::F32(slice) => start(slice),
        Slice::F64(slice) => start(slice),
        Slice::F8E4M3(slice) => start(slice),
    };
    let steps = layout.dims().iter().zip(layout.stride());
    let last: usize = steps.map(|(size, stride)| (size - 1) * stride).sum();
    let size = tensor.dtype().size_in_bytes();
    Extent {
        start: base + (layout.start_offset() * size) as u64,
        bytes: (last + 1) * size,
    }
}

/// Overwrites the contiguous `target` with `source`.
pub(super) fn overwrite(target: &Tensor, source: &Tensor) -> Result<()> {
    target.inplace_op2(source, &Overwrite)
}

/// The operation behind [`overwrite`]. `slice_set` would do, but it takes neither every type nor a scalar.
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
