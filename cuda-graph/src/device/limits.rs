//! What a device is, and what it has room for.

use super::Device;

/// The hardware limits that a kernel launch must stay within, and that are useful for tuning one.
/// [`Device::limits`] returns them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceLimits {
    /// The threads in a warp.
    pub warp_size: u32,
    /// The most threads in a block.
    pub threads_per_block: u32,
    /// The most threads along each axis of a block.
    pub block_dim: [u32; 3],
    /// The most blocks along each axis of a grid.
    pub grid_dim: [u32; 3],
    /// The most static and dynamic shared memory that one block can have, in bytes. The library
    /// opts a kernel in to this much when a launch needs it.
    pub shared_bytes_per_block: usize,
    /// The most threads that a multiprocessor holds at once.
    pub threads_per_multiprocessor: u32,
    /// The most blocks that a multiprocessor holds at once.
    pub blocks_per_multiprocessor: u32,
    /// The number of 32-bit registers in a multiprocessor.
    pub registers_per_multiprocessor: u32,
    /// The shared memory of a multiprocessor, in bytes.
    pub shared_bytes_per_multiprocessor: usize,
    /// The size of the L2 cache, in bytes.
    pub l2_bytes: usize,
    /// The most bytes that an [L2 window](crate::LaunchConfig::l2_window) covers. It is 0 on a
    /// device that has no L2 windows.
    pub l2_window_bytes: usize,
}

impl Device {
    /// Returns the device's limits on threads, blocks, registers and memory.
    ///
    /// ```
    /// # cuda_graph_sim::init();
    /// let limits = cuda_graph::Device::new(0)?.limits();
    /// assert!(limits.threads_per_block >= 1024 && limits.l2_bytes > 0);
    /// # Ok::<(), cuda_graph::Error>(())
    /// ```
    #[doc(alias = "cudaDeviceGetAttribute")]
    pub fn limits(&self) -> DeviceLimits {
        let all = self.properties();
        DeviceLimits {
            warp_size: all.warpSize as u32,
            threads_per_block: all.maxThreadsPerBlock as u32,
            block_dim: all.maxThreadsDim.map(|most| most as u32),
            grid_dim: all.maxGridSize.map(|most| most as u32),
            shared_bytes_per_block: all.sharedMemPerBlockOptin,
            threads_per_multiprocessor: all.maxThreadsPerMultiProcessor as u32,
            blocks_per_multiprocessor: all.maxBlocksPerMultiProcessor as u32,
            registers_per_multiprocessor: all.regsPerMultiprocessor as u32,
            shared_bytes_per_multiprocessor: all.sharedMemPerMultiprocessor,
            l2_bytes: all.l2CacheSize as usize,
            l2_window_bytes: all.accessPolicyMaxWindowSize as usize,
        }
    }

    /// Returns the device's UUID as `nvidia-smi` prints it and `CUDA_VISIBLE_DEVICES` takes it,
    /// such as `GPU-5e3c…`. Unlike the ordinal, the UUID is the same in every process.
    pub fn uuid(&self) -> String {
        let bytes = self
            .properties()
            .uuid
            .bytes
            .map(|byte| byte.to_ne_bytes()[0]);
        let hex = format!("{:032x}", u128::from_be_bytes(bytes));
        format!(
            "GPU-{}-{}-{}-{}-{}",
            &hex[..8],
            &hex[8..12],
            &hex[12..16],
            &hex[16..20],
            &hex[20..]
        )
    }

    /// Returns the device's PCI address as Linux writes it under `/sys/bus/pci/devices`, such as
    /// `0000:3b:00.0`.
    #[doc(alias = "cudaDeviceGetPCIBusId")]
    pub fn pci_address(&self) -> String {
        let all = self.properties();
        format!(
            "{:04x}:{:02x}:{:02x}.0",
            all.pciDomainID, all.pciBusID, all.pciDeviceID
        )
    }
}
