//! The driver's pool, which candle's tensors and the hooks' heaps come from.

use anyhow::Result;
use candle_core::Device;
use candle_core::cuda::cudarc::driver::sys::{self as driver, CUmemPool_attribute as Attribute};

pub struct Pool(driver::CUmemoryPool);

impl Pool {
    pub fn new() -> Result<Self> {
        let mut pool = std::ptr::null_mut();
        // SAFETY: the output is a valid place.
        unsafe { driver::cuDeviceGetMemPool(&mut pool, 0) }.result()?;
        Ok(Self(pool))
    }

    /// The most KiB that `work` has had allocated at once, and its result.
    pub fn peak_in_use<T>(
        &self,
        device: &Device,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<(f64, T)> {
        self.peak(
            [
                Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT,
                Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH,
            ],
            device,
            work,
        )
    }

    /// The most KiB that the pool has held for `work`, and its result.
    pub fn peak_held<T>(
        &self,
        device: &Device,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<(f64, T)> {
        self.peak(
            [
                Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT,
                Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH,
            ],
            device,
            work,
        )
    }

    fn peak<T>(
        &self,
        [now, most]: [Attribute; 2],
        device: &Device,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<(f64, T)> {
        device.synchronize()?;
        let before = self.read(now)?;
        let mut zero = 0u64;
        // SAFETY: the pool is the device's, and the attribute has 64 bits. Zero resets it.
        unsafe { driver::cuMemPoolSetAttribute(self.0, most, (&raw mut zero).cast()) }.result()?;
        let result = work()?;
        Ok(((self.read(most)? - before) as f64 / 1024.0, result))
    }

    fn read(&self, attribute: Attribute) -> Result<u64> {
        let mut bytes = 0u64;
        // SAFETY: the pool is the device's, and the attributes that are read here have 64 bits.
        unsafe { driver::cuMemPoolGetAttribute(self.0, attribute, (&raw mut bytes).cast()) }
            .result()?;
        Ok(bytes)
    }
}
