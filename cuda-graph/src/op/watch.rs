//! Checking that a kernel or a foreign call leaves its `&` buffers as they were, under `CUDA_GRAPH_CHECK=1`.
//!
//! A kernel of the library's hashes those buffers just before the work and just after it. In a graph the three
//! become one child node, so the plan, its edges and its patches are the same as without the check.

use std::sync::Arc;

use cuda_graph_sys as sys;

use super::{Action, Arg, NodeParams, Op, given, regions, set_attributes, with_params};
use crate::device::{Device, Timeline};
use crate::error::Result;
use crate::kernel::{Builtin, Kernel, LaunchConfig, readable_name};
use crate::memory::Region;
use crate::raw::{GraphSummary, RawGraph, RawNode};
use crate::runtime::{Owned, check_mode, cuda};
use crate::track::{Access, Span};

/// As many as the kernel's list has room for. An operation's later buffers are not checked.
const MOST_WATCHED: usize = 160;
/// Marks a length in that list as the address from which the kernel reads the length.
const LENGTH_IS_AT: usize = 1 << 63;
const BLOCKS_PER_BUFFER: u32 = 64;

/// The `&` buffers of one operation.
pub(crate) struct InputWatch {
    kernel: &'static Kernel,
    /// For each: its address, its length, and the address of its flag.
    list: Vec<[usize; 3]>,
}

#[derive(Clone, Copy)]
pub(crate) enum WatchStep {
    Before,
    After,
}

impl InputWatch {
    /// Loads the kernel, if it will be needed. That cannot wait until a node is set, under an exec's lock.
    pub(crate) fn prepare(device: Device) -> Result<()> {
        if check_mode() {
            Builtin::Watch.on(device)?;
        }
        Ok(())
    }

    /// Whether `op` is checked when it is issued, or first made into a node.
    #[inline]
    pub(crate) fn applies_to(op: Op<'_>) -> bool {
        check_mode()
            && match op.action {
                // An import only guesses which memory is read. A kernel that sets a condition stays in its own graph.
                // A hash before a programmatic launch would keep it from starting early, and so hide its races.
                Action::Kernel(function, config) => {
                    !function.is_driver_function
                        && !config.attributes.programmatic
                        && regions(given(op.args)).all(|(region, _)| region.kind().is_memory())
                }
                action => matches!(action, Action::Foreign(_)),
            }
    }

    /// The watch for `op`, if it is checked.
    #[inline]
    pub(crate) fn of(
        device: Device,
        op: Op<'_>,
        address: &dyn Fn(&Region<'_>) -> usize,
    ) -> Result<Option<Self>> {
        Self::applies_to(op)
            .then(|| Self::new(device, op, address))
            .transpose()
    }

    #[cold]
    fn new(device: Device, op: Op<'_>, address: &dyn Fn(&Region<'_>) -> usize) -> Result<Self> {
        let memory = || regions(op.args).filter(|(region, _)| region.kind().is_memory());
        let span = |region: &Region<'_>| Span::new(address(region), region.usable_len());
        let mut list = Vec::new();
        let given = match op.action {
            Action::Kernel(..) => given(op.args),
            _ => op.args,
        };
        let arguments = given.chunk_by(|_, next| matches!(next, Arg::Field(..)));
        for (index, argument) in arguments.enumerate() {
            for (region, access) in
                regions(argument).filter(|(region, _)| region.kind().is_memory())
            {
                let own = span(region);
                if access == Access::Write
                    || list.len() == MOST_WATCHED
                    || memory()
                        .any(|(other, access)| access == Access::Write && span(other).overlaps(own))
                {
                    continue;
                }
                let suspect = match op.action {
                    Action::Kernel(function, _) => {
                        format!(
                            "argument {index} of kernel {:?}",
                            readable_name(&function.name)
                        )
                    }
                    _ => format!("buffer {index} of a foreign call"),
                };
                let suspect = match region.resource().and_then(|resource| resource.name()) {
                    Some(name) => format!("{suspect} ({name:?})"),
                    None => suspect,
                };
                // A graph outlives the length that a growing buffer has now.
                let growing = (region.resource())
                    .filter(|one| own.len() < one.bytes && region.span.len() == one.bytes);
                let cell = growing.map(|one| device.length_of(one)).transpose()?;
                let length = cell.flatten().map_or(own.len(), |cell| cell | LENGTH_IS_AT);
                list.push([own.start, length, device.flag_for(suspect)?]);
            }
        }
        let kernel = Builtin::Watch.on(device)?;
        Ok(Self { kernel, list })
    }

    fn with_op<T>(&self, step: WatchStep, call: impl FnOnce(Op<'_>) -> T) -> T {
        let mut list = [[0usize; 3]; MOST_WATCHED];
        list[..self.list.len()].copy_from_slice(&self.list);
        let config = LaunchConfig::new((BLOCKS_PER_BUFFER, self.list.len().max(1) as u32), 256);
        let step = step as u32;
        let args = [Arg::value(&list), Arg::value(&step)];
        call(Op::new(&self.kernel.action(config), &args))
    }

    /// Runs `work`, which issues the operation on `line`, between the two steps of `watch` if there is one.
    ///
    /// # Safety
    /// The stream is live, and the caller holds the buffers for it.
    #[inline]
    pub(crate) unsafe fn around<T>(
        watch: Option<&Self>,
        line: &Arc<Timeline>,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let Some(watch) = watch.filter(|watch| !watch.list.is_empty()) else {
            return work();
        };
        // SAFETY: the caller's promise. The kernel reads only the buffers, and writes only their flags.
        let issue = |step| watch.with_op(step, |op| unsafe { op.enqueue(line) });
        issue(WatchStep::Before)?;
        let value = work()?;
        // The work has been issued, so an error now would invite the caller to issue it twice. The next wait
        // reports it instead.
        if let Err(error) = issue(WatchStep::After) {
            watch.kernel.device().note_unchecked(error);
        }
        Ok(value)
    }

    /// # Safety
    /// `graph` is live, no other thread uses it, `deps` are its nodes, and its owner keeps the buffers alive.
    pub(crate) unsafe fn add_node(
        &self,
        step: WatchStep,
        graph: sys::cudaGraph_t,
        deps: &[RawNode],
    ) -> Result<RawNode> {
        // SAFETY: the caller's promise.
        let add = |mut params: NodeParams<'_>| unsafe { params.add_node(graph, deps, &[]) };
        self.with_op(step, |op| with_params(op, &|_| 0, add))
    }

    /// A graph of three nodes, to take the place of `op`: it, and the steps on either side.
    #[cold]
    pub(crate) fn graph_around(
        device: Device,
        op: Op<'_>,
        address: &impl Fn(&Region<'_>) -> usize,
    ) -> Result<Arc<RawGraph>> {
        let watch = Self::new(device, op, address)?;
        // SAFETY: the graph is new and ours alone. Whoever copies it keeps alive what `op` uses.
        unsafe {
            let graph = Owned::create(|raw| cuda!(cudaGraphCreate(raw, 0)))?;
            let before = watch.add_node(WatchStep::Before, graph.raw(), &[])?;
            let work = with_params(op, address, |mut params| {
                params.add_node(graph.raw(), &[before], &[])
            })?;
            set_attributes(work, op, address)?;
            watch.add_node(WatchStep::After, graph.raw(), &[work])?;
            Ok(RawGraph::new(graph, GraphSummary::default()))
        }
    }
}
