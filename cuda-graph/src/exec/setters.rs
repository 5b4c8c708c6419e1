//! Patching one node of an exec, by its id.

use bytemuck::Pod;

use super::GraphExec;
use super::change::Via;
use super::description::Edit;
use super::exec::ExecState;
use crate::device::SharedUse;
use crate::error::{Error, Refusal, Result, bail};
use crate::graph::Graph;
use crate::kernel::{ArgKind, KernelInfo, LaunchConfig};
use crate::memory::{Region, Source, Target};
use crate::node_id::NodeId;
use crate::op::{
    Action, Arg, KernelArg, KernelArgs, Op, ValueBytes, given, may_hold_address, positions_of,
};
use crate::plan::{NodeChange, NodeWork, OpDiff, PlanDiff, PlanOrigin};
use crate::queue::{FillElement, with_copy, with_fill};

/// A patch affects later launches only, and releases what it replaces once earlier ones are done.
/// One that is refused changes nothing. New operands must be of the same kind of memory, and must
/// not share data with a node that the graph's edges leave unordered.
///
/// ```
/// # use cuda_graph::{prelude::*, GraphOptions};
/// # cuda_graph_sim::init();
/// # let device = Device::new(0)?;
/// # let stream = Stream::new(&device)?;
/// let mut values = stream.alloc::<u32>(2)?;
/// let (graph, fill) = Graph::record_with(&device, GraphOptions::new(), |q| q.fill(&mut values, 1))?;
/// let exec = graph.instantiate()?;
/// exec.set_fill(fill, &mut values, 2)?;
/// exec.launch(&stream)?;
/// assert_eq!(stream.download(&values)?, [2, 2]);
/// # Ok::<(), cuda_graph::Error>(())
/// ```
impl GraphExec {
    /// Replaces all the arguments of the kernel at `node`, for later launches.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the arguments do not match the
    /// kernel's parameters. [`Refused`](crate::ErrorKind::Refused) if the node is not a kernel, or
    /// the [change](Self#changing-an-exec) needs an edge that the graph lacks.
    ///
    /// # Safety
    /// The launch still meets the contract of [`Queue::launch`](crate::Queue::launch).
    #[doc(
        alias = "cudaGraphExecKernelNodeSetParams",
        alias = "cudaGraphExecNodeSetParams"
    )]
    pub unsafe fn set_args(&self, node: NodeId, args: impl KernelArgs) -> Result<()> {
        args.with_kernel_args(|given| {
            Op::check_real(given)?;
            self.set(node, |old| {
                let kernel = kernel(old)?;
                if !args.kinds_fit(kernel) {
                    args.check(kernel)?;
                }
                let work = |args: &[Arg<'_>]| NodeWork::new(Op::new(&old.action, args), None);
                Ok(kernel.with_implied(given, work))
            })
        })
    }

    /// Replaces one argument of the kernel at `node`, for later launches. `index` counts the
    /// arguments that the kernel was given, from 0.
    ///
    /// # Errors
    /// As for [`set_args`](Self::set_args), and
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if there is no argument at `index`.
    ///
    /// # Safety
    /// The launch still meets the contract of [`Queue::launch`](crate::Queue::launch).
    pub unsafe fn set_arg(&self, node: NodeId, index: usize, arg: impl KernelArg) -> Result<()> {
        self.change(|state| state.set_arg(node, index, &arg.kernel_arg(), arg.kind(), arg.fields()))
    }

    /// Replaces the grid, block and shared memory of the kernel at `node`, for later launches.
    ///
    /// # Errors
    /// [`Refused`](crate::ErrorKind::Refused) if the node is not a kernel, or any other option of
    /// `config` differs from the node's.
    ///
    /// # Safety
    /// The launch still meets the contract of [`Queue::launch`](crate::Queue::launch).
    pub unsafe fn set_config(&self, node: NodeId, config: LaunchConfig) -> Result<()> {
        self.change_config(node, |current| *current = replacing(current, config))
    }

    pub(crate) fn change_config(
        &self,
        node: NodeId,
        mut change: impl FnMut(&mut LaunchConfig),
    ) -> Result<()> {
        self.set(node, |old| {
            kernel(old)?;
            let mut work = old.clone();
            if let Action::Kernel(_, current) = &mut work.action {
                change(current);
            }
            Ok(work)
        })
    }

    /// Replaces the source and the target of the copy or upload at `node`, for later launches.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the lengths differ, and
    /// [`Refused`](crate::ErrorKind::Refused) if the change
    /// [cannot be made in place](Self#changing-an-exec).
    #[doc(alias = "cudaGraphExecMemcpyNodeSetParams1D")]
    pub fn set_copy<T: Pod>(
        &self,
        node: NodeId,
        source: &impl Source<T>,
        target: &mut impl Target<T>,
    ) -> Result<()> {
        with_copy::<T, _>(source.region(), target.region(), |op| self.set_op(node, op))
    }

    /// Replaces the target and the value of the fill at `node`, for later launches.
    ///
    /// # Errors
    /// [`Refused`](crate::ErrorKind::Refused) if the change
    /// [cannot be made in place](Self#changing-an-exec).
    #[doc(alias = "cudaGraphExecMemsetNodeSetParams")]
    pub fn set_fill<T: Pod>(
        &self,
        node: NodeId,
        target: &mut impl Target<T>,
        value: T,
    ) -> Result<()> {
        self.set_fill_region(node, target.region(), FillElement::of(&value))
    }

    pub(crate) fn set_fill_region(
        &self,
        node: NodeId,
        target: Region<'_>,
        element: FillElement<'_>,
    ) -> Result<()> {
        with_fill(self.device(), false, target, element, |op| {
            self.set_op(node, op)
        })
    }

    /// Replaces the [child graph](crate::Queue::child) at `node` with a graph of the same shape,
    /// for later launches.
    ///
    /// # Errors
    /// [`Refused`](crate::ErrorKind::Refused) if the shape differs, or the
    /// [change](Self#changing-an-exec) needs an edge that the parent lacks.
    #[doc(alias = "cudaGraphExecChildGraphNodeSetParams")]
    pub fn set_child(&self, node: NodeId, graph: &Graph) -> Result<()> {
        self.device().expect(graph.device(), "graph")?;
        self.set(node, |_| Ok(graph.as_child()))
    }

    fn set_op(&self, node: NodeId, op: Op<'_>) -> Result<()> {
        Op::check_real(op.args)?;
        self.change(|state| {
            state.refuse_if_imported(node)?;
            state.set(node, |_| Ok(NodeWork::new(op, None)))
        })
    }

    fn set(&self, node: NodeId, mut new: impl FnMut(&NodeWork) -> Result<NodeWork>) -> Result<()> {
        self.change(|state| state.set(node, &mut new))
    }
}

/// `new`, with the priority of `old` if it names none. A capture may have given `old` its stream's priority.
pub(super) fn replacing(old: &LaunchConfig, mut new: LaunchConfig) -> LaunchConfig {
    new.attributes.priority = new.attributes.priority.or(old.attributes.priority);
    new
}

fn kernel(work: &NodeWork) -> Result<&KernelInfo> {
    launch(work).map(|(kernel, _)| kernel)
}

pub(super) fn launch(work: &NodeWork) -> Result<(&KernelInfo, &LaunchConfig)> {
    match &work.action {
        Action::Kernel(kernel, config) => Ok((kernel, config)),
        _ => Err(Error::refused(
            Refusal::NodeKind,
            "it is not one of the library's kernel nodes",
        )),
    }
}

/// Checks the kind of the argument that follows those `before` it, of which not all fill a parameter.
#[inline]
fn check_kind(kernel: &KernelInfo, before: &[Arg<'_>], kind: Option<ArgKind>) -> Result<()> {
    kernel.check_kind(before.iter().filter_map(Arg::size).count(), kind)
}

impl ExecState {
    /// The index of a node, which the instance can then be asked to change.
    pub(super) fn locate(&mut self, node: NodeId) -> Result<usize> {
        let index = self.description.index_of(node)?;
        self.make_nodes_settable().map(|()| index)
    }

    /// Safe code must not change the insides of other code's work, which nobody could have vouched for.
    pub(super) fn refuse_if_imported(&self, node: NodeId) -> Result<()> {
        if self.plan().origin == PlanOrigin::Import {
            let advice = "it is a part of imported work; rebind the declared buffers instead";
            return Err(Error::refused(Refusal::Unsupported, advice).at(node));
        }
        Ok(())
    }

    fn set_arg(
        &mut self,
        id: NodeId,
        at: usize,
        arg: &Arg<'_>,
        kind: Option<ArgKind>,
        fields: &[Arg<'static>],
    ) -> Result<()> {
        let node = self.locate(id)?;
        let NodeWork { action, args, .. } = &self.plan().nodes[node].work;
        match (action, args.get(at), arg) {
            (Action::Kernel(kernel, _), Some(Arg::Value(old)), Arg::Value(new))
                if old.len() == new.len()
                    && fields.is_empty()
                    && !(may_hold_address(old) || may_hold_address(new))
                    && positions_of(args, at) == Some(at..at + 1) =>
            {
                check_kind(kernel, &args[..at], kind).map_err(|error| error.at(id))?;
                let value = Arg::Value(ValueBytes::copy_of(new));
                self.apply(Edit::Value { node, at, value }, Via::SetNodes)
                    .map(drop)
            }
            _ => self.replace_arg(id, at, arg, kind, fields),
        }
    }

    #[inline(never)]
    fn replace_arg(
        &mut self,
        node: NodeId,
        at: usize,
        arg: &Arg<'_>,
        kind: Option<ArgKind>,
        fields: &[Arg<'static>],
    ) -> Result<()> {
        let new = [&[arg.to_static()], fields].concat();
        Op::check_real(&new)?;
        self.set(node, |old| {
            let kernel = kernel(old)?;
            let given = given(&old.args);
            let Some(places) = positions_of(given, at) else {
                bail!(
                    InvalidArgument,
                    "there is no argument {at}: the kernel was given {}",
                    (given.iter().filter(|arg| !matches!(arg, Arg::Field(..)))).count()
                );
            };
            check_kind(kernel, &given[..places.start], kind)?;
            let mut args = given.to_vec();
            args.splice(places, new.iter().cloned());
            Ok(kernel.with_implied(&args, |args| {
                NodeWork::new(Op::new(&old.action, args), None)
            }))
        })
    }

    pub(super) fn set(
        &mut self,
        node: NodeId,
        new: impl FnOnce(&NodeWork) -> Result<NodeWork>,
    ) -> Result<()> {
        let index = self.locate(node)?;
        let work = new(&self.plan().nodes[index].work).map_err(|error| error.at(node))?;
        let mut change = NodeChange { index, work };
        self.check_patch(&change).map_err(|error| error.at(node))?;
        self.patch_by_hand(std::slice::from_mut(&mut change))
    }

    /// Refuses a change unless CUDA can make it, and the node's edges suffice for it.
    fn check_patch(&mut self, change: &NodeChange) -> Result<()> {
        let (old, work) = (&self.plan().nodes[change.index].work, &change.work);
        work.op().check(self.plan().device)?;
        let in_child = || PlanDiff::of(old.child.as_ref()?, work.child.as_ref()?).refusal();
        if let Some(reason) = OpDiff::of(old.op(), work.op()).refusal().or_else(in_child) {
            let advice = "record again and use update_or_rebuild";
            return Err(Error::refused(reason, advice));
        }
        if (old.uses().map(SharedUse::identity)).eq(work.uses().map(SharedUse::identity)) {
            return Ok(());
        }
        self.check_edges(change)
    }

    fn check_edges(&mut self, change: &NodeChange) -> Result<()> {
        let plan = self.description.plan();
        if (change.work.uses()).any(|one| plan.layout.memory.overlaps(one.resource.slot, one.span))
        {
            let advice = "the child's scratch overlaps its parent's; give it an arena of its own";
            return Err(Error::refused(Refusal::MissingEdge, advice));
        }
        match self.uses.index(plan).unordered_rival(plan, change) {
            Some(rival) => Err(Error::refused(
                Refusal::MissingEdge,
                format_args!(
                    "it would share data with {}, and no path orders the two; record again and use update_or_rebuild",
                    plan.id_of(rival as usize)
                ),
            )),
            None => Ok(()),
        }
    }

    pub(super) fn patch_by_hand(&mut self, changes: &mut [NodeChange]) -> Result<()> {
        for one in changes.iter().flat_map(|change| change.work.uses()) {
            one.resource.check_allowed(one.access)?;
        }
        if !changes.is_empty() {
            self.apply(Edit::Work(changes), Via::SetNodes)?;
            self.description.note_patched_by_hand();
        }
        Ok(())
    }
}
