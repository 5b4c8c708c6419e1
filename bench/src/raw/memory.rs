//! Device and pinned memory.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr;

use anyhow::Result;
use cuda_graph::bytemuck::Pod;
use cuda_graph_sys::*;

use super::{Owned, Stream};

pub struct Buffer<T> {
    memory: Owned<c_void>,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    pub fn device(len: usize) -> Result<Self> {
        // SAFETY: the memory is freed once, by a call that waits for the device.
        let memory = unsafe { create!(cudaFree, cudaMalloc, len * size_of::<T>()) }?;
        Ok(Self {
            memory,
            len,
            element: PhantomData,
        })
    }

    pub fn pinned(len: usize) -> Result<Self> {
        let bytes = len * size_of::<T>();
        // SAFETY: as in `device`.
        let memory = unsafe { create!(cudaFreeHost, cudaHostAlloc, bytes, cudaHostAllocDefault) }?;
        Ok(Self {
            memory,
            len,
            element: PhantomData,
        })
    }

    pub fn as_ptr(&self) -> *mut T {
        self.memory.raw.cast()
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Fills it, and waits.
    pub fn write(&self, stream: &Stream, data: &[T]) -> Result<()> {
        assert_eq!(data.len(), self.len);
        // SAFETY: both have `len` elements, and are borrowed until the copy is done.
        unsafe {
            stream.copy(
                self.as_ptr(),
                data.as_ptr(),
                self.len,
                cudaMemcpyKind::cudaMemcpyDefault,
            )
        }?;
        stream.synchronize()
    }

    pub fn read(&self, stream: &Stream) -> Result<Vec<T>> {
        let mut data = vec![T::zeroed(); self.len];
        // SAFETY: as in `write`.
        unsafe {
            stream.copy(
                data.as_mut_ptr(),
                self.as_ptr(),
                self.len,
                cudaMemcpyKind::cudaMemcpyDefault,
            )
        }?;
        stream.synchronize().map(|()| data)
    }
}

fn default_pool() -> Result<cudaMemPool_t> {
    let mut pool = ptr::null_mut();
    // SAFETY: `pool` is valid for writes.
    unsafe { call!(cudaDeviceGetDefaultMemPool, &mut pool, 0) }.map(|()| pool)
}

/// Stops the default pool from giving its memory back at each synchronization.
pub fn keep_pool_memory() -> Result<()> {
    let mut threshold = u64::MAX;
    let attribute = cudaMemPoolAttr::cudaMemPoolAttrReleaseThreshold;
    let (pool, value) = (default_pool()?, (&raw mut threshold).cast());
    // SAFETY: this attribute is a `u64`.
    unsafe { call!(cudaMemPoolSetAttribute, pool, attribute, value) }
}

/// Makes the default pool give back what it does not use.
pub fn trim_pool() -> Result<()> {
    let pool = default_pool()?;
    // SAFETY: the default pool is always live.
    unsafe { call!(cudaMemPoolTrimTo, pool, 0) }
}

/// The bytes that the default pool holds.
pub fn pool_reserved() -> Result<u64> {
    let mut bytes = 0u64;
    let attribute = cudaMemPoolAttr::cudaMemPoolAttrReservedMemCurrent;
    let (pool, value) = (default_pool()?, (&raw mut bytes).cast());
    // SAFETY: this attribute is a `u64`.
    unsafe { call!(cudaMemPoolGetAttribute, pool, attribute, value) }.map(|()| bytes)
}
