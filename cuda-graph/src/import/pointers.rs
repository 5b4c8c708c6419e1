//! Finding the pointers in a capture's nodes, by comparing the two captures.

use std::collections::BTreeMap;

use cuda_graph_sys::{self as sys, cudaMemoryType};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::capture::{Captures, LentBuffer};
use super::node::{CapturedNode, CapturedWork, GRANULE, WORD};
use crate::device::Allocation;
use crate::error::Result;
use crate::foreign::LOWEST_ADDRESS;
use crate::runtime::{cuda, out};
use crate::track::{Access, Span, Usage};

/// Something that a node can point into.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Memory {
    /// One of the capture's allocations, counted in the order of issue.
    Temporary(usize),
    /// One of the declared buffers.
    Buffer(usize),
    /// An allocation that the closure holds itself.
    Outside(Allocation),
}

/// A word of a node's arguments that points into some memory.
#[derive(Clone, Copy)]
pub(super) struct Pointer {
    /// The byte of the arguments at which the word starts.
    pub(super) at: usize,
    pub(super) memory: Memory,
    /// How far into the memory it points, which may be the whole length.
    pub(super) offset: usize,
    /// Whether it moved with its memory, and so is proven to be a pointer.
    pub(super) moved: bool,
}

/// All the memory that a capture uses.
pub(super) struct CapturedMemory {
    /// By node, in the order of its arguments. A copy has two, and a fill one.
    pub(super) pointers: Vec<SmallVec<[Pointer; 4]>>,
    /// The size of each temporary.
    pub(super) temporaries: Vec<usize>,
    /// The most bytes that the temporaries took at once.
    pub(super) peak_bytes: usize,
}

/// A temporary or a buffer, with its addresses in the first capture.
#[derive(Clone, Copy)]
struct MovedMemory {
    memory: Memory,
    span: Span,
    /// How much higher they are in the second. It may wrap around.
    distance: usize,
}

impl MovedMemory {
    /// Whether a word with these two values has the same place in it both times.
    fn explains(&self, first: usize, second: usize) -> bool {
        (self.span.start..=self.span.end).contains(&first)
            && second.wrapping_sub(first) == self.distance
    }
}

/// What is known at one point of a walk through the nodes.
struct PointerFinder<'a> {
    buffers: &'a [LentBuffer],
    /// The temporaries that are allocated, by their start, each with the node that allocated it.
    live: BTreeMap<usize, (MovedMemory, &'a CapturedNode)>,
    live_bytes: usize,
    /// Those that have been freed, by their distance and their start.
    freed: BTreeMap<(usize, usize), MovedMemory>,
    /// The driver's answer for each address that it has been asked about.
    outside: FxHashMap<usize, Option<Allocation>>,
    found: CapturedMemory,
}

impl CapturedMemory {
    pub(super) fn of(captures: &Captures) -> Result<Self> {
        let mut finder = PointerFinder {
            buffers: &captures.buffers,
            live: BTreeMap::new(),
            live_bytes: 0,
            freed: BTreeMap::new(),
            outside: FxHashMap::default(),
            found: Self {
                pointers: Vec::with_capacity(captures.first.len()),
                temporaries: Vec::new(),
                peak_bytes: 0,
            },
        };
        for (first, second) in captures.first.iter().zip(&captures.second) {
            let mut pointers = SmallVec::new();
            match first.work {
                CapturedWork::Allocate { bytes } => finder.allocate(first, second, bytes)?,
                CapturedWork::Free => finder.free(first)?,
                CapturedWork::Kernel(_) => pointers = finder.in_kernel(first, second)?,
                CapturedWork::Copy(_) | CapturedWork::Fill(_) => {
                    pointers = finder.in_transfer(first, second)?
                }
                CapturedWork::Empty => {}
            }
            finder.found.pointers.push(pointers);
        }
        if let Some((_, node)) = finder.live.values().min_by_key(|(_, node)| node.index) {
            return Err(node.refusal(
                "the closure does not free it. Copy what must last into a declared buffer",
            ));
        }
        finder.found.check_uploads(captures)?;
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

    /// Refuses an upload of addresses that are about to change, as batched cuBLAS calls need.
    fn check_uploads(&self, captures: &Captures) -> Result<()> {
        // The closure ran last for the second capture, so host memory holds the addresses of that one.
        let temporaries = captures.second.iter().filter_map(|node| match node.work {
            CapturedWork::Allocate { bytes } => Some(Span::new(node.word(0), bytes)),
            _ => None,
        });
        let buffers = (captures.buffers.iter())
            .filter(|buffer| buffer.second_start != buffer.span.start)
            .map(|buffer| Span::new(buffer.second_start, buffer.span.len()));
        let moved = Usage::of(temporaries.chain(buffers).map(|span| (span, Access::Write)));
        let has_moved =
            |word: usize| moved.conflicts(Span::new(word.min(usize::MAX - 1), 1), Access::Read);
        for (node, pointers) in captures.first.iter().zip(&self.pointers) {
            if let (CapturedWork::Copy(_), [source, _]) = (&node.work, &pointers[..])
                && !source.moved
                && is_on_host(node.word(0))?
            {
                let (start, words) = (node.word(0) as *const [u8; WORD], node.extents()[0] / WORD);
                // SAFETY: the bytes lie in a live pinned allocation. The read is volatile, since earlier work
                // on the GPU may still be writing them.
                let word = |at| usize::from_ne_bytes(unsafe { start.add(at).read_volatile() });
                if (0..words).map(word).any(has_moved) {
                    return Err(node.refusal(
                        "it uploads the address of a temporary or of a declared buffer, and only addresses \
                         in a node's arguments can be followed",
                    ));
                }
            }
        }
        Ok(())
    }
}

/// Whether it is pinned host memory.
pub(super) fn is_on_host(address: usize) -> Result<bool> {
    let start = address as *const _;
    // SAFETY: the call accepts any address, and the output is a valid place.
    let attributes: sys::cudaPointerAttributes =
        out(|attributes| unsafe { cuda!(cudaPointerGetAttributes(attributes, start)) })?;
    Ok(attributes.type_ == cudaMemoryType::cudaMemoryTypeHost)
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
        self.found.temporaries.push(bytes);
        self.found.peak_bytes = self.found.peak_bytes.max(self.live_bytes);
        Ok(())
    }

    fn free(&mut self, node: &CapturedNode) -> Result<()> {
        let Some((temporary, _)) = self.live.remove(&node.word(0)) else {
            return Err(node.refusal("it frees memory that the closure did not allocate"));
        };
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
        let sizes = first
            .kernel()
            .map_or(&[][..], |kernel| &kernel.function.parameters);
        let (mut pointers, mut start) = (SmallVec::new(), 0);
        for (argument, &size) in sizes.iter().enumerate() {
            let changed = |at: usize| {
                first.refusal(format_args!(
                    "the bytes from {} of argument {argument} differ between the two captures, and are no pointer \
                     into a temporary or a declared buffer. They may be a counter, a random seed, uninitialised \
                     padding, or a number computed from an address",
                    at - start
                ))
            };
            let (words_end, end) = (start + size / WORD * WORD, start + size);
            for at in (start..words_end).step_by(WORD) {
                let (old, new) = (first.word(at), second.word(at));
                if old == new {
                    self.unmoved(at, old, &mut pointers)?;
                    continue;
                }
                match self.moved(old, new)[..] {
                    [one] => pointers.push(moved_pointer(at, old, one)),
                    // Libraries leave old pointers in the unused fields of their structs.
                    [] if self.was_freed(old, new) => {}
                    // cuBLAS passes the host addresses of its scalars, which no kernel can read, beside their values.
                    [] if was_on_the_stack(old) && was_on_the_stack(new) => {}
                    [] => return Err(changed(at)),
                    _ => {
                        return Err(first.refusal(format_args!(
                            "argument {argument} points at the end of one allocation and at the start of another"
                        )));
                    }
                }
            }
            if first.arguments[words_end..end] != second.arguments[words_end..end] {
                return Err(changed(words_end));
            }
            start = end;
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
            let found = match old == new {
                true => self.holder_of(old)?,
                false => (self.moved(old, new).iter())
                    .find(|one| old < one.span.end)
                    .map(|one| (one.memory, one.span)),
            };
            let Some((memory, span)) = found else {
                return Err(first.refusal(
                    "it uses pageable host memory, memory that has been freed, or memory that was another in \
                     the second capture. Copy before the import, or through a declared PinnedBuffer",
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
            pointers.push(Pointer {
                at,
                memory,
                offset: old - span.start,
                moved: old != new,
            });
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
        let buffers = self
            .buffers
            .iter()
            .enumerate()
            .map(|(index, buffer)| MovedMemory {
                memory: Memory::Buffer(index),
                span: buffer.span,
                distance: buffer.second_start.wrapping_sub(buffer.span.start),
            });
        temporaries
            .chain(buffers)
            .filter(|one| one.explains(old, new))
            .collect()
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
        let holder = match self.holder_of(word)? {
            None => self.holder_of(word - 1)?,
            holder => holder,
        };
        // The end of a buffer that kept its address lies in whatever comes next, often the rest of its allocation.
        let ended = (self.buffers.iter().enumerate())
            .filter(|(_, buffer)| {
                buffer.second_start == buffer.span.start && buffer.span.end == word
            })
            .map(|(index, buffer)| (Memory::Buffer(index), buffer.span));
        pointers.extend(
            holder
                .into_iter()
                .chain(ended)
                .map(|(memory, span)| Pointer {
                    at,
                    memory,
                    offset: word - span.start,
                    moved: false,
                }),
        );
        Ok(())
    }

    /// The declared buffer or the outside allocation in which this real address lies.
    fn holder_of(&mut self, address: usize) -> Result<Option<(Memory, Span)>> {
        let buffers = self.buffers.iter().map(|buffer| buffer.span).enumerate();
        let holders = buffers.filter(|(_, span)| (span.start..span.end).contains(&address));
        if let Some((index, span)) = holders.max_by_key(|(_, span)| span.end) {
            return Ok(Some((Memory::Buffer(index), span)));
        }
        let allocation = match self.outside.get(&address) {
            Some(&known) => known,
            None => *self
                .outside
                .entry(address)
                .or_insert(Allocation::at(address)?),
        };
        Ok(allocation.map(|allocation| (Memory::Outside(allocation), allocation.span())))
    }
}

/// Whether it may be the address of a local variable of a call that this thread has since returned from.
fn was_on_the_stack(word: usize) -> bool {
    /// Less than a thread's stack, so that no device memory lies this close.
    const REACH: usize = 1 << 19;
    let local = 0u8;
    std::ptr::from_ref(&local).addr().abs_diff(word) < REACH
}

fn moved_pointer(at: usize, word: usize, into: MovedMemory) -> Pointer {
    Pointer {
        at,
        memory: into.memory,
        offset: word - into.span.start,
        moved: true,
    }
}
