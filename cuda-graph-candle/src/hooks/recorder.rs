//! Turning the operations of a call into a chunk of kernel launches.
//!
//! [`Recorder::add`] says whether it has recorded its operation. What it declines goes to the real function, after a
//! flush. So CUDA itself handles what is rare, and reports each mistake where plain candle would.

use std::slice;

use cuda_graph::{Device, Kernel, Launch, LaunchConfig, Result, Stream};

use super::Address;
use super::chunk::Chunk;
use super::functions::{Function, Functions};
use super::operation::{Operation, is_pageable};
use super::row_copies::{RowCopies, RowCopy};
use super::transfers::Transfers;
use super::uploads::Uploads;
use crate::fusion::{Advice, Singles};
use crate::program::{KnownKernel, WORD};

pub(super) struct Recorder {
    chunk: Chunk,
    /// The uploads that will run at the head of the chunk.
    early_uploads: Uploads,
    /// A small block that has just been allocated, and that no launch of this chunk can have used.
    untouched: Option<Address>,
    pub(super) functions: Functions,
    pub(super) singles: Singles,
    row_copies: RowCopies,
    /// The arguments of the latest launch that might be replaced, end to end.
    arguments: Vec<u8>,
    /// Set if that launch has been declined for a trial.
    trial: Option<Trial>,
    /// How many launches have had a better kernel since this was last taken.
    pub(super) replaced: u64,
    transfers: Transfers,
}

/// What must run once, with the guard closed, before a kernel of candle's can be replaced.
enum Trial {
    /// The launch, beside a better kernel.
    Single,
    /// This `copy2d`, whose elements have this size.
    RowCopy(Kernel, usize),
}

impl Recorder {
    pub(super) fn new(device: &Device) -> Result<Self> {
        let transfers = Transfers::of(device)?;
        Ok(Self {
            chunk: Chunk::default(),
            early_uploads: Uploads::new(),
            untouched: None,
            functions: Functions::new(device),
            singles: Singles::new(*device),
            row_copies: RowCopies::new(&transfers),
            arguments: Vec::new(),
            trial: None,
            replaced: 0,
            transfers,
        })
    }

    /// Drops what it knows of kernels if a module has been unloaded, and says whether one has.
    pub(super) fn forget_if_stale(&mut self) -> bool {
        let is_stale = self.functions.forget_if_stale();
        if is_stale {
            self.singles.clear();
            self.row_copies.forget_kernels();
        }
        is_stale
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
            chunk, transfers, ..
        } = self;
        // SAFETY: the caller's promise.
        unsafe {
            match operation {
                Operation::Launch {
                    function,
                    config,
                    shared_bytes,
                    arguments,
                } => self.launch(function, config, shared_bytes, arguments),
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

    /// # Safety
    /// `function` is loaded, and `arguments` has a pointer to a value for each of its parameters.
    #[inline]
    unsafe fn launch(
        &mut self,
        function: Function,
        config: LaunchConfig,
        shared_bytes: u32,
        arguments: *const *const u8,
    ) -> bool {
        // SAFETY: the caller's promise.
        let Some(known) = (unsafe { self.functions.check_launch(function, config, shared_bytes) })
        else {
            return false;
        };
        // SAFETY: the caller's promise.
        let (config, values) = (config.shared_memory(shared_bytes), unsafe {
            known.values(arguments)
        });
        let may_be_replaced =
            |one: &KnownKernel| one.is_slow_on_rows() || one.copies_rows_of().is_some();
        let (kernel, Some(listed)) = (&known.kernel, known.listed.filter(may_be_replaced)) else {
            self.chunk.push(&known.kernel, config, values);
            return true;
        };
        let bytes = &mut self.arguments;
        bytes.clear();
        for value in values {
            bytes.extend_from_slice(value);
        }
        if let Some(size) = listed.copies_rows_of() {
            match (
                RowCopy::of(config, bytes, size),
                self.row_copies.verdict(kernel),
            ) {
                (Some(copy), Some(true)) => self.row_copies.add_to(&mut self.chunk, copy),
                (Some(_), None) => self.trial = Some(Trial::RowCopy(kernel.clone(), size)),
                _ => self.chunk.push(kernel, config, [&bytes[..]]),
            }
            return self.trial.is_none();
        }
        match self.singles.advise(kernel, listed, config, bytes) {
            Advice::Keep => self.chunk.push(kernel, config, [&bytes[..]]),
            Advice::Replace(new) => {
                self.chunk.push(
                    &new.kernel,
                    new.config,
                    new.sources.iter().map(|&at| &bytes[at..][..WORD]),
                );
                self.replaced += 1;
            }
            Advice::TryOut => self.trial = Some(Trial::Single),
        }
        self.trial.is_none()
    }

    /// Makes the trial for which a launch has just been declined, if that was the reason.
    ///
    /// # Safety
    /// If `is_sound`, all earlier work has been issued.
    pub(super) unsafe fn try_out(&mut self, stream: &Stream, is_sound: bool) {
        match self.trial.take().filter(|_| is_sound) {
            // SAFETY: the caller's promise, and the program has asked for that launch.
            Some(Trial::Single) => unsafe { self.singles.try_out(&self.arguments, stream) },
            Some(Trial::RowCopy(kernel, size)) => self.row_copies.try_out(&kernel, size, stream),
            None => {}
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
