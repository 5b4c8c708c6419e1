//! Memory that is older than a call, and noticing when it is freed.
//!
//! The core can check a graph's allocations at each launch, but that takes 0.1 µs for each weight, and is blind to
//! the blocks of a heap. The hooks see candle's frees as they happen.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use candle_core::cuda::cudarc::driver::sys::{self as driver, CUpointer_attribute as Attribute};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::functions::Unloads;
use super::{Address, heap};
use crate::lock;

/// A flag for each allocation that a trace has used, by its start. Its free sets the flag, and removes it.
static WATCHED: Mutex<FxHashMap<Address, Arc<AtomicBool>>> =
    Mutex::new(FxHashMap::with_hasher(FxBuildHasher));

/// Spares a program that watches nothing the lock.
static IS_USED: AtomicBool = AtomicBool::new(false);

/// How many flags have been set.
static FREES: AtomicU64 = AtomicU64::new(0);

/// What a trace needs to stay as it is: its outside memory, and its kernels' modules.
pub(crate) struct Needs {
    flags: FxHashMap<Address, Arc<AtomicBool>>,
    /// The driver's numbers for memory of other libraries, whose frees may pass no hook. Each comes with the address
    /// that was asked about, and is found by its allocation's start.
    ids: FxHashMap<Address, (Address, u64)>,
    frees_seen: u64,
    unloads: Unloads,
    are_gone: bool,
}

impl Needs {
    pub(super) fn new() -> Self {
        Self {
            flags: FxHashMap::default(),
            ids: FxHashMap::default(),
            frees_seen: FREES.load(Ordering::Acquire),
            unloads: Unloads::now(),
            are_gone: false,
        }
    }

    /// Finds the allocation that `address` lies in, and watches it from now on. A tensor's free always passes a hook.
    pub(super) fn add(&mut self, address: Address, is_tensor: bool) -> Option<Range<Address>> {
        let range = match heap::block_around(address) {
            Some(block) => block?,
            None => {
                let range = allocation_around(address)?;
                if !is_tensor {
                    self.ids
                        .insert(range.start, (address, allocation_id(address)));
                }
                range
            }
        };
        self.flags.entry(range.start).or_insert_with(|| {
            IS_USED.store(true, Ordering::Relaxed);
            lock(&WATCHED).entry(range.start).or_default().clone()
        });
        Some(range)
    }

    /// Whether any of it has been freed or unloaded.
    pub(crate) fn are_gone(&mut self) -> bool {
        let frees = FREES.load(Ordering::Acquire);
        let has_frees = std::mem::replace(&mut self.frees_seen, frees) != frees;
        self.are_gone |= self.unloads.are_new()
            || (has_frees && self.flags.values().any(|flag| flag.load(Ordering::Relaxed)))
            || (self.ids.values()).any(|&(address, id)| allocation_id(address) != id);
        self.are_gone
    }
}

/// Tells those who watch the allocation at `address` that it is being freed.
#[inline]
pub(super) fn note_free(address: Address) {
    if IS_USED.load(Ordering::Relaxed)
        && let Some(flag) = lock(&WATCHED).remove(&address)
    {
        flag.store(true, Ordering::Relaxed);
        FREES.fetch_add(1, Ordering::Release);
    }
}

/// The driver's number for the allocation that `address` lies in, which no other ever gets. It is 0 if there is none.
pub(super) fn allocation_id(address: Address) -> u64 {
    let [id] = ask(address, [Attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID]);
    id
}

fn allocation_around(address: Address) -> Option<Range<Address>> {
    let attributes = [
        Attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID,
        Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    ];
    let [id, start, bytes] = ask(address, attributes);
    (id != 0).then_some(start..start + bytes)
}

/// Each attribute has 64 bits. They stay 0 for a number that is no address of CUDA's.
fn ask<const N: usize>(address: Address, mut attributes: [Attribute; N]) -> [u64; N] {
    let mut values = [0; N];
    let mut outputs = (values.each_mut()).map(|value| ptr::from_mut(value).cast::<c_void>());
    // SAFETY: there is a place of the right size for each attribute, and the address may be any number.
    let _ = unsafe {
        driver::cuPointerGetAttributes(
            N as _,
            attributes.as_mut_ptr(),
            outputs.as_mut_ptr(),
            address,
        )
    };
    values
}
