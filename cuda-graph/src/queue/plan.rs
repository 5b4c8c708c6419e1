//! A graph as the library knows it: operations, edges, and everything that they keep alive.

use std::collections::HashMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::device::{Device, Event, Footprint, Resource};
use crate::error::{Refusal, Result, bail};
use crate::foreign::{Fact, OutsideAllocations, Traits};
use crate::memory::{Arg, Memory, Region};
use crate::node_id::NodeId;
use crate::op::{Action, HostFn, Op};
use crate::runtime::next_id;
use crate::track::{Access, Span, Usage};

/// What a node does, which a patch replaces.
#[derive(Clone)]
pub(crate) struct Work {
    pub(crate) action: Action<'static>,
    pub(crate) args: Vec<Arg<'static>>,
    /// The plan of a child graph.
    pub(crate) child: Option<Arc<Plan>>,
}

/// Nodes are in program order. A conditional comes after the nodes of its bodies.
#[derive(Clone)]
pub(crate) struct Node {
    pub(crate) work: Work,
    /// 0, or the body that it lies in.
    pub(crate) scope: u32,
    /// The dependencies that the user named.
    pub(crate) after: Option<Box<[u32]>>,
    pub(crate) label: Option<Box<str>>,
    /// Sorted, and within its scope. Until it is planned, the nodes that it follows in a capture.
    pub(crate) deps: SmallVec<[u32; 4]>,
}

/// A conditional's body. Scope 0 is the graph itself.
#[derive(Clone, Default)]
pub(crate) struct Scope {
    /// The conditional node.
    pub(crate) owner: u32,
    pub(crate) members: Vec<u32>,
    /// Scratch that a loop tests after this body, which may have dropped it by then.
    pub(crate) tested: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Scratch {
    pub(crate) bytes: usize,
    pub(crate) scope: u32,
}

/// Where scratch lies, and enough history to arrive at the same addresses again.
#[derive(Clone, Default)]
pub(crate) struct Layout {
    pub(crate) addresses: Vec<usize>,
    pub(crate) names: HashMap<u32, Box<str>>,
    pub(crate) blocks: Vec<Arc<Resource>>,
    /// For each time that addresses were needed early: the nodes, and the drops, until then.
    pub(super) passes: Vec<(usize, usize)>,
    pub(super) drops: Vec<u32>,
}

#[derive(Clone)]
pub(crate) struct Plan {
    pub(crate) id: u64,
    pub(crate) device: Device,
    pub(crate) nodes: Vec<Node>,
    pub(crate) scopes: Vec<Scope>,
    pub(crate) scratch: Vec<Scratch>,
    pub(crate) conditions: u32,
    pub(crate) layout: Layout,
    pub(crate) kept: Vec<Arc<dyn Send + Sync>>,
    /// The uses of an adopted graph, which no node of ours accounts for.
    pub(crate) declared: Vec<Arg<'static>>,
    /// Whether recording its operations again would give its edges. Not so for a capture's, or
    /// after a patch by hand.
    pub(crate) is_recorded: bool,
    /// What was read from the nodes that other code put straight into its capture, or that it was
    /// adopted with. Recorded foreign work and children keep their own.
    pub(crate) facts: Vec<(NodeId, Fact)>,
}

/// The parts of a graph that need to know which launch they belong to, to report a host panic.
#[derive(Default)]
pub(crate) struct Listeners {
    /// Once for each run in a launch.
    pub(crate) hosts: Vec<Arc<HostFn>>,
    pub(crate) events: Vec<Event>,
}

impl Work {
    pub(crate) fn new(op: Op<'_>, child: Option<&Arc<Plan>>) -> Self {
        Self {
            action: op.action.to_static(),
            args: op.args.iter().map(Arg::to_static).collect(),
            child: child.cloned(),
        }
    }

    pub(crate) fn empty() -> Self {
        Self {
            action: Action::Empty,
            args: Vec::new(),
            child: None,
        }
    }

    #[inline]
    pub(crate) fn op(&self) -> Op<'_> {
        Op {
            action: &self.action,
            args: &self.args,
        }
    }

    /// Its uses of real resources, a closure's token included.
    pub(crate) fn uses(&self) -> impl Iterator<Item = (&Arc<Resource>, Span, Access)> + Clone {
        let token = match &self.action {
            Action::Host(call) => Some((&call.function.token, Span::new(0, 1), Access::Write)),
            _ => None,
        };
        uses_of(&self.args).chain(token)
    }
}

fn uses_of<'a>(
    args: &'a [Arg<'static>],
) -> impl Iterator<Item = (&'a Arc<Resource>, Span, Access)> + Clone {
    args.iter()
        .filter_map(Arg::memory)
        .filter_map(|(region, access)| Some((region.resource()?, region.span, access)))
}

impl Node {
    pub(crate) fn new(work: Work, scope: u32) -> Self {
        Self {
            work,
            scope,
            after: None,
            label: None,
            deps: SmallVec::new(),
        }
    }
}

impl Plan {
    pub(crate) fn new(device: Device) -> Self {
        Self {
            id: next_id(),
            device,
            nodes: Vec::new(),
            scopes: vec![Scope::default()],
            scratch: Vec::new(),
            conditions: 0,
            layout: Layout::default(),
            kept: Vec::new(),
            declared: Vec::new(),
            is_recorded: false,
            facts: Vec::new(),
        }
    }

    #[inline]
    pub(crate) fn id_of(&self, index: usize) -> NodeId {
        NodeId {
            graph: self.id,
            index: index as u32,
        }
    }

    /// The index of one of the first `count` nodes.
    pub(crate) fn index_of(&self, id: NodeId, count: usize) -> Result<usize> {
        if id.graph != self.id || id.index() >= count {
            bail!(InvalidArgument, "{id} belongs to another graph");
        }
        Ok(id.index())
    }

    /// The address of planned memory, or the value of a condition's handle.
    #[inline]
    pub(crate) fn address(&self, region: &Region<'_>, conditions: &[u64]) -> usize {
        match &region.memory {
            Memory::Real(resource) => resource.address + region.span.start,
            Memory::Scratch { index, .. } => {
                self.layout.addresses[*index as usize] + region.span.start
            }
            Memory::Condition { index, .. } => conditions[*index as usize] as usize,
        }
    }

    pub(crate) fn footprint<'a>(&'a self) -> Footprint {
        let blocks = self
            .layout
            .blocks
            .iter()
            .map(|block| (block, Span::new(0, block.bytes), Access::Write));
        let mut by_slot = FxHashMap::<u32, (_, SmallVec<[_; 2]>)>::default();
        let mut add = |(resource, span, access): (&'a Arc<Resource>, Span, Access)| {
            let (_, uses) = by_slot
                .entry(resource.slot)
                .or_insert_with(|| (resource, SmallVec::new()));
            if !uses
                .iter()
                .rev()
                .take(2)
                .any(|&recent| recent == (span, access))
            {
                uses.push((span, access));
            }
        };
        self.nodes
            .iter()
            .for_each(|node| node.work.uses().for_each(&mut add));
        uses_of(&self.declared).chain(blocks).for_each(add);
        let mut footprint = Footprint::default();
        for (resource, uses) in by_slot.into_values() {
            footprint.insert(resource.clone(), Usage::of(uses));
        }
        footprint
    }

    /// Its footprint as the arguments of a child node, in an order that depends on nothing else.
    pub(crate) fn as_args(&self) -> Vec<Arg<'static>> {
        let footprint = self.footprint();
        let mut entries: Vec<_> = footprint.iter().collect();
        entries.sort_unstable_by_key(|(resource, _)| resource.slot);
        let arg = |resource, (span, access)| {
            Arg::Indirect(
                Region {
                    span,
                    ..Region::whole(resource)
                },
                access,
            )
            .to_static()
        };
        entries
            .into_iter()
            .flat_map(|(resource, usage)| usage.iter().map(move |one| arg(resource, one)))
            .collect()
    }

    /// What must hear of each launch, children's included.
    pub(crate) fn listeners(&self) -> Listeners {
        let mut listeners = Listeners::default();
        self.add_listeners(&mut listeners);
        listeners
    }

    fn add_listeners(&self, listeners: &mut Listeners) {
        for Node { work, .. } in &self.nodes {
            match &work.action {
                Action::Host(call) => listeners.hosts.push(call.function.clone()),
                Action::Record(event) => listeners.events.push(event.clone()),
                _ => work
                    .child
                    .iter()
                    .for_each(|child| child.add_listeners(listeners)),
            }
        }
    }

    /// What is known of all the nodes that other code made. A child's facts go under the child's id.
    pub(crate) fn all_facts(&self) -> Vec<(NodeId, Fact)> {
        let mut all = self.facts.clone();
        for (index, Node { work, .. }) in self.nodes.iter().enumerate() {
            let id = self.id_of(index);
            if let Action::Foreign(Some(foreign)) = &work.action {
                all.extend(foreign.facts.iter().map(|&fact| (id, fact)));
            } else if let Some(child) = &work.child {
                all.extend(child.all_facts().into_iter().map(|(_, fact)| (id, fact)));
            }
        }
        all
    }

    /// The memory that those nodes point at, and that nothing in the plan keeps alive.
    pub(crate) fn outside_allocations(&self) -> OutsideAllocations {
        let facts = self.all_facts();
        if facts.is_empty() {
            return OutsideAllocations::default();
        }
        let footprint = self.footprint();
        let owned = (footprint.iter()).map(|(owned, _)| Span::new(owned.address, owned.capacity));
        OutsideAllocations::of(&facts, owned)
    }

    /// Whether the raw graph can be built again from this alone.
    pub(crate) fn is_complete(&self) -> bool {
        !self
            .nodes
            .iter()
            .any(|node| matches!(node.work.action, Action::Opaque(_) | Action::Foreign(None)))
    }

    /// Whether dropping it must wait for the launches that use it.
    pub(crate) fn outlives_launch(&self) -> bool {
        !self.kept.is_empty()
            || self
                .nodes
                .iter()
                .any(|node| node.work.action.outlives_launch())
    }

    /// The traits of the nodes that the library made.
    pub(crate) fn traits(&self) -> Traits {
        let mut levels = vec![0; self.scopes.len()];
        let mut traits = Traits::default();
        for node in self
            .nodes
            .iter()
            .rev()
            .take_while(|_| self.scopes.len() > 1)
        {
            if let Action::Conditional(_, bodies) = &node.work.action {
                bodies
                    .iter()
                    .for_each(|&body| levels[body as usize] = levels[node.scope as usize] + 1);
            }
        }
        for node in &self.nodes {
            match &node.work.action {
                Action::Opaque(_) | Action::Foreign(None) => continue,
                Action::Kernel(function, config) => traits.add_kernel(function.attributes(config)),
                Action::Host(_) | Action::Record(_) | Action::Wait(_) => {
                    traits.leaves_device = true
                }
                Action::Conditional(..) => traits.conditional = true,
                action => action
                    .graph()
                    .into_iter()
                    .for_each(|child| traits.add_child(&child.traits, levels[node.scope as usize])),
            }
            traits.nodes += 1;
        }
        traits
    }

    /// Why an exec of this plan cannot be patched node by node into `new`, and at which node.
    pub(crate) fn unpatchable(&self, new: &Self) -> Option<(Refusal, Option<usize>)> {
        let first =
            self.nodes
                .iter()
                .zip(&new.nodes)
                .enumerate()
                .find_map(|(index, (old, new))| {
                    let edges = (old.scope != new.scope || old.deps != new.deps)
                        .then_some(Refusal::Topology);
                    Some((
                        old.work.op().unpatchable(new.work.op()).or(edges)?,
                        Some(index),
                    ))
                });
        if self.nodes.len() == new.nodes.len() {
            return first;
        }
        let added = (new.nodes.len() > self.nodes.len()).then_some(self.nodes.len());
        Some((Refusal::Topology, first.and_then(|first| first.1).or(added)))
    }
}
