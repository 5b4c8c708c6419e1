//! Capturing a closure again and again, so that everything that can move has other addresses than the first time.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::Arc;

use cuda_graph_sys::{self as sys, CUgraph_st};
use rustc_hash::FxHashMap;

use super::node::{CapturedNode, GRANULE};
use super::order::order_of;
use super::read::read_capture;
use crate::device::{MemoryKind, ResourceUse, Timeline};
use crate::error::{Result, bail};
use crate::raw::{ForeignKernel, ForeignWork};
use crate::record::{CaptureRules, ForeignCall, StreamCapture};
use crate::runtime::{Owned, cuda, out};
use crate::track::{Access, Reachability, Span};

/// Each later capture moves the temporaries a granule further, so two are nearly always enough.
const MOST_LATER_CAPTURES: usize = 8;

/// The captures of one closure, which all have the same nodes and edges.
pub(super) struct Captures {
    /// The first, which is never launched. Libraries may tie what they make for it to its lifetime.
    pub(super) graph: Owned<CUgraph_st>,
    pub(super) first: Vec<CapturedNode>,
    /// The later captures, of which there is at least one. In some of them each temporary and each buffer that
    /// moved has other low bits.
    pub(super) later: Vec<LaterCapture>,
    pub(super) order: Reachability,
    /// The closure's local variables lay below this address on the stack.
    pub(super) stack_top: usize,
}

/// A capture after the first.
pub(super) struct LaterCapture {
    pub(super) nodes: Vec<CapturedNode>,
    pub(super) buffers: Vec<LentBuffer>,
}

impl Captures {
    /// The capture for which the closure ran last.
    pub(super) fn last(&self) -> &LaterCapture {
        self.later
            .last()
            .expect("the closure is captured at least twice")
    }
}

/// Whether two words differ in their low 16 bits. If they do not, those bits may be a small field of a struct, and
/// the rest padding that still holds most of an old address.
pub(super) fn low_bits_differ(a: usize, b: usize) -> bool {
    a as u16 != b as u16
}

/// A declared buffer, as the closure was given it.
pub(super) struct LentBuffer {
    /// The buffer's real addresses, which the first capture saw.
    pub(super) span: Span,
    /// Where the later capture was told that it starts.
    pub(super) second_start: usize,
    pub(super) access: Access,
}

pub(super) fn capture(
    line: &Arc<Timeline>,
    rules: CaptureRules,
    uses: &[ResourceUse<'_>],
    call: ForeignCall<'_>,
) -> Result<Captures> {
    let device = line.device();
    let real: Vec<_> = uses
        .iter()
        .map(|one| (one.address(), one.span.len()))
        .collect();
    let graph = StreamCapture::of_foreign(line, rules, |raw| call(raw, &real))?;
    // SAFETY: the graph is ours alone.
    let first = device.run_relaxed(|| unsafe { read_capture(device, graph.raw(), [0, 0]) })?;
    if first.is_empty() {
        bail!(
            Capture,
            "the closure captured nothing; it must issue its work on the stream that it is given. If it is \
             bound to another stream, name that with ImportOptions::stream"
        );
    }
    let order = order_of(&first)?;

    let is_allocation = |node: &&CapturedNode| matches!(node.work, ForeignWork::Allocate { .. });
    let mut unproven: Vec<_> = first.iter().filter(is_allocation).collect();
    let mut later = Vec::new();
    for shift in (0..MOST_LATER_CAPTURES).map(|count| count * GRANULE) {
        let capture = capture_again(line, rules, uses, (&first, &order), shift, call)?;
        unproven.retain(|node| !low_bits_differ(node.word(0), capture.nodes[node.index].word(0)));
        later.push(capture);
        if unproven.is_empty() {
            break;
        }
    }
    if let Some(node) = unproven.first() {
        return Err(node.refusal(
            "its address ended in the same bits in every capture, so its pointers cannot be found",
        ));
    }
    Ok(Captures {
        graph,
        first,
        later,
        order,
        stack_top: std::ptr::from_ref(&device).addr(),
    })
}

/// Captures the closure with decoys for its buffers, and with its temporaries `shift` bytes further on.
fn capture_again(
    line: &Arc<Timeline>,
    rules: CaptureRules,
    uses: &[ResourceUse<'_>],
    (first, order): (&[CapturedNode], &Reachability),
    shift: usize,
    call: ForeignCall<'_>,
) -> Result<LaterCapture> {
    let device = line.device();
    let mut moved: Vec<_> = uses.iter().map(|one| (0, one.span.len())).collect();
    // CUDA gives two graphs that are both alive different addresses for their allocations.
    let (mut decoys, holes) = (
        Decoys::default(),
        holes_within(first, order, device.properties().totalGlobalMem),
    );
    let again = StreamCapture::of_foreign(line, rules, |raw| {
        device.run(|| {
            if shift > 0 {
                decoys.shift(shift, uses, &holes, raw)?;
            }
            for (one, (address, _)) in uses.iter().zip(&mut moved) {
                *address = decoys.stand_in_for(one, raw)?;
            }
            decoys.leave_holes(&holes, raw)
        })?;
        call(raw, &moved)?;
        device.run(|| free_all(&decoys.live, raw))
    })?;
    let own_nodes = [decoys.nodes_before, decoys.live.len()];
    // SAFETY: the graph is ours alone.
    let nodes = device.run_relaxed(|| unsafe { read_capture(device, again.raw(), own_nodes) })?;
    check_same_work(first, &nodes)?;

    let lent = |(one, (second_start, _)): (&ResourceUse<'_>, _)| LentBuffer {
        span: one.addresses(),
        second_start,
        access: one.access,
    };
    Ok(LaterCapture {
        nodes,
        buffers: uses.iter().zip(moved).map(lent).collect(),
    })
}

/// Allocations that the library adds to a later capture. That is never launched, so they take addresses and
/// no memory.
#[derive(Default)]
struct Decoys {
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
    fn shift(
        &mut self,
        bytes: usize,
        buffers: &[ResourceUse<'_>],
        holes: &BTreeMap<usize, usize>,
        stream: sys::cudaStream_t,
    ) -> Result<()> {
        let stand_ins: usize = buffers.iter().filter_map(stand_in_size).sum();
        let holes: usize = holes
            .iter()
            .map(|(size, count)| (size + GRANULE) * count)
            .sum();
        let room = self.allocate(bytes + stand_ins + holes, stream)?;
        self.nodes_before += 1;
        free_all(&[room], stream)?;
        let gap = self.allocate(bytes, stream)?;
        self.live.push(gap);
        Ok(())
    }

    /// Another address for a buffer, with the same alignment and other low bits.
    fn stand_in_for(
        &mut self,
        buffer: &ResourceUse<'_>,
        stream: sys::cudaStream_t,
    ) -> Result<usize> {
        let Some(bytes) = stand_in_size(buffer) else {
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
    fn leave_holes(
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
}

/// Returns `None` for a buffer that keeps its address. Host memory does, since a copy must know which kind it is
/// given, and so does a buffer that can still grow, which may span more than the device has.
fn stand_in_size(buffer: &ResourceUse<'_>) -> Option<usize> {
    let resource = buffer.resource;
    let stays = resource.kind != MemoryKind::Device
        || resource.usable_and_held().0 < resource.bytes
        || buffer.span.is_empty();
    // The padding leaves room to choose its low bits, and keeps its end from being the start of something else.
    (!stays).then(|| buffer.span.len().next_multiple_of(GRANULE) + 3 * GRANULE)
}

fn free_all(decoys: &[*mut c_void], stream: sys::cudaStream_t) -> Result<()> {
    // SAFETY: each was allocated in the stream's capture, and is freed once.
    (decoys.iter()).try_for_each(|&decoy| unsafe { cuda!(cudaFreeAsync(decoy, stream)) })
}

/// Holes for the capture's allocations, on a device with so much `memory`.
///
/// One that fits its allocation exactly leaves no room for a neighbour. But all graphs together may span only about
/// twice the device's memory, so allocations of very many sizes share holes of a few.
fn holes_within(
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

fn check_same_work(first: &[CapturedNode], again: &[CapturedNode]) -> Result<()> {
    for (a, b) in first.iter().zip(again) {
        if a.work != b.work {
            if let (Some(old), Some(new)) = (a.kernel(), b.kernel())
                && differ_only_in_their_l2_windows(old, new)
            {
                return Err(a.refusal(
                    "its L2 window moved, and a window cannot follow a temporary or a declared buffer",
                ));
            }
            return Err(if a.title() == b.title() {
                a.varies("in a later capture its shape or its value changed")
            } else {
                a.varies(format_args!(
                    "in a later capture it was {} instead",
                    b.title()
                ))
            });
        }
        if a.sources != b.sources {
            return Err(a.varies("in a later capture it followed other nodes"));
        }
    }
    match first.get(again.len()).or(again.get(first.len())) {
        Some(extra) => Err(extra.varies("only one of two captures has it")),
        None => Ok(()),
    }
}

fn differ_only_in_their_l2_windows(a: &ForeignKernel, b: &ForeignKernel) -> bool {
    let window = sys::cudaLaunchAttributeID::cudaLaunchAttributeAccessPolicyWindow;
    let [in_a, in_b] =
        [a, b].map(|kernel| kernel.attributes.iter().filter(move |one| one.0 != window));
    (&a.function, a.config) == (&b.function, b.config) && in_a.eq(in_b)
}
