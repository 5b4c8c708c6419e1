//! Work on one device that uses another's memory.

use std::sync::Arc;

use super::{Device, EnqueueKind, ResourceUse, Timeline};
use crate::error::Result;
use crate::runtime::{cuda, out};

impl Device {
    /// Whether this device can reach the memory of `owner` directly, over NVLink or PCIe. If so,
    /// [`MemoryPool::open_to`](crate::MemoryPool::open_to) gives it access to a pool of `owner`.
    /// Every device can reach its own memory.
    #[doc(alias = "cudaDeviceCanAccessPeer")]
    pub fn can_access(&self, owner: &Device) -> Result<bool> {
        self.usable()?;
        // SAFETY: the output is a valid place.
        let ask =
            |can: &mut i32| unsafe { cuda!(cudaDeviceCanAccessPeer(can, self.raw(), owner.raw())) };
        Ok(self == owner || out(ask)? != 0)
    }
}

/// [`Device::issue`] for one CUDA call whose `uses` may be of several devices.
pub(crate) fn issue_across_devices(
    line: &Arc<Timeline>,
    uses: &mut [ResourceUse<'_>],
    enqueue: &mut dyn FnMut() -> Result<()>,
) -> Result<()> {
    // Holding in the order of the devices keeps two opposite operations from waiting for each other.
    uses.sort_by_key(|one| one.resource.device.ordinal());
    let Some(device) = uses.first().map(|first| first.resource.device) else {
        return enqueue();
    };
    device.usable()?;
    let (own, rest) = uses.split_at_mut(uses.partition_point(|one| one.resource.device == device));
    device.issue(line, own, EnqueueKind::Single, || {
        issue_across_devices(line, rest, enqueue)
    })
}
