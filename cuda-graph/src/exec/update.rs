//! Making an exec do what another graph, or another recording, does.

use std::sync::Arc;

use cuda_graph_sys::{self as sys, cudaError_t, cudaGraphExecUpdateResult as Reason};

use super::GraphExec;
use super::change::Via;
use super::description::Edit;
use super::disable::DisabledNodes;
use super::exec::ExecState;
use super::instance::Instance;
use crate::device::{Stream, is_device_full};
use crate::error::{Error, ErrorKind, Refusal, Result, bail};
use crate::graph::Graph;
use crate::node_id::NodeId;
use crate::plan::{Plan, PlanDiff, Shape};
use crate::record::{Recorder, RecorderMode};
use crate::runtime::{cuda, unlinking};

/// What had to be done to bring an [exec](crate#terms) up to date with new work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// There was no exec yet, so one was instantiated.
    Built,
    /// Nothing had changed.
    Unchanged,
    /// The exec was changed in place.
    #[non_exhaustive]
    Patched {
        /// How many nodes were changed.
        nodes: usize,
    },
    /// The exec could not be changed in place, so it was instantiated again.
    #[non_exhaustive]
    Rebuilt {
        /// Why the exec could not be changed in place.
        reason: Refusal,
        /// The first node at fault, in the new graph.
        node: Option<NodeId>,
    },
    /// A manager ran the work without a graph.
    Eager,
}

impl GraphExec {
    /// Changes the exec in place, so that later launches do what `graph` does. `graph` must have
    /// the same shape as the exec: the same kinds of node, with the same edges.
    ///
    /// The result is as if `graph` had been instantiated. So disabled nodes are on again, and the
    /// node ids of `graph` now identify the exec's nodes.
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
    ///
    /// # Errors
    /// [`Refused`](crate::ErrorKind::Refused) if the shape differs. [`Error::refusal`] and
    /// [`Error::node`] say how, and the exec works as before.
    #[doc(alias = "cudaGraphExecUpdate")]
    pub fn update(&self, graph: &Graph) -> Result<()> {
        self.device().expect(graph.device(), "graph")?;
        self.change(|state| state.update(graph)).map(drop)
    }

    /// [Updates](Self::update) the exec in place if that is possible, and otherwise instantiates
    /// `graph` to replace it. The outcome says which was done.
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
        Ok(self.lock()?.plan().clone())
    }

    /// If a recording that was compared with its plan differs only by patches, makes those, and launches it
    /// before any other thread can change it.
    pub(crate) fn run_if_matched(
        &self,
        recorder: &mut Recorder,
        stream: &Stream,
    ) -> Result<Option<Outcome>> {
        let line = self.timeline_of(stream)?;
        recorder.usable()?;
        // What to run again once there is room, since another thread may patch the exec meanwhile.
        let mut unlaunched = None;
        let outcome = self.change_once(|state| {
            if !state.can_be_patched_to(recorder) {
                return Ok(None);
            }
            recorder.step.close(Some(state.uses.footprint()));
            let (changes, kept) = recorder.end_matched();
            let nodes = changes.len();
            let rebuilt = match (nodes > 0).then(|| state.apply(Edit::Work(changes), Via::SetNodes))
            {
                // Room cannot be found under the lock. The caller plans the recording, and `run` tries again.
                Some(Err(error)) if is_device_full(&error) => {
                    recorder.mode = RecorderMode::Compare(state.plan().clone());
                    return Ok(None);
                }
                result => result.transpose()? == Some(true),
            };
            if !(kept.is_empty() && state.plan().kept.is_empty()) {
                state.apply(Edit::Kept(kept), Via::SetNodes)?;
            }
            match self.launch_locked(state, line) {
                Err(error) if is_device_full(&error) => unlaunched = Some(state.plan().clone()),
                result => result?,
            }
            Ok(Some(patched(nodes, rebuilt)))
        })?;
        unlaunched.map(|plan| self.run(plan, stream)).transpose()?;
        Ok(outcome)
    }

    /// Makes it do what a complete `plan` does, and launches it before any other thread can change it.
    pub(crate) fn run(&self, plan: Arc<Plan>, stream: &Stream) -> Result<Outcome> {
        let line = self.timeline_of(stream)?;
        self.change(|state| {
            let plan = plan.clone();
            let outcome = match PlanDiff::of(state.plan(), &plan) {
                PlanDiff::Refused(reason, node) => state.replace(plan, Via::Rebuild, reason, node),
                PlanDiff::Reordered(node) => {
                    state.replace(plan, Via::Rebuild, Refusal::Topology, Some(node))
                }
                diff if state.can_set_nodes_to(&plan) => state.patch_to(plan, diff),
                _ => state.replace(plan, Via::Rebuild, Refusal::Unsupported, None),
            }?;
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

impl ExecState {
    /// Whether the recording has matched its plan, and its edges fit the differences.
    #[inline]
    fn can_be_patched_to(&mut self, recorder: &Recorder) -> bool {
        let plan = self.description.plan();
        let as_planned =
            self.description.disabled().is_empty() && self.instance.updated_to().is_none();
        recorder.matched().is_some_and(|(previous, differences)| {
            let mut edges_fit = || {
                self.uses
                    .index(plan)
                    .edges_fit(plan, differences.changes.as_slice())
            };
            as_planned
                && Arc::ptr_eq(previous, plan)
                && (!differences.use_other_memory || edges_fit())
        })
    }

    fn update(&mut self, graph: &Graph) -> Result<Outcome> {
        let plan = graph.plan.clone();
        if Arc::ptr_eq(self.plan(), &plan) {
            return if self.description.disabled().is_empty() {
                Ok(Outcome::Unchanged)
            } else {
                self.patch_to(plan, PlanDiff::Same)
            };
        }
        let (reason, node) = match PlanDiff::of(self.plan(), &plan) {
            PlanDiff::Refused(reason, node) => (Some(reason), node),
            PlanDiff::Reordered(node) => {
                return self.reinstantiate(graph, Refusal::Topology, Some(node));
            }
            // Setting only the nodes that differ costs less than CUDA's update, which visits them all.
            diff if self.can_set_nodes_to(&plan) => return self.patch_to(plan, diff),
            _ => (None, None),
        };
        let at_fault = |error: Error| node.into_iter().fold(error, Error::at);
        let old = self.instance.updated_to().unwrap_or(self.instance.built());
        let (old, new) = (&old.raw.summary, &graph.built.raw.summary);
        if old.is_unique() || new.is_unique() {
            // Handles and allocations belong to their own graph, so only a new instance is sure to be right.
            return match reason {
                None | Some(Refusal::Attributes) => {
                    self.reinstantiate(graph, reason.unwrap_or(Refusal::Unsupported), node)
                }
                Some(reason) => Err(at_fault(Error::refused(reason, ADVICE))),
            };
        }
        // With other launch attributes CUDA may report success and keep the old ones. So that takes a new
        // instance, and CUDA's update only says whether the shape is the same.
        let same_attributes = old.attributes == new.attributes
            && old.prioritized == new.prioritized
            && reason != Some(Refusal::Attributes);
        let fresh = (!same_attributes)
            .then(|| graph.instance(&self.options))
            .transpose()?;
        if let Err(error) = self.update_through_cuda(graph)
            && (same_attributes || error.refusal() != Some(Refusal::Attributes))
        {
            let is_our_reason = error.node().is_none() && error.refusal() == reason;
            return Err(if is_our_reason {
                at_fault(error)
            } else {
                error
            });
        }
        if let Some(fresh) = fresh {
            return self.replace(plan, Via::Instance(fresh.into()), Refusal::Attributes, node);
        }
        let next = self.description.successor(plan, reason.is_none());
        let edit = Edit::Everything(next, Vec::new());
        self.apply(edit, Via::Updated(graph.built.clone()))?;
        Ok(Outcome::Patched { nodes: graph.len() })
    }

    /// Has CUDA make the instance do what `graph` does. The caller then brings the description in line.
    fn update_through_cuda(&mut self, graph: &Graph) -> Result<()> {
        match self.update_raw(&self.instance, graph) {
            // A rebuild may have put an empty node in a disabled one's place, or have left out the lanes. So try an
            // instance that is like the exec's first.
            Err(error)
                if matches!(error.refusal(), Some(Refusal::NodeKind | Refusal::Topology))
                    && (!self.description.disabled().is_empty()
                        || self.instance.shape != Shape::Lanes)
                    && self.plan().is_complete() =>
            {
                let all_on = DisabledNodes::new();
                let whole = match Instance::build(self.plan(), Shape::Lanes, &all_on, &self.options)
                {
                    // The new graph may not use that memory, and then a rebuild succeeds.
                    Err(second) if second.kind() == ErrorKind::Asleep => return Err(error),
                    whole => whole?,
                };
                self.update_raw(&whole, graph)?;
                self.apply(Edit::Nothing, Via::Instance(whole.into()))
                    .map(drop)
            }
            result => result,
        }
    }

    fn update_raw(&self, instance: &Instance, graph: &Graph) -> Result<()> {
        let _awake = graph.plan.keep_awake()?;
        let mut info = sys::cudaGraphExecUpdateResultInfo::default();
        // SAFETY: both handles are live and locked, and the caller keeps the graph's plan on success.
        let mut update =
            |raw| unsafe { cuda!(cudaGraphExecUpdate(instance.raw(), raw, &mut info)) };
        graph
            .device()
            .run_relaxed(|| graph.built.raw.copy_with(|raw| unlinking(|| update(raw))))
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
                let error = error.into_refusal(reason).advise(ADVICE);
                graph.built.blame(error, info.errorNode, &graph.plan)
            })
    }

    /// Whether the library knows every node of the instance and of `plan`, and which is which.
    fn can_set_nodes_to(&self, plan: &Plan) -> bool {
        self.instance.updated_to().is_none() && self.plan().is_complete() && plan.is_complete()
    }

    /// Sets the nodes in which `plan` differs, and those that were off.
    fn patch_to(&mut self, plan: Arc<Plan>, diff: PlanDiff) -> Result<Outcome> {
        let mut nodes = match diff {
            PlanDiff::Patches(nodes) => nodes,
            _ => Vec::new(),
        };
        nodes.extend(self.description.disabled().keys());
        nodes.sort_unstable();
        nodes.dedup();
        let count = nodes.len();
        let edit = Edit::Everything(self.description.successor(plan, true), nodes);
        Ok(patched(count, self.apply(edit, Via::SetNodes)?))
    }

    fn reinstantiate(
        &mut self,
        graph: &Graph,
        reason: Refusal,
        node: Option<NodeId>,
    ) -> Result<Outcome> {
        let is_unique = graph.built.raw.summary.is_unique();
        let via = if is_unique && graph.plan.is_complete() {
            // Building from the plan leaves the graph free to have its one exec.
            Via::Rebuild
        } else if is_unique && Arc::ptr_eq(self.instance.built(), &graph.built) {
            bail!(
                Unsupported,
                "CUDA cannot instantiate this exec's own graph a second time; patch it back, or drop it and instantiate again"
            );
        } else {
            Via::Instance(graph.instance(&self.options)?.into())
        };
        self.replace(graph.plan.clone(), via, reason, node)
    }

    /// Takes `plan` with a new instance, because a patch was refused for `reason` at `node`.
    fn replace(
        &mut self,
        plan: Arc<Plan>,
        via: Via,
        reason: Refusal,
        node: Option<NodeId>,
    ) -> Result<Outcome> {
        let refusal = PlanDiff::of(self.plan(), &plan).refusal();
        let same_shape = matches!(refusal, None | Some(Refusal::Attributes));
        let next = self.description.successor(plan, same_shape);
        self.apply(Edit::Everything(next, Vec::new()), via)?;
        Ok(Outcome::Rebuilt { reason, node })
    }
}

const ADVICE: &str = "the exec is unchanged, and update_or_rebuild takes a graph of any shape";
