//! Filling the whole device. It is a program of its own, since no other test could run beside it.

use std::ptr::null_mut;

use cuda_graph::prelude::*;
use cuda_graph::sys::{self, cudaError_t};
use cuda_graph::{ErrorKind, GrowingBuffer, Result};
use cuda_graph_sim::{exclusive, kernels};

const MIB: usize = 1 << 20;

/// Takes all that there is, ending in blocks that are small enough to cache.
fn fill(stream: &Stream) -> Result<Vec<DeviceBuffer<u8>>> {
    let mut buffers = Vec::new();
    for bytes in [1024 * MIB, 8 * MIB, MIB] {
        loop {
            match stream.alloc(bytes) {
                Ok(buffer) => buffers.push(buffer),
                Err(error) if error.kind() == ErrorKind::OutOfMemory => break,
                Err(error) => return Err(error),
            }
        }
    }
    assert!(stream.device().memory()?.free < 128 * MIB);
    Ok(buffers)
}

/// Runs `after` on a device that was filled and emptied. It is given the bytes that were free at first.
fn after_filling(after: impl Fn(&Stream, usize) -> Result<()>) {
    exclusive(|| -> Result<()> {
        let device = Device::new(0)?;
        for is_running in [false, true] {
            let stream = Stream::new(&device)?;
            device.pool()?.trim()?;
            let (free, mut buffers) = (device.memory()?.free, fill(&stream)?);
            for buffer in &mut buffers {
                // The simulator would take as much of the host's memory as is touched.
                if buffer.len() == MIB {
                    stream.queue().fill(buffer, 1)?;
                }
            }
            // Raw CUDA too needs one wait, for the frees or for the work before them.
            if is_running {
                drop(buffers);
                stream.synchronize()?;
            } else {
                stream.synchronize()?;
                drop(buffers);
            }
            after(&stream, free)?;
            device.synchronize()?;
        }
        Ok(())
    })
    .unwrap();
}

#[test]
fn soak_other_code_can_have_what_was_dropped() {
    after_filling(|_, free| {
        let mut all = null_mut();
        // SAFETY: the output is a valid place, and the memory is freed once.
        unsafe {
            assert_eq!(
                sys::cudaMalloc(&mut all, free - 128 * MIB),
                cudaError_t::cudaSuccess
            );
            assert_eq!(sys::cudaFree(all), cudaError_t::cudaSuccess);
        }
        Ok(())
    });
}

#[test]
fn soak_modules_execs_and_pages_can_have_what_was_dropped() {
    after_filling(|stream, free| {
        let device = stream.device();
        // SAFETY: the image is PTX that NVRTC wrote.
        let add = unsafe { Module::load(&device, kernels::BASIC) }?.kernel("add_scalar")?;
        let mut x = stream.zeroed::<u32>(1)?;
        let graph = Graph::record(&device, |q| {
            (0..1000).try_for_each(|_| {
                // SAFETY: the kernel writes the one element.
                unsafe { q.launch(&add, LaunchConfig::new(1, 1), (&mut x, 1u32, 1u32)) }.map(drop)
            })
        })?;
        graph.instantiate()?.launch(stream)?;
        assert_eq!(stream.download(&x)?, [1000]);
        GrowingBuffer::<u8>::new(device.pool()?, free)?.grow_to(free - 512 * MIB)
    });
}
