//! Issuing a capture's nodes again, to a recorder.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::bytes_of;
use rustc_hash::FxHashSet;

use super::dependencies::{Dependencies, NodeDependencies};
use super::node::{CapturedNode, GRANULE};
use super::pointers::{CapturedMemory, Memory, Pointer, Temporary};
use crate::device::{Device, MemoryKind, Resource};
use crate::error::{ErrorKind, Result, bail};
use crate::kernel::{Builtin, Kernel, LaunchConfig};
use crate::memory::{MemoryRef, Region};
use crate::node_id::NodeId;
use crate::op::{Action, Arg, Op, ValueBytes};
use crate::plan::{EdgeKind, Plan, PlanOrigin, Vertex};
use crate::queue::{FillElement, with_fill};
use crate::raw::{CopyRows, Fact, FillRows, ForeignWork, WORD};
use crate::record::Recorder;
use crate::track::{Access, Span};

/// The regions that stand for a capture's memory in the recording.
struct Regions<'a> {
    buffers: Vec<(&'a Region<'a>, Access)>,
    temporaries: Vec<Region<'static>>,
    /// A resource that starts at address 0 and owns nothing, so that its spans are real addresses.
    outside: Arc<Resource>,
    /// A token that barriers write and all other nodes read. There is none if there are no barriers.
    unseen_state: Option<Arc<Resource>>,
    concurrent: &'a FxHashSet<Memory>,
}

pub(super) fn translate(
    mut recorder: Recorder,
    buffers: &[Arg<'_>],
    nodes: &[CapturedNode],
    memory: &CapturedMemory,
    dependencies: &Dependencies,
) -> Result<Plan> {
    let regions = Regions::new(&mut recorder, buffers, memory, dependencies)?;
    let device = recorder.plan.device;
    let (mut ids, mut facts) = (vec![None::<NodeId>; nodes.len()], Vec::new());
    for (node, own) in nodes.iter().zip(&dependencies.nodes) {
        let pointers = &memory.pointers[node.index];
        let mut submit = |action: &Action<'_>, mut args: Vec<Arg<'_>>| {
            if !own.named.is_empty() {
                let named: Vec<_> = own.named.iter().filter_map(|&node| ids[node]).collect();
                recorder.queue().after(&named);
            }
            regions.add_ordering_only(own, &mut args);
            recorder.submit(Op::new(action, &args), None)
        };
        let id = match &node.work {
            ForeignWork::Kernel(kernel) => {
                let function = kernel.function.kernel(device, kernel.attributes.clone());
                let action = function.action(kernel.config);
                submit(&action, regions.kernel_args(node, pointers))
            }
            ForeignWork::Copy(copy) => {
                let extents = node.extents();
                let source = Arg::Direct(regions.part(&pointers[0], extents[0]), Access::Read);
                let target = Arg::Direct(regions.part(&pointers[1], extents[1]), Access::Write);
                submit(&Action::Copy(strided(copy.rows)), vec![source, target])
            }
            ForeignWork::Fill(rows) => {
                let target = regions.part(&pointers[0], node.extents()[0]);
                fill(device, target, *rows, submit)
            }
            _ => continue,
        };
        let id = id.map_err(|error| match error.kind() {
            ErrorKind::InvalidArgument => node.refusal(error),
            _ => error,
        })?;
        ids[node.index] = Some(id);
        facts.extend(node.kernel().map(|_| (id, Fact::RunsCode)));
        facts.extend(memory.facts[node.index].iter().map(|&fact| (id, fact)));
    }
    let declared = regions.settle_buffers(&mut recorder, nodes, memory, dependencies.overlap)?;
    let mut plan = recorder.finish()?;
    (plan.facts, plan.declared, plan.origin) = (facts, declared, PlanOrigin::Import);
    for (own, id) in dependencies.nodes.iter().zip(&ids) {
        let Some(id) = id else { continue };
        let early = own
            .starts_early_after
            .iter()
            .filter_map(|&source| ids[source]);
        let early: FxHashSet<_> = early.map(|source| Vertex::Node(source.index)).collect();
        for edge in &mut plan.nodes[id.index()].edges {
            if early.contains(&edge.from) {
                edge.kind = EdgeKind::Programmatic;
            }
        }
    }
    Ok(plan)
}

impl<'a> Regions<'a> {
    fn new(
        recorder: &mut Recorder,
        buffers: &'a [Arg<'a>],
        memory: &CapturedMemory,
        dependencies: &'a Dependencies,
    ) -> Result<Self> {
        let device = recorder.plan.device;
        let scratch = |&Temporary { bytes, .. }: &Temporary| {
            // Sizes that are multiples of the granule keep every address as aligned as it was in the capture.
            let handle = recorder.scratch(bytes.next_multiple_of(GRANULE))?;
            let (log, index) = (handle.log.id, handle.index);
            Ok(Region {
                memory: MemoryRef::Scratch { log, index },
                span: Span::new(0, bytes),
            })
        };
        let named = |resource: Arc<Resource>, name| {
            resource.set_name(name);
            resource
        };
        let has_barrier = dependencies.nodes.iter().any(|node| node.is_barrier);
        Ok(Self {
            buffers: buffers.iter().filter_map(Arg::memory).collect(),
            temporaries: memory
                .temporaries
                .iter()
                .map(scratch)
                .collect::<Result<_>>()?,
            outside: named(
                Resource::of_owner(device, MemoryKind::Device, 0, 0, ()),
                "outside memory",
            ),
            unseen_state: has_barrier.then(|| named(Resource::token(device), "unseen state")),
            concurrent: &dependencies.concurrent,
        })
    }

    fn whole(&self, memory: Memory) -> Region<'_> {
        match memory {
            Memory::Temporary(index) => self.temporaries[index].clone(),
            Memory::Buffer(index) => self.buffers[index].0.clone(),
            Memory::Outside(span) => Region {
                span,
                ..Region::whole(&self.outside)
            },
            // No allocation lies at address 0, so that byte can stand for all pageable memory.
            Memory::Pageable => self.whole(Memory::Outside(Span::new(0, 1))),
        }
    }

    /// So many bytes from where `pointer` points.
    fn part(&self, pointer: &Pointer, bytes: usize) -> Region<'_> {
        let mut region = self.whole(pointer.memory);
        region.span = Span::new(region.span.start + pointer.offset, bytes);
        region
    }

    /// All of the memory that a kernel points into, and what the kernel is taken to do to it.
    fn kernel_use(&self, memory: Memory) -> (Region<'_>, Access) {
        let access = match memory {
            _ if self.concurrent.contains(&memory) => Access::Read,
            Memory::Buffer(index) => self.buffers[index].1,
            Memory::Temporary(_) | Memory::Outside(_) | Memory::Pageable => Access::Write,
        };
        (self.whole(memory), access)
    }

    fn kernel_args<'s>(&'s self, node: &'s CapturedNode, pointers: &[Pointer]) -> Vec<Arg<'s>> {
        let mut args = Vec::new();
        let mut moved = pointers.iter().filter(|pointer| pointer.moved).peekable();
        for Range { start, end } in node.argument_bytes() {
            let (bytes, index) = (&node.arguments[start..end], args.len());
            args.push(Arg::Value(ValueBytes::Borrowed(bytes)));
            let mut with_offsets = None::<Box<[u8]>>;
            while let Some(pointer) = moved.next_if(|pointer| pointer.at < end) {
                let (region, access) = self.kernel_use(pointer.memory);
                if bytes.len() == WORD && pointer.offset == 0 {
                    args[index] = Arg::Direct(region, access);
                } else {
                    let at = pointer.at - start;
                    let value = with_offsets.get_or_insert_with(|| bytes.into());
                    value[at..at + WORD].copy_from_slice(&pointer.offset.to_ne_bytes());
                    args.push(Arg::Field(region, access, at as u32));
                }
            }
            if let Some(value) = with_offsets {
                args[index] = Arg::Value(ValueBytes::Heap(value));
            }
        }
        for pointer in pointers.iter().filter(|pointer| !pointer.moved) {
            let (region, access) = self.kernel_use(pointer.memory);
            args.push(Arg::Indirect(region, access));
        }
        args
    }

    /// Appends the uses that give a node no address, and only keep it in its place.
    fn add_ordering_only(&self, node: &NodeDependencies, args: &mut Vec<Arg<'_>>) {
        if let Some(state) = &self.unseen_state {
            let access = if node.is_barrier {
                Access::Write
            } else {
                Access::Read
            };
            args.push(Arg::Indirect(Region::whole(state).to_static(), access));
        }
        for &temporary in &node.holds {
            let mut region = self.temporaries[temporary].clone();
            region.span = Span::new(0, 0);
            args.push(Arg::Indirect(region, Access::Read));
        }
    }

    /// Makes the graph as a whole use each buffer as it was declared. Returns the uses that no node has.
    fn settle_buffers(
        &self,
        recorder: &mut Recorder,
        nodes: &[CapturedNode],
        memory: &CapturedMemory,
        overlap: bool,
    ) -> Result<Vec<Arg<'static>>> {
        let (mut used, mut used_in_full) = (FxHashSet::default(), FxHashSet::default());
        for (node, pointers) in nodes.iter().zip(&memory.pointers) {
            let extents = node.extents();
            for (side, pointer) in pointers.iter().enumerate() {
                let Memory::Buffer(index) = pointer.memory else {
                    continue;
                };
                let (region, access) = self.buffers[index];
                let is_as_declared = access == Access::Read || side + 1 == extents.len();
                used.insert(index);
                if node.kernel().is_some() || (is_as_declared && extents[side] == region.span.len())
                {
                    used_in_full.insert(index);
                }
            }
        }
        let has_unseen_uses = !overlap && nodes.iter().any(|node| node.kernel().is_some());
        let mut declared = Vec::new();
        for (index, &(region, access)) in self.buffers.iter().enumerate() {
            if region.span.is_empty() {
                continue;
            }
            if !used.contains(&index) {
                if access == Access::Write && overlap {
                    bail!(
                        Unsupported,
                        "cannot import the capture with overlap: no node points at buffer {index}, which was passed \
                         as `&mut`, so nothing shows which nodes write it. Import it without overlap"
                    );
                }
                declared.push(Arg::Indirect(region.to_static(), access));
            } else if self.concurrent.contains(&Memory::Buffer(index))
                || (has_unseen_uses && !used_in_full.contains(&index))
            {
                recorder.submit(
                    Op::new(&Action::Empty, &[Arg::Direct(region.clone(), access)]),
                    None,
                )?;
            }
        }
        Ok(declared)
    }
}

/// `None` for rows with no gaps between them, which are a flat copy.
fn strided(rows: CopyRows) -> Option<CopyRows> {
    let has_gaps = rows.source_pitch != rows.width || rows.target_pitch != rows.width;
    (rows.height > 1 && has_gaps).then_some(rows)
}

fn fill(
    device: Device,
    target: Region<'_>,
    rows: FillRows,
    mut submit: impl FnMut(&Action<'_>, Vec<Arg<'_>>) -> Result<NodeId>,
) -> Result<NodeId> {
    if target.span.len() == rows.width * rows.height * rows.element as usize {
        let submit = |op: Op<'_>| submit(op.action, op.args.to_vec());
        let (value, alignment) = (rows.value.to_le_bytes(), rows.element as usize);
        let bytes = &value[..alignment];
        let element = FillElement { bytes, alignment };
        return with_fill(device, false, target, element, submit);
    }
    let (kernel, config) = fill_kernel(device, &rows)?;
    let mut args = vec![Arg::Direct(target, Access::Write)];
    args.extend(fill_values(&rows).map(|value| Arg::Value(ValueBytes::Borrowed(value))));
    submit(&kernel.action(config), args)
}

/// The launch that fills any rows. Its arguments are the target's address, and then [`fill_values`].
pub(super) fn fill_kernel(device: Device, rows: &FillRows) -> Result<(Kernel, LaunchConfig)> {
    let most_threads = device.multiprocessors() as usize * 2048;
    let config = LaunchConfig::for_elements((rows.width * rows.height).min(most_threads));
    Ok((Builtin::FillRows.on(device)?.clone(), config))
}

pub(super) fn fill_values(rows: &FillRows) -> [&[u8]; 5] {
    [
        bytes_of(&rows.width),
        bytes_of(&rows.height),
        bytes_of(&rows.pitch),
        bytes_of(&rows.value),
        bytes_of(&rows.element),
    ]
}
