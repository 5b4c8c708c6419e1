//! The one routine that changes what an exec does, for its setters, for updates and for the manager.

use std::sync::Arc;

use super::description::Edit;
use super::exec::ExecState;
use super::instance::Instance;
use crate::device::is_device_full;
use crate::error::{ErrorKind, Result};
use crate::graph::BuiltGraph;
use crate::plan::Shape;

/// How CUDA's exec comes to do what an edit says.
pub(super) enum Via {
    /// The changed nodes are set one by one. If CUDA refuses, the exec is rebuilt where that is possible.
    SetNodes,
    /// A new instance is built from the plan, which is complete.
    Rebuild,
    /// The given instance replaces the old one.
    Instance(Box<Instance>),
    /// CUDA's own update has already made it equal to this graph.
    Updated(Arc<BuiltGraph>),
    /// Not yet. The edit names memory that is asleep for good, so another must set the same nodes before a launch.
    NextPatch,
}

impl ExecState {
    /// Makes `edit`, and says whether that took a new instance. Launches so far go on undisturbed, and
    /// after an error the exec does what it did before.
    #[inline(always)]
    pub(super) fn apply(&mut self, mut edit: Edit<'_>, via: Via) -> Result<bool> {
        self.description.swap(&mut edit);
        let instance = match via {
            Via::SetNodes => self.set_nodes(&edit),
            Via::Rebuild => self.rebuild().map(Some),
            Via::Instance(instance) => Ok(Some(instance)),
            Via::Updated(built) => {
                self.instance.note_updated(built);
                self.counters.count_patch();
                Ok(None)
            }
            Via::NextPatch => Ok(None),
        };
        if instance.is_err() {
            self.description.swap(&mut edit);
        }
        let instance = instance?;
        // From here on nothing fails, and `edit` holds what was replaced.
        let rebuilt = instance.is_some();
        if let Some(instance) = instance {
            let old_plan = match &edit {
                Edit::Everything(old, _) => old.plan(),
                _ => self.description.plan(),
            };
            self.instance.retire(old_plan, &self.uses);
            self.instance = *instance;
            self.counters.count_rebuild();
        }
        self.uses.account_for(&self.description, edit);
        Ok(rebuilt)
    }

    /// Returns a new instance if the nodes could not be set.
    #[inline(always)]
    fn set_nodes(&mut self, edit: &Edit<'_>) -> Result<Option<Box<Instance>>> {
        if edit.nodes().next().is_none() {
            return Ok(None);
        }
        let (plan, disabled) = (self.description.plan(), self.description.disabled());
        let only_values = matches!(edit, Edit::Value { .. }) && disabled.is_empty();
        match self
            .instance
            .set_nodes(plan, disabled, edit.nodes(), only_values)
        {
            Ok(()) => self.counters.count_patch(),
            Err(error) if error.kind() == ErrorKind::Asleep => return Err(error),
            Err(error) if plan.is_complete() => {
                // The caller can find room and try again. Any other failure says less than the first.
                let worse = |second| {
                    if is_device_full(&second) {
                        second
                    } else {
                        error
                    }
                };
                return self.rebuild().map(Some).map_err(worse);
            }
            Err(error) => return Err(error),
        }
        Ok(None)
    }

    fn rebuild(&self) -> Result<Box<Instance>> {
        let disabled = self.description.disabled();
        Instance::build(self.plan(), Shape::Lanes, disabled, &self.options).map(Box::new)
    }

    /// Mends what a failed patch has left in the instance.
    #[cold]
    pub(super) fn restore_stale_nodes(&mut self) -> Result<()> {
        let (plan, disabled) = (self.description.plan(), self.description.disabled());
        match self.instance.restore(plan, disabled) {
            Err(_) if plan.is_complete() => self.apply(Edit::Nothing, Via::Rebuild).map(drop),
            result => result,
        }
    }

    /// Makes sure that the instance's nodes can be set, which after CUDA's own update they cannot.
    #[inline]
    pub(super) fn make_nodes_settable(&mut self) -> Result<()> {
        match self.instance.updated_to() {
            Some(built) => self.instantiate_again(built.clone()),
            None => Ok(()),
        }
    }

    #[cold]
    fn instantiate_again(&mut self, built: Arc<BuiltGraph>) -> Result<()> {
        let instance = Instance::new(&built, self.plan(), &self.options)?;
        let via = Via::Instance(instance.into());
        self.apply(Edit::Nothing, via).map(drop)
    }
}
