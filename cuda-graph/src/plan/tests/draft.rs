//! Writing plans by hand, over memory that does not exist.

use std::sync::{Arc, LazyLock};

use crate::device::{Device, MemoryKind, Resource};
use crate::error::{Result, bail};
use crate::memory::{ArenaRange, Eviction, MemoryRef, Region, ScratchNeed, SharedRef};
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
pub(super) struct FakeArena {
    blocks: Vec<Arc<Resource>>,
    /// Whether it has room only for those who say that they cannot do with less.
    is_full: bool,
}

impl ScratchMemory for FakeArena {
    fn blocks(&self) -> Result<Vec<Arc<Resource>>> {
        Ok(self.blocks.clone())
    }

    fn slack(&self) -> Option<usize> {
        None
    }

    fn range_for(&mut self, _: Device, _: ScratchNeed) -> Result<Option<Arc<ArenaRange>>> {
        Ok(None)
    }

    fn add_block(&mut self, _: Device, bytes: usize, eviction: Eviction) -> Result<Arc<Resource>> {
        if self.is_full && eviction == Eviction::Forbidden {
            bail!(OutOfMemory, "the arena is full");
        }
        let block = resource(MemoryKind::Arena, (self.blocks.len() + 1) << 40, bytes);
        self.blocks.push(block.clone());
        Ok(block)
    }

    fn shed(&self) {}
}

/// Does for a test what a recorder does for a program.
pub(super) struct Draft {
    pub(super) plan: Plan,
    pub(super) planner: Planner<FakeArena>,
    open_bodies: Vec<u32>,
    /// The finished bodies of the conditionals that are still open.
    earlier_cases: Vec<u32>,
}

impl Draft {
    pub(super) fn new() -> Self {
        Self::after(&ScratchLayout::default(), PlanOptions::default())
    }

    /// A draft in the memory of an earlier one.
    pub(super) fn after(previous: &ScratchLayout, options: PlanOptions) -> Self {
        let blocks = previous
            .memory
            .uses()
            .map(|one| one.resource.clone())
            .collect();
        Self::in_arena(
            FakeArena {
                blocks,
                is_full: false,
            },
            previous,
            options,
        )
    }

    /// A draft whose scratch is packed as tightly as can be.
    pub(super) fn with_no_room() -> Self {
        let arena = FakeArena {
            blocks: Vec::new(),
            is_full: true,
        };
        Self::in_arena(arena, &ScratchLayout::default(), PlanOptions::default())
    }

    fn in_arena(arena: FakeArena, previous: &ScratchLayout, options: PlanOptions) -> Self {
        Self {
            plan: Plan::new(*DEVICE),
            planner: Planner::new(arena, previous, options, false),
            open_bodies: Vec::new(),
            earlier_cases: Vec::new(),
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
        let (scopes, parent) = (&self.plan.scopes, self.scope());
        let earlier =
            (self.earlier_cases).extract_if(.., |case| scopes[*case as usize].parent == parent);
        let bodies = earlier.chain([body]).collect();
        self.add(Action::Conditional(ConditionalKind::While, bodies), &[]);
    }

    /// Ends the open body, and begins another of the same conditional.
    pub(super) fn next_case(&mut self) {
        self.earlier_cases.extend(self.open_bodies.pop());
        self.open_loop();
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
