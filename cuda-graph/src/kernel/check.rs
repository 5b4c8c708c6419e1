//! Checking a launch against its kernel and its device.

use std::sync::atomic::Ordering;

use cuda_graph_sys as sys;

use super::{ArgKind, Dim3, KernelInfo, LaunchConfig, readable_name};
use crate::error::{Error, Result, bail};
use crate::limits::MAX_ARGUMENT_BYTES;
use crate::runtime::cuda;

/// Every device with clusters takes so many blocks in one. A kernel must opt in to more, of which none takes over 16.
const PORTABLE_CLUSTER: u64 = 8;
const LARGEST_CLUSTER: u64 = 16;

impl KernelInfo {
    /// Refuses what CUDA would refuse with less to say, or only after ruining a capture. `sizes` are
    /// those of the arguments.
    #[inline]
    pub(crate) fn check(
        &self,
        config: &LaunchConfig,
        sizes: impl Iterator<Item = usize> + Clone,
    ) -> Result<()> {
        let check_shape = || {
            if self.accepts_quickly(config) {
                Ok(())
            } else {
                self.check_shape(config)
            }
        };
        (self.check_args(sizes).and_then(|()| check_shape())).map_err(|error| self.name_in(error))
    }

    pub(crate) fn name_in(&self, error: Error) -> Error {
        error.context(format_args!("kernel {:?}", readable_name(&self.name)))
    }

    /// Refuses an argument of a kind that the parameter is known not to take.
    #[inline]
    pub(crate) fn check_kind(&self, parameter: usize, given: Option<ArgKind>) -> Result<()> {
        let pair = self.kinds.get(parameter).zip(given);
        if let Some(objection) = pair.and_then(|(wanted, given)| wanted.objection(given)) {
            bail!(
                InvalidArgument,
                "kernel {:?}: argument {parameter} {objection}",
                readable_name(&self.name)
            );
        }
        Ok(())
    }

    /// Accepts the usual shapes in few instructions, and leaves the rest to `check_shape`.
    ///
    /// A new field of the config does not compile until it is handled here, and debug builds
    /// confirm each yes with the full check.
    #[inline]
    pub(crate) fn accepts_quickly(&self, config: &LaunchConfig) -> bool {
        let LaunchConfig {
            grid,
            block,
            shared_bytes,
            attributes,
        } = config;
        let limits = self.device.properties();
        let within = |size: Dim3, most: [i32; 3]| {
            (0..3).all(|axis| size.0[axis].wrapping_sub(1) < most[axis] as u32)
        };
        let [x, y, z] = block.0;
        let accepted = within(*grid, limits.maxGridSize)
            && within(*block, limits.maxThreadsDim)
            && x * y * z <= self.quick_threads
            && *shared_bytes <= self.shared_allowed.load(Ordering::Acquire)
            && attributes.is_plain();
        debug_assert!(!accepted || self.check_shape(config).is_ok());
        accepted
    }

    #[inline]
    pub(crate) fn check_args(&self, sizes: impl Iterator<Item = usize> + Clone) -> Result<()> {
        if sizes.clone().eq(self.parameters.iter().copied()) {
            return Ok(());
        }
        let (given, total) = (sizes.clone().count(), sizes.clone().sum::<usize>());
        if total > MAX_ARGUMENT_BYTES {
            bail!(
                LimitExceeded,
                "the arguments are {total} bytes, and the limit is {MAX_ARGUMENT_BYTES}"
            );
        }
        let mut pairs = sizes.zip(&self.parameters).enumerate();
        match pairs.find(|(_, (size, wanted))| size != *wanted) {
            Some((index, (size, wanted))) if given == self.parameters.len() => {
                bail!(
                    InvalidArgument,
                    "argument {index} is {size} bytes, but the parameter is {wanted}"
                )
            }
            _ => bail!(
                InvalidArgument,
                "it takes {} arguments, but was given {given}",
                self.parameters.len()
            ),
        }
    }

    pub(crate) fn check_shape(&self, config: &LaunchConfig) -> Result<()> {
        let limits = self.device.properties();
        check_sizes("grid", config.grid, limits.maxGridSize)?;
        self.check_block(config)?;
        if let Some(cluster) = self.attributes(config).cluster {
            self.check_cluster(cluster, config.grid)?;
        }
        if config.attributes.programmatic && limits.major < 9 {
            bail!(
                Unsupported,
                "programmatic launch needs compute capability 9.0"
            );
        }
        if config.attributes.programmatic && self.never_waits {
            bail!(
                InvalidArgument,
                "the launch is programmatic, but the kernel never calls cudaGridDependencySynchronize, so it \
                 would race with the kernel before it; add that call, or launch it plainly"
            );
        }
        if config.attributes.cooperative && !self.is_driver_function {
            if limits.cooperativeLaunch == 0 {
                bail!(Unsupported, "this device has no cooperative launch");
            }
            let most = self.resident_blocks(config.block.volume() as u32, config.shared_bytes)?
                * self.device.multiprocessors();
            if config.grid.volume() > most.into() {
                bail!(
                    InvalidArgument,
                    "the cooperative grid has {} blocks, but only {most} can run at once",
                    config.grid.volume()
                );
            }
        }
        Ok(())
    }

    pub(super) fn check_block(&self, config: &LaunchConfig) -> Result<()> {
        check_sizes(
            "block",
            config.block,
            self.device.properties().maxThreadsDim,
        )?;
        let (threads, most) = (config.block.volume(), self.resources.threads_per_block);
        if threads > most.into() {
            bail!(
                InvalidArgument,
                "the block has {threads} threads, but this kernel allows {most}"
            );
        }
        self.allow_shared(config.shared_bytes)
    }

    fn check_cluster(&self, cluster: Dim3, grid: Dim3) -> Result<()> {
        if self.device.properties().clusterLaunch == 0 {
            bail!(Unsupported, "clusters need compute capability 9.0");
        }
        if let Some(required) = self
            .required_cluster
            .filter(|&required| required != cluster)
        {
            bail!(
                InvalidArgument,
                "the cluster is {cluster}, but the kernel was compiled for {required}"
            );
        }
        if !(0..3).all(|axis| grid.0[axis].checked_rem(cluster.0[axis]) == Some(0)) {
            bail!(
                InvalidArgument,
                "the cluster, {cluster}, does not divide the grid, {grid}"
            );
        }
        let blocks = cluster.volume();
        if blocks <= PORTABLE_CLUSTER || self.is_driver_function {
            return Ok(());
        }
        if blocks > LARGEST_CLUSTER {
            bail!(
                InvalidArgument,
                "the cluster has {blocks} blocks, and no device takes more than {LARGEST_CLUSTER}"
            );
        }
        let attribute = sys::cudaFuncAttribute::cudaFuncAttributeNonPortableClusterSizeAllowed;
        // SAFETY: the kernel is loaded.
        self.device
            .run_relaxed(|| unsafe { cuda!(cudaFuncSetAttribute(self.raw.0, attribute, 1)) })
    }

    pub(super) fn allow_shared(&self, bytes: u32) -> Result<()> {
        if bytes <= self.shared_allowed.load(Ordering::Acquire) {
            return Ok(());
        }
        let most = (self.device.properties().sharedMemPerBlockOptin as u32)
            .saturating_sub(self.resources.shared_bytes);
        if bytes > most {
            bail!(
                InvalidArgument,
                "{bytes} bytes of dynamic shared memory were asked for, but this kernel can have {most}"
            );
        }
        // Always the most, so that threads cannot lower it for each other.
        let attribute = sys::cudaFuncAttribute::cudaFuncAttributeMaxDynamicSharedMemorySize;
        // SAFETY: the kernel is loaded.
        self.device.run_relaxed(|| unsafe {
            cuda!(cudaFuncSetAttribute(self.raw.0, attribute, most as i32))
        })?;
        self.shared_allowed.store(most, Ordering::Release);
        Ok(())
    }
}

fn check_sizes(what: &str, size: Dim3, most: [i32; 3]) -> Result<()> {
    let most = Dim3(most.map(|most| most as u32));
    if !(0..3).all(|axis| (1..=most.0[axis]).contains(&size.0[axis])) {
        bail!(
            InvalidArgument,
            "the {what} is {size}, but each size must be from 1 to {most}"
        );
    }
    Ok(())
}
