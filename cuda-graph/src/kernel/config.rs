//! The shape of a launch.

use std::fmt;

use cuda_graph_sys as sys;

use crate::device::Priority;

/// A size in up to three dimensions, from `x`, `(x, y)`, `(x, y, z)` or `[x, y, z]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Dim3(pub(crate) [u32; 3]);

impl Dim3 {
    /// Returns the sizes as `[x, y, z]`.
    pub fn get(self) -> [u32; 3] {
        self.0
    }

    #[inline]
    pub(crate) fn volume(self) -> u64 {
        self.0
            .iter()
            .fold(1, |volume: u64, &size| volume.saturating_mul(size.into()))
    }

    #[inline]
    pub(crate) fn raw(self) -> sys::dim3 {
        let [x, y, z] = self.0;
        sys::dim3 { x, y, z }
    }
}

impl From<u32> for Dim3 {
    #[inline]
    fn from(x: u32) -> Self {
        Self([x, 1, 1])
    }
}

impl From<(u32, u32)> for Dim3 {
    #[inline]
    fn from((x, y): (u32, u32)) -> Self {
        Self([x, y, 1])
    }
}

impl From<(u32, u32, u32)> for Dim3 {
    #[inline]
    fn from((x, y, z): (u32, u32, u32)) -> Self {
        Self([x, y, z])
    }
}

impl From<[u32; 3]> for Dim3 {
    #[inline]
    fn from(sizes: [u32; 3]) -> Self {
        Self(sizes)
    }
}

impl fmt::Display for Dim3 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            [x, 1, 1] => write!(f, "{x}"),
            [x, y, 1] => write!(f, "{x}x{y}"),
            [x, y, z] => write!(f, "{x}x{y}x{z}"),
        }
    }
}

/// The grid, block and options of a kernel launch. It is checked against the kernel and the device
/// when it is used.
///
/// ```
/// use cuda_graph::LaunchConfig;
/// let tiles = LaunchConfig::new((64, 64), (16, 16)).shared_memory(64 << 10);
/// let flat = LaunchConfig::for_elements(1000);
/// assert_eq!(flat.grid_dim().get(), [4, 1, 1]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
#[doc(alias = "cudaLaunchConfig_t")]
pub struct LaunchConfig {
    pub(crate) grid: Dim3,
    pub(crate) block: Dim3,
    pub(crate) shared_bytes: u32,
    pub(crate) attributes: Attributes,
}

/// The part of a launch that an exec cannot change in place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Attributes {
    pub(crate) cluster: Option<Dim3>,
    pub(crate) priority: Option<Priority>,
    pub(crate) cooperative: bool,
    pub(crate) programmatic: bool,
    pub(crate) l2_window: Option<L2Window>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct L2Window {
    pub(crate) argument: u16,
    /// The bits of an `f32`, which itself cannot be compared or hashed as a config is.
    hit_ratio: u32,
}

impl L2Window {
    pub(crate) fn hit_ratio(self) -> f32 {
        f32::from_bits(self.hit_ratio)
    }
}

impl Attributes {
    #[inline]
    pub(crate) fn is_plain(&self) -> bool {
        let Self {
            cluster,
            priority,
            cooperative,
            programmatic,
            l2_window,
        } = self;
        cluster.is_none()
            && priority.is_none()
            && l2_window.is_none()
            && !(cooperative | programmatic)
    }
}

impl LaunchConfig {
    /// Describes a launch of `grid` blocks, each of `block` threads.
    #[inline]
    pub fn new(grid: impl Into<Dim3>, block: impl Into<Dim3>) -> Self {
        Self {
            grid: grid.into(),
            block: block.into(),
            shared_bytes: 0,
            attributes: Attributes::default(),
        }
    }

    /// Describes a launch with at least one thread for each of `len` elements, in blocks of 256.
    /// [`Kernel::config_for`](crate::Kernel::config_for) picks the block size by occupancy instead.
    #[inline]
    pub fn for_elements(len: usize) -> Self {
        Self::covering(len, 256)
    }

    #[inline]
    pub(crate) fn covering(len: usize, block: u32) -> Self {
        Self::new(
            u32::try_from(len.div_ceil(block as usize).max(1)).unwrap_or(u32::MAX),
            block,
        )
    }

    /// `==`, with a short cut for launches that have no attributes.
    #[inline(always)]
    pub(crate) fn same(&self, other: &Self) -> bool {
        // One word at a time: a wider load of a config that was only just built would stall.
        let same = |Dim3(a), Dim3(b)| a[0] == b[0] && a[1] == b[1] && a[2] == b[2];
        same(self.grid, other.grid)
            && same(self.block, other.block)
            && self.shared_bytes == other.shared_bytes
            && if other.attributes.is_plain() {
                self.attributes.is_plain()
            } else {
                self.attributes == other.attributes
            }
    }

    /// The number of blocks.
    pub fn grid_dim(&self) -> Dim3 {
        self.grid
    }

    /// The number of threads in each block.
    pub fn block_dim(&self) -> Dim3 {
        self.block
    }

    /// Sets the dynamic shared memory of each block. Above 48 KB, CUDA needs the kernel to opt in,
    /// which the library does for you.
    #[inline]
    pub fn shared_memory(mut self, bytes: u32) -> Self {
        self.shared_bytes = bytes;
        self
    }

    /// Runs all blocks at once, so that they can synchronize across the grid.
    #[doc(alias = "cudaLaunchCooperativeKernel")]
    pub fn cooperative(mut self, on: bool) -> Self {
        self.attributes.cooperative = on;
        self
    }

    /// Groups blocks into clusters of this size, which must divide the grid. Above 8 blocks, CUDA
    /// needs the kernel to opt in, which the library does for you. Hopper GPUs allow up to 16.
    pub fn cluster(mut self, blocks: impl Into<Dim3>) -> Self {
        self.attributes.cluster = Some(blocks.into());
        self
    }

    /// Overrides the stream's priority.
    pub fn priority(mut self, priority: Priority) -> Self {
        self.attributes.priority = Some(priority);
        self
    }

    /// Asks the L2 cache to keep the buffer that is the launch's argument number `argument`, for data that kernels
    /// read again and again. `hit_ratio`, from 0 to 1, is the share of it to keep.
    ///
    /// This *window* is only a hint, and covers at most the buffer's first
    /// [`l2_window_bytes`](crate::DeviceLimits::l2_window_bytes). The cache keeps no more than the
    /// program has set aside with `cudaDeviceSetLimit`.
    ///
    /// An exec cannot move the window. So it refuses a patch of that argument, and a manager
    /// rebuilds its graph.
    ///
    /// If other code sets a window on a stream that is then captured, the captured kernels keep it.
    /// A recording has no stream, so use this option there.
    #[doc(alias = "cudaAccessPolicyWindow")]
    pub fn l2_window(mut self, argument: usize, hit_ratio: f32) -> Self {
        self.attributes.l2_window = Some(L2Window {
            argument: argument.try_into().unwrap_or(u16::MAX),
            hit_ratio: hit_ratio.to_bits(),
        });
        self
    }

    /// Turns on programmatic dependent launch, which lets the kernel start while the kernels before
    /// it still run. In a graph, the edges that allow this are called *programmatic edges*.
    ///
    /// Every block of the kernel must call `cudaGridDependencySynchronize` before it touches a
    /// buffer, and before it ends. The kernel must not read what an earlier kernel writes through a
    /// `const __restrict__` pointer or with `__ldg`, since the compiler may move such a load above
    /// that call. Both rules become part of the launch's safety contract.
    ///
    /// If the module is PTX or was compiled from source, launches and setters refuse this option for
    /// a kernel that never makes that call.
    pub fn programmatic(mut self, on: bool) -> Self {
        self.attributes.programmatic = on;
        self
    }
}
