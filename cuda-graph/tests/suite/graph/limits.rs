//! Very large graphs, and the sizes past which the library refuses.

use std::thread;

use cuda_graph::limits::{MAX_ARGUMENT_BYTES, MAX_MODULE_BYTES, MAX_NESTING, MAX_NODES};
use cuda_graph::prelude::*;
use cuda_graph::{ArgList, ErrorKind, GraphBuilder, Result};
use cuda_graph_sim::Child;

use crate::heap::{self, Heap};
use crate::rig::{Rig, test};
use crate::support::graphs::{assert_fails, cells, read};

/// Builds, inspects, runs and drops a chain whose links all read one buffer too.
fn chain(rig: &Rig, nodes: usize) -> Result<Heap> {
    let stream = rig.stream();
    let [mut x, one] = cells(&stream, [0, 1]);
    let (made, heap) = heap::measure(|| {
        let graph = Graph::record(&rig.device, |q| {
            (0..nodes).try_for_each(|_| rig.mix(q, &mut x, &one, 1, 0).map(drop))
        })?;
        graph.instantiate().map(|exec| (graph, exec))
    });
    let (graph, exec) = made?;
    assert_eq!(graph.inspect()?.depth(), nodes);
    exec.launch(&stream)?;
    assert_eq!(read(&stream, [&x]), [nodes as u32]);
    drop((graph, exec));
    rig.device.collect().map(|()| heap)
}

#[test]
fn soak_a_hundred_thousand_nodes_need_a_small_stack_and_a_linear_heap() {
    // An overflow of the stack ends the process.
    Child::new().run(|| {
        test(|rig| {
            let [small, large] = thread::scope(|scope| {
                let chains = || [10_000, 100_000].map(|nodes| chain(rig, nodes).unwrap());
                thread::Builder::new()
                    .stack_size(512 << 10)
                    .spawn_scoped(scope, chains)
                    .unwrap()
                    .join()
                    .unwrap()
            });
            // Ten times as much, and room for vectors that have just doubled.
            assert!(
                large.net_bytes < 20 * small.net_bytes
                    && large.allocations < 11 * small.allocations,
                "{small:?} {large:?}"
            );
            Ok(())
        })
    });
}

#[test]
fn nodes_are_limited_with_those_of_children() {
    test(|rig| {
        let child = Graph::record(&rig.device, |q| {
            (1..1000).try_for_each(|_| q.empty().map(drop))
        })?;
        let mut builder = GraphBuilder::new(&rig.device)?;
        (0..MAX_NODES / 1000).try_for_each(|_| builder.queue().child(&child).map(drop))?;
        assert_fails(
            builder.queue().empty(),
            ErrorKind::LimitExceeded,
            &MAX_NODES.to_string(),
        );
        let [flag] = cells(&rig.stream(), [0]);
        assert_fails(
            Graph::record(&rig.device, |q| q.switch(&flag, usize::MAX, |_, _| Ok(()))),
            ErrorKind::LimitExceeded,
            "nodes",
        );
        Ok(())
    });
}

#[test]
fn children_nest_up_to_the_limit() {
    test(|rig| {
        let stream = rig.stream();
        let [mut x] = cells(&stream, [0]);
        let wrap = |graph: Graph| Graph::record(&rig.device, |q| q.child(&graph));
        let deepest = (0..MAX_NESTING).try_fold(
            Graph::record(&rig.device, |q| q.fill(&mut x, 1))?,
            |graph, _| wrap(graph),
        )?;
        deepest.instantiate()?.launch(&stream)?;
        assert_eq!(read(&stream, [&x]), [1]);
        assert_fails(wrap(deepest), ErrorKind::LimitExceeded, "nested");
        Ok(())
    });
}

#[test]
fn conditionals_nest_up_to_the_limit() {
    fn nest(q: &mut Queue<'_>, x: &mut DeviceBuffer<u32>, depth: usize) -> Result<NodeId> {
        match depth {
            0 => q.fill(x, 2),
            _ => q.if_then(cuda_graph::Condition::from(&*x), |q| nest(q, x, depth - 1)),
        }
    }
    test(|rig| {
        let stream = rig.stream();
        let [mut x] = cells(&stream, [1]);
        assert_fails(
            nest(&mut stream.queue(), &mut x, MAX_NESTING + 1),
            ErrorKind::LimitExceeded,
            "nested",
        );
        nest(&mut stream.queue(), &mut x, MAX_NESTING)?;
        assert_eq!(read(&stream, [&x]), [2]);
        Ok(())
    });
}

#[test]
fn arguments_and_modules_are_limited() {
    test(|rig| {
        let (kernel, mut args) = (rig.module.kernel("add_scalar")?, ArgList::new());
        args.push_bytes(&vec![0; MAX_ARGUMENT_BYTES + 1]);
        // SAFETY: the graph is never launched.
        let graph = Graph::record(&rig.device, |q| unsafe {
            q.launch(&kernel, LaunchConfig::new(1, 1), &args)
        });
        assert_fails(
            graph,
            ErrorKind::LimitExceeded,
            &MAX_ARGUMENT_BYTES.to_string(),
        );
        // SAFETY: an image of this size is refused unread.
        let module = unsafe { Module::load(&rig.device, vec![0u8; MAX_MODULE_BYTES + 1]) };
        assert_fails(
            module,
            ErrorKind::LimitExceeded,
            &MAX_MODULE_BYTES.to_string(),
        );
        Ok(())
    });
}
