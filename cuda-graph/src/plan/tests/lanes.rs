//! The form that a plan is given for the driver.

use proptest::prelude::*;

use super::draft::*;
use super::programs::*;
use crate::plan::edges::{DealtPlan, LANES, LaneNode, deal_into_lanes};
use crate::plan::verify::{Violation, verify_lanes};
use crate::plan::*;

/// For each of the dealt vertices, whether each other comes before it.
fn dealt_ancestors(dealt: &[LaneNode]) -> Vec<Vec<bool>> {
    let position =
        |vertex: &Vertex| dealt.iter().position(|one| one.vertex == *vertex).unwrap() as u32;
    ancestors(dealt.iter().map(|one| one.sources.iter().map(position)))
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(CASES))]

    #[test]
    fn every_edge_is_kept_and_no_work_goes_behind_a_gate(steps in programs(), options in options(), has_kernel in any::<bool>()) {
        let plan = planned(&steps, options);
        let by_data = ancestors(plan.nodes.iter().map(|node| plan.shown_deps(node)));
        let by_plan = ancestors(plan.nodes.iter().map(|node| plan.deps(node)));
        let gates = Vec::from_iter((0..plan.nodes.len()).filter(|&index| plan.nodes[index].work.is_gate()));
        for (data, planned) in by_data.iter().zip(&by_plan) {
            prop_assert!(gates.iter().all(|&gate| data[gate] == planned[gate]));
        }
        for shape in [Shape::Lanes, Shape::Open] {
            let all = deal_into_lanes(&plan, shape, has_kernel);
            for dealt in &all.scopes {
                for (later, before) in dealt.iter().zip(dealt_ancestors(dealt)) {
                    for (earlier, is_before) in dealt.iter().zip(before) {
                        if let (Vertex::Node(earlier), Vertex::Node(later)) = (earlier.vertex, later.vertex) {
                            let (earlier, later) = (earlier as usize, later as usize);
                            let may_be_added = all.lane_edges > 0 && earlier < later && !gates.contains(&earlier);
                            prop_assert!(is_before == by_plan[later][earlier] || (is_before && may_be_added));
                        }
                    }
                }
            }
            prop_assert!(shape == Shape::Lanes || all.lane_edges == 0);
            prop_assert!(verify_lanes(&plan, &all).is_ok());
        }
    }
}

fn in_lanes(plan: &Plan) -> DealtPlan {
    deal_into_lanes(plan, Shape::Lanes, true)
}

/// What a shape costs the driver, and how long it takes if each node takes one unit of time.
#[derive(Debug, PartialEq)]
struct Cost {
    roots: usize,
    leaves: usize,
    edges: usize,
    idle_kernels: usize,
    depth: usize,
}

/// Node `i` writes cell `i`, and reads the cells that `reads` gives.
fn cells(nodes: usize, reads: impl Fn(usize) -> Vec<std::ops::Range<usize>>) -> Plan {
    let mut draft = Draft::new();
    for index in 0..nodes {
        let read = reads(index)
            .into_iter()
            .map(|cells| read(&part(&buffer(0), cells.start, cells.len())));
        draft.node(&Vec::from_iter(read.chain([write(&part(
            &buffer(0),
            index,
            1,
        ))])));
    }
    draft.finish()
}

fn cost(plan: &Plan) -> Cost {
    let dealt = in_lanes(plan).scopes.pop().unwrap();
    let mut depths: Vec<(Vertex, usize, bool)> = Vec::new();
    for LaneNode { vertex, sources } in &dealt {
        let mut depth = 0;
        for (_, before, is_followed) in depths.iter_mut().filter(|one| sources.contains(&one.0)) {
            (depth, *is_followed) = (depth.max(*before), true);
        }
        depths.push((*vertex, depth + 1, false));
    }
    Cost {
        roots: dealt.iter().filter(|one| one.sources.is_empty()).count(),
        leaves: depths.iter().filter(|one| !one.2).count(),
        edges: dealt.iter().map(|one| one.sources.len()).sum(),
        idle_kernels: dealt
            .iter()
            .filter(|one| matches!(one.vertex, Vertex::Join(_)))
            .count(),
        depth: depths.iter().map(|one| one.1).max().unwrap(),
    }
}

/// The one cell that lies `back` before `index`, if there is one.
fn earlier(index: usize, back: usize) -> Vec<std::ops::Range<usize>> {
    Vec::from_iter(index.checked_sub(back).map(|cell| cell..cell + 1))
}

#[test]
fn a_few_chains_are_left_alone() {
    assert!(
        in_lanes(&cells(1000, |index| earlier(index, LANES)))
            .scopes
            .is_empty()
    );
}

#[test]
fn independent_nodes_and_chains_share_the_lanes_evenly() {
    let expected = Cost {
        roots: LANES,
        leaves: LANES,
        edges: 1024 - LANES,
        idle_kernels: 0,
        depth: 1024 / LANES,
    };
    assert_eq!(cost(&cells(1024, |_| Vec::new())), expected);
    assert_eq!(cost(&cells(1024, |index| earlier(index, 64))), expected);
    assert_eq!(
        cost(&cells(1024, |index| earlier(
            index,
            if index % 8 == 0 { 1024 } else { 1 }
        ))),
        expected
    );
}

#[test]
fn side_nodes_take_one_lane_and_do_not_delay_their_chain() {
    let inputs = cells(1000, |index| {
        if index % 2 == 1 {
            [earlier(index, 1), earlier(index, 2)].concat()
        } else {
            Vec::new()
        }
    });
    let outputs = cells(1000, |index| earlier(index, 2 - index % 2));
    for plan in [inputs, outputs] {
        let cost = cost(&plan);
        assert!(
            cost.roots + cost.leaves <= 3 && cost.depth == 501,
            "{cost:?}"
        );
    }
}

#[test]
fn wide_phases_meet_at_one_kernel() {
    for width in [32, 250] {
        let plan = cells(4 * width, |index| {
            Vec::from_iter(
                (index / width)
                    .checked_sub(1)
                    .map(|phase| phase * width..(phase + 1) * width),
            )
        });
        assert_eq!(plan.shown_deps(&plan.nodes[width]).len(), width);
        let cost = cost(&plan);
        assert_eq!(
            (cost.idle_kernels, cost.depth),
            (3, 3 + 4 * width.div_ceil(LANES)),
            "{cost:?}"
        );
        assert!(cost.edges <= 4 * width + 3 * LANES, "{cost:?}");
    }
}

#[test]
fn a_body_is_dealt_as_the_top_level_is() {
    let [top, body] = [false, true].map(|is_body| {
        let mut draft = Draft::new();
        if is_body {
            draft.open_loop();
        }
        for index in 0..1000 {
            let (from, to) = (buffer(index / 250 % 2), buffer(1 - index / 250 % 2));
            draft.node(&[
                read(&part(&from, 0, 250)),
                write(&part(&to, index % 250, 1)),
            ]);
        }
        if is_body {
            draft.close_loop();
        }
        cost(&draft.finish())
    });
    assert_eq!((top.roots, top.idle_kernels), (LANES, 3));
    assert_eq!(body, top);
}

#[test]
fn forks_that_fit_the_lanes_keep_their_edges() {
    let plan = cells(900, |index| match index % 9 {
        8 => Vec::from_iter(Some(index - 8..index)),
        nth => earlier(index, nth + 1),
    });
    assert_eq!(
        cost(&plan),
        Cost {
            roots: 8,
            leaves: 1,
            edges: 1600 - 8,
            idle_kernels: 0,
            depth: 200
        }
    );
}

#[test]
fn verify_catches_an_edge_that_shaping_lost() {
    let plan = cells(200, |index| earlier(index, 100));
    let mut dealt = in_lanes(&plan);
    dealt.scopes[0][199].sources.clear();
    assert_eq!(
        verify_lanes(&plan, &dealt),
        Err(Violation::Unordered {
            earlier: 99,
            later: 199
        })
    );
}
