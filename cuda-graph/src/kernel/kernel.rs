//! [`Kernel`], and the check of a launch against it.

use std::ffi::{CStr, c_char, c_void};
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use cuda_graph_sys::{self as sys, cudaError_t};

use super::{Attributes, CapturedLaunch, Dim3, LaunchConfig, Module};
use crate::device::Device;
use crate::error::{Result, bail};
use crate::limits::MAX_ARGUMENT_BYTES;
use crate::runtime::{RawHandle, cuda, out};

/// A `__global__` function, with the sizes of its parameters. Clones are the same kernel.
#[derive(Clone)]
#[doc(alias = "cudaKernel_t")]
pub struct Kernel(pub(crate) Arc<KernelInfo>);

pub(crate) struct KernelInfo {
    pub(crate) raw: RawHandle<c_void>,
    /// Whether `raw` is a `CUfunction` that was read from a capture. The runtime takes none of those.
    pub(crate) is_driver_function: bool,
    pub(crate) captured: Option<Arc<CapturedLaunch>>,
    pub(crate) device: Device,
    pub(crate) name: Box<str>,
    pub(crate) parameters: Box<[usize]>,
    /// The cluster size that it was compiled with.
    required_cluster: Option<Dim3>,
    most_threads: u32,
    static_shared: u32,
    /// The dynamic shared memory that it may use without opting in again.
    shared_allowed: AtomicU32,
    _module: Option<Module>,
}

impl Kernel {
    /// A kernel that is linked into the program, or a `cudaKernel_t` that other code loaded.
    ///
    /// # Safety
    /// `symbol` is the address of a `__global__` function registered with the same copy of the CUDA
    /// runtime that this library uses, or a `cudaKernel_t`. It stays loaded while anything uses it.
    pub unsafe fn from_symbol(device: &Device, symbol: *const c_void) -> Result<Self> {
        if symbol.is_null() {
            bail!(InvalidArgument, "the kernel's address is null");
        }
        // SAFETY: the caller's promise; CUDA returns a C string that it owns.
        device.run_relaxed(|| unsafe {
            let name: *const c_char =
                out(|name| cuda!(cudaFuncGetName(name, symbol))).map_err(|error| {
                    error.advise(
                        "the kernel must be linked against the same copy of the CUDA runtime",
                    )
                })?;
            let name = CStr::from_ptr(name).to_string_lossy();
            Self::describe(*device, symbol.cast_mut(), name.into(), None)
        })
    }

    /// # Safety
    /// `raw` is a kernel that stays loaded, by `module` if there is one.
    pub(super) unsafe fn describe(
        device: Device,
        raw: *mut c_void,
        name: Box<str>,
        module: Option<Module>,
    ) -> Result<Self> {
        // This also loads the code, which a first launch would otherwise stop to do.
        // SAFETY: the caller's promise; the output is a valid place.
        let attributes: sys::cudaFuncAttributes =
            out(|attributes| unsafe { cuda!(cudaFuncGetAttributes(attributes, raw)) })?;
        let mut parameters = Vec::new();
        loop {
            let (mut offset, mut size) = (0, 0);
            // SAFETY: as above.
            match unsafe {
                cuda!(cudaFuncGetParamInfo(
                    raw,
                    parameters.len(),
                    &mut offset,
                    &mut size
                ))
            } {
                Ok(()) => parameters.push(size),
                // CUDA has no other way to count them.
                Err(error) if error.is(cudaError_t::cudaErrorInvalidValue) => {
                    break;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(Self(Arc::new(KernelInfo {
            raw: RawHandle(raw),
            is_driver_function: false,
            captured: None,
            device,
            name,
            parameters: parameters.into(),
            required_cluster: Some(Dim3(
                [
                    attributes.requiredClusterWidth,
                    attributes.requiredClusterHeight,
                    attributes.requiredClusterDepth,
                ]
                .map(|size| size as u32),
            ))
            .filter(|cluster| cluster.volume() > 0),
            most_threads: attributes.maxThreadsPerBlock as u32,
            static_shared: attributes.sharedSizeBytes as u32,
            shared_allowed: AtomicU32::new(attributes.maxDynamicSharedSizeBytes as u32),
            _module: module,
        })))
    }

    /// Its name, mangled if it is not `extern "C"`.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Its device.
    pub fn device(&self) -> Device {
        self.0.device
    }

    /// The size in bytes of each parameter.
    #[doc(alias = "cudaFuncGetParamInfo")]
    pub fn parameter_sizes(&self) -> &[usize] {
        &self.0.parameters
    }

    /// The raw handle, as `cudaLaunchKernel` takes it. It stays ours.
    pub fn as_raw(&self) -> *const c_void {
        self.0.raw.0
    }

    /// At least one thread for each of `len` elements, in the block size that keeps the most
    /// threads on a multiprocessor when each block has `shared_bytes` of dynamic shared memory.
    #[doc(alias = "cudaOccupancyMaxPotentialBlockSize")]
    pub fn config_for(&self, len: usize, shared_bytes: u32) -> Result<LaunchConfig> {
        self.0.allow_shared(shared_bytes)?;
        let mut best = (0, self.0.most_threads);
        for block in (32..=self.0.most_threads).step_by(32) {
            best = best.max((self.0.resident_blocks(block, shared_bytes)? * block, block));
        }
        Ok(LaunchConfig::covering(len, best.1).shared_memory(shared_bytes))
    }
}

impl KernelInfo {
    /// The kernel of a captured launch. CUDA has accepted that launch, so the kernel's own limits are not asked for.
    pub(crate) fn of_capture(
        device: Device,
        function: RawHandle<c_void>,
        name: &str,
        parameters: &[usize],
        captured: CapturedLaunch,
    ) -> Self {
        Self {
            raw: function,
            is_driver_function: true,
            captured: (captured != CapturedLaunch::default()).then(|| Arc::new(captured)),
            device,
            name: name.into(),
            parameters: parameters.into(),
            required_cluster: None,
            most_threads: device.properties().maxThreadsPerBlock as u32,
            static_shared: 0,
            shared_allowed: AtomicU32::new(u32::MAX),
            _module: None,
        }
    }

    #[inline]
    pub(crate) fn same(&self, other: &Self) -> bool {
        (self.raw.0, self.device, &self.captured) == (other.raw.0, other.device, &other.captured)
    }

    /// Whether a launch of it may start while a kernel before it still runs.
    pub(crate) fn starts_early(&self, config: &LaunchConfig) -> bool {
        config.attributes.programmatic
            || (self.captured.as_ref()).is_some_and(|launch| !launch.starts_early_after.is_empty())
    }

    /// What a launch of it runs with.
    pub(crate) fn attributes(&self, config: &LaunchConfig) -> Attributes {
        Attributes {
            cluster: config.attributes.cluster.or(self.required_cluster),
            ..config.attributes
        }
    }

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
        (self.check_args(sizes).and_then(|()| check_shape()))
            .map_err(|error| error.context(format_args!("kernel {:?}", self.name)))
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
            && x * y * z <= self.most_threads
            && *shared_bytes <= self.shared_allowed.load(Ordering::Acquire)
            && attributes.is_plain();
        debug_assert!(!accepted || self.check_shape(config).is_ok());
        accepted
    }

    #[inline]
    fn check_args(&self, sizes: impl Iterator<Item = usize> + Clone) -> Result<()> {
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

    fn check_shape(&self, config: &LaunchConfig) -> Result<()> {
        let limits = self.device.properties();
        for (what, size, most) in [
            ("grid", config.grid, limits.maxGridSize),
            ("block", config.block, limits.maxThreadsDim),
        ] {
            if !(0..3).all(|axis| (1..=most[axis] as u32).contains(&size.0[axis])) {
                bail!(
                    InvalidArgument,
                    "the {what} is {size}, but each size must be from 1 to {}",
                    Dim3(most.map(|most| most as u32))
                );
            }
        }
        if config.block.volume() > self.most_threads.into() {
            bail!(
                InvalidArgument,
                "the block has {} threads, but this kernel allows {}",
                config.block.volume(),
                self.most_threads
            );
        }
        self.allow_shared(config.shared_bytes)?;
        if let Some(cluster) = config.attributes.cluster {
            if limits.clusterLaunch == 0 {
                bail!(Unsupported, "clusters need compute capability 9.0");
            }
            let divides = |axis: usize| config.grid.0[axis].checked_rem(cluster.0[axis]) == Some(0);
            if !(0..3).all(divides) {
                bail!(
                    InvalidArgument,
                    "the cluster, {cluster}, does not divide the grid, {}",
                    config.grid
                );
            }
        }
        if config.attributes.programmatic && limits.major < 9 {
            bail!(
                Unsupported,
                "programmatic launch needs compute capability 9.0"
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

    fn allow_shared(&self, bytes: u32) -> Result<()> {
        if bytes <= self.shared_allowed.load(Ordering::Acquire) {
            return Ok(());
        }
        let most = (self.device.properties().sharedMemPerBlockOptin as u32)
            .saturating_sub(self.static_shared);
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

    fn resident_blocks(&self, threads: u32, shared_bytes: u32) -> Result<u32> {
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

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kernel")
            .field("name", &self.0.name)
            .field("device", &self.0.device)
            .finish()
    }
}
