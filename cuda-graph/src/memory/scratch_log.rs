//! The link between a recording and the scratch buffers that it gave out.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use crate::device::Device;
use crate::runtime::{forked, lock, next_id};

/// A recording's identity, and the order in which its scratch buffers were dropped.
pub(crate) struct ScratchLog {
    pub(crate) id: u64,
    pub(crate) device: Device,
    pub(crate) dropped: Mutex<Vec<u32>>,
    /// All names end to end, with whose each is and where it ends, so that the memory can be reused.
    names: Mutex<(String, Vec<(u32, usize)>)>,
}

impl ScratchLog {
    pub(crate) fn new(device: Device) -> Arc<Self> {
        Arc::new(Self {
            id: next_id(),
            device,
            dropped: Mutex::default(),
            names: Mutex::default(),
        })
    }

    pub(crate) fn names(&self) -> HashMap<u32, Box<str>> {
        let ((text, ends), mut start) = (&*lock(&self.names), 0);
        ends.iter()
            .map(|&(index, end)| (index, text[std::mem::replace(&mut start, end)..end].into()))
            .collect()
    }

    /// Starts another recording, without allocating unless a buffer of the last one still lives.
    pub(crate) fn renew(this: &mut Arc<Self>) {
        match Arc::get_mut(this) {
            Some(log) => {
                log.id = next_id();
                lock(&log.dropped).clear();
                let (text, ends) = &mut *lock(&log.names);
                text.clear();
                ends.clear();
            }
            None => *this = Self::new(this.device),
        }
    }
}

pub(crate) struct ScratchHandle {
    pub(crate) log: Arc<ScratchLog>,
    pub(crate) index: u32,
    pub(crate) bytes: usize,
}

impl ScratchHandle {
    pub(super) fn set_name(&self, name: &str) {
        if !forked() {
            let (text, ends) = &mut *lock(&self.log.names);
            text.push_str(name);
            ends.push((self.index, text.len()));
        }
    }
}

impl Drop for ScratchHandle {
    fn drop(&mut self) {
        if !forked() {
            lock(&self.log.dropped).push(self.index);
        }
    }
}
