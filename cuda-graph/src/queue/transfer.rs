//! What only a stream can do: allocate, move plain slices, and copy between devices.

use std::ffi::c_void;

use bytemuck::Pod;
use cuda_graph_sys::cudaMemcpyKind;

use super::memory_ops::{check_lengths, copy_args};
use crate::device::{Device, Stream, issue_across_devices};
use crate::error::{Error, ErrorKind, Result, bail};
use crate::memory::{DeviceBuffer, ManagedBuffer, MemoryPool, Source, Target};
use crate::op::{Arg, Op};
use crate::runtime::{cuda, retry_once};
use crate::track::Access;

impl MemoryPool {
    /// [Allocates](Self::alloc) a buffer of `len` elements, and fills it with zeros.
    pub fn zeroed<T: Pod>(&self, stream: &Stream, len: usize) -> Result<DeviceBuffer<T>> {
        let mut buffer = self.alloc(stream, len)?;
        stream.queue().fill(&mut buffer, T::zeroed())?;
        Ok(buffer)
    }

    /// [Allocates](Self::alloc) a buffer, and copies `data` into it.
    pub fn upload<T: Pod>(&self, stream: &Stream, data: &[T]) -> Result<DeviceBuffer<T>> {
        let mut buffer = self.alloc(stream, data.len())?;
        stream.queue().upload(data, &mut buffer)?;
        Ok(buffer)
    }
}

impl<T: Pod> ManagedBuffer<T> {
    /// Allocates a buffer for work on `device`, and copies `data` into it.
    pub fn from_slice(device: &Device, data: &[T]) -> Result<Self> {
        let mut buffer = Self::alloc(device, data.len())?;
        if device.properties().concurrentManagedAccess == 0 {
            // There are no guards on such a device, so CUDA must write the pages.
            let stream = Stream::new(device)?;
            stream.queue().upload(data, &mut buffer)?;
            stream.synchronize()?;
        } else {
            buffer.write()?.copy_from_slice(data);
        }
        Ok(buffer)
    }
}

impl Stream {
    /// Allocates a buffer of `len` elements with unspecified contents, from the
    /// [device's pool](crate::Device::pool). See [`MemoryPool::alloc`].
    ///
    /// For the ordering of streams, allocating a buffer counts as a write on this stream.
    #[inline]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        self.device().pool()?.alloc(self, len)
    }

    /// Allocates a buffer of `len` zeros from the device's pool. See [`MemoryPool::zeroed`].
    pub fn zeroed<T: Pod>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        self.device().pool()?.zeroed(self, len)
    }

    /// Allocates a buffer from the device's pool, and copies `data` into it. See
    /// [`MemoryPool::upload`].
    pub fn upload<T: Pod>(&self, data: &[T]) -> Result<DeviceBuffer<T>> {
        self.device().pool()?.upload(self, data)
    }

    /// Waits for this stream and for any work that writes `source`, and returns the contents of
    /// `source`.
    ///
    /// # Errors
    /// As for [`synchronize`](Self::synchronize), and
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the host has no room for the result.
    #[doc(alias = "cudaMemcpy")]
    pub fn download<T: Pod>(&self, source: &impl Source<T>) -> Result<Vec<T>> {
        let len = source.region().span.len() / size_of::<T>();
        let mut data = Vec::new();
        data.try_reserve_exact(len).map_err(|error| {
            Error::new(
                ErrorKind::OutOfMemory,
                format!("no host memory for {len} elements: {error}"),
            )
        })?;
        data.resize(len, T::zeroed());
        self.download_into(source, &mut data).map(|()| data)
    }

    /// [Downloads](Self::download) `source` into a slice of the same length.
    pub fn download_into<T: Pod>(&self, source: &impl Source<T>, data: &mut [T]) -> Result<()> {
        let source = source.region();
        check_lengths::<T>(source.span.len(), size_of_val(data))?;
        // SAFETY: `data` is as long as the region, and borrowed until the copy has ended.
        unsafe { self.copy_and_wait(Arg::Direct(source, Access::Read), data.as_mut_ptr().cast()) }
    }

    /// Copies between `arg` and the host, in the direction that its access gives.
    ///
    /// # Safety
    /// `host` is valid for that, for the length of the region, until this returns.
    pub(super) unsafe fn copy_and_wait(&self, arg: Arg<'_>, host: *mut c_void) -> Result<()> {
        let (line, device) = (self.ready()?, self.device());
        Op::check_real(std::slice::from_ref(&arg))?;
        let Some(one) = arg.as_use().filter(|one| !one.span.is_empty()) else {
            return Ok(());
        };
        if !one.resource.is_open_to(device) {
            device.expect(one.resource.device, "buffer")?;
        }
        let buffer = one.address() as *mut c_void;
        let (to, from) = if one.access == Access::Write {
            (buffer, host)
        } else {
            (host, buffer)
        };
        device.run_relaxed(|| {
            let bytes = one.span.len();
            // SAFETY: the caller's promise, and the wait below; issuing holds the buffer.
            let mut copy = || unsafe {
                cuda!(cudaMemcpyAsync(
                    to,
                    from,
                    bytes,
                    cudaMemcpyKind::cudaMemcpyDefault,
                    line.raw()
                ))
            };
            issue_across_devices(line, &mut [one], &mut copy)?;
            // The slice may itself be pinned, and then the copy is still running. So this must not
            // return early, unless the device has stopped for good.
            let seq = retry_once(|| line.synchronize()).map_err(|error| device.lose(error))?;
            self.report_panics(seq)
        })
    }

    /// Copies device memory from one device to another, in order with other work on both buffers.
    /// This stream may belong to either device.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the lengths differ, or if the
    /// buffers belong to different devices and either is not device memory.
    #[doc(alias = "cudaMemcpyPeerAsync")]
    pub fn copy_between_devices<T: Pod>(
        &self,
        source: &impl Source<T>,
        target: &mut impl Target<T>,
    ) -> Result<()> {
        let line = self.ready()?;
        let args = copy_args(source.region(), target.region());
        Op::check_real(&args)?;
        let (Some(from), Some(to)) = (args[0].as_use(), args[1].as_use()) else {
            unreachable!("both are real")
        };
        check_lengths::<T>(from.span.len(), to.span.len())?;
        let (a, b) = (from.resource.device, to.resource.device);
        if a == b {
            return self.queue().copy(source, target).map(drop);
        }
        if self.device() != a {
            self.device().expect(b, "buffer")?;
        }
        if !from.resource.kind.is_on_device() || !to.resource.kind.is_on_device() {
            bail!(
                InvalidArgument,
                "a copy between devices needs device memory on both sides"
            );
        }
        a.usable().and(b.usable())?;
        let [to_address, from_address] = [to, from].map(|one| one.address() as *mut c_void);
        // SAFETY: both buffers are held, and the lengths are equal.
        let copy = || unsafe {
            cuda!(cudaMemcpyPeerAsync(
                to_address,
                b.raw(),
                from_address,
                a.raw(),
                from.span.len(),
                line.raw()
            ))
        };
        if from.span.is_empty() {
            return Ok(());
        }
        (self.device()).run_relaxed(|| issue_across_devices(line, &mut [from, to], &mut &copy))
    }
}
