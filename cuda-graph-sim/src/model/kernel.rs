//! Loaded kernels, and the rules for launching them.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cuda_graph_sys::CUDART_VERSION;

use super::error::{Code, INVALID, Result, ensure};
use super::handle::Handle;
use super::ptx::Entry;
use super::variable::Variables;
use super::{Sim, limits};
use crate::{Violation, ViolationKind};

/// A loaded module.
#[derive(Default)]
pub struct Library {
    pub kernels: Vec<Handle>,
    pub variables: Arc<Variables>,
}

/// What a launch keeps of its kernel. It does not keep the module loaded.
pub struct Function {
    pub entry: Entry,
    pub variables: Arc<Variables>,
    pub unloaded: AtomicBool,
}

impl Function {
    pub fn check_loaded(&self) -> std::result::Result<(), Violation> {
        if self.unloaded.load(Ordering::Relaxed) {
            let message = format!("the module of `{}` is unloaded", self.entry.name);
            return Err(Violation::new(ViolationKind::UseAfterFree, message));
        }
        Ok(())
    }

    /// How many blocks one multiprocessor holds at once. Registers are taken to be plenty.
    pub fn occupancy(&self, threads: u32, dynamic_shared: usize) -> u32 {
        if threads > self.entry.max_threads {
            return 0;
        }
        let shared = dynamic_shared
            .saturating_add(self.entry.static_shared)
            .saturating_add(limits::SHARED_RESERVED);
        (limits::THREADS_PER_MULTIPROCESSOR / threads.next_multiple_of(limits::WARP))
            .min((limits::SHARED_PER_MULTIPROCESSOR / shared) as u32)
            .min(limits::BLOCKS_PER_MULTIPROCESSOR)
    }
}

/// What `cudaFuncSetAttribute` has allowed on one device.
#[derive(Clone, Copy)]
pub struct Allowance {
    pub dynamic_shared: usize,
    pub cluster: u64,
}

pub struct Kernel {
    pub function: Arc<Function>,
    /// By device.
    pub allowances: Vec<Allowance>,
}

impl Kernel {
    pub fn new(entry: Entry, variables: Arc<Variables>, devices: usize) -> Self {
        let dynamic_shared = limits::SHARED.saturating_sub(entry.static_shared);
        let allowances = vec![
            Allowance {
                dynamic_shared,
                cluster: limits::CLUSTER
            };
            devices
        ];
        Self {
            function: Arc::new(Function {
                entry,
                variables,
                unloaded: AtomicBool::new(false),
            }),
            allowances,
        }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Attributes {
    pub cooperative: bool,
    pub cluster: Option<[u32; 3]>,
    pub priority: i32,
    /// The model only keeps this, and is not changed by it.
    pub sync_domain: u32,
}

#[derive(Clone, Copy)]
pub struct Geometry {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared: usize,
}

#[derive(Clone)]
pub struct KernelLaunch {
    pub kernel: Handle,
    pub function: Arc<Function>,
    pub device: usize,
    pub geometry: Geometry,
    pub attributes: Attributes,
    pub arguments: Arc<[Box<[u8]>]>,
    /// The latest allocation that the arguments can have been made for.
    pub last_id: u64,
}

impl KernelLaunch {
    pub fn points_into(&self, addresses: &Range<usize>) -> bool {
        let mut words = self.arguments.iter().flat_map(|bytes| bytes.as_chunks().0);
        words.any(|&word| addresses.contains(&usize::from_ne_bytes(word)))
    }

    pub fn cluster(&self) -> Option<[u32; 3]> {
        self.attributes.cluster.or(self.function.entry.cluster)
    }
}

fn volume(extent: [u32; 3]) -> u64 {
    extent
        .into_iter()
        .map(u64::from)
        .fold(1, u64::saturating_mul)
}

impl Sim {
    pub fn check_launch(&self, launch: &KernelLaunch) -> Result {
        let Geometry {
            grid,
            block,
            shared,
        } = launch.geometry;
        let allowance = self.kernels.get(launch.kernel)?.allowances[launch.device];
        let within = |extent: [u32; 3], limit: [u32; 3]| {
            (0..3).all(|axis| (1..=limit[axis]).contains(&extent[axis]))
        };
        let bad_shape = if CUDART_VERSION / 1000 > 12 {
            INVALID
        } else {
            Code::cudaErrorInvalidConfiguration
        };
        ensure(
            within(grid, limits::GRID) && within(block, limits::BLOCK),
            bad_shape,
        )?;
        ensure(
            volume(block) <= launch.function.entry.max_threads.into(),
            bad_shape,
        )?;
        ensure(shared <= allowance.dynamic_shared, INVALID)?;
        if let Some(cluster) = launch.cluster() {
            let divides = (0..3).all(|axis| grid[axis].is_multiple_of(cluster[axis]));
            ensure(
                divides && volume(cluster) <= allowance.cluster,
                Code::cudaErrorInvalidClusterSize,
            )?;
        }
        let resident =
            launch.function.occupancy(volume(block) as u32, shared) * limits::MULTIPROCESSORS;
        let fits = !launch.attributes.cooperative || volume(grid) <= resident.into();
        ensure(fits, Code::cudaErrorCooperativeLaunchTooLarge)
    }
}
