//! The link between a recording and the scratch buffers that it gave out.

use std::sync::{Arc, Mutex};

use crate::device::Device;
use crate::runtime::{forked, lock, next_id};

/// A recording's identity, and the order in which its scratch buffers were dropped.
pub(crate) struct Ledger {
    pub(crate) id: u64,
    pub(crate) device: Device,
    pub(crate) dropped: Mutex<Vec<u32>>,
}

impl Ledger {
    pub(crate) fn new(device: Device) -> Arc<Self> {
        Arc::new(Self {
            id: next_id(),
            device,
            dropped: Mutex::default(),
        })
    }

    /// Starts another recording, without allocating unless a buffer of the last one still lives.
    pub(crate) fn renew(this: &mut Arc<Self>) {
        match Arc::get_mut(this) {
            Some(ledger) => {
                ledger.id = next_id();
                lock(&ledger.dropped).clear();
            }
            None => *this = Self::new(this.device),
        }
    }
}

pub(crate) struct ScratchHandle {
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) index: u32,
    pub(crate) bytes: usize,
}

impl Drop for ScratchHandle {
    fn drop(&mut self) {
        if !forked() {
            lock(&self.ledger.dropped).push(self.index);
        }
    }
}
