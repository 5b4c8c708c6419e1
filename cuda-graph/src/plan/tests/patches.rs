//! Whether a plan's edges suffice for a patch, and keeping them for the next recording.

use proptest::prelude::*;

use super::draft::*;
use super::programs::*;
use crate::plan::verify::verify;
use crate::plan::*;

/// Gives some nodes other buffers in place of those that they have.
fn changes_to(plan: &Plan, picks: &[(usize, Use)]) -> Vec<NodeChange> {
    let mut changes: Vec<NodeChange> = Vec::new();
    for &(pick, one) in picks.iter().filter(|_| !plan.nodes.is_empty()) {
        let index = pick % plan.nodes.len();
        let mut work = plan.nodes[index].work.clone();
        if let Some(arg) = work.args.iter_mut().find(|arg| arg.as_use().is_some())
            && changes.iter().all(|change| change.index != index)
        {
            *arg = arg_of(&buffer(one.0 % 4), one, 0);
            changes.push(NodeChange { index, work });
        }
    }
    changes
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(CASES))]

    #[test]
    fn a_patch_lacks_an_edge_just_if_it_would_race(
        steps in programs(),
        patches in prop::collection::vec(prop::collection::vec((any::<usize>(), one_use()), 1..3), 1..6),
    ) {
        let mut plan = planned(&steps, PlanOptions::default());
        let mut index = UseIndex::of(&plan);
        for picks in patches {
            let (changes, mut patched) = (changes_to(&plan, &picks), plan.clone());
            for change in &changes {
                patched.nodes[change.index].work = change.work.clone();
            }
            let races = has_a_race(&patched);
            prop_assert!(!(races && index.edges_fit(&plan, &changes)));
            if let [change] = &changes[..] {
                prop_assert_eq!(index.unordered_rival(&plan, change).is_some(), races);
            }
            if !races {
                for change in &changes {
                    index.replace(change.index, &plan.nodes[change.index].work, &change.work);
                }
                plan = patched;
            }
        }
    }

    #[test]
    fn a_recording_that_keeps_the_last_ones_edges_is_safe(steps in programs(), options in options(), other in one_use(), pick in any::<usize>()) {
        let (first, mut steps) = (planned(&steps, options), steps);
        let count = steps.len();
        if let Step::Nodes(_, uses) = &mut steps[pick % count] {
            uses[0] = other;
        }
        let mut second = drafted(&steps, Draft::after(&first.layout, options)).finish();
        second.keep_edges_of(&first);
        prop_assert_eq!(verify(&second), Ok(()));
        prop_assert!(!has_a_race(&second));
    }
}
