//! Nodes that are turned off.

use cuda_graph::prelude::*;
use cuda_graph::{ForeignOptions, GraphOptions, Refusal, Strides};
use cuda_graph_sim::Child;
use cuda_graph_sim::kernels::SM90;

use crate::rig::test;
use crate::support::graphs::{
    assert_refused, build, cells, foreign_set, load, read, record, settled_use,
};
use crate::support::in_child;

#[test]
fn a_disabled_node_does_nothing_even_once_patched() {
    test(|rig| {
        let stream = rig.stream();
        let [mut x, mut y] = cells(&stream, [1, 0]);
        let (exec, [fill, add, copy]) = build(rig, |q| {
            Ok([
                q.fill(&mut x, 0)?,
                rig.add(q, &mut x, 10)?,
                q.copy(&x, &mut y)?,
            ])
        })?;
        for (on, expected) in [
            ([false, true, true], [11, 11]),
            ([true, false, false], [500, 11]),
            ([true; 3], [510, 510]),
        ] {
            exec.set_enabled(fill, on[0])?;
            // SAFETY: no launch depends on this one for its bounds.
            unsafe { exec.set_kernel_enabled(add, on[1]) }?;
            exec.set_enabled(copy, on[2])?;
            exec.set_fill(fill, &mut x, 500)?;
            exec.launch(&stream)?;
            assert_eq!(read(&stream, [&x, &y]), expected);
        }
        let stats = exec.stats()?;
        assert_eq!((stats.patches, stats.rebuilds), (9, 0));
        Ok(())
    });
}

#[test]
fn its_neighbours_keep_their_order_while_launches_queue_up() {
    test(|rig| {
        let stream = rig.stream();
        let [mut x, mut y, mut sum] = cells(&stream, [0; 3]);
        let mut pinned = PinnedBuffer::<u32>::new(&rig.device, 1)?;
        let (exec, nodes) = build(rig, |q| {
            q.fill(&mut x, 1)?;
            let last = rig.mix(q, &mut sum, &x, 1, 0)?;
            let fill = q.after(&[last]).fill(&mut y, 7)?;
            let copy = q.after(&[fill]).copy(&x, &mut pinned)?;
            q.after(&[copy]).fill(&mut x, 1000)?;
            Ok([fill, copy])
        })?;
        let in_use = settled_use(rig.device.pool()?)?;
        rig.slow_fill(&mut stream.queue(), &mut y, 0, 5)?;
        for turn in 0..100 {
            exec.set_enabled(nodes[0], turn % 2 == 1)?;
            exec.set_enabled(nodes[1], turn % 3 == 0)?;
            exec.launch(&stream)?;
        }
        assert_eq!((read(&stream, [&sum]), pinned.read()?[0]), ([100], 1));
        assert_eq!(settled_use(rig.device.pool()?)?, in_use);
        assert_eq!(exec.stats()?.rebuilds, 0);
        Ok(())
    });
}

/// In a process of its own, since the library keeps the kernel that it loads for this.
#[test]
fn sm90_a_kernel_gets_its_launch_options_back() {
    in_child(Child::new(), |rig| {
        let stream = rig.stream();
        let (measure, add) = (
            load(rig, SM90, "cluster_size")?,
            load(rig, SM90, "programmatic_add")?,
        );
        let [mut size, mut x] = cells(&stream, [0; 2]);
        let early = LaunchConfig::new(1, 1).programmatic(true);
        // SAFETY: each kernel uses one element, and the second waits for the kernel before it.
        let (exec, nodes) = build(rig, |q| unsafe {
            let clustered = q.launch(&measure, LaunchConfig::new(8, 1).cluster(4), (&mut size,))?;
            rig.slow_fill(q, &mut x, 10, 2)?;
            let middle = q.launch(&add, early, (&mut x, 1u32, 1u32))?;
            q.launch(&add, early, (&mut x, 100u32, 1u32))?;
            Ok([clustered, middle])
        })?;
        for (on, expected) in [(false, [0, 110]), (true, [4, 111]), (false, [0, 110])] {
            for node in nodes {
                // SAFETY: no launch depends on these for its bounds.
                unsafe { exec.set_kernel_enabled(node, on) }?;
            }
            stream.queue().fill(&mut size, 0)?;
            exec.launch(&stream)?;
            assert_eq!(read(&stream, [&size, &x]), expected);
        }
        assert_eq!(exec.stats()?.rebuilds, 0);
        Ok(())
    });
}

#[test]
fn a_strided_copy_is_left_out_by_a_rebuild_where_there_can_be_one() {
    test(|rig| {
        let mut stream = rig.stream();
        let (source, mut target) = (stream.upload(&[1u32, 2, 3])?, stream.zeroed(2)?);
        let strides = Strides::new(1, 2).source_pitch(2);
        let (exec, copy) = build(rig, |q| q.copy_2d(&source, &mut target, strides))?;
        for (on, expected) in [(false, [0, 0]), (true, [1, 3])] {
            exec.set_enabled(copy, on)?;
            exec.launch(&stream)?;
            assert_eq!(stream.download(&target)?, expected);
        }
        let (graph, copy) = stream.capture_with(GraphOptions::new(), |q| {
            foreign_set(q, ForeignOptions::new(), &mut target, || 0)?;
            q.copy_2d(&source, &mut target, strides)
        })?;
        let exec = graph.instantiate()?;
        assert_refused(
            exec.set_enabled(copy, false),
            Refusal::Parameters,
            Some(copy),
        );
        exec.launch(&stream)?;
        assert_eq!(stream.download(&target)?, [1, 3]);
        Ok(())
    });
}

#[test]
fn an_update_brings_back_a_node_that_a_rebuild_left_out() {
    test(|rig| {
        let stream = rig.stream();
        let (source, mut target) = (stream.upload(&[1u32, 2, 3])?, stream.zeroed(2)?);
        let strides = Strides::new(1, 2).source_pitch(2);
        let (graph, copy) = record(rig, |q| q.copy_2d(&source, &mut target, strides))?;
        // SAFETY: the graph is live, and uses the two buffers as declared.
        let adopted =
            unsafe { Graph::copy_of_raw(&rig.device, graph.as_raw(), (&source, &mut target)) }?;
        let exec = graph.instantiate()?;
        exec.set_enabled(copy, false)?;
        exec.update(&adopted)?;
        exec.launch(&stream)?;
        assert_eq!(stream.download(&target)?, [1, 3]);
        Ok(())
    });
}
