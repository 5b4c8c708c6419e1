//! Patching one node of an exec, by its id.

use std::sync::Arc;

use bytemuck::Pod;

use super::exec::State;
use super::instance::Instance;
use super::{Graph, GraphExec};
use crate::error::{Error, Refusal, Result, bail};
use crate::kernel::{KernelArg, KernelArgs, LaunchConfig};
use crate::memory::{Arg, Source, Target};
use crate::node_id::NodeId;
use crate::op::{Action, Op};
use crate::queue::{Change, Work, with_copy, with_fill};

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
    /// Replaces all of a kernel's arguments.
    ///
    /// # Safety
    /// The launch still meets the contract of [`Queue::launch`](crate::Queue::launch).
    #[doc(
        alias = "cudaGraphExecKernelNodeSetParams",
        alias = "cudaGraphExecNodeSetParams"
    )]
    pub unsafe fn set_args(&self, node: NodeId, args: impl KernelArgs) -> Result<()> {
        args.with_kernel_args(|args| {
            Op::check_real(args)?;
            self.set(node, |old| {
                Ok(Work::new(
                    Op {
                        action: &kernel(old)?.action,
                        args,
                    },
                    None,
                ))
            })
        })
    }

    /// Replaces the argument at `index` among those that the kernel was given.
    ///
    /// # Safety
    /// The launch still meets the contract of [`Queue::launch`](crate::Queue::launch).
    pub unsafe fn set_arg(&self, node: NodeId, index: usize, arg: impl KernelArg) -> Result<()> {
        self.change(|state| state.set_arg(node, index, &arg.kernel_arg()))
    }

    /// Replaces a kernel's grid, block and shared memory. Its other options must stay as they are.
    ///
    /// # Safety
    /// The launch still meets the contract of [`Queue::launch`](crate::Queue::launch).
    pub unsafe fn set_config(&self, node: NodeId, mut config: LaunchConfig) -> Result<()> {
        self.set(node, |old| {
            let mut work = kernel(old)?.clone();
            if let Action::Kernel(_, current) = &mut work.action {
                // A capture may have given it the stream's.
                config.attributes.priority =
                    config.attributes.priority.or(current.attributes.priority);
                *current = config;
            }
            Ok(work)
        })
    }

    /// Replaces the operands of a copy or an upload.
    #[doc(alias = "cudaGraphExecMemcpyNodeSetParams1D")]
    pub fn set_copy<T: Pod>(
        &self,
        node: NodeId,
        source: &impl Source<T>,
        target: &mut impl Target<T>,
    ) -> Result<()> {
        with_copy::<T, _>(source.region(), target.region(), |op| self.set_op(node, op))
    }

    /// Replaces the target and the value of a fill.
    #[doc(alias = "cudaGraphExecMemsetNodeSetParams")]
    pub fn set_fill<T: Pod>(
        &self,
        node: NodeId,
        target: &mut impl Target<T>,
        value: T,
    ) -> Result<()> {
        with_fill(self.device(), false, target.region(), value, |op| {
            self.set_op(node, op)
        })
    }

    /// Replaces a child with a graph of the same shape.
    #[doc(alias = "cudaGraphExecChildGraphNodeSetParams")]
    pub fn set_child(&self, node: NodeId, graph: &Graph) -> Result<()> {
        self.device().expect(graph.device(), "graph")?;
        self.set(node, |_| Ok(graph.as_child()))
    }

    fn set_op(&self, node: NodeId, op: Op<'_>) -> Result<()> {
        Op::check_real(op.args)?;
        self.set(node, |_| Ok(Work::new(op, None)))
    }

    fn set(&self, node: NodeId, new: impl FnOnce(&Work) -> Result<Work>) -> Result<()> {
        self.change(|state| state.set(node, new))
    }
}

fn kernel(work: &Work) -> Result<&Work> {
    match work.action {
        Action::Kernel(..) => Ok(work),
        _ => Err(Error::refused(
            Refusal::NodeKind,
            "it is not one of the library's kernel nodes",
        )),
    }
}

impl State {
    /// The index of a node, which the instance can then be asked to change.
    pub(super) fn locate(&mut self, mut node: NodeId) -> Result<usize> {
        if node.graph == self.first_id {
            node.graph = self.plan.id;
        }
        let index = self.plan.index_of(node, self.plan.nodes.len())?;
        self.pair().map(|()| index)
    }

    /// Makes sure that the source's handles address the plan's nodes.
    pub(super) fn pair(&mut self) -> Result<()> {
        if let Some(source) = &self.unpaired {
            let instance = Instance::new(source, &self.plan, &self.options)?;
            self.install(instance);
        }
        Ok(())
    }

    fn set_arg(&mut self, node: NodeId, at: usize, arg: &Arg<'_>) -> Result<()> {
        let index = self.locate(node)?;
        let Work { action, args, .. } = &self.plan.nodes[index].work;
        match (action, args.get(at), arg) {
            (Action::Kernel(..), Some(Arg::Value(old)), Arg::Value(new))
                if old.len() == new.len() =>
            {
                self.patch_value(index, at, new)
            }
            _ => self.replace_arg(node, at, arg),
        }
    }

    #[inline(never)]
    fn replace_arg(&mut self, node: NodeId, at: usize, arg: &Arg<'_>) -> Result<()> {
        Op::check_real(std::slice::from_ref(arg))?;
        self.set(node, |old| {
            let mut work = kernel(old)?.clone();
            match work.args.get_mut(at) {
                Some(place) => place.assign(arg),
                None => bail!(
                    InvalidArgument,
                    "there is no argument {at}: the kernel was given {}",
                    old.args.len()
                ),
            }
            Ok(work)
        })
    }

    fn set(&mut self, node: NodeId, new: impl FnOnce(&Work) -> Result<Work>) -> Result<()> {
        let index = self.locate(node)?;
        let work = self.vet(index, new).map_err(|error| error.at(node))?;
        self.patch_by_hand(&mut [Change { index, work }])
    }

    fn vet(&mut self, index: usize, new: impl FnOnce(&Work) -> Result<Work>) -> Result<Work> {
        let old = &self.plan.nodes[index].work;
        let work = new(old)?;
        work.op().check(self.plan.device)?;
        let in_child = || Some(old.child.as_ref()?.unpatchable(work.child.as_ref()?)?.0);
        if let Some(refusal) = old.op().unpatchable(work.op()).or_else(in_child) {
            return Err(Error::refused(
                refusal,
                "record again and use update_or_rebuild",
            ));
        }
        self.check_edges(index, &work).map(|()| work)
    }

    pub(super) fn patch_by_hand(&mut self, changes: &mut [Change]) -> Result<()> {
        self.patch(changes)?;
        if self.plan.is_recorded && !changes.is_empty() {
            Arc::make_mut(&mut self.plan).is_recorded = false;
        }
        Ok(())
    }
}
