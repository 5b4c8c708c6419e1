//! Turning the operations of a call into a chunk of kernel launches.
//!
//! [`Recorder::add`] says whether it has recorded its operation. What it declines goes to the real function, after a
//! flush. So CUDA itself handles what is rare, and reports each mistake where plain candle would.

use std::slice;

use cuda_graph::{Device, Kernel, Launch, Result};

use super::Address;
use super::chunk::Chunk;
use super::functions::Functions;
use super::operation::{Operation, is_pageable};
use super::transfers::Transfers;
use super::uploads::Uploads;

pub(super) struct Recorder {
    chunk: Chunk,
    /// The uploads that will run at the head of the chunk.
    early_uploads: Uploads,
    /// A small block that has just been allocated, and that no launch of this chunk can have used.
    untouched: Option<Address>,
    pub(super) functions: Functions,
    transfers: Transfers,
}

impl Recorder {
    pub(super) fn new(device: &Device) -> Result<Self> {
        Ok(Self {
            chunk: Chunk::default(),
            early_uploads: Uploads::new(),
            untouched: None,
            functions: Functions::new(device),
            transfers: Transfers::of(device)?,
        })
    }

    /// Notes the block that has just been allocated, if it is small, or `None` after any other operation.
    pub(super) fn set_untouched(&mut self, block: Option<Address>) {
        self.untouched = block;
    }

    /// # Safety
    /// The operation's pointers are valid, and its function is loaded.
    #[inline]
    pub(super) unsafe fn add(&mut self, operation: Operation) -> bool {
        let Self {
            chunk,
            functions,
            transfers,
            ..
        } = self;
        // SAFETY: the caller's promise.
        unsafe {
            match operation {
                Operation::Launch {
                    function,
                    config,
                    shared_bytes,
                    arguments,
                } => {
                    let known = functions.check_launch(function, config, shared_bytes);
                    let config = config.shared_memory(shared_bytes);
                    known
                        .map(|known| chunk.push(&known.kernel, config, known.values(arguments)))
                        .is_some()
                }
                Operation::Upload {
                    target,
                    source,
                    bytes,
                } => self.upload(target, source, bytes),
                Operation::Copy {
                    target,
                    source,
                    bytes,
                } => transfer(chunk, &transfers.copy, [target, source], bytes),
                Operation::Fill {
                    target,
                    value,
                    bytes,
                } => transfer(chunk, &transfers.fill, [target, value.into()], bytes),
            }
        }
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
    unsafe fn upload(&mut self, target: Address, source: *const u8, bytes: usize) -> bool {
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
            alone.add_to(&mut self.chunk, &self.transfers.upload);
        }
        true
    }

    /// Gives the finished chunk, which the caller must clear.
    pub(super) fn finish(&mut self) -> &mut Chunk {
        self.add_early_uploads();
        &mut self.chunk
    }

    fn add_early_uploads(&mut self) {
        if !self.early_uploads.is_empty() {
            self.early_uploads
                .add_to(&mut self.chunk, &self.transfers.upload);
            self.chunk.move_last_to_front();
            self.early_uploads = Uploads::new();
        }
    }
}

/// Records a copy or a fill.
fn transfer(chunk: &mut Chunk, kernel: &Kernel, [target, with]: [u64; 2], bytes: usize) -> bool {
    if bytes == 0 {
        return false;
    }
    let words = [target, with, bytes as u64].map(u64::to_ne_bytes);
    chunk.push(kernel, Transfers::config(bytes), [words.as_flattened()]);
    true
}
