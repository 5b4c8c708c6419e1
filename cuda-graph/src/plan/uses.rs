//! What a node uses, and what a whole plan does.

use std::sync::Arc;

use super::{Node, NodeWork, Plan};
use crate::device::{Event, Footprint, KeptAwake, RecordedUses, ResourceUse, SharedUse};
use crate::error::Result;
use crate::memory::{MemoryRef, Region, SharedRef};
use crate::node_id::NodeId;
use crate::op::{Action, Arg, HostFn, UndeclaredBuffers, regions};
use crate::raw::{Fact, OutsideAllocations};
use crate::track::{Access, Span, Usage};

/// The identity of some memory, whether or not it has an address yet.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum MemoryKey {
    Slot(u32),
    Scratch(u32),
    Condition(u32),
}

impl MemoryKey {
    #[inline]
    pub(crate) fn of(region: &Region<'_>) -> Self {
        match &region.memory {
            MemoryRef::Real(resource) => Self::Slot(resource.slot),
            MemoryRef::Scratch { index, .. } => Self::Scratch(*index),
            MemoryRef::Condition { index, .. } => Self::Condition(*index),
        }
    }
}

pub(super) type KeyedUse = (MemoryKey, Span, Access);

/// The parts of a graph that need to know which launch they belong to, to report a host panic.
#[derive(Default)]
pub(crate) struct LaunchListeners {
    /// Once for each run in a launch.
    pub(crate) hosts: Vec<Arc<HostFn>>,
    pub(crate) events: Vec<Event>,
}

impl NodeWork {
    /// Whether the work holds other code's nodes that point at any allocation.
    pub(crate) fn has_foreign_pointers(&self) -> bool {
        let is_pointer = |fact: &Fact| matches!(fact, Fact::PointsInto { .. });
        match (&self.action, &self.child) {
            (Action::Foreign(Some(foreign)), _) => foreign.facts.iter().any(is_pointer),
            (_, Some(child)) => child.all_facts().iter().any(|(_, fact)| is_pointer(fact)),
            _ => false,
        }
    }

    /// The work's uses of real resources, a closure's token included.
    pub(crate) fn uses(&self) -> impl Iterator<Item = SharedUse<'_>> + Clone {
        let token = match &self.action {
            Action::Host(call) => Some(SharedUse::writing(&call.function.token)),
            _ => None,
        };
        self.args.iter().filter_map(Arg::as_shared_use).chain(token)
    }
}

impl RecordedUses for Plan {
    fn visit_uses(&self, index: usize, visit: &mut dyn FnMut(ResourceUse<'_>)) {
        let args = self
            .nodes
            .get(index)
            .map_or(&[][..], |node| &node.work.args);
        for one in args.iter().filter_map(Arg::as_use) {
            visit(one);
        }
    }
}

impl Plan {
    /// Appends what node `index` uses. A conditional uses all that its bodies do, except the scratch that
    /// was made inside them.
    pub(super) fn add_uses(&self, index: u32, uses: &mut Vec<KeyedUse>) {
        let node = &self.nodes[index as usize];
        uses.extend(
            regions(&node.work.args)
                .map(|(region, access)| (MemoryKey::of(region), region.span, access)),
        );
        if node.bodies().is_empty() {
            return;
        }
        let mut inner = Vec::new();
        for &member in self.members_of(node) {
            self.add_uses(member, &mut inner);
        }
        // Scopes are numbered as they are opened, so those inside this node come last.
        let is_inside = |scratch: u32| self.scratch[scratch as usize].scope >= node.bodies()[0];
        inner.retain(|one| !matches!(one.0, MemoryKey::Scratch(scratch) if is_inside(scratch)));
        inner.sort_by_key(|&(key, ..)| key);
        for group in inner.chunk_by(|a, b| a.0 == b.0) {
            let usage = Usage::of(group.iter().map(|&(_, span, access)| (span, access)));
            // A temporary's lifetime counts even a use of no bytes, since a patch may make that longer.
            uses.push((group[0].0, Span::new(0, 0), Access::Read));
            uses.extend(
                usage
                    .iter()
                    .map(|(span, access)| (group[0].0, span, access)),
            );
        }
    }

    /// The nodes that lie directly in the bodies of `node`.
    pub(crate) fn members_of<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = &'a u32> {
        (node.bodies().iter()).flat_map(|&body| &self.scopes[body as usize].members)
    }

    pub(crate) fn footprint(&self) -> Footprint {
        let own = self.nodes.iter().flat_map(|node| node.work.uses());
        let declared = self.declared.iter().filter_map(Arg::as_shared_use);
        Footprint::of(own.chain(declared).chain(self.layout.memory.uses()))
    }

    /// Keeps all that it uses awake, for a call that hands its graph to CUDA.
    pub(crate) fn keep_awake(&self) -> Result<KeptAwake<'_>> {
        let args = self.nodes.iter().flat_map(|node| &node.work.args);
        let real = args.chain(&self.declared).filter_map(Arg::as_shared_use);
        KeptAwake::all((real.chain(self.layout.memory.uses())).map(|one| &**one.resource))
    }

    /// Keeps the memory among one of its nodes' `args` awake.
    #[inline]
    pub(crate) fn keep_args_awake<'a>(&'a self, args: &'a [Arg<'_>]) -> Result<KeptAwake<'a>> {
        KeptAwake::all(
            regions(args).filter_map(|(region, _)| match &region.memory {
                MemoryRef::Real(resource) => Some(&***resource),
                MemoryRef::Scratch { .. } => self.layout.leased_range.as_deref(),
                MemoryRef::Condition { .. } => None,
            }),
        )
    }

    /// Declares the library's buffers that `facts` point into, where its nodes have no arguments to say so.
    pub(crate) fn declare_buffers_in(&mut self, facts: &[(NodeId, Fact)]) -> Result<()> {
        let found = UndeclaredBuffers::beside(self.device, &self.declared)
            .in_facts(facts.iter().map(|(_, fact)| fact), |_| None)?;
        self.declared.extend(found);
        Ok(())
    }

    /// The plan's footprint as the arguments of a child node, in an order that depends on nothing else.
    pub(crate) fn as_args(&self) -> Vec<Arg<'static>> {
        let footprint = self.footprint();
        let mut entries: Vec<_> = footprint.iter().collect();
        entries.sort_unstable_by_key(|(resource, _)| resource.slot);
        let mut args = Vec::new();
        for (resource, usage) in entries {
            for (span, access) in usage.iter() {
                let memory = MemoryRef::Real(SharedRef::Owned(resource.clone()));
                args.push(Arg::Indirect(Region { memory, span }, access));
            }
        }
        args
    }

    /// What must hear of each launch, children's included.
    pub(crate) fn listeners(&self) -> LaunchListeners {
        let mut listeners = LaunchListeners::default();
        self.add_listeners(&mut listeners);
        listeners
    }

    fn add_listeners(&self, listeners: &mut LaunchListeners) {
        for Node { work, .. } in &self.nodes {
            match (&work.action, &work.child) {
                (Action::Host(call), _) => listeners.hosts.push(call.function.clone()),
                (Action::Record(event), _) => listeners.events.push(event.clone()),
                (_, Some(child)) => child.add_listeners(listeners),
                _ => {}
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
}
