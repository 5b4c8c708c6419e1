//! Conditional nodes.

use crate::nodes::*;
use crate::rig::*;

const IF: cudaGraphConditionalNodeType = cudaGraphConditionalNodeType::cudaGraphCondTypeIf;
const WHILE: cudaGraphConditionalNodeType = cudaGraphConditionalNodeType::cudaGraphCondTypeWhile;
const SWITCH: cudaGraphConditionalNodeType = cudaGraphConditionalNodeType::cudaGraphCondTypeSwitch;

fn setter(handle: u64, value: Words) -> Params {
    Params::kernel(c"set_conditional", &[handle, value as u64])
}

/// A graph whose body always adds `amount`, and the node that does.
fn always(rig: &Rig, amount: u32) -> (Graph, Node) {
    let graph = rig.graph();
    let [body] = branch(graph, &[], IF, condition(graph, 1));
    (graph, Params::add(rig.x, amount).add_to(body, &[]))
}

/// What `N` bodies, which add 1, 2, ..., make of each of `values`.
fn choices<const N: usize>(type_: cudaGraphConditionalNodeType, values: &[u32]) -> Vec<u32> {
    let mut results = Vec::new();
    with_rig(|rig| {
        let graph = rig.graph();
        let handle = condition(graph, 0);
        let set = setter(handle, rig.at(1)).add_to(graph, &[]);
        for (body, amount) in branch::<N>(graph, &[set], type_, handle)
            .into_iter()
            .zip(1..)
        {
            Params::add(rig.x, amount).add_to(body, &[]);
        }
        let exec = rig.exec(graph);
        for &value in values {
            upload(rig.x, &[0, value], rig.s);
            results.extend(rig.run::<1>(exec));
        }
    });
    results
}

#[test]
fn a_value_selects_one_body_or_none() {
    assert_eq!(choices::<1>(IF, &[0, 1, 9]), [0, 1, 1]);
    assert_eq!(choices::<2>(IF, &[0, 1, 9]), [2, 1, 1]);
    assert_eq!(choices::<3>(SWITCH, &[0, 1, 2, 3]), [1, 2, 3, 0]);
}

#[test]
fn a_loop_tests_first_and_can_hold_another_conditional() {
    with_rig(|rig| {
        let graph = rig.graph();
        let (outer, inner) = (condition(graph, 0), condition(graph, 0));
        let [body] = branch(
            graph,
            &[setter(outer, rig.x).add_to(graph, &[])],
            WHILE,
            outer,
        );
        let step =
            Params::kernel(c"count_down", &[rig.x as u64, rig.at(1) as u64]).add_to(body, &[]);
        setter(outer, rig.x).add_to(body, &[step]);
        let [unless_last] = branch(
            body,
            &[setter(inner, rig.x).add_to(body, &[step])],
            IF,
            inner,
        );
        Params::add(rig.at(2), 1).add_to(unless_last, &[]);
        let exec = rig.exec(graph);
        assert_eq!(rig.run(exec), [0, 0, 0]);
        upload(rig.x, &[10], rig.s);
        assert_eq!(rig.run(exec), [0, 10, 9]);
    });
}

#[test]
fn a_body_can_be_patched_and_updated() {
    with_rig(|rig| {
        let (graph, node) = always(rig, 1);
        let exec = rig.exec(graph);
        assert_eq!(
            (Params::add(rig.x, 3).set(exec, node), rig.run(exec)),
            (OK, [3])
        );
        assert_eq!(
            (update(exec, always(rig, 40).0), rig.run(exec)),
            (Ok(()), [43])
        );
    });
}

#[test]
fn faults_a_graph_with_a_conditional_cannot_be_duplicated() {
    with_rig(|rig| {
        let (graph, _) = always(rig, 1);
        rig.exec(graph);
        assert_eq!(
            try_to_duplicate(rig, graph),
            [Code::cudaErrorNotSupported; 3]
        );
    });
}

#[test]
fn faults_a_host_node_in_a_body_is_refused_only_at_instantiation() {
    extern "C" fn nothing(_: *mut std::ffi::c_void) {}
    with_rig(|rig| {
        let graph = rig.graph();
        let [body] = branch(graph, &[], IF, condition(graph, 1));
        Params::host((Some(nothing), std::ptr::null_mut())).add_to(body, &[]);
        assert_eq!(try_instantiate(graph), INVALID);
    });
}
