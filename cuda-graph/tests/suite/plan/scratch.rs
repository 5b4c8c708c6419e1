//! Where a recording's scratch lies.

use cuda_graph::prelude::*;
use cuda_graph::{Arena, ErrorKind, GraphOptions, Result};

use crate::rig::{Rig, test};
use crate::support::graphs::{assert_fails, cells, read, record};

const LEN: usize = 1024;
const BYTES: usize = 4 * LEN;

/// `out += value`, by way of scratch whose fill depends on nothing.
fn add_through_scratch(
    rig: &Rig,
    q: &mut Queue<'_>,
    out: &mut DeviceBuffer<u32>,
    value: u32,
) -> Result<NodeId> {
    let mut scratch = q.scratch(LEN)?;
    q.fill(&mut scratch, value)?;
    rig.mix(q, out, &scratch.view(..1)?, 1, 0)
}

#[test]
fn branches_get_scratch_of_their_own_and_chains_reuse_it() {
    test(|rig| {
        let stream = rig.stream();
        let mut outs = cells(&stream, [0; 4]);
        let graph = Graph::record(&rig.device, |q| {
            outs.iter_mut().zip(1..).try_for_each(|(out, branch)| {
                let mut last = q.scratch(LEN)?;
                q.fill(&mut last, branch)?;
                for _ in 0..10 {
                    let mut next = q.scratch(LEN)?;
                    q.copy(&last, &mut next)?;
                    rig.add(q, &mut next, 10)?;
                    last = next;
                }
                q.copy(&last.view(..1)?, out).map(drop)
            })
        })?;
        let shape = graph.inspect()?;
        assert_eq!(
            (
                shape.roots().len(),
                shape.width(),
                shape.depth(),
                shape.edges().len()
            ),
            (4, 4, 22, 4 * 21)
        );
        assert_eq!(graph.memory().scratch, 4 * 2 * BYTES);
        graph.instantiate()?.launch(&stream)?;
        assert_eq!(read(&stream, outs.each_ref()), [101, 102, 103, 104]);
        Ok(())
    });
}

#[test]
fn a_childs_scratch_is_apart_from_its_parents() {
    test(|rig| {
        let (stream, arena) = (rig.stream(), Arena::new(rig.device.pool()?));
        for options in [GraphOptions::new(), GraphOptions::new().arena(&arena)] {
            let [mut inner, mut outer] = cells(&stream, [0; 2]);
            let (child, _) = Graph::record_with(&rig.device, options.clone(), |q| {
                add_through_scratch(rig, q, &mut inner, 1)
            })?;
            let (parent, _) = Graph::record_with(&rig.device, options, |q| {
                let mut live = q.scratch(LEN)?;
                let filled = q.fill(&mut live, 7)?;
                q.after(&[filled]).child(&child)?;
                let last = q.child(&child)?;
                q.after(&[last]).copy(&live.view(..1)?, &mut outer)
            })?;
            assert_eq!(parent.memory().scratch, 2 * BYTES);
            parent.instantiate()?.launch(&stream)?;
            assert_eq!(read(&stream, [&inner, &outer]), [2, 7]);
        }
        Ok(())
    });
}

#[test]
fn graphs_in_one_arena_share_its_bytes_and_take_turns() {
    test(|rig| {
        let (streams, arena) = ([rig.stream(), rig.stream()], Arena::new(rig.device.pool()?));
        let mut outs = cells(&streams[0], [0; 2]);
        let mut execs = Vec::new();
        for (out, value) in outs.iter_mut().zip([1, 100]) {
            let options = GraphOptions::new().arena(&arena);
            execs.push(
                Graph::record_with(&rig.device, options, |q| {
                    add_through_scratch(rig, q, out, value)
                })?
                .0
                .instantiate()?,
            );
        }
        assert_eq!(arena.bytes(), BYTES);
        drop(arena);
        (0..40).try_for_each(|turn| execs[turn % 2].launch(&streams[turn % 2]))?;
        assert_eq!(read(&streams[0], outs.each_ref()), [20, 2000]);
        Ok(())
    });
}

#[test]
fn scratch_stays_in_its_recording() {
    test(|rig| {
        let (stream, invalid) = (rig.stream(), ErrorKind::InvalidArgument);
        assert_fails(record(rig, |q| q.scratch::<u32>(1)), invalid, "outlives");
        let [mut out] = cells(&stream, [0]);
        let (exec, node) = crate::support::graphs::build(rig, |q| q.fill(&mut out, 1))?;
        Graph::record(&rig.device, |q| {
            let mut scratch = q.scratch(1)?;
            assert_fails(stream.queue().fill(&mut scratch, 1), invalid, "scratch");
            assert_fails(stream.download(&scratch), invalid, "scratch");
            assert_fails(exec.set_fill(node, &mut scratch, 1), invalid, "scratch");
            assert_fails(exec.rebind(&out, &mut scratch), invalid, "scratch");
            assert_fails(
                Graph::record(&rig.device, |other| other.fill(&mut scratch, 1)),
                invalid,
                "scratch",
            );
            Ok(())
        })
        .map(drop)
    });
}
