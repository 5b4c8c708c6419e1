//! Taking over cudarc's memory.

use std::mem;

use ::cudarc::driver::CudaSlice;
use bytemuck::Pod;

use crate::device::Stream;
use crate::error::Result;
use crate::memory::{Allocator, DeviceBuffer, FreeOnDrop};
use crate::record::ForeignOptions;

impl<T: Pod> DeviceBuffer<T> {
    /// Takes over a cudarc slice's memory, without copying it. Needs the feature `cudarc`.
    ///
    /// The result is a buffer like any other, and [`Queue::cudarc`](crate::Queue::cudarc) can lend
    /// it back to cudarc. Work on the buffer runs after the work already on the slice's own stream,
    /// which must not be capturing. For a slice of the per-thread stream, call this on the thread
    /// that used the slice.
    ///
    /// ```no_run
    /// # use cuda_graph::prelude::*;
    /// let theirs = cudarc::driver::CudaContext::new(0)?.new_stream()?;
    /// let values = DeviceBuffer::from_cudarc(theirs.clone_htod(&[1u32, 2, 3])?)?;
    /// assert_eq!(Stream::new(&values.device())?.download(&values)?, [1, 2, 3]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn from_cudarc(slice: CudaSlice<T>) -> Result<Self> {
        let (theirs, len) = (slice.stream().clone(), slice.len());
        // SAFETY: `theirs` outlives the borrow, which begins no capture.
        let stream = unsafe { Stream::borrow_cudarc(&theirs) }?;
        let device = stream.device();
        // Dropping the slice would free it on its stream, and so break a capture of that stream.
        let address = device.run(|| Ok(slice.leak()))? as usize;
        let allocator = if theirs.context().has_async_alloc() {
            Allocator::StreamOrdered
        } else {
            Allocator::Device
        };
        // SAFETY: cudarc allocated it so, and has given it up.
        let owner = unsafe { FreeOnDrop::new(device, allocator, address, len * size_of::<T>()) };
        // SAFETY: the owner frees the memory, and cudarc's earlier accesses are ordered below.
        let mut buffer = unsafe { Self::from_raw(&device, address as *mut T, len, owner) }?;
        let options = ForeignOptions::new().unordered(true);
        // SAFETY: the closure issues nothing. It stands for the work already on the stream.
        let ordered = unsafe {
            stream
                .queue()
                .foreign_with(options, (&mut buffer,), |_, _| Ok(()))
        };
        if let Err(error) = ordered {
            // Nothing says when cudarc's work on it ends.
            mem::forget(buffer);
            return Err(error);
        }
        Ok(buffer)
    }
}
