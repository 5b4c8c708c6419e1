//! Capturing a closure twice, so that everything that can move has another address the second time.

use std::collections::BTreeMap;
use std::ffi::c_void;

use cuda_graph_sys::{self as sys, CUgraph_st};
use rustc_hash::FxHashMap;

use super::node::{CapturedNode, CapturedWork, GRANULE};
use super::order::CaptureOrder;
use super::read::CaptureReader;
use crate::device::{Device, MemoryKind, ResourceUse, Stream};
use crate::error::{Result, bail};
use crate::queue::{CaptureRules, ForeignCall, StreamCapture};
use crate::runtime::{Owned, cuda, out};
use crate::track::{Access, Span};

/// Two captures of one closure, which have the same nodes and edges.
pub(super) struct Captures {
    /// The first. It is never launched, but libraries tie what their kernels need to its lifetime.
    pub(super) graph: Owned<CUgraph_st>,
    pub(super) first: Vec<CapturedNode>,
    pub(super) second: Vec<CapturedNode>,
    pub(super) order: CaptureOrder,
    pub(super) buffers: Vec<LentBuffer>,
}

/// A declared buffer, as the closure was given it.
pub(super) struct LentBuffer {
    /// Its real addresses, which the first capture saw.
    pub(super) span: Span,
    /// Where the second was told that it starts.
    pub(super) second_start: usize,
    pub(super) access: Access,
}

pub(super) fn capture_twice(
    device: Device,
    rules: CaptureRules,
    uses: &[ResourceUse<'_>],
    call: ForeignCall<'_>,
) -> Result<Captures> {
    let (stream, mut reader) = (Stream::new(&device)?, CaptureReader::new(device));
    let real: Vec<_> = uses
        .iter()
        .map(|one| (one.address(), one.span.len()))
        .collect();
    let graph = StreamCapture::of_foreign(&stream, rules, |raw| call(raw, &real))?;
    // SAFETY: the graph is ours alone.
    let first = device.run_relaxed(|| unsafe { reader.read(graph.raw(), [0, 0]) })?;
    if first.is_empty() {
        bail!(
            Capture,
            "the closure captured nothing; it must issue its work on the stream that it is given"
        );
    }
    let order = CaptureOrder::of(&first)?;

    // CUDA gives two graphs that are both alive different addresses for their allocations.
    let (mut decoys, mut moved) = (Decoys::default(), real.clone());
    let again = StreamCapture::of_foreign(&stream, rules, |raw| {
        device.run(|| {
            for (one, (address, _)) in uses.iter().zip(&mut moved) {
                *address = decoys.stand_in_for(one, raw)?;
            }
            decoys.leave_holes(&holes_for(&first, &order), raw)
        })?;
        call(raw, &moved)?;
        device.run(|| decoys.free(raw))
    })?;
    let own_nodes = [decoys.nodes_before, decoys.live.len()];
    // SAFETY: the graph is ours alone.
    let second = device.run_relaxed(|| unsafe { reader.read(again.raw(), own_nodes) })?;
    check_same_work(&first, &second)?;

    let lent = |(one, (second_start, _)): (&ResourceUse<'_>, _)| LentBuffer {
        span: Span::new(one.address(), one.span.len()),
        second_start,
        access: one.access,
    };
    Ok(Captures {
        graph,
        first,
        second,
        order,
        buffers: uses.iter().zip(moved).map(lent).collect(),
    })
}

/// Allocations that the library adds to the second capture. That is never launched, so they take addresses and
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

    /// Another address for a buffer, with the same alignment. Host memory keeps its own, since a copy must know
    /// which kind it is given, and so does a buffer that can still grow, which may span more than the device has.
    fn stand_in_for(
        &mut self,
        buffer: &ResourceUse<'_>,
        stream: sys::cudaStream_t,
    ) -> Result<usize> {
        let resource = buffer.resource;
        if resource.kind != MemoryKind::Device
            || resource.usable_and_held().0 < resource.bytes
            || buffer.span.is_empty()
        {
            return Ok(buffer.address());
        }
        // The padding keeps its end from being the start of something else.
        let decoy = self.allocate(buffer.span.len() + 2 * GRANULE, stream)?;
        self.live.push(decoy);
        Ok(decoy.addr() + buffer.address().wrapping_sub(decoy.addr()) % GRANULE)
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

    fn free(&self, stream: sys::cudaStream_t) -> Result<()> {
        free_all(&self.live, stream)
    }
}

fn free_all(decoys: &[*mut c_void], stream: sys::cudaStream_t) -> Result<()> {
    // SAFETY: each was allocated in the stream's capture, and is freed once.
    (decoys.iter()).try_for_each(|&decoy| unsafe { cuda!(cudaFreeAsync(decoy, stream)) })
}

/// For each size, how many holes the capture's allocations can fill at once.
fn holes_for(nodes: &[CapturedNode], order: &CaptureOrder) -> BTreeMap<usize, usize> {
    let mut holes = BTreeMap::new();
    let (mut sizes, mut vacant) = (FxHashMap::default(), FxHashMap::<usize, usize>::default());
    for node in nodes {
        match node.work {
            CapturedWork::Allocate { bytes } => {
                let size = bytes.next_multiple_of(GRANULE);
                sizes.insert(node.word(0), size);
                match vacant.get_mut(&size) {
                    Some(count @ 1..) => *count -= 1,
                    _ => *holes.entry(size).or_default() += 1,
                }
            }
            // With branches, CUDA may be unable to give a freed range to the next allocation.
            CapturedWork::Free if order.is_one_chain() => {
                if let Some(size) = sizes.remove(&node.word(0)) {
                    *vacant.entry(size).or_default() += 1;
                }
            }
            _ => {}
        }
    }
    holes
}

fn check_same_work(first: &[CapturedNode], second: &[CapturedNode]) -> Result<()> {
    const ADVICE: &str = "The closure must issue the same work each time, so run it once before the \
                          import if its first call loads or caches anything";
    for (a, b) in first.iter().zip(second) {
        if a.work != b.work {
            let how = match (a.kernel(), b.kernel()) {
                (Some(a), Some(b)) if a.function.same(&b.function) && a.config == b.config => {
                    "a launch attribute changed. An L2 window cannot be moved with a temporary or a declared buffer".into()
                }
                _ if a.work.to_string() == b.work.to_string() => format!("its shape or its value changed. {ADVICE}"),
                _ => format!("it was {} instead. {ADVICE}", b.work),
            };
            return Err(a.refusal(format_args!("in the second capture {how}")));
        }
        if a.sources != b.sources {
            return Err(a.refusal(format_args!(
                "in the second capture it followed other nodes. {ADVICE}"
            )));
        }
    }
    match first.get(second.len()).or(second.get(first.len())) {
        Some(extra) => Err(extra.refusal(format_args!(
            "only one of the two captures has it. {ADVICE}"
        ))),
        None => Ok(()),
    }
}
