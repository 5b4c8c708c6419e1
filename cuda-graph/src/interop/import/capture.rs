//! Capturing a closure again and again, so that everything that can move has other addresses than the first time.

use std::sync::Arc;

use cuda_graph_sys::{self as sys, CUgraph_st};

use super::decoys::{Decoys, holes_within, low_bits_differ};
use super::node::{CapturedNode, GRANULE};
use super::order::order_of;
use super::read::read_capture;
use crate::device::{ResourceUse, Timeline};
use crate::error::{Result, bail};
use crate::raw::{ForeignKernel, ForeignWork};
use crate::record::{CaptureRules, ForeignCall, StreamCapture};
use crate::runtime::Owned;
use crate::track::{Access, Reachability, Span};

/// Each later capture moves the temporaries a granule further, so two are nearly always enough.
const MOST_LATER_CAPTURES: usize = 8;

/// The captures of one closure, which all have the same nodes and edges.
pub(super) struct Captures {
    /// The first capture, which is never launched. Libraries may tie what they make for it to its lifetime.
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

/// A declared buffer, as the closure was given it.
pub(super) struct LentBuffer {
    /// The buffer's real addresses, which the first capture saw.
    pub(super) span: Span,
    /// Where the later capture was told that the buffer starts.
    pub(super) later_start: usize,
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
    let (mut decoys, mut decoy_nodes) = (Decoys::default(), [0, 0]);
    let holes = holes_within(first, order, device.properties().totalGlobalMem);
    let again = StreamCapture::of_foreign(line, rules, |raw| {
        device.run(|| {
            if shift > 0 {
                decoys.shift(shift, uses, &holes, raw)?;
            }
            for (one, (address, _)) in uses.iter().zip(&mut moved) {
                *address = decoys.address_for(one, raw)?;
            }
            decoys.leave_holes(&holes, raw)
        })?;
        call(raw, &moved)?;
        decoy_nodes = device.run(|| decoys.free(raw))?;
        Ok(())
    })?;
    // SAFETY: the graph is ours alone.
    let nodes = device.run_relaxed(|| unsafe { read_capture(device, again.raw(), decoy_nodes) })?;
    check_same_work(first, &nodes)?;

    let lent = |(one, (later_start, _)): (&ResourceUse<'_>, _)| LentBuffer {
        span: one.addresses(),
        later_start,
        access: one.access,
    };
    Ok(LaterCapture {
        nodes,
        buffers: uses.iter().zip(moved).map(lent).collect(),
    })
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
