//! Patching one node by its id.

use cuda_graph::prelude::*;
use cuda_graph::{ErrorKind, Priority, Refusal};
use cuda_graph_sim::Fault;

use crate::heap;
use crate::rig::test;
use crate::support::graphs::{
    assert_fails, assert_refused, build, cells, foreign_set, read, record, settled_use,
};

#[test]
fn launches_in_flight_keep_the_values_that_they_had() {
    test(|rig| {
        let mut stream = rig.stream();
        for captured in [false, true] {
            let ([mut slow, mut digit, mut log], digits) =
                (cells(&stream, [0; 3]), cells(&stream, [1, 2, 3]));
            let mut work = |q: &mut Queue<'_>| {
                rig.slow_fill(q, &mut slow, 0, 5)?;
                let copy = q.copy(&slow, &mut digit)?;
                let first = rig.mix(q, &mut log, &digit, 10, 0)?;
                let fill = q.fill(&mut digit, 0)?;
                Ok::<_, cuda_graph::Error>((
                    copy,
                    first,
                    fill,
                    rig.mix(q, &mut log, &digit, 10, 0)?,
                ))
            };
            let (graph, (copy, _, fill, last)) = if captured {
                stream.capture_with(Default::default(), &mut work)
            } else {
                record(rig, &mut work)
            }?;
            let exec = graph.instantiate()?;
            for (turn, source) in (0..).zip(digits) {
                exec.set_copy(copy, &source, &mut digit)?;
                exec.set_fill(fill, &mut digit, 4 + turn)?;
                // SAFETY: the amount added does not matter.
                unsafe { exec.set_arg(last, 3, turn) }?;
                exec.launch(&stream)?;
            }
            assert_eq!(read(&stream, [&log]), [142_638]);
            assert_eq!(exec.stats()?.rebuilds, 0);
        }
        Ok(())
    });
}

#[test]
fn new_operands_are_ordered_with_other_streams_and_guards() {
    test(|rig| {
        let (stream, other) = (rig.stream(), rig.stream());
        let [mut x, old, mut new] = cells(&stream, [0; 3]);
        let (mut first, mut second) = (
            PinnedBuffer::new(&rig.device, 1)?,
            PinnedBuffer::new(&rig.device, 1)?,
        );
        let (exec, [mix, copy]) = build(rig, |q| {
            Ok([rig.mix(q, &mut x, &old, 1, 0)?, q.copy(&x, &mut first)?])
        })?;
        exec.launch(&stream)?;
        rig.slow_fill(&mut other.queue(), &mut new, 6, 10)?;
        // SAFETY: the kernel uses one element of each buffer.
        unsafe { exec.set_args(mix, (&mut x, &new, 1u32, 1u32, 1u32)) }?;
        exec.set_copy(copy, &x, &mut second)?;
        let (no_longer_used, now_written) = (first.write()?, second.read()?);
        assert_fails(exec.launch(&stream), ErrorKind::Busy, "guard");
        drop(now_written);
        exec.launch(&stream)?;
        assert_eq!((no_longer_used[0], second.read()?[0]), (0, 7));
        Ok(())
    });
}

#[test]
fn a_child_is_replaced_by_one_of_its_shape() {
    test(|rig| {
        let stream = rig.stream();
        let [mut a, mut b] = cells(&stream, [0; 2]);
        let adds = |x: &mut DeviceBuffer<u32>, count| {
            Graph::record(&rig.device, |q| {
                (0..count).try_for_each(|_| rig.add(q, x, 1).map(drop))
            })
        };
        let (exec, node) = build(rig, |q| q.child(&adds(&mut a, 2)?))?;
        exec.launch(&stream)?;
        exec.set_child(node, &adds(&mut b, 2)?)?;
        assert_refused(
            exec.set_child(node, &adds(&mut a, 3)?),
            Refusal::Topology,
            Some(node),
        );
        exec.launch(&stream)?;
        exec.launch(&stream)?;
        assert_eq!(read(&stream, [&a, &b]), [2, 4]);
        Ok(())
    });
}

#[test]
fn a_refused_patch_names_its_reason_and_changes_nothing() {
    test(|rig| {
        let (stream, invalid) = (rig.stream(), ErrorKind::InvalidArgument);
        let ([mut a, mut b, mut c, source], mut pair) =
            (cells(&stream, [0, 0, 0, 2]), stream.alloc::<u32>(2)?);
        let (pinned, (child, stranger)) = (
            PinnedBuffer::<u32>::new(&rig.device, 1)?,
            record(rig, |q| q.empty())?,
        );
        let (exec, [fill, copy, add]) = build(rig, |q| {
            Ok([
                q.fill(&mut a, 1)?,
                q.copy(&source, &mut b)?,
                rig.add(q, &mut c, 3)?,
            ])
        })?;

        assert_refused(
            exec.set_fill(copy, &mut b, 9),
            Refusal::NodeKind,
            Some(copy),
        );
        assert_refused(
            exec.set_copy(add, &source, &mut c),
            Refusal::NodeKind,
            Some(add),
        );
        assert_refused(exec.set_child(fill, &child), Refusal::NodeKind, Some(fill));
        assert_refused(exec.set_enabled(add, false), Refusal::NodeKind, Some(add));
        assert_refused(
            exec.set_copy(copy, &pinned, &mut b),
            Refusal::Parameters,
            Some(copy),
        );
        assert_refused(
            exec.set_fill(fill, &mut a.view_mut(..0)?, 9),
            Refusal::Parameters,
            Some(fill),
        );
        assert_refused(
            exec.set_fill(fill, &mut b, 9),
            Refusal::MissingEdge,
            Some(fill),
        );
        assert_refused(
            exec.set_copy(copy, &a, &mut b),
            Refusal::MissingEdge,
            Some(copy),
        );
        assert_fails(exec.set_copy(copy, &source, &mut pair), invalid, "element");
        assert_fails(exec.set_fill(stranger, &mut a, 9), invalid, "graph");
        // SAFETY: each is refused, and would use at most one element if it were not.
        unsafe {
            assert_refused(
                exec.set_args(fill, (&mut a, 1u32, 1u32)),
                Refusal::NodeKind,
                Some(fill),
            );
            assert_refused(
                exec.set_kernel_enabled(fill, false),
                Refusal::NodeKind,
                Some(fill),
            );
            assert_refused(
                exec.set_arg(add, 0, &mut a),
                Refusal::MissingEdge,
                Some(add),
            );
            assert_refused(
                exec.set_config(add, LaunchConfig::new(1, 1).priority(Priority::High)),
                Refusal::Attributes,
                Some(add),
            );
            assert_fails(
                exec.set_config(add, LaunchConfig::new(0, 1)),
                invalid,
                "grid",
            );
            assert_fails(
                exec.set_args(add, (&mut c, 1u32)),
                invalid,
                "takes 3 arguments",
            );
            assert_fails(exec.set_arg(add, 1, 1u64), invalid, "8 bytes");
            assert_fails(exec.set_arg(add, 3, 1u32), invalid, "no argument 3");
        }
        exec.launch(&stream)?;
        assert_eq!(
            (read(&stream, [&a, &b, &c]), exec.stats()?.patches),
            ([1, 2, 3], 0)
        );
        Ok(())
    });
}

#[test]
fn a_path_through_other_nodes_is_edge_enough() {
    test(|rig| {
        let stream = rig.stream();
        let [mut a, mut b, zero] = cells(&stream, [0; 3]);
        let (exec, copy) = build(rig, |q| {
            let fill = q.fill(&mut a, 5)?;
            let between = q.after(&[fill]).empty()?;
            q.after(&[between]).copy(&zero, &mut b)
        })?;
        exec.set_copy(copy, &a, &mut b)?;
        exec.launch(&stream)?;
        assert_eq!(read(&stream, [&b]), [5]);
        Ok(())
    });
}

#[test]
fn fills_of_wide_elements_and_uploads_are_patched_too() {
    test(|rig| {
        let stream = rig.stream();
        let (mut wide, mut x) = (stream.zeroed::<[u32; 3]>(2)?, stream.zeroed::<u32>(1)?);
        let pinned = PinnedBuffer::from_slice(&rig.device, &[8])?;
        let (exec, [fill, upload]) = build(rig, |q| {
            Ok([q.fill(&mut wide, [1, 2, 3])?, q.upload(&[1], &mut x)?])
        })?;
        exec.set_copy(upload, &pinned, &mut x)?;
        // A fill can be patched to any value, however CUDA would spell it.
        for value in [[4, 5, 6], [0; 3], [7, 8, 9]] {
            exec.set_fill(fill, &mut wide, value)?;
            exec.launch(&stream)?;
            assert_eq!(stream.download(&wide)?, [value; 2]);
        }
        assert_eq!(read(&stream, [&x]), [8]);
        Ok(())
    });
}

#[test]
fn replaced_buffers_are_released_however_many_patches_are_made() {
    test(|rig| {
        let (stream, pool) = (rig.stream(), MemoryPool::new(&rig.device)?);
        let [mut sum] = cells(&stream, [0]);
        let (exec, node) = build(rig, |q| {
            rig.mix(q, &mut sum, &pool.zeroed(&stream, 1)?, 1, 0)
        })?;
        let patch = |in_flight| {
            for count in 1..=500 {
                // SAFETY: the new source has one element too.
                unsafe { exec.set_arg(node, 1, &pool.upload(&stream, &[1u32])?) }?;
                exec.launch(&stream)?;
                if count % in_flight == 0 {
                    stream.synchronize()?;
                }
            }
            settled_use(&pool)
        };
        assert_eq!(patch(500)?, 4);
        // The library's tables grow with what is in flight, which on a GPU depends on timing.
        let (in_use, heap) = heap::measure(|| patch(1));
        assert_eq!((in_use?, exec.stats()?.memory.buffers), (4, 8));
        assert!(heap.net_bytes < 2000, "{heap:?}");
        assert_eq!(read(&stream, [&sum]), [1000]);
        Ok(())
    });
}

#[test]
fn a_child_with_other_edges_is_refused_where_nothing_can_be_rebuilt() {
    test(|rig| {
        let mut stream = rig.stream();
        let [mut a, mut b, mut c] = cells(&stream, [0; 3]);
        let line = Graph::record(&rig.device, |q| {
            rig.add(q, &mut a, 1).and_then(|_| rig.add(q, &mut a, 1))
        })?;
        let pair = Graph::record(&rig.device, |q| {
            rig.add(q, &mut a, 5).and_then(|_| rig.add(q, &mut b, 5))
        })?;
        let (parent, node) = stream.capture_with(Default::default(), |q| {
            crate::support::graphs::foreign_set(q, Default::default(), &mut c, || 0)?;
            q.child(&line)
        })?;
        let exec = parent.instantiate()?;
        assert_refused(exec.set_child(node, &pair), Refusal::Topology, Some(node));
        exec.launch(&stream)?;
        assert_eq!(read(&stream, [&a, &b]), [2, 0]);
        Ok(())
    });
}

#[test]
fn unordered_nodes_may_share_reads_and_disjoint_ranges_beside_scratch() {
    test(|rig| {
        let stream = rig.stream();
        let ([mut a, five, zero], mut wide) = (cells(&stream, [0, 5, 0]), stream.zeroed::<u32>(3)?);
        let (exec, copy) = build(rig, |q| {
            let mut scratch = q.scratch::<u32>(1)?;
            q.fill(&mut scratch, 0)?;
            q.copy(&five, &mut wide.view_mut(..1)?)?;
            q.copy(&zero, &mut a)
        })?;
        exec.set_copy(copy, &five, &mut wide.view_mut(1..2)?)?;
        exec.launch(&stream)?;
        assert_eq!(stream.download(&wide)?, [5, 5, 0]);
        Ok(())
    });
}

#[test]
fn a_later_node_is_ordered_only_by_a_path_from_the_patched_one() {
    test(|rig| {
        let stream = rig.stream();
        let [mut out, mut behind, mut beside, zero] = cells(&stream, [0, 4, 0, 0]);
        let (exec, copy) = build(rig, |q| {
            let copy = q.copy(&zero, &mut out)?;
            let (between, apart) = (q.after(&[copy]).empty()?, q.empty()?);
            q.after(&[between]).fill(&mut behind, 5)?;
            q.after(&[apart]).fill(&mut beside, 6)?;
            Ok(copy)
        })?;
        assert_refused(
            exec.set_copy(copy, &beside, &mut out),
            Refusal::MissingEdge,
            Some(copy),
        );
        exec.set_copy(copy, &behind, &mut out)?;
        exec.launch(&stream)?;
        assert_eq!(read(&stream, [&out, &behind]), [4, 5]);
        Ok(())
    });
}

#[test]
fn a_value_is_set_with_no_allocation_and_in_its_own_exec_only() {
    test(|rig| {
        let stream = rig.stream();
        let [mut x] = cells(&stream, [0]);
        let (graph, add) = record(rig, |q| rig.add(q, &mut x, 1))?;
        let (exec, sibling) = (graph.instantiate()?, graph.instantiate()?);
        // SAFETY: the amount added does not matter.
        let set = |amount: u32| unsafe { exec.set_arg(add, 1, amount) };
        // The first patch parts the exec from its graph.
        set(10)?;
        let (result, heap) = heap::measure(|| set(100));
        assert_eq!((result?, heap.allocations), ((), 0));
        // SAFETY: the kernel still covers its one element. This sets the node from the sibling's plan.
        unsafe { sibling.set_config(add, LaunchConfig::new(1, 32)) }?;
        exec.launch(&stream)?;
        sibling.launch(&stream)?;
        assert_eq!(read(&stream, [&x]), [101]);
        Ok(())
    });
}

#[test]
fn a_value_that_cuda_fails_to_set_is_put_back() {
    test(|rig| {
        let mut stream = rig.stream();
        let [mut x, mut other] = cells(&stream, [0; 2]);
        let (graph, add) = stream.capture_with(Default::default(), |q| {
            // With this in it, the exec cannot be rebuilt instead.
            foreign_set(q, Default::default(), &mut other, || 0)?;
            rig.add(q, &mut x, 1)
        })?;
        let exec = graph.instantiate()?;
        let (result, _) = Fault::named("cudaGraphExecNodeSetParams")
            .code(cuda_graph::sys::cudaError_t::cudaErrorUnknown)
            // SAFETY: the amount added does not matter.
            .during(|| unsafe { exec.set_arg(add, 1, 10u32) });
        assert_fails(result, ErrorKind::Cuda, "cudaGraphExecNodeSetParams");
        exec.launch(&stream)?;
        assert_eq!(read(&stream, [&x]), [1]);
        Ok(())
    });
}
