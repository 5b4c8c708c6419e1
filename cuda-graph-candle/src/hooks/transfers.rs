//! The kernels that stand for uploads, copies and fills. Their source is `kernels/transfers.cu`.

use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::Mutex;

use cuda_graph::{Device, Kernel, LaunchConfig, Module, Result};

use crate::lock;

const PTX: &str = include_str!("../../kernels/transfers.ptx");

#[derive(Clone)]
pub(super) struct Transfers {
    pub(super) upload: Kernel,
    /// It takes the target, the source and the number of bytes, as a word each.
    pub(super) copy: Kernel,
    pub(super) copy_rows: Kernel,
    /// It takes the target, the value and the number of bytes, as a word each.
    pub(super) fill: Kernel,
}

impl Transfers {
    /// In a larger transfer each thread takes several turns.
    pub(super) const MOST_THREADS: usize = 1 << 19;

    pub(super) fn of(device: &Device) -> Result<Self> {
        // They are loaded once, and never unloaded, which would wait for the whole device.
        static LOADED: Mutex<BTreeMap<usize, Transfers>> = Mutex::new(BTreeMap::new());
        match lock(&LOADED).entry(device.ordinal()) {
            Entry::Occupied(loaded) => Ok(loaded.get().clone()),
            Entry::Vacant(place) => {
                // SAFETY: the PTX is this crate's own.
                let module = unsafe { Module::load(device, PTX) }?;
                let transfers = Self {
                    upload: module.kernel("cuda_graph_upload")?,
                    copy: module.kernel("cuda_graph_copy")?,
                    copy_rows: module.kernel("cuda_graph_copy_rows")?,
                    fill: module.kernel("cuda_graph_fill")?,
                };
                Ok(place.insert(transfers).clone())
            }
        }
    }

    /// The shape of a copy or a fill. Each thread handles 16 bytes at a time.
    pub(super) fn config(bytes: usize) -> LaunchConfig {
        LaunchConfig::for_elements(bytes.div_ceil(16).min(Self::MOST_THREADS))
    }
}
