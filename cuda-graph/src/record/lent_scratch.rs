//! The scratch whose addresses foreign work has been given, and which later foreign work can therefore reach
//! without declaring it. A library that is told of its workspace once, and uses it in every call, does that.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::memory::{MemoryRef, Region};
use crate::op::{Arg, regions};
use crate::plan::ScratchRequest;
use crate::track::Span;

/// The temporaries of one recording that have been lent, and not dropped. No two of those share an address.
#[derive(Default)]
pub(super) struct LentScratch {
    by_address: BTreeMap<usize, Region<'static>>,
    address_by_index: FxHashMap<u32, usize>,
    /// How many of the recording's drops have been taken out.
    drops_seen: usize,
}

impl LentScratch {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.by_address.is_empty()
    }

    /// Takes out what has been dropped. `dropped` lists all of the recording's drops so far.
    pub(super) fn forget(&mut self, dropped: &[u32]) {
        for index in &dropped[self.drops_seen..] {
            if let Some(address) = self.address_by_index.remove(index) {
                self.by_address.remove(&address);
            }
        }
        self.drops_seen = dropped.len();
    }

    /// Adds the scratch among `args`, which foreign work is given at `spans`.
    pub(super) fn add(
        &mut self,
        args: &[Arg<'_>],
        spans: &[(usize, usize)],
        requests: &[ScratchRequest],
    ) {
        for ((region, _), &(address, bytes)) in regions(args).zip(spans) {
            if let MemoryRef::Scratch { log, index } = region.memory
                && bytes > 0
            {
                let whole = Region {
                    memory: MemoryRef::Scratch { log, index },
                    span: Span::new(0, requests[index as usize].bytes),
                };
                let start = address - region.span.start;
                self.by_address.insert(start, whole);
                self.address_by_index.insert(index, start);
            }
        }
    }

    /// The whole temporary in which `address` lies, and where that starts.
    pub(super) fn at(&self, address: usize) -> Option<(usize, Region<'static>)> {
        let (&start, whole) = self.by_address.range(..=address).next_back()?;
        (address < start + whole.span.len()).then(|| (start, whole.clone()))
    }

    pub(super) fn address_of(&self, index: u32) -> Option<usize> {
        self.address_by_index.get(&index).copied()
    }
}
