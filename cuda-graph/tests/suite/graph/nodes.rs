//! What each kind of node does, and how long it keeps what it points at.

use std::sync::Arc;

use cuda_graph::prelude::*;
use cuda_graph::{ErrorKind, ForeignOptions, NodeKind};

use crate::rig::{release_all, test};
use crate::support::graphs::{assert_fails, build, cells, read, settled_use};
use crate::support::other::{N, Other, RawMemory, raw_copy};

#[test]
fn every_kind_of_node_runs_on_every_launch() {
    test(|rig| {
        let (stream, event, other) = (
            rig.stream(),
            Event::new(&rig.device)?,
            Event::new(&rig.device)?,
        );
        let ([mut x, mut step], mut pinned) = (
            cells(&stream, [0; 2]),
            PinnedBuffer::<u32>::new(&rig.device, 1)?,
        );
        let (child, mut runs) = (Graph::record(&rig.device, |q| rig.add(q, &mut x, 100))?, 0);
        stream.record_event(&other)?;
        let graph = Graph::record(&rig.device, |q| {
            q.wait_event(&other)?;
            q.fill(&mut step, 10)?;
            rig.mix(q, &mut x, &step, 1, 0)?;
            q.child(&child)?;
            q.copy(&x, &mut pinned)?;
            q.host((&mut pinned,), move |(x,): (&mut [u32],)| {
                runs += 1;
                x[0] += runs;
            })?;
            q.empty()?;
            q.record_event(&event)
        })?;
        let kinds: Vec<_> = graph
            .inspect()?
            .nodes()
            .iter()
            .map(|node| node.kind)
            .collect();
        use NodeKind::*;
        assert_eq!(
            kinds,
            [
                EventWait,
                Fill,
                Kernel,
                Child,
                Copy,
                Host,
                Empty,
                EventRecord
            ]
        );
        let exec = graph.instantiate()?;
        exec.upload(&stream)?;
        assert_eq!(read(&stream, [&x]), [0], "an upload runs nothing");
        for expected in [111, 222, 333] {
            exec.launch(&stream)?;
            assert_eq!(*pinned.read()?, [expected]);
        }
        Ok(())
    });
}

#[test]
fn event_nodes_order_graphs_that_share_no_buffer() {
    test(|rig| {
        let (first, second, event) = (rig.stream(), rig.stream(), Event::new(&rig.device)?);
        let (other, memory) = (Other::new(rig)?, RawMemory::filled(0)?);
        let (mut y, alone) = (first.zeroed::<u32>(N)?, || {
            ForeignOptions::new().unordered(true)
        });
        let (writer, _) = build(rig, |q| {
            // SAFETY: the memory outlives both graphs, and the event orders their work on it.
            unsafe {
                q.foreign_with(alone(), (), |raw, ()| {
                    other.raw_slow_fill(raw, memory.ptr(), 7)
                })
            }?;
            q.record_event(&event)
        })?;
        let (reader, _) = build(rig, |q| {
            q.wait_event(&event)?;
            // SAFETY: as above.
            unsafe {
                q.foreign_with(alone(), (&mut y,), |raw, (y,)| {
                    raw_copy(raw, y, memory.ptr())
                })
            }
        })?;
        writer.launch(&first)?;
        reader.launch(&second)?;
        assert_eq!(second.download(&y)?, [7; N]);
        Ok(())
    });
}

#[test]
fn a_host_node_takes_only_pinned_buffers() {
    test(|rig| {
        let [x] = cells(&rig.stream(), [0]);
        assert_fails(
            Graph::record(&rig.device, |q| q.host((&x,), |_| {})),
            ErrorKind::InvalidArgument,
            "PinnedBuffer",
        );
        Ok(())
    });
}

#[test]
fn a_clone_and_a_parent_keep_everything_until_their_last_launch() {
    test(|rig| {
        let (stream, pool, token) = (rig.stream(), MemoryPool::new(&rig.device)?, Arc::new(()));
        let ([mut out], input) = (cells(&stream, [0]), pool.upload(&stream, &[5])?);
        let (in_closure, kept) = (token.clone(), token.clone());
        let graph = Graph::record(&rig.device, |q| {
            q.keep_alive(kept);
            q.host((), move |()| assert!(Arc::strong_count(&in_closure) > 2))?;
            rig.mix(q, &mut out, &input, 1, 0)
        })?;
        let clone = graph.clone();
        drop((graph, input));
        let (parent, _) = build(rig, |q| q.child(&clone).and_then(|_| q.child(&clone)))?;
        drop(clone);
        assert_eq!((settled_use(&pool)?, Arc::strong_count(&token)), (4, 3));
        parent.launch(&stream)?;
        drop(parent);
        rig.device.collect()?;
        assert_eq!(read(&stream, [&out]), [10]);
        release_all(&rig.device)?;
        assert_eq!((settled_use(&pool)?, Arc::strong_count(&token)), (0, 1));
        Ok(())
    });
}

#[test]
fn two_execs_of_one_graph_are_patched_apart() {
    test(|rig| {
        let stream = rig.stream();
        let [mut a, mut b] = cells(&stream, [0; 2]);
        let (graph, node) = crate::support::graphs::record(rig, |q| q.fill(&mut a, 1))?;
        let (patched, untouched) = (graph.instantiate()?, graph.instantiate()?);
        patched.set_fill(node, &mut b, 2)?;
        for (exec, expected) in [
            (untouched, [1, 0]),
            (graph.instantiate()?, [1, 0]),
            (patched.clone(), [1, 2]),
        ] {
            exec.launch(&stream)?;
            assert_eq!(read(&stream, [&a, &b]), expected);
        }
        assert_eq!(patched.launch_count(), 1);
        Ok(())
    });
}
