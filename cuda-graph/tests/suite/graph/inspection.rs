//! Looking at graphs: their topology, their validity and their picture.

use std::ptr::{null, null_mut};

use cuda_graph::prelude::*;
use cuda_graph::sys::{self, cudaError_t};
use cuda_graph::{ErrorKind, ForeignOptions, NodeKind, Result};

use crate::rig::{Rig, test};
use crate::support::graphs::{HOSTILE, assert_fails, cells, edges_of, foreign_set, record};

/// Adopts a graph of empty nodes.
fn adopt(rig: &Rig, nodes: usize, edges: &[(usize, usize)]) -> Result<Graph> {
    let (mut raw, mut nodes) = (null_mut(), vec![null_mut(); nodes]);
    let check = |code| assert_eq!(code, cudaError_t::cudaSuccess);
    // SAFETY: the outputs are valid places, the nodes are the graph's, and it uses no memory.
    unsafe {
        check(sys::cudaGraphCreate(&mut raw, 0));
        for node in &mut nodes {
            let mut params = sys::cudaGraphNodeParams {
                type_: sys::cudaGraphNodeType::cudaGraphNodeTypeEmpty,
                ..Default::default()
            };
            check(sys::compat::cudaGraphAddNode(
                node,
                raw,
                null(),
                null(),
                0,
                &mut params,
            ));
        }
        for &(from, to) in edges {
            check(sys::compat::cudaGraphAddDependencies(
                raw,
                &nodes[from],
                &nodes[to],
                null(),
                1,
            ));
        }
        Graph::from_raw(&rig.device, raw, ())
    }
}

/// The numbers of nodes, edges and roots, the depth and the width.
fn figures(graph: &Graph) -> Result<[usize; 5]> {
    graph.validate()?;
    let shape = graph.inspect()?;
    Ok([
        shape.nodes().len(),
        shape.edges().len(),
        shape.roots().len(),
        shape.depth(),
        shape.width(),
    ])
}

#[test]
fn a_diamond_is_a_line_when_captured_unless_it_forks() {
    test(|rig| {
        let mut stream = rig.stream();
        let [mut top, mut left, mut right] = cells(&stream, [0; 3]);
        let mut diamond = |q: &mut Queue<'_>, forks: bool| {
            q.label("top").fill(&mut top, 1)?;
            let mut side = |q: &mut Queue<'_>| q.copy(&top, &mut left);
            if forks { q.fork(side) } else { side(q) }?;
            q.copy(&top, &mut right)?;
            q.join()?;
            rig.mix(q.label("bottom"), &mut left, &right, 1, 0)
        };
        let (wide, line) = ([(0, 1), (0, 2), (1, 3), (2, 3)], [(0, 1), (1, 2), (2, 3)]);
        for (graph, edges, depth, width) in [
            (
                Graph::record(&rig.device, |q| diamond(q, false))?,
                &wide[..],
                3,
                2,
            ),
            (stream.capture(|q| diamond(q, true))?, &wide, 3, 2),
            (stream.capture(|q| diamond(q, false))?, &line, 4, 1),
        ] {
            assert_eq!(edges_of(&graph), edges);
            assert_eq!(figures(&graph)?, [4, edges.len(), 1, depth, width]);
            let shape = graph.inspect()?;
            let names: Vec<_> = shape
                .nodes()
                .iter()
                .map(|node| (node.label.as_deref(), node.kernel.as_deref()))
                .collect();
            assert_eq!(
                names,
                [
                    (Some("top"), None),
                    (None, None),
                    (None, None),
                    (Some("bottom"), Some("mix"))
                ]
            );
        }
        Ok(())
    });
}

#[test]
fn an_adopted_graph_shows_what_it_holds() {
    test(|rig| {
        assert_eq!(figures(&adopt(rig, 0, &[])?)?, [0; 5]);
        assert_eq!(
            figures(&adopt(rig, 5, &[(4, 0), (4, 1), (4, 2), (2, 3)])?)?,
            [5, 4, 1, 3, 3]
        );
        let [mut x, mut y] = cells(&rig.stream(), [0; 2]);
        let original = Graph::record(&rig.device, |q| {
            q.fill(&mut x, 1)?;
            rig.add(q, &mut x, 1)?;
            q.copy(&x, &mut y)
        })?;
        // SAFETY: the graph writes these two buffers, and the rig keeps its kernel loaded.
        let copy = unsafe { Graph::copy_of_raw(&rig.device, original.as_raw(), (&mut x, &mut y)) }?;
        let shape = copy.inspect()?;
        let mut edges: Vec<_> = shape
            .edges()
            .iter()
            .map(|(from, to)| [from, to].map(|id| shape.nodes()[id.index()].kind))
            .collect();
        edges.sort_by_key(|edge| edge[0] != NodeKind::Fill);
        assert_eq!(
            edges,
            [
                [NodeKind::Fill, NodeKind::Kernel],
                [NodeKind::Kernel, NodeKind::Copy]
            ]
        );
        assert_eq!(copy.to_dot()?.matches("style=dashed").count(), 2);
        Ok(())
    });
}

#[test]
fn faults_an_adopted_cycle_is_named() {
    test(|rig| {
        let graph = adopt(rig, 5, &[(0, 1), (1, 2), (2, 3), (3, 1), (3, 4)])?;
        for result in [
            graph.validate(),
            graph.inspect().map(drop),
            graph.instantiate().map(drop),
            graph.to_dot().map(drop),
        ] {
            let error = assert_fails(result, ErrorKind::InvalidArgument, "cycle");
            assert!((1..=3).contains(&error.node().unwrap().index()), "{error}");
        }
        Ok(())
    });
}

#[test]
fn foreign_work_is_one_node_in_either_mode() {
    test(|rig| {
        let mut stream = rig.stream();
        let [mut x] = cells(&stream, [0]);
        let mut work = |q: &mut Queue<'_>| {
            foreign_set(q, ForeignOptions::new(), &mut x, || 1).and_then(|_| rig.add(q, &mut x, 1))
        };
        for graph in [
            Graph::record(&rig.device, &mut work)?,
            stream.capture(&mut work)?,
        ] {
            assert_eq!(
                (graph.inspect()?.nodes()[0].kind, edges_of(&graph)),
                (NodeKind::Foreign, vec![(0, 1)])
            );
        }
        Ok(())
    });
}

#[test]
fn nodes_in_bodies_know_their_conditional() {
    test(|rig| {
        let ([flag, mut x], mut inner) = (cells(&rig.stream(), [0; 2]), Vec::new());
        let (graph, branch) = record(rig, |q| {
            q.label("choice").if_else(&flag, |q, _| {
                inner.push([q.fill(&mut x, 1)?, rig.add(q, &mut x, 1)?]);
                Ok(())
            })
        })?;
        let shape = graph.inspect()?;
        let node = |id: NodeId| &shape.nodes()[id.index()];
        assert_eq!(
            (node(branch).kind, node(branch).label.as_deref()),
            (NodeKind::Conditional, Some("choice"))
        );
        for (case, [first, second]) in inner.into_iter().enumerate() {
            assert_eq!(
                (node(second).body_of, &node(second).dependencies[..]),
                (Some((branch, case)), &[first][..])
            );
        }
        // The root is the kernel that sets the condition.
        assert_eq!((shape.roots().len(), shape.depth()), (1, 2));
        assert_eq!(graph.to_dot()?.matches("subgraph").count(), 2);
        Ok(())
    });
}

#[test]
fn the_picture_names_kernels_and_the_buffer_behind_each_edge() {
    test(|rig| {
        let [input, output] = cells(&rig.stream(), [0; 2]);
        let (mut input, mut output) = (input.named("input"), output.named("output"));
        let dot = Graph::record(&rig.device, |q| {
            q.label("clear").fill(&mut input, 0)?;
            let mix = rig.mix(q, &mut output, &input, 1, 0)?;
            q.after(&[mix]).empty()
        })?
        .to_dot()?;
        for part in [
            r"clear\nfill",
            r#"n1 [label="mix"#,
            "writes output",
            r#"n0 -> n1 [label=" input"]"#,
            "n1 -> n2 [style=dashed]",
        ] {
            assert!(dot.contains(part), "{part} is not in {dot}");
        }
        Ok(())
    });
}

/// What Graphviz reads as syntax, and the strings that it reads as text.
fn split_dot(dot: &str) -> (String, Vec<String>) {
    let (mut syntax, mut texts, mut chars) = (String::new(), Vec::new(), dot.chars());
    while let Some(c) = chars.next() {
        syntax.push(c);
        if c == '"' {
            let text = std::iter::from_fn(|| match chars.next().expect("an open string") {
                '"' => None,
                '\\' => chars.next().map(|c| match c {
                    'n' => '\n',
                    '"' | '\\' => c,
                    _ => panic!("Graphviz would expand \\{c}"),
                }),
                c => Some(c),
            });
            texts.push(
                text.collect::<String>()
                    .replace("&lt;", "<")
                    .replace("&amp;", "&"),
            );
        }
    }
    (syntax, texts)
}

#[test]
fn hostile_names_stay_text_in_the_picture() {
    test(|rig| {
        let picture = |name: &str| {
            let mut x = rig.stream().alloc(1)?.named(name);
            Graph::record(&rig.device, |q| {
                q.label(name)
                    .fill(&mut x, 0)
                    .and_then(|_| rig.add(q, &mut x, 1))
            })?
            .to_dot()
        };
        let (plain, (syntax, texts)) = (
            split_dot(&picture("plain")?).0,
            split_dot(&picture(HOSTILE)?),
        );
        assert_eq!(syntax, plain);
        let shown = HOSTILE.replace(['\t', '\0'], " ");
        assert_eq!(
            texts.iter().filter(|text| text.contains(&shown)).count(),
            3,
            "two nodes and an edge"
        );
        let long = picture(&"\\".repeat(100_001))?;
        assert!(split_dot(&long).0 == plain && long.len() < 4000);
        Ok(())
    });
}

#[test]
fn the_picture_names_scratch() {
    test(|rig| {
        let dot = Graph::record(&rig.device, |q| {
            for name in ["keys", "values"] {
                let mut scratch = q.scratch::<u8>(1)?.named(name);
                q.fill(&mut scratch, 0)?;
            }
            Ok(())
        })?
        .to_dot()?;
        assert!(
            dot.contains("writes keys") && dot.contains("writes values"),
            "{dot}"
        );
        Ok(())
    });
}
