//! Random programs, and a slow model of which nodes race.

use proptest::prelude::*;

use super::draft::*;
use crate::memory::{ALIGNMENT, Region};
use crate::op::{Arg, regions};
use crate::plan::*;
use crate::track::{Access, Span};

/// How many programs each property is tried on, unless `PROPTEST_CASES` says otherwise.
pub(super) const CASES: u32 = 64;

/// Which memory, which 64th of it or else all of it, and whether it is written.
pub(super) type Use = (usize, Option<usize>, bool);

#[derive(Clone, Debug)]
pub(super) enum Step {
    /// So many nodes, each of which uses the parts after those of the last.
    Nodes(usize, Vec<Use>),
    /// So many temporaries, each written by one node, read by the next with this other use, and dropped.
    Temporaries(usize, Use),
    Gate(Use),
    Scratch(usize),
    Drop(usize),
    OpenLoop,
    NextCase,
    CloseLoop,
    /// What foreign work and captures cause.
    PlanSoFar,
}

pub(super) fn one_use() -> impl Strategy<Value = Use> + Clone {
    (
        0..64usize,
        prop::option::weighted(0.5, 0..4usize),
        any::<bool>(),
    )
}

pub(super) fn programs() -> impl Strategy<Value = Vec<Step>> {
    let width = prop_oneof![6 => Just(1), 1 => 2..64usize];
    let step = prop_oneof![
        10 => (width.clone(), prop::collection::vec(one_use(), 1..4)).prop_map(|(width, uses)| Step::Nodes(width, uses)),
        2 => (width, one_use()).prop_map(|(width, other)| Step::Temporaries(width, other)),
        1 => one_use().prop_map(Step::Gate),
        4 => (1..5usize).prop_map(Step::Scratch),
        3 => (0..64usize).prop_map(Step::Drop),
        1 => Just(Step::OpenLoop),
        1 => Just(Step::NextCase),
        2 => Just(Step::CloseLoop),
        1 => Just(Step::PlanSoFar),
    ];
    prop::collection::vec(step, 1..60)
}

pub(super) fn options() -> impl Strategy<Value = PlanOptions> {
    let budget = prop::option::weighted(0.7, (0..12usize).prop_map(|units| units * ALIGNMENT));
    (prop::bool::weighted(0.2), budget).prop_map(|(exact, scratch_budget)| PlanOptions {
        exact,
        scratch_budget,
    })
}

/// The argument of the `nth` of some nodes.
pub(super) fn arg_of(whole: &Region<'static>, (_, first, writes): Use, nth: usize) -> Arg<'static> {
    let len = whole.span.len() / 64;
    let region = first.map_or(whole.clone(), |first| {
        part(whole, (first + nth) % 64 * len, len)
    });
    if writes {
        write(&region)
    } else {
        read(&region)
    }
}

pub(super) fn planned(steps: &[Step], options: PlanOptions) -> Plan {
    drafted(steps, Draft::after(&ScratchLayout::default(), options)).finish()
}

pub(super) fn drafted(steps: &[Step], mut draft: Draft) -> Draft {
    // The memory in reach, each with the scope that made it. The first four are the buffers.
    let mut memory: Vec<_> = (0..4).map(|index| (buffer(index), 0)).collect();
    for step in steps {
        let arg = |one: Use, nth| arg_of(&memory[one.0 % memory.len()].0, one, nth);
        match *step {
            Step::Nodes(width, ref uses) => {
                for nth in 0..width {
                    draft.node(&Vec::from_iter(uses.iter().map(|&one| arg(one, nth))));
                }
            }
            Step::Temporaries(width, other) => {
                for nth in 0..width {
                    let temporary = draft.scratch(ALIGNMENT);
                    draft.node(&[write(&temporary)]);
                    draft.node(&[read(&temporary), arg(other, nth)]);
                    draft.drop_scratch(temporary);
                }
            }
            Step::Gate(one) if draft.scope() == 0 => draft.gate(&[arg(one, 0)]),
            Step::Scratch(units) => memory.push((draft.scratch(units * ALIGNMENT), draft.scope())),
            Step::Drop(which) if memory.len() > 4 => {
                draft.drop_scratch(memory.remove(4 + which % (memory.len() - 4)).0);
            }
            Step::OpenLoop => draft.open_loop(),
            Step::CloseLoop if draft.scope() != 0 => {
                memory.retain(|one| one.1 != draft.scope());
                draft.close_loop();
            }
            Step::NextCase if draft.scope() != 0 => {
                memory.retain(|one| one.1 != draft.scope());
                draft.next_case();
            }
            Step::PlanSoFar => draft.plan_so_far(),
            Step::Gate(_) | Step::Drop(_) | Step::NextCase | Step::CloseLoop => {}
        }
    }
    while draft.scope() != 0 {
        draft.close_loop();
    }
    draft
}

/// The addresses that a node touches, its bodies' included.
fn touched(plan: &Plan, node: &Node) -> Vec<(Span, Access)> {
    let span = |region: &Region<'_>| Span::new(plan.address(region, &[]), region.span.len());
    let own = regions(&node.work.args).map(|(region, access)| (span(region), access));
    let inner = plan
        .members_of(node)
        .flat_map(|&member| touched(plan, &plan.nodes[member as usize]));
    own.chain(inner).collect()
}

/// For each of some nodes, whether each other comes before it. `deps` gives their sources in order.
pub(super) fn ancestors<D: IntoIterator<Item = u32>>(
    deps: impl ExactSizeIterator<Item = D>,
) -> Vec<Vec<bool>> {
    let (count, mut all) = (deps.len(), Vec::<Vec<bool>>::new());
    for deps in deps {
        let mut own = vec![false; count];
        for dep in Vec::from_iter(deps).into_iter().rev() {
            if !std::mem::replace(&mut own[dep as usize], true) {
                for (own, theirs) in own.iter_mut().zip(&all[dep as usize]) {
                    *own |= theirs;
                }
            }
        }
        all.push(own);
    }
    all
}

/// Whether two nodes race, by trying every pair against the full closure of the edges.
pub(super) fn has_a_race(plan: &Plan) -> bool {
    let uses: Vec<_> = plan.nodes.iter().map(|node| touched(plan, node)).collect();
    let ancestors = ancestors(plan.nodes.iter().map(|node| plan.deps(node)));
    plan.nodes.iter().enumerate().any(|(later, node)| {
        (0..later).any(|earlier| {
            let conflicts = |a: &(Span, Access)| {
                uses[later]
                    .iter()
                    .any(|b| a.0.overlaps(b.0) && a.1.conflicts(b.1))
            };
            plan.nodes[earlier].scope == node.scope
                && !ancestors[later][earlier]
                && uses[earlier].iter().any(conflicts)
        })
    })
}
