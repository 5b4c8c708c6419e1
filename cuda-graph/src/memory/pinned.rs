//! Host memory that the device can copy to and from while the host goes on.

use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;

use super::host_access::{GuardedMemory, guard_methods, guarded_buffer_impls};
use super::registered::Registration;
use super::{
    ReadGuard, Region, WriteGuard, allocate_pinned, byte_len, sealed, view::length_methods,
    view::view_methods,
};
use crate::device::{Device, MemoryKind};
use crate::error::Result;
use crate::track::Access;

/// An array in page-locked ("pinned") host memory. Copies between it and the device do not block
/// the host, and kernels can use it directly.
///
/// The host accesses the buffer only through a guard from [`read`](Self::read) or
/// [`write`](Self::write), which first wait for the device. Memory that the program already owns
/// can be [pinned in place](Self::register).
///
/// Up to 256 MiB of dropped pinned memory is cached for each device, until `Device::trim`.
///
/// ```
/// # use cuda_graph::prelude::*;
/// # cuda_graph_sim::init();
/// # let device = Device::new(0)?;
/// # let stream = Stream::new(&device)?;
/// let values = stream.upload(&[1.5f32, 2.5])?;
/// let mut on_host = PinnedBuffer::new(&device, 2)?;
/// stream.queue().copy(&values, &mut on_host)?;
/// assert_eq!(*on_host.read()?, [1.5, 2.5]);
/// # Ok::<(), cuda_graph::Error>(())
/// ```
#[doc(alias = "cudaMallocHost", alias = "cudaHostAlloc")]
pub struct PinnedBuffer<T> {
    /// The registration, if the memory is the program's own. The resource's share is the last to go.
    pub(super) registration: Option<Arc<Registration>>,
    pub(super) memory: GuardedMemory,
    pub(super) element: PhantomData<T>,
}

impl<T: Pod> PinnedBuffer<T> {
    /// Allocates `len` zeroed elements, for work on `device`.
    pub fn new(device: &Device, len: usize) -> Result<Self> {
        let resource = allocate_pinned(*device, MemoryKind::Pinned, byte_len::<T>(len)?)?;
        if len > 0 {
            // SAFETY: the block is large enough, idle, and ours alone.
            unsafe { std::ptr::write_bytes(resource.address as *mut u8, 0, resource.bytes) };
        }
        Ok(Self {
            registration: None,
            memory: GuardedMemory::new(resource),
            element: PhantomData,
        })
    }

    /// Allocates a copy of `data`, for work on `device`.
    pub fn from_slice(device: &Device, data: &[T]) -> Result<Self> {
        let mut buffer = Self::new(device, data.len())?;
        buffer.write()?.copy_from_slice(data);
        Ok(buffer)
    }

    guard_methods!();

    pub(crate) fn is_free(&self, access: Access, wait: bool) -> Result<bool> {
        self.memory.is_free(access, wait)
    }
}

guarded_buffer_impls!(PinnedBuffer);
