//! The driver's virtual memory.

use std::ffi::{CStr, c_void};
use std::{mem, ptr};

use anyhow::{Context, Result, ensure};
use cuda_graph_sys::driver::*;
use cuda_graph_sys::{compat, cudaGetDriverEntryPointByVersion, cudaMemLocation};

/// Calls a function of the driver, which it looks up once.
macro_rules! driver {
    ($name:literal as $type:ty, $($argument:expr),*) => {{
        static FUNCTION: std::sync::OnceLock<$type> = std::sync::OnceLock::new();
        let function = FUNCTION.get_or_init(|| mem::transmute::<*mut c_void, $type>(look_up($name)));
        let status = function.with_context(|| format!("the driver has no {:?}", $name))?($($argument),*);
        ensure!(status == CUresult::CUDA_SUCCESS, "{:?} failed with {}", $name, status.0);
    }};
}

fn look_up(name: &CStr) -> *mut c_void {
    let mut function = ptr::null_mut();
    // SAFETY: the output is a valid place, and stays null after a failure.
    let _ = unsafe {
        cudaGetDriverEntryPointByVersion(name.as_ptr(), &mut function, 10020, 0, ptr::null_mut())
    };
    function
}

/// A range of addresses with memory behind its start.
pub struct Pages {
    address: CUdeviceptr_v2,
    capacity: usize,
    /// The size of each mapping.
    mappings: Vec<usize>,
    mapped: usize,
}

impl Pages {
    pub fn reserve(capacity: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the type is the function's, and the output is a valid place.
        unsafe {
            driver!(
                c"cuMemAddressReserve" as PFN_cuMemAddressReserve_v10020,
                &mut address,
                capacity,
                0,
                0,
                0
            )
        };
        Ok(Self {
            address,
            capacity,
            mappings: Vec::new(),
            mapped: 0,
        })
    }

    pub fn as_ptr(&self) -> *mut f32 {
        self.address as *mut f32
    }

    /// The last element that has memory.
    pub fn last(&self) -> *mut f32 {
        self.as_ptr().wrapping_byte_add(self.mapped).wrapping_sub(1)
    }

    pub fn grow_by(&mut self, bytes: usize) -> Result<()> {
        // SAFETY: the runtime and the driver lay out a location alike.
        let location =
            unsafe { mem::transmute::<cudaMemLocation, CUmemLocation>(compat::device_location(0)) };
        let properties = CUmemAllocationProp_v1 {
            type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            location,
            ..Default::default()
        };
        let access = CUmemAccessDesc_v1 {
            location,
            flags: CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        let (at, mut pages) = (self.address + self.mapped as CUdeviceptr_v2, 0);
        // SAFETY: each type is its function's, and the driver checks the addresses.
        unsafe {
            driver!(
                c"cuMemCreate" as PFN_cuMemCreate_v10020,
                &mut pages,
                bytes,
                &properties,
                0
            );
            driver!(c"cuMemMap" as PFN_cuMemMap_v10020, at, bytes, 0, pages, 0);
            driver!(c"cuMemRelease" as PFN_cuMemRelease_v10020, pages);
            driver!(
                c"cuMemSetAccess" as PFN_cuMemSetAccess_v10020,
                at,
                bytes,
                &access,
                1
            );
        }
        self.mappings.push(bytes);
        self.mapped += bytes;
        Ok(())
    }

    /// Gives back all its memory, which no work may be using.
    pub fn unmap(&mut self) -> Result<()> {
        while let Some(bytes) = self.mappings.pop() {
            self.mapped -= bytes;
            let at = self.address + self.mapped as CUdeviceptr_v2;
            // SAFETY: the type is the function's, and this is one of our mappings.
            unsafe { driver!(c"cuMemUnmap" as PFN_cuMemUnmap_v10020, at, bytes) };
        }
        Ok(())
    }

    fn free(&mut self) -> Result<()> {
        self.unmap()?;
        // SAFETY: the type is the function's, and the range is ours.
        unsafe {
            driver!(
                c"cuMemAddressFree" as PFN_cuMemAddressFree_v10020,
                self.address,
                self.capacity
            )
        };
        Ok(())
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // It fails only after a fault, which the row has reported.
        let _ = self.free();
    }
}
