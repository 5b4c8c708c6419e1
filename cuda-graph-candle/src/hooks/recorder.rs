//! Turning the operations of a call into a chunk of kernel launches.
//!
//! Each method says whether it has recorded its operation. What it declines goes to the real function, after a
//! flush. So CUDA itself handles what is rare, and reports each mistake where plain candle would.

use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::Mutex;
use std::{ptr, slice};

use candle_core::cuda::cudarc::driver::sys as driver;
use cuda_graph::{Device, DeviceLimits, Kernel, Launch, LaunchConfig, Module, Result};
use rustc_hash::FxHashMap;

use super::Address;
use super::chunk::Chunk;
use super::functions::{Function, KnownFunction, Unloads};
use super::uploads::Uploads;
use crate::lock;

const TRANSFERS: &str = include_str!("../../kernels/transfers.ptx");

pub(super) struct Recorder {
    chunk: Chunk,
    /// The uploads that will run at the head of the chunk.
    early_uploads: Uploads,
    /// A small block that has just been allocated, and that no launch of this chunk can have used.
    untouched: Option<Address>,
    /// A function that CUDA does not describe has `None`.
    functions: FxHashMap<Function, Option<KnownFunction>>,
    unloads: Unloads,
    device: Device,
    limits: DeviceLimits,
    upload: Kernel,
    copy: Kernel,
    fill: Kernel,
}

impl Recorder {
    pub(super) fn new(device: &Device) -> Result<Self> {
        // They are loaded once, and never unloaded, which would wait for the whole device.
        static MODULES: Mutex<BTreeMap<usize, Module>> = Mutex::new(BTreeMap::new());
        let mut modules = lock(&MODULES);
        let module = match modules.entry(device.ordinal()) {
            Entry::Occupied(loaded) => loaded.into_mut(),
            // SAFETY: the PTX is this crate's own.
            Entry::Vacant(place) => place.insert(unsafe { Module::load(device, TRANSFERS) }?),
        };
        Ok(Self {
            chunk: Chunk::default(),
            early_uploads: Uploads::new(),
            untouched: None,
            functions: FxHashMap::default(),
            unloads: Unloads::default(),
            device: *device,
            limits: device.limits(),
            upload: module.kernel("cuda_graph_upload")?,
            copy: module.kernel("cuda_graph_copy")?,
            fill: module.kernel("cuda_graph_fill")?,
        })
    }

    /// Drops what it knows of functions if a module has been unloaded, and says whether one has.
    pub(super) fn forget_if_stale(&mut self) -> bool {
        let is_stale = self.unloads.are_new();
        if is_stale {
            self.functions.clear();
        }
        is_stale
    }

    /// Notes the block that has just been allocated, if it is small, or `None` after any other operation.
    pub(super) fn set_untouched(&mut self, block: Option<Address>) {
        self.untouched = block;
    }

    /// # Safety
    /// `function` is loaded, and `arguments` has a pointer to a value for each of its parameters.
    pub(super) unsafe fn launch(
        &mut self,
        function: Function,
        config: LaunchConfig,
        shared_bytes: u32,
        arguments: *const *const u8,
    ) -> bool {
        // SAFETY: the caller's promise.
        let describe = || unsafe { KnownFunction::of(&self.device, function) };
        let Some(known) = self.functions.entry(function).or_insert_with(describe) else {
            return false;
        };
        let fits = |sizes: [u32; 3], most: [u32; 3]| {
            (0..3).all(|axis| (1..=most[axis]).contains(&sizes[axis]))
        };
        let block = config.block_dim().get();
        if !(fits(config.grid_dim().get(), self.limits.grid_dim)
            && fits(block, self.limits.block_dim)
            && block.iter().product::<u32>() <= known.most_threads
            && known.allows_shared(shared_bytes))
        {
            return false;
        }
        let sizes = known.kernel.parameter_sizes().iter().enumerate();
        // SAFETY: the caller's promise.
        let values =
            sizes.map(|(at, &size)| unsafe { slice::from_raw_parts(*arguments.add(at), size) });
        (self.chunk).push(&known.kernel, config.shared_memory(shared_bytes), values);
        true
    }

    /// Adds launches that were read from a capture.
    pub(super) fn extend(&mut self, launches: &[Launch]) {
        self.untouched = None;
        for launch in launches {
            (self.chunk).push(&launch.kernel, launch.config, [&launch.arguments[..]]);
        }
    }

    /// candle uploads the strides of most operations. Those all ride in a launch or two at the chunk's head.
    ///
    /// # Safety
    /// `source` is valid for reads of `bytes`.
    pub(super) unsafe fn upload(
        &mut self,
        target: Address,
        source: *const u8,
        bytes: usize,
    ) -> bool {
        if !(1..=Uploads::LARGEST).contains(&bytes) || !is_pageable(source) {
            return false;
        }
        // SAFETY: the caller's promise.
        let data = unsafe { slice::from_raw_parts(source, bytes) };
        if self.untouched == Some(target) {
            if !self.early_uploads.has_room(bytes) {
                self.add_early_uploads();
            }
            self.early_uploads.push(target, data);
        } else {
            let mut alone = Uploads::new();
            alone.push(target, data);
            alone.add_to(&mut self.chunk, &self.upload);
        }
        true
    }

    pub(super) fn copy(&mut self, target: Address, source: Address, bytes: usize) -> bool {
        transfer(&mut self.chunk, &self.copy, [target, source], bytes)
    }

    pub(super) fn fill(&mut self, target: Address, value: u8, bytes: usize) -> bool {
        transfer(&mut self.chunk, &self.fill, [target, value.into()], bytes)
    }

    /// Gives the finished chunk, which the caller must clear.
    pub(super) fn finish(&mut self) -> &mut Chunk {
        self.add_early_uploads();
        &mut self.chunk
    }

    fn add_early_uploads(&mut self) {
        if !self.early_uploads.is_empty() {
            self.early_uploads.add_to(&mut self.chunk, &self.upload);
            self.chunk.move_last_to_front();
            self.early_uploads = Uploads::new();
        }
    }
}

/// Records a copy or a fill. Each thread handles 16 bytes at a time.
fn transfer(chunk: &mut Chunk, kernel: &Kernel, [target, with]: [u64; 2], bytes: usize) -> bool {
    const MOST_THREADS: usize = 1 << 19;
    if bytes == 0 {
        return false;
    }
    let config = LaunchConfig::for_elements(bytes.div_ceil(16).min(MOST_THREADS));
    let words = [target, with, bytes as u64].map(u64::to_ne_bytes);
    chunk.push(kernel, config, [words.as_flattened()]);
    true
}

/// CUDA reads pageable memory at once, as a recorded upload does. It reads pinned memory in the stream's order, after
/// work that may still write it.
fn is_pageable(pointer: *const u8) -> bool {
    let mut attribute = driver::CUpointer_attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID;
    let mut id = 0u64;
    let mut output = ptr::from_mut(&mut id).cast();
    // SAFETY: there is one attribute, and a place of its type for it.
    let status =
        unsafe { driver::cuPointerGetAttributes(1, &mut attribute, &mut output, pointer as _) };
    status.result().is_ok() && id == 0
}
