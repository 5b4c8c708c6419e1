//! A small compiler, which replaces candle's generic kernels with ones for a program's exact sizes, and fuses those.
//!
//! | File | Job |
//! |---|---|
//! | `terms` | expressions for one element |
//! | `lift` | a launch as a term; `program/kernels.rs` lists the kernels that it knows |
//! | `group` | fuses operations |
//! | `print`, `products` | CUDA C++ |
//! | `compiler` | NVRTC, in the background |
//! | `check` | tries each kernel before it is used |
//! | `single` | replaces one launch at a time, for `Traced` |
//!
//! The first four are plain data, with no CUDA call. Every rounding and every order of addition stays candle's, so the
//! bits stay the same. Whatever cannot be lifted, compiled or verified stays as it is.

mod check;
mod compiler;
mod group;
mod lift;
mod print;
mod products;
mod single;
mod terms;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use candle_core::DType;
use cuda_graph::{Device, LaunchConfig};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::program::{
    Access, KernelCall, Memory, Place, Pointer, Program, Step, StepKind, WORD, parameters,
};
pub(crate) use compiler::cancel_unneeded;
use compiler::{Batch, Generated};
use group::{Group, Node};
use lift::{Launch, Value};
use print::{Printed, Target};
pub(crate) use single::{Advice, Singles};
use terms::{ELEMENT, Term, Terms};

/// Only so large a weight is prefetched, and only so much for each kernel. More would push others out of the cache.
const MOST_PREFETCHED: usize = 4 << 20;

/// What may be done to a program.
#[derive(Clone, Copy)]
pub(crate) struct Wishes {
    /// Whether kernels may start early and prefetch, where the GPU can. That needs a graph of the whole program.
    pub(crate) starts_early: bool,
    pub(crate) small_products: bool,
}

/// A program, with the kernels that could replace its steps.
pub(crate) struct Plan {
    program: Program,
    items: Vec<Item>,
    /// The kernel that `check` needs.
    helper: Option<Arc<Generated>>,
}

struct Item {
    /// The program's own steps.
    steps: Vec<usize>,
    replacement: Option<Replacement>,
}

struct Replacement {
    generated: Arc<Generated>,
    config: LaunchConfig,
    pointers: Vec<Pointer>,
    /// Whether it is a product of our own, which gives other bits.
    is_product: bool,
}

impl Replacement {
    /// Gives `None` unless it has been compiled.
    fn step(&self) -> Option<Step> {
        let (kernel, arguments) = (
            self.generated.kernel()?.clone(),
            vec![0; WORD * self.pointers.len()],
        );
        Some(Step::of(
            StepKind::Generated,
            KernelCall::of(kernel, self.config, arguments, self.pointers.clone()),
        ))
    }

    fn is_approved(&self) -> bool {
        self.generated.verdict.get() == Some(&true)
    }
}

/// What has become of a graph's kernels.
#[derive(Default)]
pub(crate) struct Report {
    /// The number of launches that were replaced, and of those that replace them.
    pub(crate) replaced: usize,
    pub(crate) generated: usize,
    /// The number of launches that stay as they were.
    pub(crate) left: usize,
    /// The number of generated launches that gave other bits, or did not compile.
    pub(crate) rejected: usize,
    /// A line for each launch.
    lines: String,
    kernels: Vec<Arc<Generated>>,
}

impl Report {
    /// For a program that has no plan yet.
    pub(crate) fn unfused(program: &Program) -> Self {
        let mut report = Self::default();
        for step in &program.steps {
            report.add_left(step);
        }
        report
    }

    fn add_left(&mut self, step: &Step) {
        for call in &step.calls {
            self.left += 1;
            self.lines += &format!("// {}\n", call.kernel.name().escape_debug());
        }
    }

    /// The launches in their order as comments, and the source of each generated kernel that is not yet `listed`.
    pub(crate) fn explain(&self, listed: &mut FxHashSet<String>) -> String {
        let new = self
            .kernels
            .iter()
            .filter(|kernel| listed.insert(kernel.name.clone()));
        new.fold(self.lines.clone(), |text, kernel| {
            text + "\n" + &kernel.source
        })
    }
}

/// What every generated kernel's source needs before it.
pub(crate) fn prelude() -> &'static str {
    compiler::PRELUDE
}

impl Plan {
    /// Plans, and starts to compile.
    pub(crate) fn new(program: Program, device: Device, wishes: Wishes) -> Self {
        let mut terms = Terms::new();
        let groups = group::fuse(nodes_of(&program, &mut terms), &mut terms);
        let uses = program.steps.iter().flat_map(Step::uses);
        let written =
            FxHashSet::from_iter(uses.filter(|one| one.1 == Access::Write).map(|one| one.0));
        // An unknown kernel could write anywhere.
        let is_all_known = !program.steps.iter().any(Step::is_unknown);
        let target = Target {
            starts_early: wishes.starts_early
                && device.compute_capability().0 >= 9
                && tune("EARLY", 1) == 1,
            multiprocessors: device.multiprocessors(),
            is_constant: &|memory| {
                is_all_known
                    && !matches!(memory, Memory::Temporary(_))
                    && !written.contains(&memory)
            },
        };
        let product_of = |group: &Group| match program.steps[group.steps[0]].kind {
            StepKind::Product(product, places)
                if wishes.small_products && matches!(places[2].memory, Memory::Temporary(_)) =>
            {
                products::print(&product, places, &target)
            }
            _ => None,
        };
        let mut batch = Batch::new(device);
        let mut items = Vec::new();
        for (at, group) in groups.iter().enumerate() {
            let (stem, printed) = if group.stores.is_empty() {
                ("product".into(), product_of(group))
            } else {
                let next = groups[at + 1..]
                    .iter()
                    .skip_while(|later| tune("PF", 0) == 1 && later.stores.is_empty())
                    .skip(usize::from(tune("PF", 0) == 1));
                let next = next
                    .take_while(|later| later.stores.is_empty())
                    .filter(|later| product_of(later).is_none() && tune("PF", 0) < 2);
                let prefetches =
                    weights_of(next.map(|later| &program.steps[later.steps[0]]), &target);
                (
                    stem_of(group, &program),
                    Some(print::print(
                        &group.stores,
                        &prefetches,
                        &target,
                        &mut terms,
                    )),
                )
            };
            let replacement = printed.and_then(
                |Printed {
                     text,
                     grid,
                     threads,
                     pointers,
                 }| {
                    let pointer = |(at, (place, access))| Pointer {
                        at: at * WORD,
                        place,
                        access,
                    };
                    Some(Replacement {
                        generated: batch.add(&stem, threads, &text)?,
                        config: LaunchConfig::new((grid[0], grid[1]), threads)
                            .programmatic(target.starts_early),
                        pointers: pointers.into_iter().enumerate().map(pointer).collect(),
                        is_product: group.stores.is_empty(),
                    })
                },
            );
            items.push(Item {
                steps: group.steps.clone(),
                replacement,
            });
        }
        let helper = check::helper(&mut batch);
        Self {
            program,
            items,
            helper,
        }
    }

    fn kernels(&self) -> impl Iterator<Item = &Arc<Generated>> {
        let replacements = self
            .items
            .iter()
            .filter_map(|item| item.replacement.as_ref());
        replacements.map(|new| &new.generated).chain(&self.helper)
    }

    pub(crate) fn is_compiling(&self) -> bool {
        self.kernels().any(|generated| generated.is_compiling())
    }

    pub(crate) fn wait_for_compiler(&self) {
        for generated in self.kernels() {
            generated.wait();
        }
    }

    /// Whether every kernel has been compiled and has its verdict.
    pub(crate) fn is_settled(&self) -> bool {
        !self.is_compiling() && self.untried(false).is_empty() && self.untried(true).is_empty()
    }

    /// The program with each kernel that has been approved.
    pub(crate) fn fused(&self) -> (Program, Report) {
        let (mut steps, mut report) = (Vec::new(), Report::default());
        for item in &self.items {
            let originals = item.steps.iter().map(|&step| &self.program.steps[step]);
            match &item.replacement {
                Some(new) if new.is_approved() => {
                    let names = Vec::from_iter(
                        originals
                            .flat_map(|step| &step.calls)
                            .map(|call| call.kernel.name()),
                    );
                    (report.replaced, report.generated) =
                        (report.replaced + names.len(), report.generated + 1);
                    report.lines += &format!(
                        "// {} = {}\n",
                        new.generated.name,
                        names.join(" + ").escape_debug()
                    );
                    report.kernels.push(new.generated.clone());
                    steps.extend(new.step());
                }
                other => {
                    report.rejected +=
                        usize::from(other.as_ref().is_some_and(|new| !new.is_product));
                    for step in originals {
                        report.add_left(step);
                        steps.push(step.clone());
                    }
                }
            }
        }
        (self.program.with_steps(steps), report)
    }
}

fn tune(name: &str, default: u32) -> u32 {
    std::env::var(format!("TUNE_{name}")).map_or(default, |value| value.parse().unwrap())
}

/// The name of a group's last operation, without its types. It makes a profile easier to read.
fn stem_of(group: &Group, program: &Program) -> String {
    match &program.steps[*group.steps.last().expect("a group has steps")].kind {
        StepKind::Known(known) => format!("fused_{}", known.family.names),
        _ => unreachable!("only known kernels are lifted"),
    }
}

/// The start and the size of each weight that is worth prefetching for these steps.
fn weights_of<'a>(steps: impl Iterator<Item = &'a Step>, target: &Target<'_>) -> Vec<(Place, u32)> {
    let (mut weights, mut total) = (Vec::new(), 0);
    for step in steps.take_while(|_| target.starts_early) {
        if let StepKind::Product(product, [place, ..]) = step.kind
            && let Some(bytes) = products::weight_bytes(&product).map(|bytes| bytes / 16 * 16)
            && (target.is_constant)(place.memory)
            && place.offset % 16 == 0
            && (1..=MOST_PREFETCHED - total).contains(&bytes)
        {
            total += bytes;
            weights.push((place, bytes as u32));
        }
    }
    weights
}

fn launch_of(step: &Step) -> Option<Launch> {
    let (StepKind::Known(known), [call]) = (&step.kind, &step.calls[..]) else {
        return None;
    };
    let value = |bytes: std::ops::Range<usize>| match call
        .pointers
        .iter()
        .find(|one| one.at == bytes.start)
    {
        Some(pointer) => Value::Pointer(pointer.place),
        None => Value::Number(
            call.arguments[bytes]
                .iter()
                .rfold(0, |high, &byte| high << 8 | u64::from(byte)),
        ),
    };
    Some(Launch {
        known: *known,
        values: parameters(&call.kernel).map(value).collect(),
        shape: [call.config.grid_dim(), call.config.block_dim()]
            .map(|sizes| sizes.get().iter().product()),
    })
}

/// Lifts each step. A copy or a fill of bytes takes the type with which other steps use its memory, so that it can fuse.
fn nodes_of(program: &Program, terms: &mut Terms) -> Vec<Node> {
    let launches = Vec::from_iter(program.steps.iter().map(launch_of));
    let mut lift_as =
        |launch: &Launch, element| lift::lift(launch, element, &program.constants, terms);
    let typed = launches
        .iter()
        .map(|launch| launch.as_ref().filter(|one| one.known.types.is_some()));
    let mut stores = Vec::from_iter(typed.map(|launch| lift_as(launch?, DType::U8)));
    let mut types = FxHashMap::default();
    for store in stores.iter().flatten() {
        types.insert(store.target.memory, store.element);
    }
    for id in terms.closure(stores.iter().flatten().flat_map(|store| store.terms())) {
        if let Term::Load { place, element, .. } = terms[id] {
            types.insert(place.memory, element);
        }
    }
    for ((launch, step), store) in launches.iter().zip(&program.steps).zip(&mut stores) {
        if let Some(launch) = launch.as_ref().filter(|one| one.known.types.is_none()) {
            let used_as = step
                .uses()
                .find_map(|(memory, _)| types.get(&memory).copied());
            // The caller's tensors are aligned only to their own type.
            let has_ends = step
                .uses()
                .any(|(memory, _)| matches!(memory, Memory::Input(_)));
            *store = (used_as.or((!has_ends).then_some(DType::U32)))
                .and_then(|element| lift::lift(launch, element, &program.constants, terms));
        }
    }
    let node = |(step, store): (&Step, Option<terms::Store>)| Node {
        uses: step.uses().collect(),
        is_barrier: step.is_unknown(),
        store: store.map(|store| {
            let (Place { memory, offset }, bytes) = (
                store.target,
                store.count as usize * store.element.size_in_bytes(),
            );
            let is_dense = offset == 0
                && store.guard.is_none()
                && (store.index == ELEMENT || store.count == 1);
            let is_whole = is_dense
                && matches!(memory, Memory::Temporary(_))
                && bytes == program.bytes_of(memory);
            (store, is_whole)
        }),
    };
    program.steps.iter().zip(stores).map(node).collect()
}
