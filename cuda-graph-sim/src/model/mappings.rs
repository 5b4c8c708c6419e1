//! Virtual memory: physical allocations, and where in a reserved range they are mapped.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Sim;
use super::error::{INVALID, Result, ensure};
use super::handle::Handle;
use super::history::{Actor, Label, Mode};
use super::memory::Source;

pub const PAGE: usize = 2 << 20;

/// What `cuMemCreate` makes. Its memory is freed once it is both released and unmapped.
pub struct Physical {
    pub device: usize,
    pub len: usize,
    pub released: bool,
    pub mapped: bool,
}

struct Mapping {
    id: u64,
    physical: Handle,
    len: usize,
    accessible: bool,
}

/// By offset in their range.
#[derive(Default)]
pub struct Mappings(BTreeMap<usize, Mapping>);

impl Mappings {
    pub fn end(&self) -> usize {
        let last = self.0.last_key_value();
        last.map_or(0, |(offset, mapping)| offset + mapping.len)
    }

    pub fn id_at(&self, offset: usize) -> Option<u64> {
        let (start, mapping) = self.0.range(..=offset).next_back()?;
        (offset - start < mapping.len).then_some(mapping.id)
    }

    /// Whether the device can reach all of `bytes`.
    pub fn cover(&self, bytes: Range<usize>) -> bool {
        let mut missing = bytes.end;
        for (&offset, mapping) in self.0.range(..bytes.end).rev() {
            if missing <= bytes.start || offset + mapping.len < missing || !mapping.accessible {
                break;
            }
            missing = offset;
        }
        missing <= bytes.start
    }

    fn exactly(&mut self, offset: usize, len: usize) -> Result<&mut Mapping> {
        let found = self.0.get_mut(&offset);
        Ok(found.filter(|mapping| mapping.len == len).ok_or(INVALID)?)
    }
}

impl Sim {
    /// The start of the reserved range that holds these bytes, and their offset in it.
    fn reserved(&self, address: usize, len: usize) -> Result<(usize, usize)> {
        let (start, block) = self.memory.live_block(address).ok_or(INVALID)?;
        let offset = address - start;
        let fits = offset.is_multiple_of(PAGE) && offset + len <= block.len;
        ensure(block.source == Source::Reserved && fits, INVALID).map(|()| (start, offset))
    }

    pub fn map_physical(&mut self, address: usize, len: usize, physical: Handle) -> Result {
        let (start, offset) = self.reserved(address, len)?;
        let id = self.memory.new_id();
        let (memory, block) = (self.physical.get_mut(physical)?, self.memory.block(start));
        let below = block.mappings.0.range(..offset + len).next_back();
        let is_vacant = below.is_none_or(|(at, other)| at + other.len <= offset);
        ensure(is_vacant && memory.len == len && !memory.mapped, INVALID)?;
        (memory.mapped, block.device) = (true, memory.device);
        let mapping = Mapping {
            id,
            physical,
            len,
            accessible: false,
        };
        block.mappings.0.insert(offset, mapping);
        Ok(())
    }

    pub fn allow_access(&mut self, address: usize, len: usize) -> Result {
        let (start, offset) = self.reserved(address, len)?;
        self.memory
            .block(start)
            .mappings
            .exactly(offset, len)?
            .accessible = true;
        Ok(())
    }

    /// Unmapping waits for nothing, and counts as a write by the host. The contents are lost.
    pub fn unmap_physical(&mut self, address: usize, len: usize) -> Result {
        let (start, offset) = self.reserved(address, len)?;
        let junk = self.memory.junk.junk();
        let block = self.memory.block(start);
        let physical = block.mappings.exactly(offset, len)?.physical;
        block.mappings.0.remove(&offset);
        match &mut block.bytes {
            Some(bytes) if block.mappings.end() > 0 => bytes.fill(offset..offset + len, junk),
            bytes => *bytes = None,
        }
        self.schedule.chains.host_step(None);
        let label = Label {
            name: "cuMemUnmap",
            stream: None,
        };
        let by = Actor {
            label,
            moment: &self.schedule.chains.host,
        };
        self.violations
            .extend(block.history.access(offset..offset + len, Mode::Write, by));
        self.physical[physical].mapped = false;
        self.free_if_unused(physical)
    }

    pub fn free_if_unused(&mut self, physical: Handle) -> Result {
        let Physical {
            device,
            len,
            released,
            mapped,
        } = self.physical[physical];
        if released && !mapped {
            self.devices[device].malloced -= len;
            self.physical.remove(physical)?;
        }
        Ok(())
    }
}
