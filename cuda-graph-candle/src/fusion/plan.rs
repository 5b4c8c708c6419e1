//! Runs the passes over a program, and puts the kernels that have been approved in the place of its steps.

use std::sync::Arc;

use cuda_graph::{Device, LaunchConfig};

use super::compiler::{Batch, Generated};
use super::group::{self, Group};
use super::nodes::nodes_of;
use super::print::{self, Printed, Target};
use super::report::Report;
use super::terms::Terms;
use super::{products, trial};
use crate::program::{Access, KernelCall, Memory, Place, Pointer, Program, Step, StepKind, WORD};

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
    pub(super) program: Program,
    pub(super) items: Vec<Item>,
    /// The kernel with which a trial copies and compares memory.
    pub(super) helper: Option<Arc<Generated>>,
}

/// Some of a program's steps, and the kernel that could replace them.
pub(super) struct Item {
    /// The positions of the steps in the program.
    pub(super) steps: Vec<usize>,
    pub(super) replacement: Option<Replacement>,
}

/// A launch of a generated kernel, which may not have been compiled yet.
pub(super) struct Replacement {
    pub(super) generated: Arc<Generated>,
    pub(super) config: LaunchConfig,
    pub(super) pointers: Vec<Pointer>,
    /// Whether the kernel is a product of our own, which gives other bits.
    pub(super) is_product: bool,
}

impl Replacement {
    /// Gives `None` unless the kernel has been compiled.
    pub(super) fn step(&self) -> Option<Step> {
        let kernel = self.generated.kernel()?.clone();
        let arguments = vec![0; WORD * self.pointers.len()];
        Some(Step::of(
            StepKind::Generated,
            KernelCall::of(kernel, self.config, arguments, self.pointers.clone()),
        ))
    }

    pub(super) fn is_approved(&self) -> bool {
        self.generated.verdict.get() == Some(&true)
    }
}

impl Plan {
    /// Plans, and starts to compile.
    pub(crate) fn new(program: Program, device: Device, wishes: Wishes) -> Self {
        let mut terms = Terms::new();
        let groups = group::fuse(nodes_of(&program, &mut terms), &mut terms);
        let written = program.written();
        // An unknown kernel could write anywhere.
        let is_all_known = !program.steps.iter().any(Step::is_unknown);
        let target = Target {
            starts_early: wishes.starts_early && device.compute_capability().0 >= 9,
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
                    .take_while(|later| later.stores.is_empty());
                let next = next.filter(|later| product_of(later).is_none());
                let prefetches =
                    weights_of(next.map(|later| &program.steps[later.steps[0]]), &target);
                let printed = print::print(&group.stores, &prefetches, &target, &mut terms);
                (stem_of(group, &program), Some(printed))
            };
            let replacement = printed.and_then(|printed| {
                let Printed {
                    text,
                    grid,
                    threads,
                    pointers,
                } = printed;
                Some(Replacement {
                    generated: batch.add(&stem, threads, &text)?,
                    config: LaunchConfig::new((grid[0], grid[1]), threads)
                        .programmatic(target.starts_early),
                    pointers: one_to_a_word(pointers),
                    is_product: group.stores.is_empty(),
                })
            });
            items.push(Item {
                steps: group.steps.clone(),
                replacement,
            });
        }
        let helper = trial::helper(&mut batch);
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
        !self.is_compiling() && self.untried().next().is_none()
    }

    /// The program with each kernel that has been approved.
    pub(crate) fn fused(&self) -> (Program, Report) {
        let (mut steps, mut report) = (Vec::new(), Report::default());
        for item in &self.items {
            let originals = item.steps.iter().map(|&step| &self.program.steps[step]);
            match &item.replacement {
                Some(new) if new.is_approved() => {
                    report.add_generated(&new.generated, originals);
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

/// The pointers of a kernel whose parameters are all addresses.
fn one_to_a_word(parameters: Vec<(Place, Access)>) -> Vec<Pointer> {
    let pointer = |(word, (place, access))| Pointer {
        at: word * WORD,
        place,
        access,
    };
    parameters.into_iter().enumerate().map(pointer).collect()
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
