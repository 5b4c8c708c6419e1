//! The host memory that a capture's nodes point at.

use cuda_graph_sys::{self as sys, cudaMemoryType};
use rustc_hash::FxHashSet;

use super::capture::Captures;
use super::pointers::{CapturedMemory, Memory};
use crate::device::Device;
use crate::error::Result;
use crate::raw::{ForeignWork, WORD};
use crate::runtime::{cuda, out};
use crate::track::{Span, Usage};

/// How many bytes are searched for addresses where their length is unknown, or where reading them makes pages move.
const SEARCHED: usize = 4096;

/// The plain host memory that kernels can use. That is none, except on a GH200 or with HMM.
#[derive(Default)]
pub(super) struct PageableMemory {
    /// The process's mappings, in rising order.
    mapped: Vec<Span>,
    stack_top: usize,
}

impl PageableMemory {
    /// The closure's local variables lay below `stack_top`.
    pub(super) fn open_to(device: Device, stack_top: usize) -> Self {
        if device.properties().pageableMemoryAccess == 0 {
            return Self::default();
        }
        let mapping = |line: &str| {
            let (start, end) = line.split_once(' ')?.0.split_once('-')?;
            let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).ok());
            Some(Span::new(start?, end? - start?))
        };
        let mapped = match std::fs::read("/proc/self/maps") {
            Ok(list) => String::from_utf8_lossy(&list)
                .lines()
                .filter_map(mapping)
                .collect(),
            // Without the list, any large number may be an address.
            Err(_) => vec![Span::new(0, usize::MAX)],
        };
        Self { mapped, stack_top }
    }

    /// Whether `word` points into it or just past an end. cuBLAS passes the addresses of its scalars beside their
    /// values, and those do not count if they were local variables of the closure, which no launch can use.
    pub(super) fn contains(&self, word: usize) -> bool {
        let at = self.mapped.partition_point(|span| span.end < word);
        let is_mapped = self.mapped.get(at).is_some_and(|span| span.start <= word);
        is_mapped && !(word < self.stack_top && was_on_the_stack(word))
    }
}

/// Whether `word` may be the address of a local variable of a call that this thread has since returned from.
pub(super) fn was_on_the_stack(word: usize) -> bool {
    /// Less than a thread's stack, so that no device memory lies this close.
    const REACH: usize = 1 << 19;
    let local = 0u8;
    std::ptr::from_ref(&local).addr().abs_diff(word) < REACH
}

/// Whether `address` is in pinned host memory.
pub(super) fn is_on_host(address: usize) -> Result<bool> {
    Ok(attributes(address)?.type_ == cudaMemoryType::cudaMemoryTypeHost)
}

fn attributes(address: usize) -> Result<sys::cudaPointerAttributes> {
    // SAFETY: the call accepts any address, and the output is a valid place.
    out(|attributes| unsafe { cuda!(cudaPointerGetAttributes(attributes, address as *const _)) })
}

/// Whether `address` is in pinned or managed memory that the host may read even while kernels run.
fn is_readable(device: Device, address: usize) -> Result<bool> {
    let found = attributes(address)?;
    let is_managed = found.type_ == cudaMemoryType::cudaMemoryTypeManaged;
    Ok(found.hostPointer.addr() == address
        && (!is_managed || device.properties().concurrentManagedAccess != 0))
}

/// Refuses a node that reads addresses which are about to change from pinned or managed memory, where the closure
/// has stored them. Callers of batched cuBLAS do that.
pub(super) fn check_for_stored_addresses(
    device: Device,
    captures: &Captures,
    memory: &CapturedMemory,
) -> Result<()> {
    // Host memory holds the addresses of the capture for which the closure ran last.
    let last = captures.last();
    let temporaries = (memory.temporaries.iter())
        .map(|one| Span::new(last.nodes[one.allocated_by].word(0), one.bytes));
    let buffers = (last.buffers.iter())
        .filter(|buffer| buffer.second_start != buffer.span.start)
        .map(|buffer| Span::new(buffer.second_start, buffer.span.len()));
    let moved = Usage::writing(temporaries.chain(buffers));
    let has_moved = |word| moved.writes_byte(word);
    let mut searched = FxHashSet::default();
    for (node, pointers) in captures.first.iter().zip(&memory.pointers) {
        let sources = match node.work {
            ForeignWork::Kernel(_) => &pointers[..],
            ForeignWork::Copy(_) => &pointers[..1],
            _ => continue,
        };
        for source in sources.iter().filter(|source| !source.moved) {
            let start = node.word(source.at);
            let end = match source.memory {
                Memory::Buffer(buffer) => last.buffers[buffer].span.end,
                Memory::Outside(span) => span.end,
                Memory::Temporary(_) | Memory::Pageable => continue,
            };
            let bytes = match node.extents().first() {
                Some(&copied) if is_on_host(start)? => copied,
                Some(&copied) => copied.min(SEARCHED),
                None => (end - start).min(SEARCHED),
            };
            if bytes < WORD
                || !searched.insert((start, bytes))
                || !is_readable(device, start)?
                || !is_readable(device, start + bytes - 1)?
            {
                continue;
            }
            let words = start as *const [u8; WORD];
            // SAFETY: the bytes lie in a live allocation that the host may read. The read is volatile, since
            // earlier work on the GPU may still be writing them.
            let word = |at| usize::from_ne_bytes(unsafe { words.add(at).read_volatile() });
            if (0..bytes / WORD).map(word).any(has_moved) {
                return Err(node.refusal(
                    "it reads the address of a temporary or of a declared buffer from host memory, and only \
                     addresses in a node's arguments can be followed. Have a kernel store the address",
                ));
            }
        }
    }
    Ok(())
}
