//! Pinning the program's own memory where it lies, and giving it back.

use std::any::{Any, TypeId, type_name};
use std::ffi::c_void;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use bytemuck::Pod;
use cuda_graph_sys::{self as sys, cudaError_t as Code};

use super::host_access::GuardedMemory;
use super::{PinnedBuffer, Rejected, byte_len};
use crate::device::{Device, MemoryKind, Point, ReleaseAfter, Resource};
use crate::error::{Result, bail};
use crate::runtime::{cuda, lock};
use crate::track::{Access, Span};

/// A value that has lent out its elements. It stays where it is, and nothing touches it until it is taken.
struct Lender {
    value: NonNull<dyn Any + Send>,
    kind: TypeId,
}

// SAFETY: it owns the value, which is `Send`.
unsafe impl Send for Lender {}

impl Lender {
    fn new<O: Any + Send>(value: O) -> Self {
        let value = NonNull::from(Box::leak(Box::new(value)));
        Self {
            value,
            kind: TypeId::of::<O>(),
        }
    }

    /// # Safety
    /// The value is an `O`, and its elements are no longer in use.
    unsafe fn take<O>(self) -> O {
        // SAFETY: the caller's promise; the pointer came from a box.
        *unsafe { Box::from_raw(ManuallyDrop::new(self).value.cast().as_ptr()) }
    }
}

impl Drop for Lender {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box, and the elements are in use only while a `PinnedRange` has this.
        drop(unsafe { Box::from_raw(self.value.as_ptr()) });
    }
}

/// Bytes that CUDA has pinned, and their owner. Dropping it waits for the whole device.
struct PinnedRange {
    device: Device,
    span: Span,
    /// The owner, until the bytes are unpinned.
    lender: Option<Lender>,
}

impl PinnedRange {
    fn unpin(&mut self) -> Result<Option<Lender>> {
        if self.lender.is_some() && !self.span.is_empty() {
            // SAFETY: we registered this address, and the call waits for all work.
            self.device.run_relaxed(|| unsafe {
                cuda!(cudaHostUnregister(self.span.start as *mut c_void))
            })?;
        }
        Ok(self.lender.take())
    }
}

impl Drop for PinnedRange {
    fn drop(&mut self) {
        if let Err(error) = crate::runtime::retry_once(|| self.unpin()) {
            // Freeing it would leave CUDA with the old pages under the addresses of some later allocation.
            std::mem::forget(self.lender.take());
            if !self.device.is_lost() {
                log::warn!("registered memory was not released: {error}");
            }
        }
    }
}

/// What a buffer over the program's own memory shares with its resource.
pub(super) struct Registration(Mutex<PinnedRange>);

impl Drop for Registration {
    fn drop(&mut self) {
        let mut range = lock(&self.0);
        if let Some(lender) = range.lender.take() {
            let (device, span) = (range.device, range.span);
            let range = PinnedRange {
                device,
                span,
                lender: Some(lender),
            };
            device.retire_blocking(ReleaseAfter::Now, span.len(), range);
        }
    }
}

impl<T: Pod> PinnedBuffer<T> {
    /// Pins the elements of `owner`, such as a `Vec`, in place. Copies to and from them are then as
    /// fast as with any pinned memory.
    ///
    /// [`unregister`](Self::unregister) gives `owner` back. Otherwise `owner` is dropped at the
    /// time that other pinned memory is [freed](Device::collect), once no graph or work uses the
    /// buffer.
    ///
    /// The same bytes cannot be pinned twice, and CUDA refuses to copy from a slice that is only
    /// partly pinned.
    ///
    /// ```
    /// # use cuda_graph::prelude::*;
    /// # cuda_graph_sim::init();
    /// # let device = Device::new(0)?;
    /// # let stream = Stream::new(&device)?;
    /// let mut column = PinnedBuffer::register(&device, vec![0u32; 3])?;
    /// stream.queue().copy(&stream.upload(&[1, 2, 3])?, &mut column)?;
    /// let column: Vec<u32> = column.unregister()?;
    /// assert_eq!(column, [1, 2, 3]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// Every error holds `owner`, which [`Rejected::into_inner`] gives back. The kind is
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the device cannot reach registered memory
    /// at the host's addresses. Linux may also refuse to pin a file that is mapped as shared and
    /// writable.
    #[doc(alias = "cudaHostRegister")]
    pub fn register<O: AsMut<[T]> + Send + 'static>(
        device: &Device,
        owner: O,
    ) -> Result<Self, Rejected<O>> {
        Self::pin(device, owner, MemoryKind::Pinned, |owner| {
            owner.as_mut().into()
        })
    }

    /// [Registers](Self::register) memory that must not be written, such as a mapped file or an
    /// Arrow buffer. Work and guards that would write the buffer fail with
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument).
    ///
    /// To use a buffer of bytes as elements of another type, see [`View::cast`](crate::View::cast).
    ///
    /// ```
    /// use cuda_graph::{Rejected, Result, prelude::*};
    ///
    /// /// `file` may be a `memmap2::Mmap`. It has a header of 96 bytes, and then numbers.
    /// fn load(stream: &Stream, file: impl AsRef<[u8]> + Send + 'static) -> Result<DeviceBuffer<f32>> {
    ///     let bytes = PinnedBuffer::register_read_only(&stream.device(), file).map_err(Rejected::into_error)?;
    ///     let numbers = bytes.view(96..)?.cast::<f32>()?;
    ///     let mut weights = stream.alloc(numbers.len())?;
    ///     stream.queue().copy(&numbers, &mut weights)?;
    ///     Ok(weights)
    /// }
    /// ```
    pub fn register_read_only<O: AsRef<[T]> + Send + 'static>(
        device: &Device,
        owner: O,
    ) -> Result<Self, Rejected<O>> {
        Self::pin(device, owner, MemoryKind::PinnedReadOnly, |owner| {
            O::as_ref(owner).into()
        })
    }

    fn pin<O: Send + 'static>(
        device: &Device,
        owner: O,
        kind: MemoryKind,
        elements: fn(&mut O) -> NonNull<[T]>,
    ) -> Result<Self, Rejected<O>> {
        let lender = Lender::new(owner);
        // SAFETY: it is an `O`. This borrow of it lasts until the lender is taken or dropped.
        let elements = elements(unsafe { lender.value.cast().as_mut() });
        let address = elements.as_ptr().cast::<T>().expose_provenance();
        let pinned = byte_len::<T>(elements.len()).and_then(|bytes| {
            let span = Span::new(address, bytes);
            // SAFETY: the lender keeps the elements until they are unpinned.
            unsafe { register(*device, span, kind) }.map(|()| span)
        });
        let span = match pinned {
            Ok(span) => span,
            // SAFETY: it is an `O`, and nothing was pinned.
            Err(error) => return Err(Rejected::new(error, unsafe { lender.take() })),
        };
        let range = PinnedRange {
            device: *device,
            span,
            lender: Some(lender),
        };
        let registration = Arc::new(Registration(Mutex::new(range)));
        let resource = Resource::of_owner(*device, kind, address, span.len(), registration.clone());
        // The program has known its address all along.
        resource.expose();
        if kind == MemoryKind::PinnedReadOnly {
            // A read guard that never ends is what keeps out all work that writes.
            resource.add_guard(Access::Read);
        }
        Ok(Self {
            registration: Some(registration),
            memory: GuardedMemory::new(resource),
            element: PhantomData,
        })
    }

    /// Waits for the whole device, unpins the memory, and gives back the value that was
    /// [registered](Self::register).
    ///
    /// # Errors
    /// [`Busy`](crate::ErrorKind::Busy) while a graph uses the buffer, and
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) unless the buffer was registered from
    /// a value of type `O`. Every error holds the buffer, which [`Rejected::into_inner`] gives
    /// back.
    #[doc(alias = "cudaHostUnregister")]
    pub fn unregister<O: 'static>(self) -> Result<O, Rejected<Self>> {
        self.take_owner()
            .map_err(|error| Rejected::new(error, self))
    }

    /// After this has succeeded, the buffer may only be dropped.
    fn take_owner<O: 'static>(&self) -> Result<O> {
        let (device, resource) = (self.device(), &self.memory.resource);
        device.usable()?;
        let is_owner = |lender: &Lender| lender.kind == TypeId::of::<O>();
        let registration = self.registration.as_ref();
        let Some(registration) =
            registration.filter(|one| lock(&one.0).lender.as_ref().is_some_and(is_owner))
        else {
            bail!(
                InvalidArgument,
                "the buffer was not registered from a {}",
                type_name::<O>()
            );
        };
        if Arc::strong_count(resource) > 1 {
            // A dropped exec keeps its buffers until its last launch has finished.
            device.release_all(true)?;
        }
        if Arc::strong_count(resource) > 1 {
            bail!(
                Busy,
                "a graph, an exec or a manager still uses the buffer; drop that first"
            );
        }
        let work = device.unfinished_work(resource.slot, Span::ALL);
        device.run(|| Point::wait_all(&work))?;
        let lender = lock(&registration.0)
            .unpin()?
            .expect("it was there a moment ago");
        // SAFETY: it is an `O`, its work has finished, and nothing can issue more.
        Ok(unsafe { lender.take() })
    }
}

/// # Safety
/// The bytes stay valid until they are unregistered.
unsafe fn register(device: Device, span: Span, kind: MemoryKind) -> Result<()> {
    device.usable()?;
    let properties = device.properties();
    if properties.hostRegisterSupported == 0 || properties.canUseHostPointerForRegisteredMem == 0 {
        bail!(
            Unsupported,
            "the device cannot reach registered memory at the host's addresses; copy it to a PinnedBuffer"
        );
    }
    if span.is_empty() {
        return Ok(());
    }
    device.collect_if_due()?;
    let attempt = |extra_flags| {
        let flags = sys::cudaHostRegisterPortable | sys::cudaHostRegisterMapped | extra_flags;
        // SAFETY: the caller's promise.
        device.run_relaxed(|| unsafe {
            cuda!(cudaHostRegister(
                span.start as *mut c_void,
                span.len(),
                flags
            ))
        })
    };
    // CUDA's read-only flag comes second, since it cannot share a page with memory that was pinned without it.
    let attempt = || match attempt(0) {
        Err(error)
            if error.is(Code::cudaErrorInvalidValue) && kind == MemoryKind::PinnedReadOnly =>
        {
            attempt(sys::cudaHostRegisterReadOnly)
        }
        result => result,
    };
    let is_taken = Code::cudaErrorHostMemoryAlreadyRegistered;
    let result = match attempt() {
        // A dropped buffer over the same bytes may be waiting for its release.
        Err(error) if error.is(is_taken) => device.release_all(true).and_then(|()| attempt()),
        result => result,
    };
    result.map_err(|error| match error {
        _ if error.is(is_taken) => {
            error.advise("some of these bytes are pinned already; use a view of that buffer")
        }
        _ if error.is(Code::cudaErrorInvalidValue) => error
            .advise("the system refused to pin these pages; map a file as read-only or as private"),
        _ => error,
    })
}
