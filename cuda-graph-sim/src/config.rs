//! The machine that the simulator pretends to be.

use cuda_graph_sys::CUDART_VERSION;

/// Describes a simulated machine, for [`Child::simulated`](crate::Child::simulated). The default
/// has one device with 8 GiB and a current driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    pub(crate) devices: usize,
    pub(crate) memory: usize,
    pub(crate) address_space: usize,
    pub(crate) pools: bool,
    pub(crate) virtual_memory: bool,
    pub(crate) concurrent_managed_access: bool,
    pub(crate) driver: u32,
    pub(crate) peer_access: bool,
    pub(crate) pageable_memory_access: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            devices: 1,
            memory: 8 << 30,
            address_space: usize::MAX,
            pools: true,
            virtual_memory: true,
            concurrent_managed_access: true,
            driver: CUDART_VERSION,
            peer_access: true,
            pageable_memory_access: false,
        }
    }
}

impl Config {
    /// Sets the number of devices. With none, calls fail with `cudaErrorNoDevice`.
    pub fn devices(self, devices: usize) -> Self {
        Self { devices, ..self }
    }

    /// Sets each device's memory. Only what is touched takes up host memory.
    pub fn memory(self, bytes: usize) -> Self {
        Self {
            memory: bytes,
            ..self
        }
    }

    /// Limits the addresses that the process can have reserved at one time, as `ulimit -v` does.
    pub fn address_space(self, bytes: usize) -> Self {
        Self {
            address_space: bytes,
            ..self
        }
    }

    /// Simulates devices without stream-ordered allocation, like some virtual GPUs.
    pub fn without_memory_pools(self) -> Self {
        Self {
            pools: false,
            ..self
        }
    }

    /// Simulates devices that cannot reach each other's memory, as when no link joins them.
    pub fn without_peer_access(self) -> Self {
        Self {
            peer_access: false,
            ..self
        }
    }

    /// Simulates devices without virtual memory, which means `cuMemMap` and the related calls.
    pub fn without_virtual_memory(self) -> Self {
        Self {
            virtual_memory: false,
            ..self
        }
    }

    /// Makes the devices report that the host may not touch managed memory while any kernel runs,
    /// as on Windows.
    pub fn without_concurrent_managed_access(self) -> Self {
        Self {
            concurrent_managed_access: false,
            ..self
        }
    }

    /// Makes the devices report that kernels can use plain `malloc` memory, as on a GH200. A twin
    /// still cannot.
    pub fn with_pageable_memory_access(self) -> Self {
        Self {
            pageable_memory_access: true,
            ..self
        }
    }

    /// Sets the CUDA version that the driver supports, such as 11040 for 11.4. If its major version
    /// is older than the runtime's, calls fail with `cudaErrorInsufficientDriver`.
    pub fn driver_version(self, version: u32) -> Self {
        Self {
            driver: version,
            ..self
        }
    }

    /// Simulates a machine with no NVIDIA driver.
    pub fn without_driver(self) -> Self {
        self.driver_version(0)
    }

    /// The form in which a child process is given its machine.
    pub(crate) fn encode(self) -> String {
        format!(
            "{} {} {} {} {} {} {} {} {}",
            self.devices,
            self.memory,
            self.address_space,
            self.pools,
            self.virtual_memory,
            self.concurrent_managed_access,
            self.driver,
            self.peer_access,
            self.pageable_memory_access
        )
    }

    pub(crate) fn decode(text: &str) -> Option<Self> {
        let mut words = text.split(' ');
        Some(Self {
            devices: words.next()?.parse().ok()?,
            memory: words.next()?.parse().ok()?,
            address_space: words.next()?.parse().ok()?,
            pools: words.next()?.parse().ok()?,
            virtual_memory: words.next()?.parse().ok()?,
            concurrent_managed_access: words.next()?.parse().ok()?,
            driver: words.next()?.parse().ok()?,
            peer_access: words.next()?.parse().ok()?,
            pageable_memory_access: words.next()?.parse().ok()?,
        })
    }
}
