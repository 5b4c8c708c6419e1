//! Writing plans by hand, over memory that does not exist.

use std::sync::{Arc, LazyLock};

use crate::device::{Device, MemoryKind, Resource};
use crate::error::Result;
use crate::memory::{ArenaRange, MemoryRef, Region, SharedRef};
use crate::op::{Action, Arg, ConditionalKind, Op};
use crate::plan::scratch::ScratchMemory;
use crate::plan::*;
use crate::raw::{GraphSummary, RawGraph};
use crate::runtime::Owned;
use crate::track::{Access, Span};

pub(super) const BUFFER_BYTES: usize = 64;

static DEVICE: LazyLock<Device> = LazyLock::new(Device::detached);

/// Never dropped, since releasing a resource would ask CUDA about its work.
fn resource(kind: MemoryKind, address: usize, bytes: usize) -> Arc<Resource> {
    let resource = Resource::of_owner(*DEVICE, kind, address, bytes, ());
    std::mem::forget(resource.clone());
    resource
}

/// All of one of four buffers.
pub(super) fn buffer(index: usize) -> Region<'static> {
    static BUFFERS: LazyLock<[Arc<Resource>; 4]> = LazyLock::new(|| {
        [1, 2, 3, 4].map(|page| resource(MemoryKind::Device, page << 12, BUFFER_BYTES))
    });
    Region::whole(&BUFFERS[index])
}

/// Some bytes of `region`'s memory. Planning does not mind if they lie past its end.
pub(super) fn part(region: &Region<'static>, start: usize, len: usize) -> Region<'static> {
    Region {
        span: Span::new(start, len),
        ..region.clone()
    }
}

pub(super) fn raw_graph(summary: GraphSummary) -> Arc<RawGraph> {
    // SAFETY: the handle is never used, and never destroyed since a share of it is forgotten.
    let graph = RawGraph::new(unsafe { Owned::adopt(std::ptr::dangling_mut()) }, summary);
    std::mem::forget(graph.clone());
    graph
}

pub(super) fn snapshot(bytes: &[u8; BUFFER_BYTES]) -> Region<'static> {
    let address = bytes.to_vec().leak().as_ptr() as usize;
    Region::whole(&resource(MemoryKind::Snapshot, address, BUFFER_BYTES)).to_static()
}

pub(super) fn read(region: &Region<'static>) -> Arg<'static> {
    Arg::Direct(region.clone(), Access::Read)
}

pub(super) fn write(region: &Region<'static>) -> Arg<'static> {
    Arg::Direct(region.clone(), Access::Write)
}

/// An arena whose blocks are only numbers.
#[derive(Default)]
pub(super) struct FakeArena(pub(super) Vec<Arc<Resource>>);

impl ScratchMemory for FakeArena {
    fn blocks(&self) -> Result<Vec<Arc<Resource>>> {
        Ok(self.0.clone())
    }

    fn range_for(&self, _: usize) -> Result<Option<Arc<ArenaRange>>> {
        Ok(None)
    }

    fn add_block(&mut self, _: Device, bytes: usize) -> Result<Arc<Resource>> {
        let block = resource(MemoryKind::Arena, (self.0.len() + 1) << 32, bytes);
        self.0.push(block.clone());
        Ok(block)
    }

    fn shed(&self) {}
}

/// Does for a test what a recorder does for a program.
pub(super) struct Draft {
    pub(super) plan: Plan,
    pub(super) planner: Planner<FakeArena>,
    open_bodies: Vec<u32>,
}

impl Draft {
    pub(super) fn new() -> Self {
        Self::after(&ScratchLayout::default(), PlanOptions::default())
    }

    /// A draft in the memory of an earlier one.
    pub(super) fn after(previous: &ScratchLayout, options: PlanOptions) -> Self {
        let arena = FakeArena(previous.memory.blocks.clone());
        Self {
            plan: Plan::new(*DEVICE),
            planner: Planner::new(arena, previous, options, false),
            open_bodies: Vec::new(),
        }
    }

    pub(super) fn scope(&self) -> u32 {
        self.open_bodies.last().copied().unwrap_or(0)
    }

    pub(super) fn scratch(&mut self, bytes: usize) -> Region<'static> {
        let (index, scope) = (self.plan.scratch.len() as u32, self.scope());
        self.plan.scratch.push(ScratchRequest { bytes, scope });
        Region {
            memory: MemoryRef::Scratch { log: 0, index },
            span: Span::new(0, bytes),
        }
    }

    pub(super) fn drop_scratch(&mut self, region: Region<'_>) {
        if let MemoryRef::Scratch { index, .. } = region.memory {
            self.plan.layout.drops.push(index);
        }
    }

    pub(super) fn add(&mut self, action: Action<'_>, args: &[Arg<'_>]) -> &mut Node {
        self.plan.push(Node::new(
            NodeWork::new(Op::new(&action, args), None),
            self.scope(),
        ));
        self.plan.nodes.last_mut().unwrap()
    }

    /// A node that uses `args`. What it does with them makes no difference to planning.
    pub(super) fn node(&mut self, args: &[Arg<'_>]) -> &mut Node {
        self.add(Action::Empty, args)
    }

    /// A node that waits for the host.
    pub(super) fn gate(&mut self, args: &[Arg<'_>]) {
        static WAITING: LazyLock<Arc<RawGraph>> = LazyLock::new(|| {
            raw_graph(GraphSummary {
                leaves_device: true,
                ..GraphSummary::default()
            })
        });
        self.add(Action::Child(WAITING.clone()), args);
    }

    pub(super) fn open_loop(&mut self) {
        let parent = self.scope();
        self.open_bodies.push(self.plan.scopes.len() as u32);
        self.plan.scopes.push(Scope {
            parent,
            ..Scope::default()
        });
    }

    pub(super) fn close_loop(&mut self) {
        let body = self.open_bodies.pop().unwrap();
        self.add(
            Action::Conditional(ConditionalKind::While, [body].into()),
            &[],
        );
    }

    pub(super) fn plan_so_far(&mut self) {
        let end = Checkpoint {
            nodes: self.plan.nodes.len(),
            drops: self.plan.layout.drops.len(),
        };
        self.planner.run_to(&mut self.plan, end).unwrap();
    }

    pub(super) fn finish(mut self) -> Plan {
        self.planner.finish(&mut self.plan).unwrap();
        self.plan
    }
}

/// A use of all of a block, as a child that keeps its scratch there has.
pub(super) fn whole_block(block: &Arc<Resource>) -> Arg<'static> {
    let memory = MemoryRef::Real(SharedRef::Owned(block.clone()));
    Arg::Indirect(
        Region {
            memory,
            span: Span::new(0, block.bytes),
        },
        Access::Write,
    )
}
