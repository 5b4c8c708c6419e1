//! Making an exec do what another graph, or another recording, does.

use std::mem;
use std::sync::Arc;

use cuda_graph_sys::{self as sys, cudaError_t, cudaGraphExecUpdateResult as Reason};

use super::disable::Disabled;
use super::exec::State;
use super::handle::Source;
use super::instance::Instance;
use super::{Graph, GraphExec};
use crate::device::Stream;
use crate::error::{Error, ErrorKind, Refusal, Result, bail};
use crate::memory::{Arg, Memory};
use crate::node_id::NodeId;
use crate::queue::{Plan, Recorder};
use crate::runtime::{cuda, unlinking};

/// What it took to bring an exec up to date.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// There was no exec yet.
    Built,
    /// Nothing had changed.
    Unchanged,
    /// It was changed in place.
    #[non_exhaustive]
    Patched {
        /// How many nodes were set.
        nodes: usize,
    },
    /// It was instantiated anew.
    #[non_exhaustive]
    Rebuilt {
        /// Why it could not be patched.
        reason: Refusal,
        /// The first node at fault, in the new graph.
        node: Option<NodeId>,
    },
    /// A manager ran the work without a graph.
    Eager,
}

impl GraphExec {
    /// Makes later launches do what `graph` does, which must have the same shape.
    ///
    /// The result is that of instantiating `graph`, so disabled nodes are on again, and `graph`'s
    /// node ids address the exec. If the shape differs, [`Error::refusal`] and [`Error::node`] say
    /// how, and the exec works as before.
    ///
    /// ```
    /// # use cuda_graph::{prelude::*, Refusal};
    /// # cuda_graph_sim::init();
    /// # let mut stream = Stream::new(&Device::new(0)?)?;
    /// let mut values = stream.alloc::<u32>(1)?;
    /// let exec = stream.capture(|q| q.fill(&mut values, 1))?.instantiate()?;
    /// exec.update(&stream.capture(|q| q.fill(&mut values, 2))?)?;
    /// let refused = exec.update(&stream.capture(|_| Ok(()))?).unwrap_err();
    /// assert_eq!(refused.refusal(), Some(Refusal::Topology));
    /// exec.launch(&stream)?;
    /// assert_eq!(stream.download(&values)?, [2]);
    /// # Ok::<(), cuda_graph::Error>(())
    /// ```
    #[doc(alias = "cudaGraphExecUpdate")]
    pub fn update(&self, graph: &Graph) -> Result<()> {
        self.device().expect(graph.device(), "graph")?;
        self.change(|state| state.update(graph)).map(drop)
    }

    /// [Updates](Self::update) it if it can, and otherwise instantiates `graph` in its place.
    pub fn update_or_rebuild(&self, graph: &Graph) -> Result<Outcome> {
        self.device().expect(graph.device(), "graph")?;
        self.change(|state| match state.update(graph) {
            Err(error) => match error.refusal() {
                Some(reason) => state.reinstantiate(graph, reason, error.node()),
                None => Err(error),
            },
            updated => updated,
        })
    }

    pub(crate) fn plan(&self) -> Result<Arc<Plan>> {
        Ok(self.lock()?.plan.clone())
    }

    /// Brings it up to date with a recording that followed its plan, and launches it before any
    /// other thread can change it.
    pub(crate) fn run(&self, recorder: &mut Recorder, stream: &Stream) -> Result<Outcome> {
        let line = self.line_of(stream)?;
        recorder.usable()?;
        let matched = self.change(|state| {
            let as_planned = state.disabled.is_empty() && state.unpaired.is_none();
            let Some((changes, kept)) = as_planned.then(|| recorder.matched(&state.plan)).flatten()
            else {
                return Ok(None);
            };
            let outcome = patched(
                changes.as_mut_slice().len(),
                state.patch(changes.as_mut_slice())?,
            );
            if !(kept.is_empty() && state.plan.kept.is_empty()) {
                let old = mem::replace(&mut Arc::make_mut(&mut state.plan).kept, mem::take(kept));
                state.retire(old);
            }
            self.launch_locked(state, line).map(|()| Some(outcome))
        })?;
        if let Some(outcome) = matched {
            return Ok(outcome);
        }
        let plan = Arc::new(recorder.finish()?);
        self.change(|state| {
            let outcome = match state.unpatchable(&plan) {
                None => state.patch_to(plan)?,
                Some((reason, index)) => {
                    let node = index.map(|index| plan.id_of(index));
                    state.rebuild(&plan, &Disabled::new())?;
                    state.start_over(plan);
                    Outcome::Rebuilt { reason, node }
                }
            };
            self.launch_locked(state, line).map(|()| outcome)
        })
    }
}

fn patched(nodes: usize, rebuilt: bool) -> Outcome {
    match nodes {
        _ if rebuilt => Outcome::Rebuilt {
            reason: Refusal::Parameters,
            node: None,
        },
        0 => Outcome::Unchanged,
        nodes => Outcome::Patched { nodes },
    }
}

impl State {
    fn update(&mut self, graph: &Graph) -> Result<Outcome> {
        if Arc::ptr_eq(&self.plan, &graph.plan) {
            return if self.disabled.is_empty() {
                Ok(Outcome::Unchanged)
            } else {
                self.patch_to(graph.plan.clone())
            };
        }
        // Setting only the nodes that differ costs less than CUDA's update, which visits them all.
        if self.unpatchable(&graph.plan).is_none() {
            return self.patch_to(graph.plan.clone());
        }
        let (old, new) = (
            &self
                .unpaired
                .as_ref()
                .unwrap_or(self.instance.source())
                .raw
                .traits,
            &graph.source.raw.traits,
        );
        let (reason, node) = match self.plan.unpatchable(&graph.plan) {
            Some((reason, index)) => (Some(reason), index.map(|index| graph.plan.id_of(index))),
            None => (None, None),
        };
        if old.is_unique() || new.is_unique() {
            // Handles and allocations belong to their own graph, so only a new instance is sure to be right.
            return match reason {
                None | Some(Refusal::Attributes) => {
                    self.reinstantiate(graph, reason.unwrap_or(Refusal::Unsupported), node)
                }
                Some(reason) => Err(refusal(Error::refused(reason, ADVICE), node)),
            };
        }
        // CUDA may report success and keep the old attributes.
        let fresh = (old.attributes != new.attributes || old.prioritized != new.prioritized)
            .then(|| graph.instance(&self.options))
            .transpose()?;
        let mut updated = self.update_raw(&self.instance, graph);
        let other_kind =
            matches!(&updated, Err(error) if error.refusal() == Some(Refusal::NodeKind));
        if other_kind && !self.disabled.is_empty() && self.plan.is_complete() {
            // A rebuild may have left a disabled node out.
            let whole = Instance::new(&Source::of(&self.plan)?, &self.plan, &self.options)?;
            updated = self.update_raw(&whole, graph).map(|()| self.install(whole));
        }
        match (updated, fresh) {
            (Err(error), fresh)
                if fresh.is_none() || error.refusal() != Some(Refusal::Attributes) =>
            {
                Err(if error.node().is_none() && error.refusal() == reason {
                    refusal(error, node)
                } else {
                    error
                })
            }
            (_, Some(fresh)) => {
                self.install(fresh);
                self.start_over(graph.plan.clone());
                Ok(Outcome::Rebuilt {
                    reason: Refusal::Attributes,
                    node,
                })
            }
            (_, None) => {
                self.disabled.clear();
                self.stats.patches += 1;
                self.unsettled.clear();
                (self.unpaired, self.changed) = (Some(graph.source.clone()), true);
                if reason.is_some() {
                    self.first_id = graph.plan.id;
                }
                self.adopt(graph.plan.clone());
                Ok(Outcome::Patched { nodes: graph.len() })
            }
        }
    }

    fn update_raw(&self, instance: &Instance, graph: &Graph) -> Result<()> {
        let mut info = sys::cudaGraphExecUpdateResultInfo::default();
        // SAFETY: both handles are live and locked, and the caller keeps the graph's plan on success.
        let mut update =
            |raw| unsafe { cuda!(cudaGraphExecUpdate(instance.raw.raw(), raw, &mut info)) };
        self.plan
            .device
            .run_relaxed(|| graph.source.raw.copy_with(|raw| unlinking(|| update(raw))))
            .map_err(|error| {
                if !error.is(cudaError_t::cudaErrorGraphExecUpdateFailure) {
                    return error;
                }
                let reason = match info.result {
                    Reason::cudaGraphExecUpdateErrorTopologyChanged => Refusal::Topology,
                    Reason::cudaGraphExecUpdateErrorNodeTypeChanged => Refusal::NodeKind,
                    Reason::cudaGraphExecUpdateErrorFunctionChanged
                    | Reason::cudaGraphExecUpdateErrorUnsupportedFunctionChange => {
                        Refusal::Function
                    }
                    Reason::cudaGraphExecUpdateErrorParametersChanged => Refusal::Parameters,
                    Reason::cudaGraphExecUpdateErrorAttributesChanged => Refusal::Attributes,
                    Reason::cudaGraphExecUpdateErrorNotSupported => Refusal::Unsupported,
                    other => Refusal::Unknown(other.0 as _),
                };
                let error = error
                    .with_kind(ErrorKind::Refused)
                    .with_refusal(reason)
                    .context(reason)
                    .advise(ADVICE);
                graph.source.blame(error, info.errorNode, &graph.plan)
            })
    }

    /// Why setting nodes one by one cannot turn the exec into `plan`.
    fn unpatchable(&self, plan: &Plan) -> Option<(Refusal, Option<usize>)> {
        let known = self.unpaired.is_none() && self.plan.is_complete() && plan.is_complete();
        self.plan
            .unpatchable(plan)
            .or((!known).then_some((Refusal::Unsupported, None)))
    }

    fn patch_to(&mut self, plan: Arc<Plan>) -> Result<Outcome> {
        let moved = |arg: &Arg<'_>| match arg.memory().map(|(region, _)| &region.memory) {
            Some(&Memory::Scratch { index, .. }) => {
                self.plan.layout.addresses[index as usize] != plan.layout.addresses[index as usize]
            }
            _ => false,
        };
        let differs = |&index: &usize| {
            let (old, new) = (&self.plan.nodes[index].work, &plan.nodes[index].work);
            !old.op().same(new.op())
                || new.args.iter().any(moved)
                || self.disabled.contains_key(&index)
        };
        let nodes: Vec<usize> = (0..plan.nodes.len()).filter(differs).collect();
        let disabled = mem::take(&mut self.disabled);
        let result = if nodes.is_empty() {
            Ok(false)
        } else {
            self.set_nodes(&plan, nodes.iter().copied())
        };
        if result.is_err() {
            self.disabled = disabled;
        }
        let outcome = patched(nodes.len(), result?);
        self.adopt(plan);
        Ok(outcome)
    }

    fn reinstantiate(
        &mut self,
        graph: &Graph,
        reason: Refusal,
        node: Option<NodeId>,
    ) -> Result<Outcome> {
        if graph.source.raw.traits.is_unique() && graph.plan.is_complete() {
            // Leaves the graph free to have its one exec.
            self.rebuild(&graph.plan, &Disabled::new())?;
        } else if graph.source.raw.traits.is_unique()
            && Arc::ptr_eq(self.instance.source(), &graph.source)
        {
            bail!(
                Unsupported,
                "CUDA cannot instantiate this exec's own graph a second time; patch it back, or drop it and instantiate again"
            );
        } else {
            self.install(graph.instance(&self.options)?);
        }
        self.start_over(graph.plan.clone());
        Ok(Outcome::Rebuilt { reason, node })
    }

    /// Adopts the plan of a new instance.
    fn start_over(&mut self, plan: Arc<Plan>) {
        if self
            .plan
            .unpatchable(&plan)
            .is_some_and(|(reason, _)| reason != Refusal::Attributes)
        {
            self.first_id = plan.id;
        }
        self.disabled.clear();
        self.adopt(plan);
    }
}

const ADVICE: &str = "the exec is unchanged, and update_or_rebuild takes a graph of any shape";

fn refusal(error: Error, node: Option<NodeId>) -> Error {
    node.into_iter().fold(error, Error::at)
}
