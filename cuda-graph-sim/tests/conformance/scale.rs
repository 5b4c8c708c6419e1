//! That the simulator copes with large programs: a quadratic cost would outlast a child's minute,
//! and recursion would overflow its stack.

use cuda_graph_sim::{Child, Config, ViolationKind, take_violations};

use crate::nodes::*;
use crate::rig::*;

const MANY: usize = 100_000;

#[test]
fn a_long_chain() {
    Child::simulated(Config::default()).run(|| {
        let rig = Rig::new();
        let exec = rig.exec(rig.capture(|| (0..MANY).for_each(|_| rig.add(1))));
        assert_eq!(rig.run(exec), [MANY as u32]);
    });
}

#[test]
fn a_wide_graph_gathered_by_a_chain() {
    Child::simulated(Config::default()).run(|| {
        let rig = Rig::new();
        let (graph, words) = (rig.graph(), rig.malloc(MANY / 2));
        upload(rig.at(1), &[1], rig.s);
        (0..MANY / 2)
            .map(|index| words.wrapping_add(index))
            .fold(None, |previous, word| {
                let leaf = Params::copy(word, rig.at(1), 1).add_to(graph, &[]);
                let after = Vec::from_iter(previous.into_iter().chain([leaf]));
                Some(
                    Params::kernel(c"mix", &[rig.x as u64, word as u64, 1, 0, 1])
                        .add_to(graph, &after),
                )
            });
        let exec = rig.exec(graph);
        ok!(cudaGraphLaunch(exec, rig.t));
        assert_eq!(rig.run(exec), [MANY as u32]);
    });
}

#[test]
fn many_launches_of_a_forked_graph() {
    Child::simulated(Config::default()).run(|| {
        let rig = Rig::new();
        let graph = rig.capture(|| rig.add(1));
        Params::add(rig.at(1), 2).add_to(graph, &[]);
        let exec = rig.exec(graph);
        (0..MANY).for_each(|_| ok!(cudaGraphLaunch(exec, rig.s)));
        assert_eq!(rig.read(), [MANY as u32, 2 * MANY as u32]);
    });
}

#[test]
fn an_endless_loop_is_cut_short() {
    Child::simulated(Config::default()).run(|| {
        let rig = Rig::new();
        let graph = rig.graph();
        branch::<1>(
            graph,
            &[],
            cudaGraphConditionalNodeType::cudaGraphCondTypeWhile,
            condition(graph, 1),
        );
        ok!(cudaGraphLaunch(rig.exec(graph), rig.s));
        assert_eq!(take_violations()[0].kind, ViolationKind::Stuck);
    });
}
