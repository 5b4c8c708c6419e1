//! [`DeviceBuffer`].

use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Once};

use bytemuck::Pod;

use super::{
    MemoryRef, Region, ScratchHandle, byte_len, sealed, view::length_methods, view::view_methods,
};
use crate::device::{Device, MemoryKind, Resource};
use crate::error::{Result, bail};
use crate::track::Span;

/// An array in device memory.
///
/// A buffer is the only handle to its memory, but graphs and running work keep that memory alive
/// after the buffer is dropped. Passing `&buffer` says that an operation reads it, and
/// `&mut buffer` that the operation may write it. The borrow ends with the call.
///
/// ```
/// # use cuda_graph::prelude::*;
/// # cuda_graph_sim::init();
/// # let stream = Stream::new(&Device::new(0)?)?;
/// let mut values = stream.upload(&[1u32, 2, 3, 4])?;
/// let (front, mut back) = values.split_at_mut(2)?;
/// stream.queue().copy(&front, &mut back)?;
/// assert_eq!(stream.download(&values)?, [1, 2, 1, 2]);
/// # Ok::<(), cuda_graph::Error>(())
/// ```
#[doc(alias = "cudaFree", alias = "cudaFreeAsync")]
pub struct DeviceBuffer<T> {
    storage: BufferStorage,
    element: PhantomData<T>,
}

enum BufferStorage {
    Real(ManuallyDrop<Arc<Resource>>),
    Scratch(ScratchHandle),
    /// A module's variable. The module refuses a second handle while this one's claim lives.
    Variable {
        resource: Arc<Resource>,
        _claim: Arc<()>,
    },
}

impl Drop for BufferStorage {
    #[inline]
    fn drop(&mut self) {
        if let Self::Real(resource) = self {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::take(resource) }.release();
        }
    }
}

impl<T: Pod> DeviceBuffer<T> {
    /// Wraps device memory that other code allocated. `owner` is dropped once the buffer, and every
    /// graph and launch that uses it, is gone.
    ///
    /// # Safety
    /// Until `owner` is dropped, `ptr` points to `len` elements that `device` can access. Other
    /// code's accesses, and those through another wrapping of the same bytes, are ordered with the
    /// library's by the caller, for example by sharing a stream.
    pub unsafe fn from_raw(
        device: &Device,
        ptr: *mut T,
        len: usize,
        owner: impl Send + 'static,
    ) -> Result<Self> {
        device.usable()?;
        let bytes = byte_len::<T>(len)?;
        if len > 0
            && (ptr.is_null() || !ptr.is_aligned() || (ptr as usize).checked_add(bytes).is_none())
        {
            bail!(
                InvalidArgument,
                "{ptr:p} is null or misaligned for {}",
                std::any::type_name::<T>()
            );
        }
        let resource = Resource::of_owner(*device, MemoryKind::Device, ptr as usize, bytes, owner);
        Ok(Self::of(resource))
    }
}

impl<T> DeviceBuffer<T> {
    #[inline]
    pub(crate) fn of(resource: Arc<Resource>) -> Self {
        Self {
            storage: BufferStorage::Real(ManuallyDrop::new(resource)),
            element: PhantomData,
        }
    }

    pub(crate) fn of_variable(resource: Arc<Resource>, _claim: Arc<()>) -> Self {
        Self {
            storage: BufferStorage::Variable { resource, _claim },
            element: PhantomData,
        }
    }

    #[inline]
    pub(crate) fn of_scratch(handle: ScratchHandle) -> Self {
        Self {
            storage: BufferStorage::Scratch(handle),
            element: PhantomData,
        }
    }

    length_methods!();
    view_methods!();

    /// The device that the buffer belongs to.
    pub fn device(&self) -> Device {
        match &self.storage {
            BufferStorage::Real(resource) => resource.device,
            BufferStorage::Variable { resource, .. } => resource.device,
            BufferStorage::Scratch(handle) => handle.log.device,
        }
    }

    /// Gives the buffer a name for [`Graph::to_dot`](crate::Graph::to_dot) and for error messages.
    pub fn named(self, name: &str) -> Self {
        match &self.storage {
            BufferStorage::Real(resource) => resource.set_name(name),
            BufferStorage::Variable { resource, .. } => resource.set_name(name),
            BufferStorage::Scratch(handle) => handle.set_name(name),
        }
        self
    }

    /// Returns the buffer's device address. During a recording, [scratch](crate#terms) has no
    /// address yet, so for scratch this returns null and logs a warning. To put an address in a
    /// kernel's struct, use a [`StructArg`](crate::StructArg), which works for scratch too.
    ///
    /// The library does not see accesses through the address. Declare them with
    /// [`indirect`](crate::indirect) or [`Queue::foreign`](crate::Queue::foreign).
    pub fn as_raw(&self) -> *mut T {
        let address = sealed::Memory::region(self).address();
        address.unwrap_or_else(warn_of_null_scratch) as *mut T
    }
}

#[cold]
fn warn_of_null_scratch() -> usize {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        log::warn!(
            "as_raw was called on a graph's scratch, which has no address yet, and gave null. Pass the buffer \
             itself, or put it in a StructArg. This is logged once."
        )
    });
    0
}

impl<T> sealed::Memory for DeviceBuffer<T> {
    #[inline]
    fn region(&self) -> Region<'_> {
        match &self.storage {
            BufferStorage::Real(resource) => Region::whole(resource),
            BufferStorage::Variable { resource, .. } => Region::whole(resource),
            BufferStorage::Scratch(handle) => Region {
                memory: MemoryRef::Scratch {
                    log: handle.log.id,
                    index: handle.index,
                },
                span: Span::new(0, handle.bytes),
            },
        }
    }
}

impl<T> fmt::Debug for DeviceBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceBuffer")
            .field("len", &self.len())
            .field(
                "address",
                &(sealed::Memory::region(self).address().unwrap_or(0) as *const T),
            )
            .field("device", &self.device())
            .finish()
    }
}
