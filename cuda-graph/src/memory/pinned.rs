//! [`PinnedBuffer`].

use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex};

use bytemuck::Pod;

use super::guard::GuardClaim;
use super::{
    ReadGuard, Region, WriteGuard, allocate_pinned, byte_len, sealed, view::length_methods,
    view::view_methods,
};
use crate::device::{Completion, Device, MemoryKind, Point, Points, Resource};
use crate::error::Result;
use crate::runtime::lock;
use crate::track::Access;

/// An array in page-locked host memory, which copies reach without blocking and kernels can use
/// directly.
///
/// The host reaches it only through a guard, which first waits for the device.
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
    resource: Arc<Resource>,
    /// Work whose host panic a guard has reported. Reporting it again would lock the host out.
    reported: Mutex<Points>,
    element: PhantomData<T>,
}

impl<T: Pod> PinnedBuffer<T> {
    /// `len` zeroed elements, for work on `device`.
    pub fn new(device: &Device, len: usize) -> Result<Self> {
        let resource = allocate_pinned(*device, MemoryKind::Pinned, byte_len::<T>(len)?)?;
        if len > 0 {
            // SAFETY: the block is large enough, idle, and ours alone.
            unsafe { std::ptr::write_bytes(resource.address as *mut u8, 0, resource.bytes) };
        }
        Ok(Self {
            resource,
            reported: Mutex::default(),
            element: PhantomData,
        })
    }

    /// A copy of `data`, for work on `device`.
    pub fn from_slice(device: &Device, data: &[T]) -> Result<Self> {
        let mut buffer = Self::new(device, data.len())?;
        buffer.write()?.copy_from_slice(data);
        Ok(buffer)
    }

    /// Waits for the work that writes it, and lends it to the host.
    pub fn read(&self) -> Result<ReadGuard<'_, T>> {
        self.wait_for(Access::Read)
            .map(|claim| ReadGuard(claim, PhantomData))
    }

    /// Waits for all work that uses it, and lends it to the host.
    pub fn write(&mut self) -> Result<WriteGuard<'_, T>> {
        self.wait_for(Access::Write)
            .map(|claim| WriteGuard(claim, PhantomData))
    }

    /// [`read`](Self::read), or `None` if that would have to wait.
    pub fn try_read(&self) -> Result<Option<ReadGuard<'_, T>>> {
        Ok(self
            .poll_for(Access::Read)?
            .map(|claim| ReadGuard(claim, PhantomData)))
    }

    /// [`write`](Self::write), or `None` if that would have to wait.
    pub fn try_write(&mut self) -> Result<Option<WriteGuard<'_, T>>> {
        Ok(self
            .poll_for(Access::Write)?
            .map(|claim| WriteGuard(claim, PhantomData)))
    }

    /// [`read`](Self::read) as a future. From its first poll it counts as a guard.
    pub async fn read_async(&self) -> Result<ReadGuard<'_, T>> {
        self.await_for(Access::Read)
            .await
            .map(|claim| ReadGuard(claim, PhantomData))
    }

    /// [`write`](Self::write) as a future. From its first poll it counts as a guard.
    pub async fn write_async(&mut self) -> Result<WriteGuard<'_, T>> {
        self.await_for(Access::Write)
            .await
            .map(|claim| WriteGuard(claim, PhantomData))
    }

    fn claim(&self, access: Access) -> Result<(GuardClaim<'_>, Points)> {
        self.device().usable()?;
        let points = self.device().add_guard(&self.resource, access)?;
        Ok((GuardClaim(&self.resource, access), points))
    }

    fn wait_for(&self, access: Access) -> Result<GuardClaim<'_>> {
        let (claim, points) = self.claim(access)?;
        self.device()
            .run(|| points.iter().try_for_each(Point::wait))?;
        self.report(points).map(|()| claim)
    }

    fn poll_for(&self, access: Access) -> Result<Option<GuardClaim<'_>>> {
        let (claim, points) = self.claim(access)?;
        if !self.device().run(|| Point::poll_all(&points))? {
            return Ok(None);
        }
        self.report(points).map(|()| Some(claim))
    }

    async fn await_for(&self, access: Access) -> Result<GuardClaim<'_>> {
        let (claim, points) = self.claim(access)?;
        Completion::of(self.device(), points.clone()).await?;
        self.report(points).map(|()| claim)
    }

    fn report(&self, mut points: Points) -> Result<()> {
        let mut reported = lock(&self.reported);
        points.retain(|point| {
            !reported
                .iter()
                .any(|told| told.line.id() == point.line.id() && told.seq >= point.seq)
        });
        self.device()
            .report_panics(&points)
            .inspect_err(|_| points.iter().for_each(|point| point.join(&mut reported)))
    }
}

impl<T> PinnedBuffer<T> {
    length_methods!();
    view_methods!();

    /// The device whose work it is ordered with.
    pub fn device(&self) -> Device {
        self.resource.device
    }

    /// Names it for pictures and error messages.
    pub fn named(self, name: &str) -> Self {
        self.resource.set_name(name);
        self
    }

    /// Its address, on the host and on the device. The library does not see accesses through it.
    pub fn as_raw(&self) -> *mut T {
        self.resource.address as *mut T
    }
}

impl<T> sealed::Memory for PinnedBuffer<T> {
    #[inline]
    fn region(&self) -> Region<'_> {
        Region::whole(&self.resource)
    }
}

impl<T> fmt::Debug for PinnedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PinnedBuffer")
            .field("len", &self.len())
            .field("device", &self.device())
            .finish()
    }
}
