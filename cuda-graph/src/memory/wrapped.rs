//! Buffers over memory that other code allocated.
//!
//! Work is ordered by resource, so one byte must never belong to two. Wrapping the same bytes again therefore gives
//! the same resource, and wrapping a part of them is refused.

use std::mem::needs_drop;
use std::sync::{Arc, Mutex};

use bytemuck::Pod;

use super::{DeviceBuffer, byte_len};
use crate::device::{Allocation, Device, Exposure, Owner, Points, Resource, UserValue};
use crate::error::{Result, bail};
use crate::runtime::lock;
use crate::track::Span;

/// Keeps two threads from each making a resource for the same bytes.
static WRAPPING: Mutex<()> = Mutex::new(());

impl<T: Pod> DeviceBuffer<T> {
    /// Wraps device memory that other code allocated. `owner` is dropped once the buffer, and every
    /// graph and launch that uses it, is gone.
    ///
    /// If nothing owns the memory, pass `()`. Work on the buffer then checks that the memory is still
    /// allocated, and fails with [`Check`](crate::ErrorKind::Check) if it is not.
    ///
    /// The same bytes may be wrapped again, and work through the two buffers is then ordered as if
    /// they were one. The new owner takes over from those of buffers that have been dropped.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `ptr` is null or misaligned, if
    /// the elements do not lie within one allocation, or if they overlap another buffer in any
    /// other way than as its exact twin.
    ///
    /// # Safety
    /// Until `owner` is dropped, `ptr` points to `len` elements that `device` can access. The caller
    /// orders other code's accesses with the library's, for example by sharing a stream.
    pub unsafe fn from_raw<O: Send + 'static>(
        device: &Device,
        ptr: *mut T,
        len: usize,
        owner: O,
    ) -> Result<Self> {
        device.usable()?;
        let (address, bytes) = (ptr as usize, byte_len::<T>(len)?);
        if len > 0 && (ptr.is_null() || !ptr.is_aligned() || address.checked_add(bytes).is_none()) {
            bail!(
                InvalidArgument,
                "{ptr:p} is null or misaligned for {}",
                std::any::type_name::<T>()
            );
        }
        let addresses = Span::new(address, bytes);
        let allocation = allocation_of(*device, addresses)?;
        let owner: Option<Owner> = needs_drop::<O>()
            .then(|| Arc::new(Mutex::new(UserValue::new(*device, owner))) as Owner);

        let unowned = allocation.filter(|_| owner.is_none());
        let wrap = || -> Result<_> {
            // Dropping another wrapping's last share runs its owner's destructor, which may wrap memory too.
            let _later = device.defer_releases();
            let _wrapping = lock(&WRAPPING);
            let resource = resource_for(*device, addresses, unowned)?;
            resource.add_owner(owner.clone());
            resource.expose();
            Ok(resource)
        };
        // A dropped exec keeps its buffers until its last launch has finished, so one of those may be in the way.
        let resource = wrap().or_else(|_| device.release_all(true).and_then(|()| wrap()))?;
        Ok(Self::of_shared(resource, owner))
    }
}

/// The allocation that holds all of `addresses`. There is none for ordinary host memory that the device can reach.
fn allocation_of(device: Device, addresses: Span) -> Result<Option<Allocation>> {
    if addresses.is_empty() {
        return Ok(None);
    }
    let (start, bytes) = (addresses.start, addresses.len());
    match device.run(|| Allocation::at(start))? {
        Some(found) if !found.span().contains(addresses) => bail!(
            InvalidArgument,
            "the buffer would have {bytes} bytes, but its allocation has only {} from {start:#x} on",
            found.span().end - start
        ),
        None if device.properties().pageableMemoryAccess == 0 => bail!(
            InvalidArgument,
            "the device has no memory at {start:#x}; it has been freed, or is the host's"
        ),
        found => Ok(found),
    }
}

/// The one resource for `addresses`, which is new unless they are wrapped already.
fn resource_for(
    device: Device,
    addresses: Span,
    unowned: Option<Allocation>,
) -> Result<Arc<Resource>> {
    // The work that dropped resources have left running on these bytes.
    let mut work = Points::new();
    for exposure in Exposure::of(addresses) {
        if exposure.device != device {
            continue;
        }
        let Some(other) = exposure.resource.upgrade() else {
            work.extend(device.unfinished_work(exposure.slot, Span::ALL));
            continue;
        };
        if other.check_allocated().is_err() {
            // Its memory was freed, and these bytes are a new allocation.
            continue;
        }
        if other.is_wrapped() && other.addresses() == addresses {
            return Ok(other);
        }
        bail!(
            InvalidArgument,
            "the memory overlaps {} at {:#x}, which the program or a graph still holds, and work on the two \
             could not be ordered. Use views of one buffer that covers both, or drop the other and its graphs",
            other.describe(),
            other.address
        );
    }
    Ok(Resource::wrapping(device, addresses, unowned, work))
}
