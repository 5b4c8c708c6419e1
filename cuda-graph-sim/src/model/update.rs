//! What may change in an exec. Nodes are paired in the order of their creation.

use std::sync::Arc;

use cuda_graph_sys::cudaGraphExecUpdateResult as Reason;

use super::graph::{Edge, Kind, node_handle};
use super::handle::Handle;
use super::kernel::KernelLaunch;
use super::memory::Space;
use super::plan::{Exec, Plan};
use super::transfer::{Fill, Operand};
use super::work::{Branch, Work};

/// Why an update is refused, and the nodes of the new graph that are to blame, or zero.
pub struct Refusal {
    pub reason: Reason,
    pub node: Handle,
    pub from: Handle,
}

impl Exec {
    /// Gives the part `graph`, and those within it, the parameters of `new`: all of them, or none.
    pub fn update(&mut self, graph: Handle, new: &Plan) -> Result<(), Refusal> {
        let mut changes = Vec::new();
        let mut pairs = vec![(graph, new.root)];
        let mut next = 0;
        while let Some(&(ours, theirs)) = pairs.get(next) {
            next += 1;
            let (old_nodes, new_nodes) = (&self.plan.parts[&ours].nodes, &new.parts[&theirs].nodes);
            if old_nodes.len() != new_nodes.len() {
                return Err(Refusal {
                    reason: Reason::cudaGraphExecUpdateErrorTopologyChanged,
                    node: 0,
                    from: 0,
                });
            }
            for (index, (old, new)) in old_nodes.iter().zip(new_nodes).enumerate() {
                let refuse = |reason, from| Refusal {
                    reason,
                    node: node_handle(theirs, index),
                    from,
                };
                let moved = old
                    .edges
                    .iter()
                    .zip(&new.edges)
                    .find(|(old, new)| !same_edge(old, new));
                if old.edges.len() != new.edges.len() || moved.is_some() {
                    let from = moved.map_or(0, |(_, edge)| node_handle(theirs, edge.from));
                    return Err(refuse(
                        Reason::cudaGraphExecUpdateErrorTopologyChanged,
                        from,
                    ));
                }
                changes.push((
                    ours,
                    index,
                    self.updated(&old.kind, &new.kind)
                        .map_err(|reason| refuse(reason, 0))?,
                ));
                pairs.extend(
                    old.kind
                        .graphs()
                        .iter()
                        .copied()
                        .zip(new.kind.graphs().iter().copied()),
                );
            }
        }
        let plan = Arc::make_mut(&mut self.plan);
        for (graph, index, kind) in changes {
            plan.parts
                .entry(graph)
                .and_modify(|part| part.nodes[index].kind = kind);
        }
        plan.objects.extend(
            pairs
                .iter()
                .map(|(ours, theirs)| (*ours, new.objects[theirs].clone())),
        );
        if graph == plan.root {
            plan.conditions = new.conditions.clone();
        }
        Ok(())
    }

    fn updated(&self, old: &Kind, new: &Kind) -> Result<Kind, Reason> {
        if old.node_type() != new.node_type() {
            return Err(Reason::cudaGraphExecUpdateErrorNodeTypeChanged);
        }
        let (Kind::Work(old_work), Kind::Work(new_work)) = (old, new) else {
            return Ok(if matches!(old, Kind::Child(_)) {
                old
            } else {
                new
            }
            .clone());
        };
        let work = match (old_work, new_work) {
            (Work::Kernel(old), Work::Kernel(new)) => {
                let (was, mut now) = (old.attributes, new.attributes);
                if was.cooperative != now.cooperative
                    || (self.node_priorities && was.priority != now.priority)
                {
                    return Err(Reason::cudaGraphExecUpdateErrorAttributesChanged);
                }
                // The driver reports success, but removes no cluster size, and once the exec has been
                // launched changes none.
                now.cluster = now
                    .cluster
                    .filter(|_| self.latest.is_none())
                    .or(was.cluster);
                let launch = KernelLaunch {
                    attributes: now,
                    ..KernelLaunch::clone(new)
                };
                (old.device == new.device).then(|| Work::Kernel(Arc::new(launch)))
            }
            (Work::Copy(old), Work::Copy(new)) => (same_device(old.to, new.to)
                && same_device(old.from, new.from))
            .then(|| new_work.clone()),
            (Work::Fill(old), Work::Fill(new)) => {
                fill_may_become(old, new).then(|| new_work.clone())
            }
            (Work::Branch(old), Work::Branch(new)) => {
                (old.kind == new.kind && old.bodies.len() == new.bodies.len()).then(|| {
                    Work::Branch(Branch {
                        bodies: old.bodies.clone(),
                        ..new.clone()
                    })
                })
            }
            _ => Some(new_work.clone()),
        };
        work.map(Kind::Work)
            .ok_or(Reason::cudaGraphExecUpdateErrorParametersChanged)
    }
}

fn same_edge(a: &Edge, b: &Edge) -> bool {
    (a.from, a.data.from_port, a.data.type_) == (b.from, b.data.from_port, b.data.type_)
}

fn same_device(a: Operand, b: Operand) -> bool {
    !matches!((a.space, b.space), (Space::Device(a), Space::Device(b)) if a != b)
}

fn fill_may_become(old: &Fill, new: &Fill) -> bool {
    let same_layout =
        (old.shape, old.to.pitch, old.element) == (new.shape, new.to.pitch, new.element);
    old.to.space == new.to.space && (same_layout || (old.shape.height, new.shape.height) == (1, 1))
}

/// Whether setting one node may turn `old` into `new`, which is stricter than a whole update.
pub fn may_be_set(old: &Kind, new: &Kind) -> bool {
    match (old, new) {
        (Kind::Work(Work::Kernel(old)), Kind::Work(Work::Kernel(new))) => old.device == new.device,
        (Kind::Work(Work::Fill(old)), Kind::Work(Work::Fill(new))) => fill_may_become(old, new),
        (Kind::Work(Work::Copy(old)), Kind::Work(Work::Copy(new))) => {
            let kind = |side: Operand| match side.space {
                Space::Managed => Space::Pinned,
                other => other,
            };
            let suits = |old, new: Operand| new.was_unmapped || kind(old) == kind(new);
            suits(old.to, new.to)
                && suits(old.from, new.from)
                && (old.shape.height, new.shape.height) == (1, 1)
        }
        _ => old.node_type() == new.node_type(),
    }
}
