//! The handle to device memory, whether that is a pool's, scratch, a variable or other code's.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::{MemoryRef, Region, ScratchHandle, sealed, view::length_methods, view::view_methods};
use crate::device::{Device, Owner, Resource};
use crate::runtime::forked;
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
    /// A module's variable, or other code's memory.
    Shared {
        /// For a variable, a claim: the module refuses a second handle while that lives. For other code's memory,
        /// its owner, which the resource keeps for at least as long as this share of it lives.
        _share: Option<Owner>,
        resource: Arc<Resource>,
    },
}

impl Drop for BufferStorage {
    #[inline]
    fn drop(&mut self) {
        match self {
            Self::Real(resource) => {
                resource.outlive_steps();
                // SAFETY: the field is not used again.
                unsafe { ManuallyDrop::take(resource) }.release();
            }
            Self::Shared { resource, .. } if resource.is_wrapped() && !forked() => {
                resource.outlive_steps();
                resource.leave_to_graphs();
            }
            _ => {}
        }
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

    pub(crate) fn of_shared(resource: Arc<Resource>, _share: Option<Owner>) -> Self {
        Self {
            storage: BufferStorage::Shared { resource, _share },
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
            BufferStorage::Shared { resource, .. } => resource.device,
            BufferStorage::Scratch(handle) => handle.log.device,
        }
    }

    /// Gives the buffer a name for [`Graph::to_dot`](crate::Graph::to_dot) and for error messages.
    pub fn named(self, name: &str) -> Self {
        match &self.storage {
            BufferStorage::Real(resource) => resource.set_name(name),
            BufferStorage::Shared { resource, .. } => resource.set_name(name),
            BufferStorage::Scratch(handle) => handle.set_name(name),
        }
        self
    }

    /// Returns the buffer's device address.
    ///
    /// A kernel's argument or captured [foreign](crate#terms) work that holds the address counts as
    /// writing the whole buffer, unless you declare how it uses it. The library cannot see an
    /// address that is stored in device memory, or that eager foreign work uses: declare those with
    /// [`indirect`](crate::indirect) or [`Queue::foreign`](crate::Queue::foreign).
    ///
    /// A graph's [scratch](crate#terms) has no address yet, so for that this returns null, and the
    /// recording fails. To put a buffer in a kernel's struct, use a [`StructArg`](crate::StructArg).
    pub fn as_raw(&self) -> *mut T {
        sealed::Memory::region(self).expose() as *mut T
    }
}

impl<T> sealed::Memory for DeviceBuffer<T> {
    #[inline]
    fn region(&self) -> Region<'_> {
        match &self.storage {
            BufferStorage::Real(resource) => Region::whole(resource),
            BufferStorage::Shared { resource, .. } => Region::whole(resource),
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

debug_as!(<T> DeviceBuffer<T>, |this|
    len: this.len(),
    address: sealed::Memory::region(this).address().unwrap_or(0) as *const T,
    device: this.device()
);
