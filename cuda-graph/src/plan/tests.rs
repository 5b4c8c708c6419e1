//! The passes, the comparison and `verify`, with no CUDA and no simulator.

use std::collections::BTreeSet;
use std::sync::Arc;

use proptest::prelude::*;

use super::testing::*;
use super::verify::{Violation, verify};
use super::*;
use crate::error::Refusal;
use crate::foreign::{GraphSummary, RawGraph};
use crate::memory::{ALIGNMENT, Region};
use crate::op::{Action, Arg, ForeignGraph, Op, regions};
use crate::runtime::Owned;
use crate::track::{Access, Span};

#[derive(Clone, Debug)]
enum Step {
    /// For each use: which memory, which of its quarters or else all of it, and whether it writes.
    Node(Vec<(usize, Option<usize>, bool)>),
    Scratch(usize),
    Drop(usize),
    OpenLoop,
    CloseLoop,
    /// What foreign work and captures cause.
    PlanSoFar,
}

fn programs() -> impl Strategy<Value = Vec<Step>> {
    let one_use = (
        0..64usize,
        prop::option::weighted(0.3, 0..4usize),
        any::<bool>(),
    );
    let step = prop_oneof![
        10 => prop::collection::vec(one_use, 1..4).prop_map(Step::Node),
        4 => (1..5usize).prop_map(Step::Scratch),
        3 => (0..64usize).prop_map(Step::Drop),
        1 => Just(Step::OpenLoop),
        1 => Just(Step::CloseLoop),
        1 => Just(Step::PlanSoFar),
    ];
    prop::collection::vec(step, 1..120)
}

fn run(steps: &[Step], mut draft: Draft) -> Plan {
    // The memory in reach, each with the scope that made it. The first four are the buffers.
    let mut memory: Vec<_> = (0..4).map(|index| (buffer(index), 0)).collect();
    for step in steps {
        match *step {
            Step::Node(ref uses) => {
                let arg = |&(which, quarter, writes): &(usize, Option<usize>, bool)| {
                    let mut region = memory[which % memory.len()].0.clone();
                    let len = region.span.len() / 4;
                    region.span = quarter.map_or(region.span, |at| Span::new(at * len, len));
                    if writes {
                        write(&region)
                    } else {
                        read(&region)
                    }
                };
                draft.node(&Vec::from_iter(uses.iter().map(arg)));
            }
            Step::Scratch(units) => memory.push((draft.scratch(units * ALIGNMENT), draft.scope())),
            Step::Drop(which) if memory.len() > 4 => {
                draft.drop_scratch(memory.remove(4 + which % (memory.len() - 4)).0);
            }
            Step::OpenLoop => draft.open_loop(),
            Step::CloseLoop if draft.scope() != 0 => {
                memory.retain(|one| one.1 != draft.scope());
                draft.close_loop();
            }
            Step::PlanSoFar => draft.plan_so_far(),
            Step::Drop(_) | Step::CloseLoop => {}
        }
    }
    while draft.scope() != 0 {
        draft.close_loop();
    }
    draft.finish()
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

/// Whether two nodes race, by trying every pair against the full closure of the edges.
fn has_a_race(plan: &Plan) -> bool {
    let uses: Vec<_> = plan.nodes.iter().map(|node| touched(plan, node)).collect();
    let mut ancestors: Vec<BTreeSet<usize>> = Vec::new();
    plan.nodes.iter().enumerate().any(|(later, node)| {
        let deps = node.deps().map(|dep| dep as usize);
        ancestors.push(
            deps.flat_map(|dep| ancestors[dep].iter().copied().chain([dep]))
                .collect(),
        );
        (0..later).any(|earlier| {
            let conflicts = |a: &(Span, Access)| {
                uses[later]
                    .iter()
                    .any(|b| a.0.overlaps(b.0) && a.1.conflicts(b.1))
            };
            plan.nodes[earlier].scope == node.scope
                && !ancestors[later].contains(&earlier)
                && uses[earlier].iter().any(conflicts)
        })
    })
}

proptest! {
    #[test]
    fn any_program_is_planned_without_a_race(steps in programs()) {
        let plan = run(&steps, Draft::new());
        prop_assert_eq!(verify(&plan), Ok(()));
        prop_assert!(!has_a_race(&plan));
    }

    #[test]
    fn planning_again_in_the_same_blocks_gives_the_same_plan(steps in programs()) {
        let first = run(&steps, Draft::new());
        let again = run(&steps, Draft::with_blocks(first.layout.memory.blocks.clone()));
        prop_assert_eq!(&first.layout.addresses, &again.layout.addresses);
        prop_assert_eq!(PlanDiff::of(&first, &again), PlanDiff::Same);
    }

    #[test]
    fn verify_agrees_with_the_model_whichever_edge_is_taken_away(steps in programs(), pick in any::<usize>()) {
        let mut plan = run(&steps, Draft::new());
        let mut with_edges: Vec<_> = plan.nodes.iter_mut().filter(|node| !node.edges.is_empty()).collect();
        prop_assume!(!with_edges.is_empty());
        let count = with_edges.len();
        let edges = &mut with_edges[pick % count].edges;
        edges.remove(pick / count % edges.len());
        let caught = matches!(verify(&plan), Err(Violation::Unordered { .. }));
        prop_assert_eq!(caught, has_a_race(&plan));
    }
}

#[test]
fn edges_say_why_they_are_there() {
    let mut draft = Draft::new();
    for index in 0..3 {
        draft.node(&[write(&buffer(index))]);
    }
    let last = draft.node(&[read(&buffer(0)), read(&buffer(1))]);
    last.after = Some([0].into());
    last.add_edges(EdgeOrigin::Added, [1, 2]);
    let plan = draft.finish();
    let edges: Vec<_> = plan.nodes[3]
        .edges
        .iter()
        .map(|edge| (edge.from, edge.origin))
        .collect();
    assert_eq!(
        edges,
        [
            (0, EdgeOrigin::Named),
            (1, EdgeOrigin::Inferred),
            (2, EdgeOrigin::Added)
        ]
    );
}

/// Node 0 fills temporary 0, node 1 copies it to temporary 1, and node 2 copies that to a buffer.
fn two_temporaries() -> Plan {
    let mut draft = Draft::new();
    let (a, b) = (draft.scratch(ALIGNMENT), draft.scratch(ALIGNMENT));
    draft.node(&[write(&a)]);
    draft.node(&[read(&a), write(&b)]);
    draft.node(&[read(&b), write(&buffer(0))]);
    draft.finish()
}

#[test]
fn verify_catches_a_missing_edge() {
    let mut plan = two_temporaries();
    plan.nodes[2].edges.clear();
    assert_eq!(
        verify(&plan),
        Err(Violation::Unordered {
            earlier: 1,
            later: 2
        })
    );
}

#[test]
fn verify_catches_an_edge_that_points_forward_and_a_named_one_that_is_lost() {
    let mut plan = two_temporaries();
    plan.nodes[0].add_edges(EdgeOrigin::Added, [2]);
    assert_eq!(verify(&plan), Err(Violation::BadEdge { node: 0 }));
    let mut plan = two_temporaries();
    plan.nodes[2].after = Some([0].into());
    assert_eq!(verify(&plan), Err(Violation::BadEdge { node: 2 }));
}

#[test]
fn verify_catches_live_scratch_that_overlaps() {
    let mut plan = two_temporaries();
    plan.layout.addresses[1] = plan.layout.addresses[0];
    assert_eq!(
        verify(&plan),
        Err(Violation::Overlap {
            first: 0,
            second: 1
        })
    );
}

#[test]
fn verify_catches_scratch_outside_the_blocks() {
    let mut plan = two_temporaries();
    plan.layout.addresses[1] += ALIGNMENT;
    assert_eq!(verify(&plan), Err(Violation::Misplaced { scratch: 1 }));
}

#[test]
fn verify_catches_reuse_between_branches_that_may_run_at_once() {
    let mut draft = Draft::new();
    for index in 0..2 {
        let temporary = draft.scratch(ALIGNMENT);
        draft.node(&[write(&temporary)]);
        draft.node(&[read(&temporary), write(&buffer(index))]);
    }
    let mut plan = draft.finish();
    plan.layout.addresses[1] = plan.layout.addresses[0];
    assert!(matches!(
        verify(&plan),
        Err(Violation::Unordered { later: 2, .. })
    ));
}

#[test]
fn verify_catches_reuse_of_what_the_next_turn_of_a_loop_reads() {
    let mut draft = Draft::new();
    let outer = draft.scratch(ALIGNMENT);
    draft.node(&[write(&outer)]);
    draft.open_loop();
    draft.node(&[read(&outer), write(&buffer(0))]);
    let inner = draft.scratch(ALIGNMENT);
    draft.node(&[read(&buffer(0)), write(&inner)]);
    draft.close_loop();
    let mut plan = draft.finish();
    plan.layout.addresses[1] = plan.layout.addresses[0];
    assert_eq!(
        verify(&plan),
        Err(Violation::Overlap {
            first: 0,
            second: 1
        })
    );
}

#[test]
fn verify_catches_a_child_in_its_parents_block() {
    let mut plan = two_temporaries();
    plan.nodes[2].work.child = Some(Arc::new(plan.clone()));
    plan.nodes[2]
        .work
        .args
        .push(whole_block(&plan.layout.memory.blocks[0]));
    assert_eq!(verify(&plan), Err(Violation::SharedBlock { node: 2 }));
}

#[test]
fn verify_catches_scratch_that_moved_after_foreign_work_captured_it() {
    let mut plan = two_temporaries();
    // SAFETY: the handle is never used, and never destroyed since a share of it is forgotten.
    let graph = RawGraph::new(
        unsafe { Owned::adopt(std::ptr::dangling_mut()) },
        GraphSummary::default(),
    );
    std::mem::forget(graph.clone());
    let spans = plan.spans(&plan.nodes[1].work.args).collect();
    let foreign = ForeignGraph {
        graph,
        key: None,
        spans,
        facts: [].into(),
    };
    plan.nodes[1].work.action = Action::Foreign(Some(Arc::new(foreign)));
    assert_eq!(verify(&plan), Ok(()));
    plan.layout.addresses.swap(0, 1);
    assert_eq!(verify(&plan), Err(Violation::Moved { node: 1 }));
}

#[test]
fn operations_are_the_same_patchable_or_refused() {
    let diff = |old: (&Action<'_>, &[Arg<'_>]), new: (&Action<'_>, &[Arg<'_>])| {
        OpDiff::of(Op::new(old.0, old.1), Op::new(new.0, new.1))
    };
    let (copy, fill) = (&Action::Copy(None), &Action::Fill(None));
    let to_first = |source: Region<'static>| [read(&source), write(&buffer(0))];
    let copies = |old, new| diff((copy, &to_first(old)), (copy, &to_first(new)));
    let upload = |byte| snapshot(&[byte; BUFFER_BYTES]);
    assert_eq!(copies(buffer(1), buffer(1)), OpDiff::Same);
    assert_eq!(copies(buffer(1), buffer(2)), OpDiff::Memory);
    assert_eq!(copies(upload(1), upload(1)), OpDiff::SameUpload);
    assert_eq!(copies(upload(1), upload(2)), OpDiff::Values);
    assert_eq!(
        copies(upload(1), buffer(1)),
        OpDiff::Refused(Refusal::Parameters)
    );
    let [ones, twos] = [&1u8, &2].map(|value| [write(&buffer(0)), Arg::value(value)]);
    assert_eq!(diff((fill, &ones), (fill, &twos)), OpDiff::Values);
    assert_eq!(
        diff((fill, &ones), (copy, &to_first(buffer(1)))),
        OpDiff::Refused(Refusal::NodeKind)
    );
}

#[test]
fn plans_are_the_same_patchable_or_refused() {
    let copies = |pairs: &[(usize, usize)]| {
        let mut draft = Draft::new();
        for &(from, to) in pairs {
            draft.add(
                Action::Copy(None),
                &[read(&buffer(from)), write(&buffer(to))],
            );
        }
        draft.finish()
    };
    let chain = copies(&[(0, 1), (1, 2)]);
    assert_eq!(
        PlanDiff::of(&chain, &copies(&[(0, 1), (1, 2)])),
        PlanDiff::Same
    );
    assert_eq!(
        PlanDiff::of(&chain, &copies(&[(0, 1), (1, 3)])),
        PlanDiff::Patches(vec![1])
    );
    for (pairs, at_fault) in [
        (&[(0, 1), (2, 3)][..], Some(1)),
        (&[(0, 1), (1, 2), (2, 3)], Some(2)),
        (&[(0, 1)], None),
    ] {
        let other = copies(pairs);
        let refused =
            PlanDiff::Refused(Refusal::Topology, at_fault.map(|index| other.id_of(index)));
        assert_eq!(PlanDiff::of(&chain, &other), refused);
    }
}

#[test]
fn a_node_whose_scratch_has_moved_is_patched() {
    let plan = two_temporaries();
    let mut moved = plan.clone();
    moved.layout.addresses[1] += ALIGNMENT;
    assert_eq!(PlanDiff::of(&plan, &moved), PlanDiff::Patches(vec![1, 2]));
}
