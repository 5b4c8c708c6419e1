//! Testing an import's overlap, by running its nodes one at a time in other orders.
//!
//! A launch that gives the right result proves little, since the GPU tends to keep the order of issue anyway. An
//! order that is chosen to differ shows a missing edge every time.

use std::collections::BinaryHeap;

use cuda_graph_sys as sys;

use super::contents::Contents;
use super::node::CapturedNode;
use crate::device::Stream;
use crate::error::{Error, ErrorKind, Result, bail};
use crate::op::Arg;
use crate::plan::{NodeHandles, Plan};
use crate::queue::issue_foreign;
use crate::raw::{Fact, ForeignWork, RawNode};
use crate::runtime::{Owned, copying, cuda, retry_once};
use crate::track::{Span, Usage};

/// Fails if `overlapped` can give other results than `in_order`. Both are plans of the captured `nodes`.
pub(super) fn check_overlap(
    stream: &Stream,
    nodes: &[CapturedNode],
    in_order: &Plan,
    overlapped: &Plan,
    buffers: &[Arg<'_>],
) -> Result<()> {
    let declared = buffers.iter().filter_map(Arg::as_use);
    let declared = declared.map(|one| one.addresses());
    let outside = overlapped.facts.iter().filter_map(|(_, fact)| match fact {
        Fact::PointsInto { allocation, .. } => Some(allocation.span()),
        _ => None,
    });
    let addresses = Usage::writing(declared.chain(outside));
    let is_planned = |node: &&CapturedNode| {
        matches!(
            node.work,
            ForeignWork::Kernel(_) | ForeignWork::Copy(_) | ForeignWork::Fill(_)
        )
    };
    let nodes: Vec<_> = nodes.iter().filter(is_planned).collect();
    let args = [in_order.as_args(), overlapped.as_args()].concat();
    issue_foreign(stream, &args, &mut |raw, _| {
        let _relaxed = stream.device().relax()?;
        let trial = OverlapTrial {
            stream: raw,
            // SAFETY: the stream is ours. The plans' own memory is held, and the caller vouches for the rest.
            start: unsafe { Contents::read(&addresses, raw) }?,
            addresses: &addresses,
            nodes: &nodes,
            in_order,
            overlapped,
        };
        let verdict = trial.judge();
        // SAFETY: as above.
        let restored = retry_once(|| unsafe { trial.start.restore(raw) });
        verdict.and(restored)
    })
}

/// Runs of the work that all start from the same contents. It exists only while its stream and its memory are held.
struct OverlapTrial<'a> {
    stream: sys::cudaStream_t,
    addresses: &'a Usage,
    start: Contents,
    /// The captured node behind each of the plans' first nodes. Any others do nothing.
    nodes: &'a [&'a CapturedNode],
    in_order: &'a Plan,
    overlapped: &'a Plan,
}

impl OverlapTrial<'_> {
    fn judge(&self) -> Result<()> {
        let captured: Vec<usize> = (0..self.nodes.len()).collect();
        let expected = self.results_in_order(&captured)?;
        if self.memory_holds(&self.start)? {
            bail!(
                Check,
                "the overlap cannot be checked, since the work changes none of the memory that it points at. Give it \
                 inputs that it has not run on yet"
            );
        }
        if !self.gives(self.in_order, &captured, &expected)? {
            bail!(
                Check,
                "the overlap cannot be checked, since two runs in the capture's own order give different results. \
                 Sums by floating-point atomics do that, and so does a change to memory that no node points at"
            );
        }
        // Overlap also ends each temporary with the last node that points at it, and reuses its memory.
        if !self.gives(self.overlapped, &captured, &expected)? {
            drop(expected);
            let node = last_that_holds(captured.len(), |count| {
                let expected = self.results_in_order(&captured[..count])?;
                self.gives(self.overlapped, &captured[..count], &expected)
            })?;
            return Err(failure(format!(
                "the results first differ at {}. That node or an earlier one uses a temporary that its arguments do \
                 not show, after its memory has gone to another",
                self.describe(node)
            )));
        }
        let reversed = most_different_order(self.overlapped, captured.len());
        if self.gives(self.overlapped, &reversed, &expected)? {
            return Ok(());
        }
        let [first, second] = self.swapped_pair(&reversed, &expected)?;
        Err(failure(format!(
            "the results change if {} runs before {}. The two share memory that their arguments do not show",
            self.describe(second),
            self.describe(first)
        )))
    }

    /// Two nodes that give the `expected` results one way round, and not the other. `wrong` is an order that does not.
    fn swapped_pair(&self, wrong: &[usize], expected: &Contents) -> Result<[usize; 2]> {
        // The more nodes keep their places at the front, the nearer this is to the capture's order.
        let keeping = |count: usize| -> Vec<usize> {
            let rest = wrong.iter().copied().filter(|&node| node >= count);
            (0..count).chain(rest).collect()
        };
        let is_right = |order: &[usize]| self.gives(self.overlapped, order, expected);
        let first = last_that_holds(wrong.len(), |count| Ok(!is_right(&keeping(count))?))?;
        let order = keeping(first);
        let overtakers = order[first..]
            .iter()
            .take_while(|&&node| node != first)
            .count();
        let harmless = last_that_holds(overtakers, |count| {
            let mut order = order.clone();
            order[first + count..=first + overtakers].rotate_right(1);
            is_right(&order)
        })?;
        Ok([first, order[first + harmless]])
    }

    fn describe(&self, index: usize) -> String {
        let node = self.nodes[index];
        format!("node {} of the capture ({})", node.index, node.title())
    }

    fn results_in_order(&self, order: &[usize]) -> Result<Contents> {
        self.run(self.in_order, order)?;
        // SAFETY: see the type.
        unsafe { Contents::read(self.addresses, self.stream) }
    }

    fn gives(&self, plan: &Plan, order: &[usize], expected: &Contents) -> Result<bool> {
        self.run(plan, order)?;
        self.memory_holds(expected)
    }

    fn memory_holds(&self, expected: &Contents) -> Result<bool> {
        // A kernel may store a temporary's address, which is another in each plan.
        let is_in =
            |plan, word| scratch_of(plan).any(|span| (span.start..=span.end).contains(&word));
        let are_alike = |old, new| is_in(self.in_order, old) && is_in(self.overlapped, new);
        // SAFETY: see the type.
        unsafe { expected.are_current(self.stream, are_alike) }
    }

    /// Runs these nodes of `plan` as a chain, and waits for them.
    fn run(&self, plan: &Plan, order: &[usize]) -> Result<()> {
        // SAFETY: see the type. The graph and the exec are ours alone, and the plan's edges allow the order.
        unsafe {
            self.start.restore(self.stream)?;
            // What the last run left in a temporary would be just what a node that starts too early needs.
            for span in scratch_of(plan) {
                cuda!(cudaMemsetAsync(
                    span.start as *mut _,
                    0,
                    span.len(),
                    self.stream
                ))?;
            }
            let graph = Owned::create(|raw| cuda!(cudaGraphCreate(raw, 0)))?;
            let (mut handles, mut last) = (NodeHandles::default(), None::<RawNode>);
            handles.prepare(plan, graph.raw())?;
            for &index in order {
                last = Some(handles.add(plan, graph.raw(), index, last.as_slice(), &[])?);
            }
            let mut params = sys::cudaGraphInstantiateParams::default();
            let exec = Owned::create(|raw| {
                copying(|| {
                    cuda!(cudaGraphInstantiateWithParams(
                        raw,
                        graph.raw(),
                        &mut params
                    ))
                })
            })?;
            cuda!(cudaGraphLaunch(exec.raw(), self.stream))?;
            cuda!(cudaStreamSynchronize(self.stream))
        }
    }
}

fn failure(finding: String) -> Error {
    let message = format!(
        "the work cannot overlap: {finding}. A texture does that, and so does an array of pointers, as batched cuBLAS \
         takes. Import the work without overlap"
    );
    Error::new(ErrorKind::Check, message)
}

/// The addresses of each temporary that has any.
fn scratch_of(plan: &Plan) -> impl Iterator<Item = Span> {
    let all = plan.layout.addresses.iter().zip(&plan.scratch);
    all.filter(|&(&address, _)| address != 0)
        .map(|(&address, request)| Span::new(address, request.bytes))
}

/// The first `count` nodes, with the latest that is ready always taken next.
fn most_different_order(plan: &Plan, count: usize) -> Vec<usize> {
    let (mut followers, mut awaited) = (vec![Vec::new(); count], Vec::new());
    for (index, node) in plan.nodes[..count].iter().enumerate() {
        let deps = plan.deps(node);
        awaited.push(deps.len());
        for dep in deps {
            followers[dep as usize].push(index);
        }
    }
    let mut ready: BinaryHeap<usize> = (0..count).filter(|&node| awaited[node] == 0).collect();
    let mut order = Vec::with_capacity(count);
    while let Some(node) = ready.pop() {
        order.push(node);
        for &follower in &followers[node] {
            awaited[follower] -= 1;
            if awaited[follower] == 0 {
                ready.push(follower);
            }
        }
    }
    order
}

/// A number for which `holds` is true, and for the next false. It is known to be true for 0, and false for `end`.
fn last_that_holds(mut end: usize, holds: impl Fn(usize) -> Result<bool>) -> Result<usize> {
    let mut last = 0;
    while last + 1 < end {
        let middle = last.midpoint(end);
        if holds(middle)? {
            last = middle;
        } else {
            end = middle;
        }
    }
    Ok(last)
}
