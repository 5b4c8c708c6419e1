//! Memory whose pages move between the host and the device.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ops::RangeBounds;

use bytemuck::Pod;
use cuda_graph_sys::{self as sys, cudaMemoryAdvise as RawAdvice};

use super::host_access::{GuardedMemory, guard_methods, guarded_buffer_impls};
use super::view::{length_methods, view_methods};
use super::{Allocator, FreeOnDrop, ReadGuard, Region, Source, WriteGuard, byte_len, sealed};
use crate::device::{
    Device, EnqueueKind, MemoryKind, MemoryRequest, Resource, ResourceUse, Stream,
};
use crate::error::{Result, bail};
use crate::runtime::{cuda, out};
use crate::track::Access;

/// An array whose pages move to whichever of the host and the device touches them. It may be larger than the
/// device's memory.
///
/// The host accesses the buffer only through a guard from [`read`](Self::read) or
/// [`write`](Self::write), which first wait for the device. An eager copy to or from the buffer may
/// block the host, so prefer to give it to kernels directly.
///
/// ```
/// # use cuda_graph::{prelude::*, Advice, Location, ManagedBuffer};
/// # cuda_graph_sim::init();
/// # let device = Device::new(0)?;
/// # let stream = Stream::new(&device)?;
/// let mut table = ManagedBuffer::from_slice(&device, &[1u32, 2, 3])?;
/// table.advise(.., Advice::Prefer(Some(Location::Device)))?;
/// stream.prefetch(&table, Location::Device)?;
/// stream.queue().fill(&mut table.view_mut(1..)?, 9)?;
/// assert_eq!(*table.read()?, [1, 9, 9]);
/// # Ok::<(), cuda_graph::Error>(())
/// ```
///
/// On some devices, such as those under Windows and WSL, the host may not touch managed memory
/// while any kernel runs. There, guards, advice and prefetching fail with
/// [`Unsupported`](crate::ErrorKind::Unsupported), and the buffer counts as device memory.
///
/// GPUs older than Pascal are such devices too. Uploads, downloads and kernels work on all of them.
#[doc(alias = "cudaMallocManaged", alias = "unified")]
pub struct ManagedBuffer<T> {
    memory: GuardedMemory,
    element: PhantomData<T>,
}

/// Where the pages of a [`ManagedBuffer`] can lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Location {
    /// In the host's memory.
    Host,
    /// On the buffer's device.
    Device,
}

/// A hint on how a [`ManagedBuffer`] will be used. It changes the speed of work, and never its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "cudaMemoryAdvise")]
pub enum Advice {
    /// Whether the memory is seldom written, so that the host and the device may each keep a copy.
    ReadMostly(bool),
    /// Where the pages should stay, or `None` for no preference.
    Prefer(Option<Location>),
    /// Whether the given side, host or device, should access the pages wherever they are, rather
    /// than move them to itself.
    AccessInPlace(Location, bool),
}

impl Location {
    fn raw(self, device: Device) -> sys::cudaMemLocation {
        let mut location = sys::compat::device_location(device.raw());
        if self == Self::Host {
            location.type_ = sys::cudaMemLocationType::cudaMemLocationTypeHost;
        }
        location
    }
}

impl<T: Pod> ManagedBuffer<T> {
    /// Allocates `len` elements with unspecified contents, for work on `device`. No page takes
    /// memory until it is touched.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the device has no managed memory.
    pub fn alloc(device: &Device, len: usize) -> Result<Self> {
        let (bytes, properties) = (byte_len::<T>(len)?, device.properties());
        device.usable()?;
        if properties.managedMemory == 0 {
            bail!(Unsupported, "the device has no managed memory");
        }
        device.collect_if_due()?;
        let allocate = || {
            // SAFETY: the output is a valid place.
            out(|address| unsafe {
                cuda!(cudaMallocManaged(address, bytes, sys::cudaMemAttachGlobal))
            })
        };
        // It takes no device memory until it is touched, so no graph is in its way.
        let request = MemoryRequest {
            pool: None,
            growing: None,
            could_fit: &|_| false,
        };
        let address = match bytes {
            0 => 0,
            _ => device.with_room_for(request, || device.run_relaxed(allocate))? as usize,
        };
        // SAFETY: the allocation is new, and `cudaFree` frees it.
        let owner = unsafe { FreeOnDrop::new(*device, Allocator::Device, address, bytes) };
        let kind = match properties.concurrentManagedAccess {
            0 => MemoryKind::Device,
            _ => MemoryKind::Managed,
        };
        let memory = GuardedMemory::new(Resource::of_owner(*device, kind, address, bytes, owner));
        Ok(Self {
            memory,
            element: PhantomData,
        })
    }

    guard_methods!();

    /// Whether the host can now use the buffer in this way, after waiting for that if asked to.
    pub(crate) fn is_free(&self, access: Access, wait: bool) -> Result<bool> {
        self.memory.is_free(access, wait)
    }

    /// Tells the driver how the elements in `range`, and the rest of their pages, will be used.
    #[doc(alias = "cudaMemAdvise")]
    pub fn advise(&self, range: impl RangeBounds<usize>, advice: Advice) -> Result<()> {
        let view = self.view(range)?;
        let region = sealed::Memory::region(&view);
        let (device, part) = (self.device(), managed_part(&region)?);
        let (advice, location) = match advice {
            Advice::ReadMostly(true) => (RawAdvice::cudaMemAdviseSetReadMostly, Location::Device),
            Advice::ReadMostly(false) => {
                (RawAdvice::cudaMemAdviseUnsetReadMostly, Location::Device)
            }
            Advice::Prefer(Some(at)) => (RawAdvice::cudaMemAdviseSetPreferredLocation, at),
            Advice::Prefer(None) => (
                RawAdvice::cudaMemAdviseUnsetPreferredLocation,
                Location::Device,
            ),
            Advice::AccessInPlace(by, true) => (RawAdvice::cudaMemAdviseSetAccessedBy, by),
            Advice::AccessInPlace(by, false) => (RawAdvice::cudaMemAdviseUnsetAccessedBy, by),
        };
        let (start, bytes) = (part.address() as *const c_void, part.span.len());
        device.run_relaxed(|| match bytes {
            0 => Ok(()),
            // SAFETY: the bytes are managed memory that this buffer keeps.
            _ => unsafe {
                cuda!(compat::cudaMemAdvise(
                    start,
                    bytes,
                    advice,
                    location.raw(device)
                ))
            },
        })
    }
}

/// A read of `region`, if its pages can be moved.
fn managed_part<'a>(region: &'a Region<'_>) -> Result<ResourceUse<'a>> {
    let Some(resource) = region
        .resource()
        .filter(|one| one.kind == MemoryKind::Managed)
    else {
        bail!(
            Unsupported,
            "only the pages of a ManagedBuffer can be moved, and only on a device that lets the host touch them \
             while kernels run"
        );
    };
    Ok(ResourceUse {
        resource,
        span: region.span,
        access: Access::Read,
    })
}

impl Stream {
    /// Moves the pages of a [`ManagedBuffer`], or of a view of one, to the host or the device. The
    /// move runs after the work that writes those pages.
    ///
    /// A graph cannot hold a prefetch, so call this before launching the graph.
    #[doc(alias = "cudaMemPrefetchAsync")]
    pub fn prefetch<T: Pod>(&self, managed: &impl Source<T>, to: Location) -> Result<()> {
        let (line, device, region) = (self.ready()?, self.device(), managed.region());
        let part = managed_part(&region)?;
        device.expect(part.resource.device, "buffer")?;
        let (start, bytes) = (part.address() as *const c_void, part.span.len());
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the stream is ready, and `issue` holds the memory.
        let prefetch = || unsafe {
            cuda!(compat::cudaMemPrefetchAsync(
                start,
                bytes,
                to.raw(device),
                0,
                line.raw()
            ))
        };
        device.run_relaxed(|| device.issue(line, &[part], EnqueueKind::Single, prefetch))
    }
}

guarded_buffer_impls!(ManagedBuffer);
