//! A buffer that grows in place, and can give its memory back for a while.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use cuda_graph_sys::cudaMemcpyKind;

use super::pages::page_size;
use super::range::ReservedRange;
use super::view::{length_methods, view_methods};
use super::{MemoryPool, Region, allocate_pinned, byte_len, sealed};
use crate::device::{Device, MemoryKind, Point, Resource, Stream};
use crate::error::{Result, bail};
use crate::runtime::{cuda, forked, retry_once};
use crate::track::Span;

/// An array in device memory that grows without moving, and that can give its memory back for a while.
///
/// The buffer reserves addresses for its whole capacity, and takes memory only for its length. So a
/// cache can grow while graphs use it, and those graphs need not be recorded again.
///
/// Pass the buffer itself, not a view, to such a graph's kernels or foreign work. The argument then
/// covers the whole buffer, however far it has grown when the graph is launched. A copy, a fill or
/// a view keeps the length that it was made with.
///
/// ```
/// # use cuda_graph::{prelude::*, Contents, GrowingBuffer};
/// # cuda_graph_sim::init();
/// # let device = Device::new(0)?;
/// # let stream = Stream::new(&device)?;
/// let mut cache = GrowingBuffer::<u32>::new(device.pool()?, 1 << 30)?.named("keys");
/// cache.grow_to(2)?;
/// stream.queue().fill(&mut cache, 7)?;
/// cache.grow_to(1 << 20)?;
///
/// cache.sleep(Contents::Keep)?; // the device has its memory back
/// assert!(stream.download(&cache).is_err());
/// cache.wake()?;
/// assert_eq!(stream.download(&cache.view(..2)?)?, [7, 7]);
/// # Ok::<(), cuda_graph::Error>(())
/// ```
#[doc(alias = "cuMemAddressReserve", alias = "cuMemMap")]
pub struct GrowingBuffer<T> {
    /// The resource's share is the last to go, since that one is released and not just dropped.
    range: Arc<ReservedRange>,
    /// The resource, which stands for the whole capacity.
    resource: Arc<Resource>,
    bytes: usize,
    /// While it is asleep, its contents. Pinning takes far longer than copying, so this stays for the next sleep.
    host_copy: Option<Arc<Resource>>,
    element: PhantomData<T>,
}

/// What happens to a [`GrowingBuffer`]'s elements while it [sleeps](GrowingBuffer::sleep).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Contents {
    /// The elements are lost, and the buffer wakes with unspecified contents.
    Discard,
    /// The elements are saved in pinned host memory. The buffer keeps that memory for its next
    /// sleep, until it is dropped or discards its contents.
    Keep,
}

impl<T: Pod> GrowingBuffer<T> {
    /// Creates an empty buffer that can grow to `capacity` elements. Its memory counts against the
    /// limit of `pool` as it grows.
    ///
    /// The capacity costs only address space, of which a process has about 128 TiB. Memory for the
    /// length is taken in pages of 2 MiB, and the pool's limit counts whole pages.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) on a device without virtual memory.
    pub fn new(pool: &MemoryPool, capacity: usize) -> Result<Self> {
        let bytes = byte_len::<T>(capacity)?;
        let Some(page) = page_size(pool.device())? else {
            bail!(
                Unsupported,
                "the device has no virtual memory, so no buffer can grow in place"
            );
        };
        let (range, resource) = ReservedRange::reserve(pool, MemoryKind::Device, bytes, page)?;
        Ok(Self {
            range,
            resource,
            bytes: 0,
            host_copy: None,
            element: PhantomData,
        })
    }

    /// Makes the buffer at least `len` elements long. The new elements have unspecified contents.
    ///
    /// This call waits for no work, and may be made during a capture. The buffer never shrinks,
    /// since graphs may point anywhere in it.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `len` is more than the capacity,
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if there is no room, and
    /// [`Asleep`](crate::ErrorKind::Asleep) if the buffer is asleep. Each leaves the buffer as it
    /// was.
    pub fn grow_to(&mut self, len: usize) -> Result<()> {
        self.device().usable()?;
        self.resource.check_awake()?;
        if len > self.capacity() {
            bail!(
                InvalidArgument,
                "the buffer cannot grow to {len} elements: its capacity is {}",
                self.capacity()
            );
        }
        let bytes = self.bytes.max(len * size_of::<T>());
        let grow = || self.range.grow_to(bytes);
        self.range.pool.0.with_room(bytes - self.bytes, grow)?;
        self.bytes = bytes;
        Ok(())
    }

    /// Puts the buffer to sleep: waits for the work that uses it, and gives its memory back to the
    /// device. If the buffer is already asleep, the only effect is that [`Contents::Discard`]
    /// discards the saved contents.
    ///
    /// Until the buffer is [woken](Self::wake), work that uses it fails with
    /// [`Asleep`](crate::ErrorKind::Asleep). The library does not see uses of the raw address or
    /// launches of a raw handle, and those would fault.
    ///
    /// Making or patching a graph of such work fails in the same way. NCCL registers the buffers of
    /// a captured collective, so do not put one of those to sleep while that graph exists.
    ///
    /// The first sleep that keeps the contents is slow, since pinning the host memory takes about
    /// 30 times as long as the copy.
    ///
    /// # Errors
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the host has no room for the contents.
    /// After any error the buffer is as it was.
    pub fn sleep(&mut self, contents: Contents) -> Result<()> {
        let device = self.device();
        device.usable()?;
        if !self.is_asleep() {
            let work = device.begin_sleep(&self.resource)?;
            let saved = device
                .run(|| Point::wait_all(&work))
                .and_then(|()| match contents {
                    Contents::Keep => self.save(),
                    Contents::Discard => Ok(()),
                });
            saved.inspect_err(|_| self.resource.set_asleep(false))?;
            // SAFETY: it refuses new work, and the rest has finished.
            unsafe { self.range.shrink_to(0, 0) };
        }
        if contents == Contents::Discard {
            self.host_copy = None;
        }
        Ok(())
    }

    /// Takes memory again after [`sleep`](Self::sleep), at the same address, and restores the
    /// contents if they were kept. Every graph then works as before. If the buffer is awake, this
    /// does nothing.
    ///
    /// If the contents were kept, the call waits until they have been copied back.
    ///
    /// # Errors
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if there is no room. The buffer is then still
    /// asleep, with its contents, and the call can be repeated.
    pub fn wake(&mut self) -> Result<()> {
        self.device().usable()?;
        if !self.is_asleep() {
            return Ok(());
        }
        self.range
            .pool
            .0
            .with_room(self.bytes, || self.range.grow_to(self.bytes))?;
        if let Some(copy) = &self.host_copy {
            // SAFETY: both hold its length. It still refuses work, and a failed copy is not running.
            unsafe {
                self.copy_and_wait(copy, &self.resource)
                    .inspect_err(|_| self.range.shrink_to(0, 0))
            }?;
        }
        self.resource.set_asleep(false);
        Ok(())
    }

    fn save(&mut self) -> Result<()> {
        self.host_copy.take_if(|copy| copy.bytes < self.bytes);
        let copy = match &self.host_copy {
            Some(copy) => copy.clone(),
            None => allocate_pinned(self.device(), MemoryKind::Pinned, self.bytes)?,
        };
        // SAFETY: both hold its length, it refuses new work, and the rest has finished.
        unsafe { self.copy_and_wait(&self.resource, &copy) }?;
        self.host_copy = Some(copy);
        Ok(())
    }

    /// # Safety
    /// Both have memory for the buffer's length, and no other work uses either.
    unsafe fn copy_and_wait(&self, from: &Resource, to: &Resource) -> Result<()> {
        let (device, direction) = (self.device(), cudaMemcpyKind::cudaMemcpyDefault);
        let stream = Stream::new(&device)?;
        let [from, to] = [from, to].map(|one| one.address as *mut c_void);
        // SAFETY: the caller's promise, and the wait below.
        device.run_relaxed(|| unsafe {
            cuda!(cudaMemcpyAsync(
                to,
                from,
                self.bytes,
                direction,
                stream.as_raw()
            ))
        })?;
        // Nothing else knows of the copy, so this must not return early unless the device has stopped for good.
        // The timeline's wait leaves the report of a checked launch for the program's own next wait.
        retry_once(|| stream.timeline().synchronize().map(drop)).map_err(|error| device.lose(error))
    }
}

impl<T> GrowingBuffer<T> {
    length_methods!();
    view_methods!();

    /// The number of elements that the buffer can grow to.
    pub fn capacity(&self) -> usize {
        self.resource.bytes / size_of::<T>()
    }

    /// Whether the buffer is [asleep](Self::sleep).
    pub fn is_asleep(&self) -> bool {
        self.resource.is_asleep()
    }

    /// The device that the buffer belongs to.
    pub fn device(&self) -> Device {
        self.resource.device
    }

    /// Gives the buffer a name for [`Graph::to_dot`](crate::Graph::to_dot) and for error messages.
    pub fn named(self, name: &str) -> Self {
        self.resource.set_name(name);
        self
    }

    /// Returns the buffer's device address, which never changes. See
    /// [`DeviceBuffer::as_raw`](crate::DeviceBuffer::as_raw).
    pub fn as_raw(&self) -> *mut T {
        Region::whole(&self.resource).expose() as *mut T
    }
}

impl<T> sealed::Memory for GrowingBuffer<T> {
    #[inline]
    fn region(&self) -> Region<'_> {
        Region {
            span: Span::new(0, self.bytes),
            ..Region::whole(&self.resource)
        }
    }

    #[inline]
    fn reachable_region(&self) -> Region<'_> {
        Region::whole(&self.resource)
    }
}

impl<T> Drop for GrowingBuffer<T> {
    fn drop(&mut self) {
        if !forked() {
            self.resource.outlive_steps();
            self.resource.leave_to_graphs();
            self.range.leave_to_graphs();
        }
    }
}

debug_as!(<T> GrowingBuffer<T>, |this|
    len: this.len(),
    capacity: this.capacity(),
    asleep: this.is_asleep(),
    device: this.device()
);

#[cfg(test)]
mod tests {
    use super::*;

    /// cudarc's slice of it takes its length from this.
    #[test]
    fn what_may_be_used_is_its_length_and_the_pool_counts_whole_pages() -> Result<()> {
        cuda_graph_sim::init();
        let pool = MemoryPool::new(&Device::new(0)?)?;
        let mut buffer = GrowingBuffer::<u32>::new(&pool, 1 << 24)?;
        let page = buffer.range.page;
        for (len, pages) in [(2, 1), (3, 1), (page / 4 + 1, 2)] {
            buffer.grow_to(len)?;
            assert_eq!(buffer.resource.usable_and_held(), (4 * len, pages * page));
            assert_eq!(pool.stats()?.in_use, pages * page);
        }
        buffer.sleep(Contents::Discard)?;
        assert_eq!(pool.stats()?.in_use, 0);
        Ok(())
    }
}
