//! Ten times the nodes take at most about fifteen times the steps, and leave a plan that is no larger than that.

use super::draft::*;
use crate::memory::{ALIGNMENT, Region};
use crate::plan::edges::deal_into_lanes;
use crate::plan::*;
use crate::track::assert_linear;

fn cell(buffer_index: usize, index: usize) -> Region<'static> {
    part(&buffer(buffer_index), index, 1)
}

#[track_caller]
fn assert_planning_is_linear(record: impl Fn(&mut Draft, usize)) {
    assert_linear(|size| {
        let mut draft = Draft::after(
            &ScratchLayout::default(),
            PlanOptions {
                exact: false,
                scratch_budget: Some(64 * ALIGNMENT),
            },
        );
        record(&mut draft, size);
        // Shaping goes through every edge and join, so its steps count the plan's size too.
        let plan = draft.finish();
        for shape in [Shape::Lanes, Shape::Open] {
            drop(deal_into_lanes(&plan, shape, true));
        }
    });
}

#[test]
fn independent_views() {
    assert_planning_is_linear(|draft, size| {
        for index in 0..size {
            draft.node(&[write(&cell(0, index)), read(&buffer(1))]);
        }
    });
}

#[test]
fn a_cache_that_is_written_a_page_at_a_time_and_read_whole() {
    for (grows, is_chained) in [(false, false), (false, true), (true, false), (true, true)] {
        assert_planning_is_linear(|draft, size| {
            for index in 0..size {
                let cache = part(&buffer(0), 0, if grows { index + 1 } else { size });
                draft.node(&[write(&cell(0, index))]);
                draft.node(&[
                    read(&cache),
                    write(&cell(1, if is_chained { 0 } else { index })),
                ]);
            }
        });
    }
}

#[test]
fn phases_that_each_read_all_of_the_last() {
    assert_planning_is_linear(|draft, size| {
        for phase in 0..4 {
            for index in 0..size {
                draft.node(&[
                    read(&part(&buffer(phase % 2), 0, size)),
                    write(&cell(1 - phase % 2, index)),
                ]);
            }
        }
    });
}

#[test]
fn such_phases_in_one_body_or_in_many() {
    for has_many in [false, true] {
        assert_planning_is_linear(|draft, size| {
            let width = if has_many { 42 } else { size };
            for _ in 0..size / width {
                draft.open_loop();
                for phase in 0..2 {
                    for index in 0..width {
                        let last = part(&buffer(phase), 0, width);
                        draft.node(&[read(&last), write(&cell(1 - phase, index))]);
                    }
                }
                draft.close_loop();
            }
        });
    }
}

#[test]
fn such_phases_in_scratch() {
    assert_planning_is_linear(|draft, size| {
        let mut last = buffer(0);
        for _ in 0..4 {
            let next = draft.scratch(size);
            for index in 0..size {
                draft.node(&[read(&last), write(&part(&next, index, 1))]);
            }
            draft.drop_scratch(std::mem::replace(&mut last, next));
        }
    });
}

#[test]
fn temporaries_that_are_live_one_at_a_time_or_all_at_once() {
    for (at_once, plans_each) in [(false, false), (false, true), (true, false)] {
        assert_planning_is_linear(|draft, size| {
            for _ in 0..if at_once { 2 } else { size } {
                let all = Vec::from_iter(
                    (0..if at_once { size } else { 1 }).map(|_| draft.scratch(ALIGNMENT)),
                );
                for access in [write, read] {
                    for temporary in &all {
                        draft.node(&[access(temporary)]);
                    }
                }
                if plans_each {
                    draft.plan_so_far();
                }
                for temporary in all {
                    draft.drop_scratch(temporary);
                }
            }
        });
    }
}

#[test]
fn temporaries_of_mixed_sizes_with_no_room_or_with_addresses_at_once() {
    for (has_room, plans_each) in [(false, false), (true, true)] {
        assert_linear(|size| {
            let mut draft = if has_room {
                Draft::new()
            } else {
                Draft::with_no_room()
            };
            let use_one = |draft: &mut Draft, units: usize| {
                let temporary = draft.scratch(units * ALIGNMENT);
                draft.node(&[write(&temporary), write(&buffer(0))]);
                if plans_each {
                    draft.plan_so_far();
                }
                temporary
            };
            // Every other one goes, which leaves many gaps that are too small for those that follow.
            let pairs = (0..size / 2).map(|_| (use_one(&mut draft, 1), use_one(&mut draft, 1)));
            let (mut live, going): (Vec<_>, Vec<_>) = pairs.unzip();
            for temporary in going {
                draft.node(&[read(&temporary), write(&buffer(0))]);
                draft.drop_scratch(temporary);
            }
            live.extend((0..size / 2).map(|_| use_one(&mut draft, 2)));
            for temporary in live {
                draft.node(&[read(&temporary), write(&buffer(0))]);
            }
            let bytes = draft.finish().layout.memory.bytes();
            assert!(
                has_room || bytes == 3 * size / 2 * ALIGNMENT,
                "{bytes} for {size}"
            );
        });
    }
}

#[test]
fn moving_each_node_of_a_chain_to_another_buffer() {
    assert_linear(|size| {
        let mut draft = Draft::new();
        for index in 0..size {
            draft.node(&[write(&buffer(0)), read(&cell(2, index))]);
        }
        let mut plan = draft.finish();
        let mut uses = UseIndex::of(&plan);
        for index in 0..size {
            let mut work = plan.nodes[index].work.clone();
            work.args = vec![write(&buffer(1)), write(&cell(2, index + 1))];
            let change = [NodeChange { index, work }];
            assert!(uses.edges_fit(&plan, &change));
            let [NodeChange { work, .. }] = change;
            uses.replace(index, &plan.nodes[index].work, &work);
            plan.nodes[index].work = work;
        }
    });
}

#[test]
fn another_buffer_between_wide_phases() {
    assert_linear(|size| {
        let [old, mut new] = [0, 1].map(|middle| {
            let mut draft = Draft::new();
            // The second has a join that the first lacks, so the others have different numbers.
            for index in 0..20 {
                draft.node(&[write(&cell(3, index))]);
            }
            draft.node(&[read(&part(&buffer(3), 0, 20 * middle))]);
            for index in 0..size {
                draft.node(&[write(&cell(middle, index))]);
            }
            for index in 0..size {
                draft.node(&[
                    read(&part(&buffer(middle), 0, size)),
                    write(&cell(2, index)),
                ]);
            }
            draft.finish()
        });
        let changes = new
            .nodes
            .iter()
            .enumerate()
            .skip(21)
            .map(|(index, node)| NodeChange {
                index,
                work: node.work.clone(),
            });
        UseIndex::of(&old).edges_fit(&old, &Vec::from_iter(changes));
        new.keep_edges_of(&old);
        assert_eq!(
            PlanDiff::of(&old, &new).refusal(),
            Some(crate::error::Refusal::Topology)
        );
    });
}
