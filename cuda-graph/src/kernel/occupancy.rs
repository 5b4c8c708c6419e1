//! What a kernel takes of a multiprocessor, and how many of its blocks fit there.

use super::{Kernel, KernelInfo, LaunchConfig};
use crate::error::{Result, bail};
use crate::runtime::{cuda, out};

/// The registers and memory that the compiler assigned to a kernel, from [`Kernel::resources`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct KernelResources {
    /// The 32-bit registers of each thread.
    pub registers: u32,
    /// The static shared memory of each block, in bytes.
    pub shared_bytes: u32,
    /// The local memory of each thread, in bytes. That is its stack, and any registers that were spilled.
    pub local_bytes: u32,
    /// The most threads that a block of this kernel can have.
    pub threads_per_block: u32,
}

/// How well a launch's blocks fill a multiprocessor, from [`Kernel::occupancy`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Occupancy {
    /// How many blocks one multiprocessor holds at once.
    pub blocks_per_multiprocessor: u32,
    /// The share of the multiprocessor's warps that those blocks use, from 0 to 1.
    pub fraction: f32,
    /// The resource that leaves no room for one more block.
    pub limited_by: OccupancyLimit,
    /// The most blocks that a [cooperative](LaunchConfig::cooperative) launch without clusters can have.
    pub largest_cooperative_grid: u32,
}

/// The resource that a multiprocessor runs out of first. If several run out at once, the one that
/// is listed first here is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum OccupancyLimit {
    /// The multiprocessor can hold no more threads.
    Threads,
    /// The multiprocessor can hold no more blocks, however small they are. Use larger blocks.
    Blocks,
    /// The multiprocessor has no more shared memory.
    SharedMemory,
    /// The multiprocessor has no more registers.
    Registers,
}

impl Kernel {
    /// Returns the registers, shared memory and local memory that the kernel uses. They are not
    /// known for a kernel that was made from a [`CUfunction`](Self::from_function), and are then 0.
    #[doc(alias = "cudaFuncGetAttributes")]
    pub fn resources(&self) -> KernelResources {
        self.0.resources
    }

    /// Computes how well this kernel fills a multiprocessor, with the block size and shared memory
    /// of `config`. The grid does not matter.
    ///
    /// ```
    /// # use cuda_graph::{prelude::*, OccupancyLimit};
    /// # cuda_graph_sim::init();
    /// # let kernel = unsafe { Module::load(&Device::new(0)?, cuda_graph_sim::kernels::BASIC) }?.kernel("axpy")?;
    /// let tiny = kernel.occupancy(LaunchConfig::new(1, 1))?;
    /// assert_eq!(tiny.limited_by, OccupancyLimit::Blocks);
    /// assert!(kernel.occupancy(LaunchConfig::new(1, 256))?.fraction > tiny.fraction);
    /// # Ok::<(), cuda_graph::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the kernel cannot be launched with
    /// such blocks.
    #[doc(alias = "cudaOccupancyMaxActiveBlocksPerMultiprocessor")]
    pub fn occupancy(&self, config: LaunchConfig) -> Result<Occupancy> {
        /// Shared memory is handed out in pieces of at most this size.
        const SHARED_GRANULE: usize = 256;
        (self.0.check_block(&config)).map_err(|error| self.0.name_in(error))?;
        let (device, threads) = (self.device(), config.block.volume() as u32);
        let (limits, blocks) = (
            device.limits(),
            self.0.resident_blocks(threads, config.shared_bytes)?,
        );
        let threads = threads.next_multiple_of(limits.warp_size);
        let shared = (self.0.resources.shared_bytes + config.shared_bytes) as usize
            + device.properties().reservedSharedMemPerBlock;
        let limited_by = if (blocks + 1) * threads > limits.threads_per_multiprocessor {
            OccupancyLimit::Threads
        } else if blocks == limits.blocks_per_multiprocessor {
            OccupancyLimit::Blocks
        } else if (blocks as usize + 1) * shared.next_multiple_of(SHARED_GRANULE)
            > limits.shared_bytes_per_multiprocessor
        {
            OccupancyLimit::SharedMemory
        } else {
            OccupancyLimit::Registers
        };
        Ok(Occupancy {
            blocks_per_multiprocessor: blocks,
            fraction: (blocks * threads) as f32 / limits.threads_per_multiprocessor as f32,
            limited_by,
            largest_cooperative_grid: blocks * device.multiprocessors(),
        })
    }

    /// Describes a launch with at least one thread for each of `len` elements. It picks the block
    /// size that keeps the most threads on a multiprocessor when each block has `shared_bytes` of
    /// dynamic shared memory.
    #[doc(alias = "cudaOccupancyMaxPotentialBlockSize")]
    pub fn config_for(&self, len: usize, shared_bytes: u32) -> Result<LaunchConfig> {
        self.0.allow_shared(shared_bytes)?;
        let mut best = (0, self.0.resources.threads_per_block);
        for block in (32..=self.0.resources.threads_per_block).step_by(32) {
            best = best.max((self.0.resident_blocks(block, shared_bytes)? * block, block));
        }
        Ok(LaunchConfig::covering(len, best.1).shared_memory(shared_bytes))
    }
}

impl KernelInfo {
    pub(super) fn resident_blocks(&self, threads: u32, shared_bytes: u32) -> Result<u32> {
        if self.is_driver_function {
            bail!(
                Unsupported,
                "the occupancy of a CUfunction is not known; ask the code that loaded it"
            );
        }
        // SAFETY: the kernel is loaded, and the output is a valid place.
        let ask = |blocks: &mut i32| unsafe {
            cuda!(cudaOccupancyMaxActiveBlocksPerMultiprocessor(
                blocks,
                self.raw.0,
                threads as i32,
                shared_bytes as usize
            ))
        };
        self.device
            .run_relaxed(|| out(ask))
            .map(|blocks| blocks as u32)
    }
}
