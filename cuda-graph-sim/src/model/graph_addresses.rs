//! How many addresses allocation nodes take. This only counts them: the nodes' own addresses never repeat.

use std::collections::BTreeMap;

use super::Sim;
use super::error::{Code, Result, ensure};
use super::handle::Handle;

/// One graph's addresses. It uses them again within itself, and keeps them for as long as it lives.
#[derive(Clone, Default)]
pub struct GraphAddresses {
    /// The length of each allocation that it has not freed, by its address.
    live: BTreeMap<usize, usize>,
    live_bytes: usize,
    most_bytes: usize,
}

impl Sim {
    /// Finds room for a new allocation node. All graphs together may reserve twice the device's memory.
    pub fn take_addresses(&mut self, graph: Handle, address: usize, len: usize) -> Result {
        let reserved: usize = self
            .graphs
            .values()
            .map(|one| one.addresses.most_bytes)
            .sum();
        let own = &mut self.graphs.get_mut(graph)?.addresses;
        let more = (own.live_bytes + len).saturating_sub(own.most_bytes);
        ensure(
            reserved + more <= 2 * self.config.memory,
            Code::cudaErrorMemoryAllocation,
        )?;
        own.live.insert(address, len);
        own.live_bytes += len;
        own.most_bytes += more;
        Ok(())
    }

    /// Leaves the room of a freed allocation to the graph's later ones, if it is the graph's own.
    pub fn leave_addresses(&mut self, graph: Handle, address: usize) -> Result {
        let own = &mut self.graphs.get_mut(graph)?.addresses;
        own.live_bytes -= own.live.remove(&address).unwrap_or(0);
        Ok(())
    }
}
