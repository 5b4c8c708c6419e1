//! The allocations that the library adds to a later capture, to move the closure's buffers and temporaries.

use std::collections::BTreeMap;
use std::ffi::c_void;

use cuda_graph_sys as sys;
use rustc_hash::FxHashMap;

use super::node::{CapturedNode, GRANULE};
use crate::device::{MemoryKind, ResourceUse};
use crate::error::Result;
use crate::raw::ForeignWork;
use crate::runtime::{cuda, out};
use crate::track::Reachability;

/// Whether two words differ in their low 16 bits. If they do not, those bits may be a small field of a struct, and
/// the rest padding that still holds most of an old address.
pub(super) fn low_bits_differ(a: usize, b: usize) -> bool {
    a as u16 != b as u16
}

/// The decoys of one capture. That is never launched, so they take addresses and no memory.
#[derive(Default)]
pub(super) struct Decoys {
    live: Vec<*mut c_void>,
    /// How many nodes come before the closure's.
    nodes_before: usize,
}

impl Decoys {
    fn allocate(&mut self, bytes: usize, stream: sys::cudaStream_t) -> Result<*mut c_void> {
        self.nodes_before += 1;
        // SAFETY: the stream is live, and the output is a valid place.
        out(|address| unsafe { cuda!(cudaMallocAsync(address, bytes, stream)) })
    }

    /// Moves all later decoys and holes on by so many bytes.
    ///
    /// An allocation that fits in none of the graph's free ranges may start a new one, which is aligned whatever came
    /// before. So this first leaves one free range with room for them all.
    pub(super) fn shift(
        &mut self,
        bytes: usize,
        buffers: &[ResourceUse<'_>],
        holes: &BTreeMap<usize, usize>,
        stream: sys::cudaStream_t,
    ) -> Result<()> {
        let decoys: usize = buffers.iter().filter_map(decoy_size).sum();
        let holes: usize = holes
            .iter()
            .map(|(size, count)| (size + GRANULE) * count)
            .sum();
        let room = self.allocate(bytes + decoys + holes, stream)?;
        self.nodes_before += 1;
        free_all(&[room], stream)?;
        let gap = self.allocate(bytes, stream)?;
        self.live.push(gap);
        Ok(())
    }

    /// Another address for a buffer, with the same alignment and other low bits.
    pub(super) fn address_for(
        &mut self,
        buffer: &ResourceUse<'_>,
        stream: sys::cudaStream_t,
    ) -> Result<usize> {
        let Some(bytes) = decoy_size(buffer) else {
            return Ok(buffer.address());
        };
        let decoy = self.allocate(bytes, stream)?;
        self.live.push(decoy);
        let address = decoy.addr() + buffer.address().wrapping_sub(decoy.addr()) % GRANULE;
        if low_bits_differ(address, buffer.address()) {
            Ok(address)
        } else {
            Ok(address + GRANULE)
        }
    }

    /// Leaves free ranges of these sizes, with gaps between them, for the closure's allocations to fall into.
    ///
    /// CUDA would put those end to end, as it did the first time. A pointer to the start of one could then not be
    /// told from a pointer just past the end of another.
    pub(super) fn leave_holes(
        &mut self,
        counts: &BTreeMap<usize, usize>,
        stream: sys::cudaStream_t,
    ) -> Result<()> {
        let mut holes = Vec::new();
        for (&bytes, &count) in counts {
            for _ in 0..count {
                holes.push(self.allocate(bytes, stream)?);
                let gap = self.allocate(1, stream)?;
                self.live.push(gap);
            }
        }
        self.nodes_before += holes.len();
        free_all(&holes, stream)
    }

    /// Frees the decoys that are left after the closure. Returns how many nodes come before the closure's, and how
    /// many after.
    pub(super) fn free(&self, stream: sys::cudaStream_t) -> Result<[usize; 2]> {
        free_all(&self.live, stream)?;
        Ok([self.nodes_before, self.live.len()])
    }
}

/// The size of a buffer's decoy, or `None` if the buffer keeps its address. Host memory does, since a copy must know
/// which kind it is given, and so does a buffer that can still grow, which may span more than the device has.
fn decoy_size(buffer: &ResourceUse<'_>) -> Option<usize> {
    let resource = buffer.resource;
    let stays = resource.kind != MemoryKind::Device
        || resource.usable_and_held().0 < resource.bytes
        || buffer.span.is_empty();
    // The padding leaves room to choose its low bits, and keeps its end from being the start of something else.
    (!stays).then(|| buffer.span.len().next_multiple_of(GRANULE) + 3 * GRANULE)
}

fn free_all(decoys: &[*mut c_void], stream: sys::cudaStream_t) -> Result<()> {
    for &decoy in decoys {
        // SAFETY: the decoy was allocated in the stream's capture, and is freed once.
        unsafe { cuda!(cudaFreeAsync(decoy, stream)) }?;
    }
    Ok(())
}

/// Holes for the capture's allocations, on a device with so much `memory`.
///
/// One that fits its allocation exactly leaves no room for a neighbour. But all graphs together may span only about
/// twice the device's memory, so allocations of very many sizes share holes of a few.
pub(super) fn holes_within(
    nodes: &[CapturedNode],
    order: &Reachability,
    memory: usize,
) -> BTreeMap<usize, usize> {
    let total = |holes: &BTreeMap<usize, usize>| -> usize {
        holes.iter().map(|(size, count)| size * count).sum()
    };
    let exact = holes_for(nodes, order, |bytes| bytes);
    if total(&exact) <= memory / 4 {
        return exact;
    }
    let shared = holes_for(nodes, order, |bytes| bytes.next_power_of_two().min(memory));
    std::cmp::min_by_key(exact, shared, total)
}

/// For each size of hole, how many the capture's allocations can fill at once.
fn holes_for(
    nodes: &[CapturedNode],
    order: &Reachability,
    hole_for: impl Fn(usize) -> usize,
) -> BTreeMap<usize, usize> {
    let mut holes = BTreeMap::new();
    let (mut sizes, mut vacant) = (FxHashMap::default(), FxHashMap::<usize, usize>::default());
    for node in nodes {
        match node.work {
            ForeignWork::Allocate { bytes, .. } => {
                let size = hole_for(bytes).next_multiple_of(GRANULE);
                sizes.insert(node.word(0), size);
                match vacant.get_mut(&size) {
                    Some(count @ 1..) => *count -= 1,
                    _ => *holes.entry(size).or_default() += 1,
                }
            }
            // With branches, CUDA may be unable to give a freed range to the next allocation.
            ForeignWork::Free if order.chains() == 1 => {
                if let Some(size) = sizes.remove(&node.word(0)) {
                    *vacant.entry(size).or_default() += 1;
                }
            }
            _ => {}
        }
    }
    holes
}
