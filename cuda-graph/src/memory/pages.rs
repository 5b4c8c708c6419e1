//! The driver's virtual memory: reserving addresses, and putting pages behind them.

use cuda_graph_sys::driver::{
    CUdevice_attribute, CUmemAccess_flags, CUmemAccessDesc_v1, CUmemAllocationGranularity_flags,
    CUmemAllocationProp_v1, CUmemAllocationType, CUmemLocation,
};
use cuda_graph_sys::{compat, cudaMemLocation};
use once_cell::sync::OnceCell;

use crate::device::{Device, PerDevice};
use crate::error::Result;
use crate::runtime::{driver, out};
use crate::track::Span;

/// The size of a page, or `None` if the device has no virtual memory.
pub(super) fn page_size(device: Device) -> Result<Option<usize>> {
    static SIZES: PerDevice<OnceCell<Option<usize>>> = PerDevice::new();
    let attribute = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED;
    let least = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    // SAFETY: the outputs are valid places.
    let ask = || unsafe {
        let supported = out(|value| driver!(cuDeviceGetAttribute(value, attribute, device.raw())))?;
        let size = || {
            out(|size| {
                driver!(cuMemGetAllocationGranularity(
                    size,
                    &properties(device),
                    least
                ))
            })
        };
        (supported != 0).then(size).transpose()
    };
    let size = SIZES.get(device, |_| OnceCell::new());
    size.get_or_try_init(|| device.run_relaxed(ask)).copied()
}

fn properties(device: Device) -> CUmemAllocationProp_v1 {
    let location = compat::device_location(device.raw());
    CUmemAllocationProp_v1 {
        type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        // SAFETY: the runtime and the driver lay out a location alike, and number its kinds alike.
        location: unsafe { std::mem::transmute::<cudaMemLocation, CUmemLocation>(location) },
        ..Default::default()
    }
}

/// Addresses that nothing else will be given. Its mappings are dropped before it is.
pub(super) struct Reservation {
    device: Device,
    pub(super) address: usize,
    pub(super) bytes: usize,
}

impl Reservation {
    /// `bytes` is a multiple of the page size.
    pub(super) fn new(device: Device, bytes: usize) -> Result<Self> {
        // SAFETY: the output is a valid place.
        let reserve =
            || out(|address| unsafe { driver!(cuMemAddressReserve(address, bytes, 0, 0, 0)) });
        let address = device.run_relaxed(reserve)? as usize;
        Ok(Self {
            device,
            address,
            bytes,
        })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and nothing is mapped in it any more.
        let free = || unsafe { driver!(cuMemAddressFree(self.address as _, self.bytes)) };
        self.device
            .release("a range of addresses", || self.device.run_relaxed(free));
    }
}

/// One allocation of pages, mapped in a reservation. It can be given back only whole.
///
/// Unmapping does not wait for the GPU, so whoever holds this drops it only when no work uses it.
pub(super) struct Mapping {
    device: Device,
    pub(super) addresses: Span,
}

impl Mapping {
    /// # Safety
    /// The addresses are whole pages of a reservation that outlives the result, and none of them is mapped.
    pub(super) unsafe fn new(device: Device, address: usize, bytes: usize) -> Result<Self> {
        let properties = properties(device);
        let access = CUmemAccessDesc_v1 {
            location: properties.location,
            flags: CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        // SAFETY: the caller's promise. The pages outlive their handle for as long as they are mapped.
        device.run_relaxed(|| unsafe {
            let pages = out(|pages| driver!(cuMemCreate(pages, bytes, &properties, 0)))?;
            // A fault is noted at once, or the release that follows would be reported as its cause.
            let mapped = device.note(driver!(cuMemMap(address as _, bytes, 0, pages, 0)));
            device.release("memory", || driver!(cuMemRelease(pages)));
            let addresses = Span::new(address, bytes);
            let this = mapped.map(|()| Self { device, addresses })?;
            device
                .note(driver!(cuMemSetAccess(address as _, bytes, &access, 1)))
                .map(|()| this)
        })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let (address, bytes) = (self.addresses.start, self.addresses.len());
        // SAFETY: the mapping is ours and idle.
        let unmap = || unsafe { driver!(cuMemUnmap(address as _, bytes)) };
        self.device
            .release("memory", || self.device.run_relaxed(unmap));
    }
}
