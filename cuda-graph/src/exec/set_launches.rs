//! Replacing whole launches, many at a time.

use std::mem;

use super::GraphExec;
use super::change::Via;
use super::description::Edit;
use super::exec::ExecState;
use super::setters::{launch, replacing};
use crate::error::Result;
use crate::kernel::{Kernel, LaunchConfig};
use crate::node_id::NodeId;
use crate::op::{Action, Arg, KernelArgs, Op, may_hold_address};
use crate::plan::{NodeChanges, NodeWork};

impl GraphExec {
    /// Replaces the kernel, the shape and the arguments at each of some nodes, for later launches.
    ///
    /// Launches that keep their kernel and take no buffer are cheapest, if they are listed in the order of
    /// their nodes.
    ///
    /// # Errors
    /// As for [`set_args`](Self::set_args) and [`set_config`](Self::set_config). The launches before the
    /// one at fault may have been set.
    ///
    /// # Safety
    /// Each launch meets the contract of [`Queue::launch`](crate::Queue::launch).
    pub unsafe fn set_launches(
        &self,
        launches: &[(NodeId, &Kernel, LaunchConfig, impl KernelArgs)],
    ) -> Result<()> {
        self.change(|state| {
            let mut batch = mem::take(&mut state.spare_changes);
            for (node, kernel, config, args) in launches {
                state.set_launch(*node, kernel, *config, args, &mut batch)?;
            }
            state.set_batch(&mut batch)?;
            state.spare_changes = batch;
            Ok(())
        })
    }
}

impl ExecState {
    /// Adds the launch to `batch` if it changes only values, and otherwise sets the batch and then the launch.
    fn set_launch(
        &mut self,
        node: NodeId,
        kernel: &Kernel,
        config: LaunchConfig,
        args: &impl KernelArgs,
        batch: &mut NodeChanges,
    ) -> Result<()> {
        let index = self.locate(node)?;
        let old = &self.plan().nodes[index].work;
        let (_, old_config) = launch(old).map_err(|error| error.at(node))?;
        let action = kernel.action(replacing(old_config, config));
        if !args.kinds_fit(&kernel.0) {
            args.check(&kernel.0).map_err(|error| error.at(node))?;
        }
        args.with_kernel_args(|given| {
            let op = Op::new(&action, given);
            let is_in_order = batch
                .as_slice()
                .last()
                .is_none_or(|last| last.index < index);
            if is_in_order && changes_only_values(&self.plan().nodes[index].work, op) {
                batch.push(index, op, None);
                return Ok(());
            }
            Op::check_real(given)?;
            self.set_batch(batch)?;
            let work = |args: &[Arg<'_>]| NodeWork::new(Op::new(&action, args), None);
            self.set(node, |_| Ok(kernel.0.with_implied(given, work)))
        })
    }

    fn set_batch(&mut self, batch: &mut NodeChanges) -> Result<()> {
        if !batch.as_slice().is_empty() {
            self.apply(Edit::Work(batch.as_mut_slice()), Via::SetNodes)?;
            self.description.note_patched_by_hand();
            batch.clear();
        }
        Ok(())
    }
}

/// Whether `new` is a right launch of the kernel of `old`, and neither uses any of the library's memory.
fn changes_only_values(old: &NodeWork, new: Op<'_>) -> bool {
    let (Action::Kernel(old_kernel, before), Action::Kernel(kernel, config)) =
        (&old.action, new.action)
    else {
        return false;
    };
    let is_same_kind = |(old, new): (&Arg<'_>, &Arg<'_>)| match (old, new) {
        (Arg::Value(old), Arg::Value(new)) => old.len() == new.len() && !may_hold_address(new),
        _ => false,
    };
    old_kernel.same(kernel)
        && kernel.variables.is_empty()
        && before.attributes == config.attributes
        && old.args.len() == new.args.len()
        && old.args.iter().zip(new.args).all(is_same_kind)
        && kernel.check_shape(config).is_ok()
}
