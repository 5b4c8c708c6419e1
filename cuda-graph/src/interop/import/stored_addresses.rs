//! Searching host memory for addresses that the import would move, and could not change there.

use rustc_hash::FxHashSet;

use super::capture::Captures;
use super::host_memory::{is_on_host, is_readable};
use super::pointers::{CapturedMemory, Memory};
use crate::device::Device;
use crate::error::Result;
use crate::raw::{ForeignWork, WORD};
use crate::track::{Span, Usage};

/// How many bytes are searched for addresses where their length is unknown, or where reading them makes pages move.
const SEARCHED: usize = 4096;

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
        .filter(|buffer| buffer.later_start != buffer.span.start)
        .map(|buffer| Span::new(buffer.later_start, buffer.span.len()));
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
