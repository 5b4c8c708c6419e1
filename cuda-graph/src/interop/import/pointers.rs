//! Finding the pointers in a capture's nodes, by comparing it with each later capture.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::mem;
use std::ops::Range;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::ImportOptions;
use super::capture::{Captures, LaterCapture, LentBuffer};
use super::decoys::low_bits_differ;
use super::host_memory::{PageableMemory, was_on_the_stack};
use super::node::{CapturedNode, GRANULE};
use super::stored_addresses::check_for_stored_addresses;
use crate::device::{Allocation, Device};
use crate::error::Result;
use crate::raw::{Fact, ForeignWork, LOWEST_ADDRESS, WORD, word_starts};
use crate::track::{Access, Span};

/// The size of the smallest mapping that a reserved range can have.
pub(super) const PAGE: usize = 2 << 20;

const OTHER_BLOCK: &str = "pointed at other memory in a later capture. If that came from a caching allocator, such as \
    PyTorch's or CuPy's, a replay would overwrite whatever is given the memory next: make the code allocate with \
    cudaMallocAsync. Otherwise the code takes turns among its buffers";

/// Something that a node can point into.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Memory {
    /// One of the capture's allocations, counted in the order of issue.
    Temporary(usize),
    /// One of the declared buffers.
    Buffer(usize),
    /// The addresses of an allocation that the closure holds itself, or of a whole reserved range.
    Outside(Span),
    /// All plain host memory, in which nothing tells where one array ends.
    Pageable,
}

/// A word of a node's arguments that points into some memory.
#[derive(Clone, Copy)]
pub(super) struct Pointer {
    /// The byte of the arguments at which the word starts.
    pub(super) at: usize,
    pub(super) memory: Memory,
    /// How far into the memory it points, which may be the whole length. With vouched work it may lie outside, and
    /// wrap around.
    pub(super) offset: usize,
    /// Whether the word moved with its memory, and so is proven to be a pointer.
    pub(super) moved: bool,
}

impl Pointer {
    /// The `word` that starts `at` a byte, and points into `memory`, which has the addresses `span`.
    fn new(at: usize, word: usize, (memory, span): (Memory, Span), moved: bool) -> Self {
        Self {
            at,
            memory,
            offset: word.wrapping_sub(span.start),
            moved,
        }
    }
}

/// All the memory that a capture uses.
#[derive(Default)]
pub(super) struct CapturedMemory {
    /// By node, in the order of its arguments. A copy has two, and a fill one.
    pub(super) pointers: Vec<SmallVec<[Pointer; 4]>>,
    /// By node, the outside allocations and mappings that it points at.
    pub(super) facts: Vec<Vec<Fact>>,
    pub(super) temporaries: Vec<Temporary>,
    /// The most bytes that the temporaries took at once.
    pub(super) peak_bytes: usize,
    /// Whether a word that was taken for padding points at memory, which a library may have made for one capture.
    pub(super) may_need_capture: bool,
}

/// One of the capture's allocations.
pub(super) struct Temporary {
    pub(super) bytes: usize,
    /// The nodes that allocate it and free it.
    pub(super) allocated_by: usize,
    pub(super) freed_by: usize,
}

/// A temporary or a buffer, with its addresses in the first capture.
#[derive(Clone, Copy)]
struct MovedMemory {
    memory: Memory,
    span: Span,
    /// How much higher the addresses are in the later capture. The difference may wrap around.
    distance: usize,
}

impl MovedMemory {
    /// Whether a word with these two values has the same offset in the memory both times.
    fn explains(&self, first: usize, second: usize) -> bool {
        (self.span.start..=self.span.end).contains(&first)
            && second.wrapping_sub(first) == self.distance
    }
}

/// What is known at one point of a walk through the nodes.
struct PointerFinder<'a> {
    buffers: &'a [LentBuffer],
    later: &'a [LaterCapture],
    pageable: &'a PageableMemory,
    /// Whether the caller vouches that the work is the same on every call.
    same_work: bool,
    /// The temporaries that are allocated, by their start, each with the node that allocated it.
    live: BTreeMap<usize, (MovedMemory, &'a CapturedNode)>,
    live_bytes: usize,
    /// The temporaries that have been freed, by their distance and their start.
    freed: BTreeMap<(usize, usize), MovedMemory>,
    /// What is known of each address that the driver has been asked about.
    outside: FxHashMap<usize, Option<Fact>>,
    /// What is known so far of the node at hand.
    facts: Vec<Fact>,
    found: CapturedMemory,
}

impl CapturedMemory {
    pub(super) fn of(device: Device, captures: &Captures, options: &ImportOptions) -> Result<Self> {
        // Without overlap, nothing depends on which kernels use pageable memory.
        let pageable = if options.overlap {
            PageableMemory::open_to(device, captures.stack_top)
        } else {
            PageableMemory::default()
        };
        // A value may come round again, so the first capture is compared with each of the others.
        let mut found = Self::default();
        for capture in &captures.later {
            found = Self::compare(captures, capture, &pageable, options.same_work)?;
        }
        check_for_stored_addresses(device, captures, &found)?;
        Ok(found)
    }

    fn compare(
        captures: &Captures,
        capture: &LaterCapture,
        pageable: &PageableMemory,
        same_work: bool,
    ) -> Result<Self> {
        let mut finder = PointerFinder {
            buffers: &capture.buffers,
            later: &captures.later,
            pageable,
            same_work,
            live: BTreeMap::new(),
            live_bytes: 0,
            freed: BTreeMap::new(),
            outside: FxHashMap::default(),
            facts: Vec::new(),
            found: Self::default(),
        };
        for (first, second) in captures.first.iter().zip(&capture.nodes) {
            let mut pointers = SmallVec::new();
            match first.work {
                ForeignWork::Allocate { bytes, .. } => finder.allocate(first, second, bytes)?,
                ForeignWork::Free => finder.free(first)?,
                ForeignWork::Kernel(_) => pointers = finder.in_kernel(first, second)?,
                ForeignWork::Copy(_) | ForeignWork::Fill(_) => {
                    pointers = finder.in_transfer(first, second)?
                }
                ForeignWork::Empty | ForeignWork::Child(_) | ForeignWork::Other(_) => {}
            }
            finder.found.pointers.push(pointers);
            finder.found.facts.push(mem::take(&mut finder.facts));
        }
        if let Some((_, node)) = finder.live.values().min_by_key(|(_, node)| node.index) {
            return Err(node.refusal(
                "the closure does not free it. Copy what must last into a declared buffer",
            ));
        }
        Ok(finder.found)
    }

    pub(super) fn temporaries_of(&self, node: usize) -> impl Iterator<Item = usize> {
        self.pointers[node]
            .iter()
            .filter_map(|pointer| match pointer.memory {
                Memory::Temporary(temporary) => Some(temporary),
                _ => None,
            })
    }
}

impl<'a> PointerFinder<'a> {
    fn allocate(
        &mut self,
        first: &'a CapturedNode,
        second: &CapturedNode,
        bytes: usize,
    ) -> Result<()> {
        let temporary = MovedMemory {
            memory: Memory::Temporary(self.found.temporaries.len()),
            span: Span::new(first.word(0), bytes),
            distance: second.word(0).wrapping_sub(first.word(0)),
        };
        if temporary.distance == 0 {
            return Err(first.refusal(
                "it had the same address in both captures, so its pointers cannot be found",
            ));
        }
        self.live.insert(temporary.span.start, (temporary, first));
        self.live_bytes += bytes.next_multiple_of(GRANULE);
        self.found.temporaries.push(Temporary {
            bytes,
            allocated_by: first.index,
            freed_by: first.index,
        });
        self.found.peak_bytes = self.found.peak_bytes.max(self.live_bytes);
        Ok(())
    }

    fn free(&mut self, node: &CapturedNode) -> Result<()> {
        let Some((temporary, _)) = self.live.remove(&node.word(0)) else {
            return Err(node.refusal("it frees memory that the closure did not allocate"));
        };
        if let Memory::Temporary(index) = temporary.memory {
            self.found.temporaries[index].freed_by = node.index;
        }
        self.live_bytes -= temporary.span.len().next_multiple_of(GRANULE);
        let longest = self
            .freed
            .entry((temporary.distance, temporary.span.start))
            .or_insert(temporary);
        longest.span.end = longest.span.end.max(temporary.span.end);
        Ok(())
    }

    fn in_kernel(
        &mut self,
        first: &CapturedNode,
        second: &CapturedNode,
    ) -> Result<SmallVec<[Pointer; 4]>> {
        let mut pointers = SmallVec::new();
        for (argument, bytes) in first.argument_bytes().enumerate() {
            let changed = |at: usize| {
                first.varies(format_args!(
                    "the bytes from {} of argument {argument} differ between two captures, and are no pointer \
                     into a temporary or a declared buffer. They may be padding that nobody set, as Thrust, cuDNN, \
                     CuPy and PyTorch leave in their structs: if the work is the same on every call, say so with \
                     ImportOptions::same_work. Otherwise they are a counter, a random seed, or a number computed \
                     from an address",
                    at - bytes.start
                ))
            };
            for at in word_starts(bytes.clone()) {
                let (old, new) = (first.word(at), second.word(at));
                if old == new {
                    self.unmoved(at, old, &mut pointers)?;
                    continue;
                }
                let moved_low_bits = |capture: &LaterCapture| {
                    low_bits_differ(old, capture.nodes[first.index].word(at))
                };
                match self.moved(old, new)[..] {
                    [one] if self.later.iter().any(moved_low_bits) => {
                        pointers.push(Pointer::new(at, old, (one.memory, one.span), true))
                    }
                    // Libraries leave old pointers in the unused fields of their structs.
                    [] if self.was_freed(old, new) => {}
                    // cuBLAS passes the host addresses of its scalars, which no kernel can read, beside their values.
                    [] if was_on_the_stack(old) && was_on_the_stack(new) => {}
                    // An address that is the whole argument is no padding.
                    [] if bytes.len() == WORD
                        && self.is_outside(old)?
                        && self.is_outside(new)? =>
                    {
                        return Err(first.varies(format_args!("argument {argument} {OTHER_BLOCK}")));
                    }
                    [] | [_] if !self.same_work => return Err(changed(at)),
                    // What moved as far as some memory is no padding. A kernel may count from 1, or from a border.
                    [] | [_] => match self.moved_as_far(old, new) {
                        Some(one) if self.later.iter().any(moved_low_bits) => {
                            pointers.push(Pointer::new(at, old, (one.memory, one.span), true))
                        }
                        // It may be no padding after all, but memory that a library makes for each capture.
                        _ if self.is_outside(old)? => {
                            self.found.may_need_capture = true;
                            self.unmoved(at, old, &mut pointers)?;
                        }
                        _ => {}
                    },
                    _ => {
                        return Err(first.refusal(format_args!(
                            "argument {argument} points at the end of one allocation and at the start of another"
                        )));
                    }
                }
            }
            let rest = bytes.end - bytes.len() % WORD..bytes.end;
            if !self.same_work && first.arguments[rest.clone()] != second.arguments[rest.clone()] {
                return Err(changed(rest.start));
            }
            // Taken for padding, it would keep an address of the first capture's, which no launch has.
            if let Some(at) = self.unaligned_pointer(first, second, bytes.clone()) {
                return Err(first.refusal(format_args!(
                    "the bytes from {} of argument {argument} are a pointer into a temporary or a declared buffer \
                     that is not aligned to 8 bytes, as in a packed struct",
                    at - bytes.start
                )));
            }
        }
        Ok(pointers)
    }

    /// The sides of a copy, or the target of a fill.
    fn in_transfer(
        &mut self,
        first: &CapturedNode,
        second: &CapturedNode,
    ) -> Result<SmallVec<[Pointer; 4]>> {
        let (extents, mut pointers) = (first.extents(), SmallVec::new());
        for (side, &bytes) in extents.iter().enumerate() {
            let at = side * WORD;
            let (old, new) = (first.word(at), second.word(at));
            let found = if old == new {
                self.holder_of(old)?
            } else {
                (self.moved(old, new).iter())
                    .find(|one| old < one.span.end)
                    .map(|one| (one.memory, one.span))
            };
            let Some((memory, span)) = found else {
                if old != new && self.is_outside(old)? && self.is_outside(new)? {
                    return Err(first.varies(format_args!("it {OTHER_BLOCK}")));
                }
                if old != new && (self.is_in_a_temporary(old) || self.holder_of(old)?.is_some()) {
                    return Err(first.varies("in a later capture it used other memory"));
                }
                return Err(first.refusal(
                    "it uses pageable host memory, or memory that has been freed. Copy before the import, or \
                     through a declared PinnedBuffer",
                ));
            };
            if old + bytes > span.end {
                return Err(first.refusal("it runs past the end of its buffer or allocation"));
            }
            if let Memory::Buffer(buffer) = memory
                && side + 1 == extents.len()
                && self.buffers[buffer].access == Access::Read
            {
                return Err(first.refusal(format_args!(
                    "it writes buffer {buffer}, which was passed as `&`"
                )));
            }
            if let Memory::Outside(_) = memory {
                self.note_mappings(Span::new(old, bytes))?;
            }
            pointers.push(Pointer::new(at, old, (memory, span), old != new));
        }
        Ok(pointers)
    }

    /// The live memory that explains why a word went from `old` to `new`.
    fn moved(&self, old: usize, new: usize) -> SmallVec<[MovedMemory; 2]> {
        // It may lie in the last temporary that starts before it, and at the very end of the one before that.
        let temporaries = self
            .live
            .range(..=old)
            .rev()
            .take(2)
            .map(|(_, &(one, _))| one);
        temporaries
            .chain(self.declared())
            .filter(|one| one.explains(old, new))
            .collect()
    }

    /// Where the `bytes` of an argument have a word that moved with its memory, and lies where no pointer is looked for.
    fn unaligned_pointer(
        &self,
        first: &CapturedNode,
        second: &CapturedNode,
        bytes: Range<usize>,
    ) -> Option<usize> {
        let starts = bytes.start..(bytes.end + 1).saturating_sub(WORD);
        let mut unaligned = starts.filter(|at| !(at - bytes.start).is_multiple_of(WORD));
        unaligned.find(|&at| {
            let (old, new) = (first.word(at), second.word(at));
            low_bits_differ(old, new) && !self.moved(old, new).is_empty()
        })
    }

    /// The nearest live memory that moved exactly as far as a word which lies outside it.
    fn moved_as_far(&self, old: usize, new: usize) -> Option<MovedMemory> {
        let live = self
            .live
            .values()
            .map(|&(one, _)| one)
            .chain(self.declared());
        live.filter(|one| one.distance == new.wrapping_sub(old))
            .min_by_key(|one| old.abs_diff(old.clamp(one.span.start, one.span.end)))
    }

    fn declared(&self) -> impl Iterator<Item = MovedMemory> {
        let buffers = self.buffers.iter().enumerate();
        buffers.map(|(index, buffer)| MovedMemory {
            memory: Memory::Buffer(index),
            span: buffer.span,
            distance: buffer.later_start.wrapping_sub(buffer.span.start),
        })
    }

    /// Whether `word` points at memory that is allocated, and is no declared buffer.
    fn is_outside(&self, word: usize) -> Result<bool> {
        let is_declared =
            |buffer: &LentBuffer| (buffer.span.start..=buffer.span.end).contains(&word);
        Ok(word >= LOWEST_ADDRESS
            && !self.buffers.iter().any(is_declared)
            && Allocation::at(word)?.is_some())
    }

    fn is_in_a_temporary(&self, address: usize) -> bool {
        let nearest = self.live.range(..=address).next_back();
        nearest.is_some_and(|(_, (one, _))| address < one.span.end)
    }

    fn was_freed(&self, old: usize, new: usize) -> bool {
        let nearest = self
            .freed
            .range(..=(new.wrapping_sub(old), old))
            .next_back();
        nearest.is_some_and(|(_, one)| one.explains(old, new))
    }

    /// A word that is the same in both captures may be a number. It is left as it is, and counts as a use of any
    /// memory that it lies in, or failing that, just past the end of.
    fn unmoved(
        &mut self,
        at: usize,
        word: usize,
        pointers: &mut SmallVec<[Pointer; 4]>,
    ) -> Result<()> {
        if word < LOWEST_ADDRESS {
            return Ok(());
        }
        let mut holder = match self.holder_of(word)? {
            None => self.holder_of(word - 1)?,
            holder => holder,
        };
        if holder.is_none() && self.pageable.contains(word) {
            holder = Some((Memory::Pageable, Span::new(word, 0)));
        }
        // The end of a buffer that kept its address lies in whatever comes next, often the rest of its allocation.
        let ended = (self.buffers.iter().enumerate())
            .filter(|(_, buffer)| {
                buffer.later_start == buffer.span.start && buffer.span.end == word
            })
            .map(|(index, buffer)| (Memory::Buffer(index), buffer.span));
        for holder in holder.into_iter().chain(ended) {
            pointers.push(Pointer::new(at, word, holder, false));
        }
        Ok(())
    }

    /// The declared buffer or the outside allocation in which this real address lies. The node at hand is noted to
    /// point at such an allocation.
    fn holder_of(&mut self, address: usize) -> Result<Option<(Memory, Span)>> {
        let buffers = self.buffers.iter().map(|buffer| buffer.span).enumerate();
        let holders = buffers.filter(|(_, span)| (span.start..span.end).contains(&address));
        if let Some((index, span)) = holders.max_by_key(|(_, span)| span.end) {
            return Ok(Some((Memory::Buffer(index), span)));
        }
        let span = self.note_allocation(address)?.map(Allocation::span);
        Ok(span.map(|span| (Memory::Outside(span), span)))
    }

    /// Notes each mapping under bytes that the node at hand copies or fills, since each can be freed by itself.
    fn note_mappings(&mut self, bytes: Span) -> Result<()> {
        let last = self.note_allocation(bytes.end - 1)?.map(|one| one.id);
        for address in (bytes.start..bytes.end).step_by(PAGE) {
            if self.note_allocation(address)?.map(|one| one.id) == last {
                break;
            }
        }
        Ok(())
    }

    fn note_allocation(&mut self, address: usize) -> Result<Option<Allocation>> {
        let fact = match self.outside.entry(address) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => *new.insert(Fact::of_word(address)?),
        };
        self.facts.extend(fact);
        Ok(match fact {
            Some(Fact::PointsInto { allocation, .. }) => Some(allocation),
            _ => None,
        })
    }
}
