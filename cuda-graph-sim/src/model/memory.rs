//! The address space. The host cannot dereference a device address.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::ptr::NonNull;

use super::bytes::Bytes;
use super::error::{Code, INVALID, Result, ensure};
use super::handle::Handle;
use super::history::{Actor, History, Mode};
use super::mappings::Mappings;
use super::random::Random;
use crate::Violation;
use crate::ViolationKind::{DoubleFree, OutOfBounds, UseAfterFree};

const DEVICE_ADDRESSES: Range<usize> = 0x0d00 << 48..0x0e00 << 48;
/// The gap after each device allocation, in which an access counts as an overrun.
const GUARD: usize = 1 << 20;
/// How much freed pinned memory is kept, poisoned, so that its addresses stay recognisable.
const QUARANTINE: usize = 256 << 20;
const LARGEST_PINNED: usize = 16 << 30;
/// How many of the latest frees are remembered, so that their addresses can be given out again.
const MOST_VACANCIES: usize = 64;
const PAGE: usize = 4096;
const POISON: [u8; 8] = [0xdd; 8];

/// The kind of memory at an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    Device(usize),
    Pinned,
    Managed,
    Pageable,
}

/// Where an allocation came from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Malloc,
    Pinned,
    Pool(Handle),
    /// An allocation node, which gives the same address anew at each launch.
    Graph,
    Managed,
    /// The program's own memory, pinned where it lies.
    Registered,
    /// A range of addresses, which has memory only where some is mapped.
    Reserved,
}

impl Source {
    /// Whether the host can dereference its addresses.
    pub fn is_on_host(self) -> bool {
        matches!(self, Self::Pinned | Self::Managed | Self::Registered)
    }
}

pub struct Block {
    /// The allocation that has these addresses in the order of the calls. Ids rise, and start at 1.
    pub id: u64,
    /// The allocation that has these addresses in the order of execution.
    running_id: u64,
    /// The allocations that were given these addresses while a free of them had yet to run.
    successors: VecDeque<u64>,
    pub len: usize,
    pub device: usize,
    pub source: Source,
    /// Allocated and not freed, in the order of the calls.
    pub owned: bool,
    /// Allocated and not freed, in the order of execution.
    pub mapped: bool,
    /// Whether another process has it, for which the simulator lets this one stand.
    pub imported: bool,
    /// In a reserved range, where memory is mapped.
    pub mappings: Mappings,
    /// For device memory, made on first use.
    pub(super) bytes: Option<Bytes>,
    pub(super) history: History,
}

impl Block {
    /// The bytes that have memory behind them, or that lie below some which do.
    pub fn backed(&self) -> usize {
        match self.source {
            Source::Reserved => self.mappings.end(),
            _ => self.len,
        }
    }

    fn is_backed(&self, offset: usize, len: usize) -> bool {
        self.source != Source::Reserved || self.mappings.cover(offset..offset + len)
    }
}

/// An address whose free has been called, and which a like allocation may get.
struct Vacancy {
    address: usize,
    len: usize,
    device: usize,
    source: Source,
    /// The stream of a stream-ordered free, which can have the address before the free has run.
    stream: Option<Handle>,
}

pub struct Memory {
    blocks: BTreeMap<usize, Block>,
    vacancies: VecDeque<Vacancy>,
    next_address: usize,
    last_id: u64,
    quarantine: VecDeque<usize>,
    quarantined: usize,
    /// Each pool that another device may use, with that device.
    pub opened: Vec<(Handle, usize)>,
    /// Apart from the scheduler's, so that allocating does not change a schedule.
    pub junk: Random,
    /// Whether a kernel's node may use an allocation that is newer than it.
    pub allows_reused_addresses: bool,
}

impl Memory {
    pub fn new(seed: u64) -> Self {
        let (blocks, quarantine) = Default::default();
        Self {
            blocks,
            vacancies: VecDeque::new(),
            next_address: DEVICE_ADDRESSES.start,
            last_id: 0,
            quarantine,
            quarantined: 0,
            allows_reused_addresses: false,
            opened: Vec::new(),
            junk: Random(seed),
        }
    }

    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// The id of the latest allocation. Work notes it, to tell later allocations at the same addresses.
    pub fn last_id(&self) -> u64 {
        self.last_id
    }

    /// Lets a later allocation have the address of a block whose free has just been called.
    pub fn vacate(&mut self, address: usize, stream: Option<Handle>) {
        let &mut Block {
            len,
            device,
            source,
            ..
        } = self.block(address);
        if matches!(source, Source::Malloc | Source::Pinned | Source::Pool(_)) {
            self.vacancies.truncate(MOST_VACANCIES - 1);
            self.vacancies.push_front(Vacancy {
                address,
                len,
                device,
                source,
                stream,
            });
        }
    }

    /// Allocates at the address of the latest free of the same size and kind, as the driver tends to.
    pub fn reuse_or_allocate(
        &mut self,
        len: usize,
        device: usize,
        source: Source,
        stream: Option<Handle>,
    ) -> Result<usize> {
        let suits = |vacancy: &Vacancy| {
            let is_ordered = stream.is_some() && vacancy.stream == stream;
            let has_run = source == Source::Pinned || !self.blocks.contains_key(&vacancy.address);
            (vacancy.len, vacancy.device, vacancy.source) == (len, device, source)
                && (is_ordered || has_run)
        };
        let found = self.vacancies.iter().position(suits);
        let Some(Vacancy { address, .. }) = found.and_then(|at| self.vacancies.remove(at)) else {
            return self.allocate(len, device, source);
        };
        if source == Source::Pinned {
            let Some(at) = self.quarantine.iter().rposition(|&kept| kept == address) else {
                return self.allocate(len, device, source);
            };
            self.quarantine.remove(at);
            self.quarantined -= len.max(PAGE);
            let (mut bytes, junk) = (self.block(address).bytes.take(), self.junk.junk());
            if let Some(bytes) = &mut bytes {
                bytes.fill(0..len, junk);
            }
            self.insert(address, len, device, source, bytes);
        } else if self.blocks.contains_key(&address) {
            let id = self.new_id();
            let block = self.block(address);
            (block.id, block.owned) = (id, true);
            block.successors.push_back(id);
        } else {
            self.insert(address, len, device, source, None);
        }
        Ok(address)
    }

    /// The addresses of the allocation that now holds `address`, if it is later than the one with this id.
    pub fn allocated_after(&self, address: usize, id: u64) -> Option<Range<usize>> {
        let (start, block) = self.containing(address)?;
        (block.running_id > id).then(|| start..start + block.len)
    }

    pub fn allocate(&mut self, len: usize, device: usize, source: Source) -> Result<usize> {
        let (address, bytes) = if source.is_on_host() {
            let bytes = (len <= LARGEST_PINNED)
                .then(|| Bytes::new(len, self.junk.junk()))
                .flatten();
            let bytes = bytes.ok_or(Code::cudaErrorMemoryAllocation)?;
            (bytes.start().expose_provenance(), Some(bytes))
        } else {
            let address = self.next_address;
            self.next_address += len.next_multiple_of(512) + GUARD;
            (address, None)
        };
        self.insert(address, len, device, source, bytes);
        Ok(address)
    }

    /// Device memory for a module's variable, which holds `start` and then zeros.
    pub fn allocate_variable(&mut self, len: usize, start: &[u8], device: usize) -> Result<usize> {
        let mut bytes = Bytes::new(len, [0; 8]).ok_or(Code::cudaErrorMemoryAllocation)?;
        bytes.fill(0..len, [0; 8]);
        // SAFETY: the new bytes are `len` long, and lie apart from `start`.
        unsafe {
            bytes
                .start()
                .copy_from_nonoverlapping(start.as_ptr(), start.len().min(len))
        };
        let address = self.allocate(len, device, Source::Malloc)?;
        self.block(address).bytes = Some(bytes);
        Ok(address)
    }

    pub fn remove_variable(&mut self, address: usize) {
        self.blocks.remove(&address);
    }

    /// # Safety
    ///
    /// The memory is valid until it is unregistered.
    pub unsafe fn register(&mut self, start: NonNull<u8>, len: usize, device: usize) -> Result {
        let address = start.as_ptr().expose_provenance();
        let below = self.blocks.range(..address + len).next_back();
        let overlaps = below.is_some_and(|(start, block)| start + block.len > address);
        ensure(!overlaps, Code::cudaErrorHostMemoryAlreadyRegistered)?;
        // SAFETY: the caller's promise.
        let bytes = unsafe { Bytes::borrowed(start) };
        self.insert(address, len, device, Source::Registered, Some(bytes));
        Ok(())
    }

    fn insert(
        &mut self,
        address: usize,
        len: usize,
        device: usize,
        source: Source,
        bytes: Option<Bytes>,
    ) {
        let live = source != Source::Graph;
        let id = self.new_id();
        let block = Block {
            id,
            running_id: id,
            successors: VecDeque::new(),
            len,
            device,
            source,
            owned: live,
            mapped: live,
            imported: false,
            mappings: Mappings::default(),
            bytes,
            history: History::default(),
        };
        self.blocks.insert(address, block);
    }

    /// The block that starts at `address`, which the model knows to exist.
    pub fn block(&mut self, address: usize) -> &mut Block {
        self.blocks
            .get_mut(&address)
            .expect("a block outlives the work that allocates or frees it")
    }

    /// The block that a call to free `address` means.
    pub fn block_to_free(&mut self, address: usize) -> Result<&mut Block> {
        let inside = self.containing(address).is_some();
        match self.blocks.get_mut(&address) {
            Some(block) if block.owned || block.source == Source::Graph => Ok(block),
            None if inside || !DEVICE_ADDRESSES.contains(&address) => Err(INVALID.into()),
            _ => Err(already_freed(address).into()),
        }
    }

    /// Takes a block away. That counts as a write to all of it.
    pub fn unmap(&mut self, address: usize, by: Actor<'_>) -> Option<Violation> {
        let race = self.touch_all(address, by);
        let block = self.block(address);
        block.mapped = false;
        if let Some(next) = block.successors.pop_front() {
            (block.running_id, block.bytes) = (next, None);
            return race;
        }
        match (block.source, &mut block.bytes) {
            (Source::Pinned | Source::Managed, Some(bytes)) => {
                bytes.fill(0..block.len, POISON);
                self.quarantined += block.len.max(PAGE);
                while self.quarantined > QUARANTINE
                    && let Some(oldest) = self.quarantine.pop_front()
                {
                    self.quarantined -= self
                        .blocks
                        .remove(&oldest)
                        .map_or(0, |block| block.len.max(PAGE));
                }
                self.quarantine.push_back(address);
            }
            (Source::Graph, bytes) => *bytes = None,
            _ => drop(self.blocks.remove(&address)),
        }
        race
    }

    /// Makes a stream-ordered allocation usable. That counts as a write to all of it.
    pub fn map(&mut self, address: usize, by: Actor<'_>) -> Option<Violation> {
        let Some(block) = self.blocks.get_mut(&address) else {
            return Some(Violation::new(
                UseAfterFree,
                format!("{address:#x} is freed before {} runs", by.label),
            ));
        };
        block.mapped = true;
        self.touch_all(address, by)
    }

    fn touch_all(&mut self, address: usize, by: Actor<'_>) -> Option<Violation> {
        let block = self.block(address);
        block.history.access(0..block.len, Mode::Write, by)
    }

    pub fn containing(&self, address: usize) -> Option<(usize, &Block)> {
        let (&start, block) = self.blocks.range(..=address).next_back()?;
        let slack = match block.source {
            Source::Registered => 0,
            Source::Pinned | Source::Managed => 1,
            _ => GUARD,
        };
        (address - start < block.len + slack).then_some((start, block))
    }

    pub fn is_open_to(&self, address: usize, device: usize) -> bool {
        let source = self.containing(address).map(|(_, block)| block.source);
        matches!(source, Some(Source::Pool(pool)) if self.opened.contains(&(pool, device)))
    }

    /// The block that holds `address`, unless its free has been called.
    pub fn live_block(&self, address: usize) -> Option<(usize, &Block)> {
        self.containing(address)
            .filter(|(start, block)| block.owned && address - start < block.len)
    }

    /// The id that the driver gives for an address, which in a reserved range is that of one mapping.
    pub fn id_at(&self, address: usize) -> Option<u64> {
        let (start, block) = self.live_block(address)?;
        match block.source {
            Source::Reserved => block.mappings.id_at(address - start),
            _ => Some(block.id),
        }
    }

    /// Whether these bytes lie in a reserved range, and some of them have no memory.
    pub fn lacks_memory(&self, address: usize, len: usize) -> bool {
        self.live_block(address)
            .is_some_and(|(start, block)| !block.is_backed(address - start, len))
    }

    /// What `len` bytes at `address` are. Host memory that is not pinned is taken on trust.
    pub fn space(&self, address: usize, len: usize) -> std::result::Result<Space, Violation> {
        let Some((start, block)) = self.containing(address) else {
            return if DEVICE_ADDRESSES.contains(&address) {
                Err(freed(address))
            } else {
                Ok(Space::Pageable)
            };
        };
        let offset = address - start;
        if offset.saturating_add(len) > block.len {
            let message = format!(
                "{len} bytes at offset {offset} of an allocation of {}",
                block.len
            );
            return Err(Violation::new(OutOfBounds, message));
        }
        match block.source {
            Source::Pinned | Source::Managed if !block.mapped => Err(freed(address)),
            Source::Pinned | Source::Registered => Ok(Space::Pinned),
            Source::Managed => Ok(Space::Managed),
            _ => Ok(Space::Device(block.device)),
        }
    }

    /// Checks and records an access to device or pinned memory, and gives the bytes behind it.
    /// A race goes to `races` and does not stop the access.
    pub fn access(
        &mut self,
        address: usize,
        len: usize,
        mode: Mode,
        by: Actor<'_>,
        races: &mut Vec<Violation>,
    ) -> std::result::Result<*mut u8, Violation> {
        self.space(address, len)?;
        let Some((start, _)) = self.containing(address) else {
            return Err(Violation::new(
                OutOfBounds,
                format!("{address:#x} is neither device nor pinned memory"),
            ));
        };
        let junk = self.junk.junk();
        let block = self.block(start);
        let offset = address - start;
        if !block.mapped || !block.is_backed(offset, len) {
            return Err(freed(address));
        }
        races.extend(block.history.access(offset..offset + len, mode, by));
        let backed = block.backed();
        let bytes = block
            .bytes
            .get_or_insert_with(|| Bytes::new(backed, junk).expect("host memory ran out"));
        if block.source == Source::Reserved {
            bytes.grow(backed, junk);
        }
        Ok(bytes.start().wrapping_add(offset))
    }

    pub fn owned_blocks(&self) -> impl Iterator<Item = &Block> {
        self.blocks.values().filter(|block| block.owned)
    }
}

fn freed(address: usize) -> Violation {
    Violation::new(UseAfterFree, format!("the memory at {address:#x} is freed"))
}

pub fn reused(address: usize) -> Violation {
    let message =
        format!("the memory at {address:#x} is freed, and a later allocation has its address");
    Violation::new(UseAfterFree, message)
}

pub fn already_freed(address: usize) -> Violation {
    Violation::new(
        DoubleFree,
        format!("the memory at {address:#x} is already freed"),
    )
}
