//! What CUDA is given for a wide recording, and that nothing else shows it.

use std::ptr::null_mut;

use cuda_graph::prelude::*;
use cuda_graph::{GraphOptions, NodeKind, Result, sys};

use crate::heap;
use crate::rig::{Rig, test};
use crate::support::graphs::{edges_of, record};
use crate::support::{calls, count, ok, run_once};

type Body<'a> = &'a mut dyn FnMut(&mut Queue<'_>) -> Result<()>;

/// The nodes and the edges of CUDA's graph.
fn raw_counts(graph: &Graph) -> [usize; 2] {
    let (raw, mut counts) = (graph.as_raw(), [0; 2]);
    // SAFETY: nothing else uses the graph, and with no array each call only counts.
    unsafe {
        ok(sys::cudaGraphGetNodes(raw, null_mut(), &mut counts[0]));
        ok(sys::compat::cudaGraphGetEdges(
            raw,
            null_mut(),
            null_mut(),
            null_mut(),
            &mut counts[1],
        ));
    }
    counts
}

/// One node for each element of `to`, which adds the first of `from` to it and is given all of `from`.
fn phase(
    rig: &Rig,
    q: &mut Queue<'_>,
    to: &mut DeviceBuffer<u32>,
    from: &DeviceBuffer<u32>,
) -> Result<()> {
    let mix = rig.module.kernel("mix")?;
    (0..to.len()).try_for_each(|at| {
        // SAFETY: the kernel reads and writes the first element of each.
        unsafe {
            q.launch(
                &mix,
                LaunchConfig::new(1, 1),
                (to.view_mut(at..=at)?, from, 1u32, 0u32, 1u32),
            )
        }
        .map(drop)
    })
}

#[test]
fn wide_phases_get_lanes_and_a_join_unless_the_graph_is_exact() {
    test(|rig| {
        const WIDTH: usize = 50;
        let stream = rig.stream();
        for (exact, expected) in [
            (false, [2 * WIDTH + 1, 2 * WIDTH]),
            (true, [2 * WIDTH, WIDTH * WIDTH]),
        ] {
            let (mut a, mut b) = (stream.upload(&[1; WIDTH])?, stream.upload(&[2; WIDTH])?);
            let (graph, ()) =
                Graph::record_with(&rig.device, GraphOptions::new().exact(exact), |q| {
                    phase(rig, q, &mut a, &b)?;
                    phase(rig, q, &mut b, &a)
                })?;
            let topology = graph.inspect()?;
            assert_eq!(
                (graph.len(), topology.width(), topology.depth()),
                (2 * WIDTH, WIDTH, 2)
            );
            assert_eq!(edges_of(&graph).len(), WIDTH * WIDTH);
            let profile = graph.instantiate()?.profile(&stream)?;
            assert_eq!(profile.nodes.len(), 2 * WIDTH);
            assert_eq!(
                [stream.download(&a)?, stream.download(&b)?],
                [[3; WIDTH], [5; WIDTH]]
            );
            assert_eq!(raw_counts(&graph), expected);
        }
        Ok(())
    });
}

#[test]
fn many_fills_of_any_length_and_alignment_are_still_fills_to_the_user() {
    test(|rig| {
        let stream = rig.stream();
        let (mut bytes, mut halves, mut words) = (
            stream.zeroed::<u8>(64 * 100)?,
            stream.zeroed::<u16>(40)?,
            stream.zeroed::<u32>(100_000)?,
        );
        let (mut expected, part) = (vec![0; bytes.len()], |nth: usize| {
            nth * 100 + nth % 17..nth * 100 + nth % 17 + nth + 1
        });
        let (graph, ids) = record(rig, |q| {
            for nth in 0..64 {
                expected[part(nth)].fill(nth as u8 + 1);
                q.fill(&mut bytes.view_mut(part(nth))?, nth as u8 + 1)?;
            }
            Ok([
                q.fill(&mut halves.view_mut(1..38)?, 0x0102)?,
                q.fill(&mut words, 1)?,
            ])
        })?;
        assert!(
            graph
                .inspect()?
                .nodes()
                .iter()
                .all(|node| node.kind == NodeKind::Fill)
        );
        let exec = graph.instantiate()?;
        let patch = calls(|| exec.set_fill(ids[1], &mut words.view_mut(3..99_999)?, 0x0a0b_0c0d));
        assert_eq!(
            (
                count(&patch, "cudaGraphExecNodeSetParams"),
                count(&patch, "cudaGraphInstantiate")
            ),
            (1, 0)
        );
        exec.launch(&stream)?;
        assert_eq!(stream.download(&bytes)?, expected);
        assert_eq!(
            stream.download(&halves)?,
            [&[0][..], &[0x0102; 37], &[0; 2]].concat()
        );
        assert_eq!(
            stream.download(&words)?,
            [vec![0; 3], vec![0x0a0b_0c0d; 99_996], vec![0]].concat()
        );

        stream.queue().fill(&mut halves, 0)?;
        exec.set_enabled(ids[0], false)?;
        exec.launch(&stream)?;
        assert_eq!(stream.download(&halves)?, [0; 40]);
        Ok(())
    });
}

#[test]
fn a_wide_graph_is_a_child_a_loops_body_and_updated() {
    test(|rig| {
        let stream = rig.stream();
        let (mut a, mut b, mut c) = (
            stream.upload(&[1; 40])?,
            stream.upload(&[1; 40])?,
            stream.upload(&[1; 40])?,
        );
        let both = |a: &mut _, b: &mut _| {
            record(rig, |q| {
                phase(rig, q, a, b).and_then(|()| phase(rig, q, b, a))
            })
        };
        let (first, second) = (both(&mut a, &mut b)?.0, both(&mut a, &mut c)?.0);
        let again = stream.upload(&[1u32])?;
        run_once(
            &record(rig, |q| q.while_loop(&again, Some(2), |q| q.child(&first)))?.0,
            &stream,
        )?;
        let exec = first.instantiate()?;
        assert_eq!(
            count(&calls(|| exec.update(&second)), "cudaGraphInstantiate"),
            0
        );
        exec.launch(&stream)?;
        assert_eq!(
            [&a, &b, &c].map(|x| stream.download(x).unwrap()),
            [[6; 40], [8; 40], [7; 40]]
        );
        Ok(())
    });
}

#[test]
fn wide_phases_in_a_body_meet_at_one_kernel() {
    test(|rig| {
        const WIDTH: usize = 100;
        let stream = rig.stream();
        let (mut a, mut b) = (stream.upload(&[1; WIDTH])?, stream.upload(&[1; WIDTH])?);
        let mut both =
            |q: &mut Queue<'_>| phase(rig, q, &mut a, &b).and_then(|()| phase(rig, q, &mut b, &a));
        let yes = stream.upload(&[1u32])?;
        // The nodes that CUDA gets beyond the graph's own: here the kernel between the phases, and no more.
        let mut idle_kernels = |wrap: &dyn Fn(&mut Queue<'_>, Body<'_>) -> Result<NodeId>| {
            let (made, log) = cuda_graph_sim::log_calls(|| record(rig, |q| wrap(q, &mut both)));
            let graph = made?.0;
            run_once(&graph, &stream)?;
            Ok::<_, cuda_graph::Error>(count(&log, "cudaGraphAddNode") - graph.len())
        };
        assert_eq!(idle_kernels(&|q, body| q.if_then(&yes, body))?, 1);
        assert_eq!(
            idle_kernels(&|q, body| q.if_then(&yes, |q| q.if_then(&yes, body)))?,
            1
        );
        // The kernel that counts the turns has no edge, and so gets an idle one too.
        assert!((1..=2).contains(&idle_kernels(&|q, body| q.repeat(1, |q, _| body(q)))?));
        assert_eq!(
            [stream.download(&a)?, stream.download(&b)?],
            [[13; WIDTH], [21; WIDTH]]
        );
        Ok(())
    });
}

#[test]
fn the_heap_of_a_recording_grows_with_its_nodes_and_not_its_edges() {
    test(|rig| {
        let stream = rig.stream();
        let kept = |width| -> Result<isize> {
            let (mut a, mut b) = (stream.zeroed(width)?, stream.zeroed(width)?);
            let both = |q: &mut Queue<'_>| {
                phase(rig, q, &mut a, &b).and_then(|()| phase(rig, q, &mut b, &a))
            };
            let (graph, heap) = heap::measure(|| record(rig, both));
            graph.map(|_| heap.net_bytes)
        };
        let (small, large) = (kept(200)?, kept(2000)?);
        assert!(large <= 15 * small, "{small} and {large} bytes");
        Ok(())
    });
}

#[test]
fn an_eager_condition_may_name_an_earlier_eager_operation() {
    test(|rig| {
        let stream = rig.stream();
        let (mut x, yes) = (stream.zeroed(1)?, stream.upload(&[1u32])?);
        let earlier = rig.add(&mut stream.queue(), &mut x, 1)?;
        stream.queue().with_condition(|q, handle| {
            rig.add(q.after(&[earlier]), &mut x, 2)?;
            q.after(&[earlier])
                .if_then(handle, |q| rig.add(q, &mut x, 4))
        })?;
        stream
            .queue()
            .if_then(&yes, |q| rig.add(q.after(&[earlier]), &mut x, 8))?;
        assert_eq!(stream.download(&x)?, [11]);
        Ok(())
    });
}
