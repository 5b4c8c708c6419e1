//! How many addresses allocation nodes take. This only counts them: the nodes' own addresses never repeat.

use std::collections::BTreeMap;

use super::Sim;
use super::error::{Code, Result, ensure};
use super::handle::Handle;

/// The ranges that one graph has reserved, which it keeps for as long as it lives.
#[derive(Clone, Default)]
pub struct GraphAddresses {
    ranges: Vec<Reserved>,
}

#[derive(Clone)]
struct Reserved {
    len: usize,
    /// How much of it is allocated.
    used: usize,
    /// The length of each allocation in it, by its address.
    allocations: BTreeMap<usize, usize>,
}

impl Sim {
    /// Finds room for a new allocation node. All graphs together may reserve twice the device's memory.
    pub fn take_addresses(&mut self, graph: Handle, address: usize, len: usize) -> Result {
        let ranges = &mut self.graphs.get_mut(graph)?.addresses.ranges;
        let fitting = ranges.iter_mut().filter(|one| len <= one.len - one.used);
        if let Some(range) = fitting.min_by_key(|one| one.len - one.used) {
            range.used += len;
            range.allocations.insert(address, len);
            return Ok(());
        }
        let all = self.graphs.values().flat_map(|one| &one.addresses.ranges);
        let reserved: usize = all.map(|one| one.len).sum();
        ensure(
            reserved + len <= 2 * self.config.memory,
            Code::cudaErrorMemoryAllocation,
        )?;
        self.graphs.get_mut(graph)?.addresses.ranges.push(Reserved {
            len,
            used: len,
            allocations: BTreeMap::from([(address, len)]),
        });
        Ok(())
    }

    /// Leaves the room of a freed allocation to the graph's later ones, if it is the graph's own.
    pub fn leave_addresses(&mut self, graph: Handle, address: usize) -> Result {
        for range in &mut self.graphs.get_mut(graph)?.addresses.ranges {
            range.used -= range.allocations.remove(&address).unwrap_or(0);
        }
        Ok(())
    }
}
