//! Measures `cuda-graph` beside the bare runtime and cudarc.
//!
//! Each of the [`ROWS`] does one piece of work in several ways, its *sides*. They take turns in one
//! process, every result is compared bit for bit with the [host's](model), and the figures are
//! medians.

pub mod chart;
mod measure;
pub mod model;
mod ours;
mod raw;
pub mod report;
mod rows;
pub mod saved;
mod with_cudarc;

use cuda_graph::Device;

pub use rows::ROWS;

const WORK_PTX: &str = include_str!("../kernels/work.ptx");
const EARLY_PTX: &str = include_str!("../kernels/early.ptx");
const TURNS_PTX: &str = include_str!("../kernels/turns.ptx");

/// Where rows run, and at what size.
#[derive(Clone, Copy, Debug)]
pub struct Bench {
    device: Device,
    tiny: bool,
    cudarc: bool,
}

impl Bench {
    /// The sizes that the targets are stated for, on device 0.
    pub fn full() -> cuda_graph::Result<Self> {
        Ok(Self {
            device: Device::new(0)?,
            tiny: false,
            cudarc: true,
        })
    }

    /// Sizes that only show whether each side computes the right result. cudarc's sides need a real
    /// driver, and can be left out.
    pub fn tiny(cudarc: bool) -> cuda_graph::Result<Self> {
        Ok(Self {
            tiny: true,
            cudarc,
            ..Self::full()?
        })
    }

    fn size(&self, full: usize, tiny: usize) -> usize {
        if self.tiny { tiny } else { full }
    }

    /// The length of the buffer that a small kernel works on.
    fn elements(&self) -> usize {
        self.size(4096, 24)
    }

    /// The number of kernels in a long chain.
    fn chain(&self) -> usize {
        self.size(1000, 6)
    }

    /// The length of the loop in `heavy`.
    fn heavy_rounds(&self) -> u32 {
        self.size(2000, 3) as u32
    }
}
