//! Edges, scratch and `verify`.

use std::sync::Arc;

use proptest::prelude::*;

use super::draft::*;
use super::programs::*;
use crate::error::Refusal;
use crate::memory::{ALIGNMENT, Region};
use crate::op::{Action, Arg, ForeignGraph, Op};
use crate::plan::verify::{Violation, verify};
use crate::plan::*;
use crate::raw::GraphSummary;

proptest! {
    #![proptest_config(ProptestConfig::with_cases(CASES))]

    #[test]
    fn any_program_is_planned_without_a_race(steps in programs(), options in options()) {
        let plan = planned(&steps, options);
        prop_assert_eq!(verify(&plan), Ok(()));
        prop_assert!(!has_a_race(&plan));
    }

    #[test]
    fn so_is_any_program_whose_scratch_is_packed(steps in programs()) {
        let plan = drafted(&steps, Draft::with_no_room()).finish();
        prop_assert_eq!(verify(&plan), Ok(()));
        prop_assert!(!has_a_race(&plan));
    }

    #[test]
    fn planning_again_in_the_same_blocks_gives_the_same_plan(steps in programs(), options in options()) {
        let first = planned(&steps, options);
        let again = drafted(&steps, Draft::after(&first.layout, options)).finish();
        prop_assert_eq!(&first.layout.addresses, &again.layout.addresses);
        prop_assert_eq!(PlanDiff::of(&first, &again), PlanDiff::Same);
    }

    #[test]
    fn an_exact_plan_has_no_edge_for_its_scratch(steps in programs()) {
        let plan = planned(&steps, PlanOptions { exact: true, scratch_budget: Some(0) });
        let ancestors = ancestors(plan.nodes.iter().map(|node| plan.shown_deps(node)));
        for (node, before) in plan.nodes.iter().zip(ancestors) {
            prop_assert!(plan.deps(node).iter().all(|&dep| before[dep as usize]));
        }
    }

    #[test]
    fn scratch_keeps_its_addresses_when_the_buffers_around_it_change(steps in programs(), options in options(), turn in 0..4usize, is_packed in any::<bool>()) {
        let first = if is_packed { drafted(&steps, Draft::with_no_room()).finish() } else { planned(&steps, options) };
        let mut again = Draft::after(&first.layout, options);
        again.plan = Plan { joins: Vec::new(), ..first.clone() };
        for (node, index) in again.plan.nodes.iter_mut().zip(0..) {
            node.edges.clear();
            for arg in node.work.args.iter_mut().filter(|arg| arg.as_use().is_some()) {
                *arg = read(&buffer((turn + index) % 4));
            }
        }
        again.plan.layout.addresses.clear();
        again.plan.layout.checkpoints.clear();
        again.planner.plan_as_before(&mut again.plan, &first.layout.checkpoints).unwrap();
        for (now, before) in again.plan.layout.addresses.iter().zip(&first.layout.addresses) {
            prop_assert!(*now == 0 || now == before);
        }
        prop_assert!(!has_a_race(&again.finish()));
    }

    #[test]
    fn verify_agrees_with_the_model_whichever_edge_is_taken_away(steps in programs(), options in options(), pick in any::<usize>()) {
        let mut plan = planned(&steps, options);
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
    last.add_edges(EdgeOrigin::Added, [1, 2].map(Vertex::Node));
    let plan = draft.finish();
    let edges: Vec<_> = plan.nodes[3]
        .edges
        .iter()
        .map(|edge| (edge.from, edge.origin))
        .collect();
    assert_eq!(
        edges,
        [
            (Vertex::Node(0), EdgeOrigin::Named),
            (Vertex::Node(1), EdgeOrigin::Inferred),
            (Vertex::Node(2), EdgeOrigin::Added)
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
    plan.nodes[0].add_edges(EdgeOrigin::Added, [Vertex::Node(2)]);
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
        .push(whole_block(plan.layout.memory.0[0].as_use().resource));
    assert_eq!(verify(&plan), Err(Violation::SharedBlock { node: 2 }));
}

#[test]
fn verify_catches_scratch_that_moved_after_foreign_work_captured_it() {
    let mut plan = two_temporaries();
    let graph = raw_graph(GraphSummary::default());
    let spans = plan.spans(&plan.nodes[1].work.args).collect();
    let foreign = ForeignGraph {
        graph,
        key: None,
        spans,
        facts: [].into(),
        undeclared: Vec::new(),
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
