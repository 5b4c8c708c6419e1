//! How long a new block is likely to live.

use rustc_hash::FxHashMap;

use super::Life;
use crate::hooks::Address;

/// Guesses whether an allocation will outlive its call, from the one in the same place of the last call.
#[derive(Default)]
pub(in crate::hooks) struct Lives {
    /// The places of the last call's allocations that outlived it, from the last to the first.
    survivors: Vec<usize>,
    /// The places of this call's allocations that are live.
    live: FxHashMap<Address, usize>,
    allocations: usize,
}

impl Lives {
    pub(in crate::hooks) fn begin_call(&mut self) {
        self.survivors = self.live.drain().map(|(_, place)| place).collect();
        self.survivors.sort_unstable_by(|a, b| b.cmp(a));
        self.allocations = 0;
    }

    pub(in crate::hooks) fn expected(&self) -> Life {
        if self.survivors.last() == Some(&self.allocations) {
            Life::Longer
        } else {
            Life::Call
        }
    }

    pub(in crate::hooks) fn allocated(&mut self, address: Address) {
        self.survivors.pop_if(|place| *place == self.allocations);
        self.live.insert(address, self.allocations);
        self.allocations += 1;
    }

    /// Says whether this call has allocated it.
    pub(in crate::hooks) fn freed(&mut self, address: Address) -> bool {
        self.live.remove(&address).is_some()
    }
}
