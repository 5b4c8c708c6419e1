//! Putting one buffer in another's place.

use cuda_graph::prelude::*;
use cuda_graph::{Condition, ErrorKind, ForeignOptions, Refusal, indirect};
use cuda_graph_sim::Fault;

use crate::rig::test;
use crate::support::graphs::{
    assert_fails, assert_refused, build, cells, count_down, foreign_set, read, settled_use,
};

#[test]
fn a_rebind_reaches_views_children_and_bodies_and_releases_the_old_buffer() {
    test(|rig| {
        let (stream, pool) = (rig.stream(), MemoryPool::new(&rig.device)?);
        let (old, mut new) = (pool.upload(&stream, &[0, 1])?, stream.upload(&[1, 20])?);
        let [mut direct, mut nested, mut in_body] = cells(&stream, [0; 3]);
        let grandchild = Graph::record(&rig.device, |q| {
            rig.mix(q, &mut nested, &old.view(1..)?, 1, 0)
        })?;
        let child = Graph::record(&rig.device, |q| q.child(&grandchild))?;
        let (exec, _) = build(rig, |q| {
            rig.mix(q, &mut direct, &old.view(1..)?, 1, 0)?;
            q.child(&child)?;
            q.if_then(&old.view(..1)?, |q| q.copy(&old.view(1..)?, &mut in_body))
        })?;
        exec.launch(&stream)?;
        exec.rebind(&old, &mut new)?;
        exec.launch(&stream)?;
        assert_eq!(read(&stream, [&direct, &nested, &in_body]), [21, 21, 20]);
        child.instantiate()?.launch(&stream)?;
        assert_eq!(
            read(&stream, [&nested]),
            [22],
            "the child itself is unchanged"
        );
        drop((old, child, grandchild));
        assert_eq!(settled_use(&pool)?, 0);
        Ok(())
    });
}

#[test]
fn a_rebound_host_node_keeps_its_closure() {
    test(|rig| {
        let (stream, mut runs) = (rig.stream(), 0);
        let [mut old, mut new] =
            [(); 2].map(|()| PinnedBuffer::<u32>::new(&rig.device, 1).unwrap());
        let [mut slow] = cells(&stream, [0]);
        let (exec, _) = build(rig, |q| {
            let slow = rig.slow_fill(q, &mut slow, 0, 10)?;
            q.after(&[slow])
                .host((&mut old,), move |(out,): (&mut [u32],)| {
                    runs += 1;
                    out[0] = runs;
                })
        })?;
        exec.launch(&stream)?;
        exec.rebind(&old, &mut new)?;
        exec.launch(&stream)?;
        assert_eq!((old.read()?[0], new.read()?[0]), (1, 2));
        Ok(())
    });
}

#[test]
fn swapping_after_each_launch_computes_fibonacci_numbers() {
    test(|rig| {
        let streams = [rig.stream(), rig.stream()];
        let [mut a, mut b] = cells(&streams[0], [0, 1]);
        let (exec, _) = build(rig, |q| rig.mix(q, &mut a, &b, 1, 0))?;
        for turn in 0..20 {
            exec.launch(&streams[turn / 3 % 2])?;
            exec.swap(&mut a, &mut b)?;
        }
        assert_eq!(read(&streams[0], [&a, &b]), [6765, 10946]);
        Ok(())
    });
}

#[test]
fn a_swap_reaches_a_loops_condition() {
    test(|rig| {
        let stream = rig.stream();
        let [mut a, mut b] = cells(&stream, [3, 4]);
        let (exec, _) = build(rig, |q| {
            q.while_loop(Condition::from(&a), Some(100), |q| {
                count_down(rig, q, &mut a, &mut b)
            })
        })?;
        exec.swap(&mut a, &mut b)?;
        exec.launch(&stream)?;
        assert_eq!(read(&stream, [&a, &b]), [7, 0]);
        Ok(())
    });
}

#[test]
fn a_refused_rebind_changes_nothing() {
    test(|rig| {
        let (stream, invalid) = (rig.stream(), ErrorKind::InvalidArgument);
        let ([input, mut out, mut unused, mut other], pair) =
            (cells(&stream, [1, 0, 0, 0]), stream.alloc::<u32>(2)?);
        let pinned = PinnedBuffer::<u32>::new(&rig.device, 1)?;
        let (exec, _) = build(rig, |q| q.copy(&input, &mut out))?;
        assert_fails(exec.rebind_input(&input, &pair), invalid, "size");
        assert_fails(
            exec.rebind_input(&input.view(..)?, &pair.view(1..)?),
            invalid,
            "whole",
        );
        assert_fails(exec.rebind(&unused, &mut other), invalid, "does not use");
        assert_fails(exec.rebind_input(&out, &other), invalid, "writes");
        assert_fails(exec.swap(&mut unused, &mut other), invalid, "neither");
        assert_refused(exec.rebind_input(&input, &out), Refusal::MissingEdge, None);
        assert_refused(
            exec.rebind_input(&input.view(..)?, &pinned.view(..)?),
            Refusal::Parameters,
            None,
        );
        exec.launch(&stream)?;
        assert_eq!(read(&stream, [&out]), [1]);
        Ok(())
    });
}

#[test]
fn a_buffer_whose_address_is_out_of_sight_cannot_be_rebound() {
    test(|rig| {
        let (stream, add) = (rig.stream(), rig.module.kernel("add_scalar")?);
        let [mut set, mut hidden, mut x, mut new] = cells(&stream, [0; 4]);
        let (exec, [foreign, kernel]) = build(rig, |q| {
            q.fill(&mut set, 0)?;
            let foreign = foreign_set(q, ForeignOptions::new(), &mut set, || 1)?;
            // SAFETY: the kernel writes one element of `x`.
            Ok([foreign, unsafe {
                q.launch(
                    &add,
                    LaunchConfig::new(1, 1),
                    (&mut x, 1u32, 1u32, indirect(&hidden)),
                )
            }?])
        })?;
        assert_refused(
            exec.rebind(&set, &mut new),
            Refusal::Unsupported,
            Some(foreign),
        );
        assert_refused(
            exec.swap(&mut new, &mut hidden),
            Refusal::Unsupported,
            Some(kernel),
        );
        exec.rebind(&x, &mut new)?;
        exec.launch(&stream)?;
        assert_eq!(read(&stream, [&set, &x, &new]), [0x0101_0101, 0, 1]);
        Ok(())
    });
}

#[test]
fn a_rebind_reaches_a_forked_child_of_a_graph_that_cannot_be_rebuilt() {
    test(|rig| {
        let mut stream = rig.stream();
        let [mut sum, old, mut new, mut other] = cells(&stream, [0, 1, 10, 0]);
        let child = stream.capture(|q| {
            rig.mix(q, &mut sum, &old, 1, 0)?;
            q.fork(|q| rig.mix(q, &mut sum, &old, 1, 0))?;
            rig.mix(q, &mut sum, &old, 1, 0)?;
            rig.add(q, &mut sum, 100)
        })?;
        let parent = stream.capture(|q| {
            foreign_set(q, ForeignOptions::new(), &mut other, || 0).and_then(|_| q.child(&child))
        })?;
        let exec = parent.instantiate()?;
        exec.rebind(&old, &mut new)?;
        exec.launch(&stream)?;
        assert_eq!(read(&stream, [&sum]), [130]);
        Ok(())
    });
}

#[test]
fn a_buffer_can_be_rebound_to_itself() {
    test(|rig| {
        let stream = rig.stream();
        let [x, mut y] = cells(&stream, [1, 0]);
        let (exec, _) = build(rig, |q| q.copy(&x, &mut y))?;
        exec.rebind_input(&x, &x)?;
        exec.launch(&stream)?;
        assert_eq!((read(&stream, [&y]), exec.stats()?.patches), ([1], 0));
        Ok(())
    });
}

#[test]
fn the_new_buffer_must_be_as_aligned_as_the_old_up_to_an_allocations_alignment() {
    test(|rig| {
        let stream = rig.stream();
        let whole = crate::support::other::RawMemory::of_bytes(1024)?;
        // SAFETY: each is a different element of idle memory, which it keeps alive.
        let [mut odd, mut first, mut second, mut third, mut other_odd] =
            [1, 0, 64, 128, 2].map(|at| unsafe {
                DeviceBuffer::from_raw(&rig.device, whole.ptr().wrapping_add(at), 1, whole.clone())
                    .unwrap()
            });
        stream.queue().fill(&mut odd, 0)?;
        stream.queue().fill(&mut third, 0)?;
        let (exec, _) = build(rig, |q| rig.add(q, &mut odd, 1))?;
        exec.rebind(&odd, &mut first)?;
        exec.rebind(&first, &mut second)?;
        exec.rebind(&second, &mut third)?;
        assert_refused(
            exec.rebind(&third, &mut other_odd),
            Refusal::Parameters,
            None,
        );
        exec.launch(&stream)?;
        assert_eq!(read(&stream, [&odd, &third]), [0, 1]);
        Ok(())
    });
}

#[test]
fn a_buffer_that_an_adopted_graph_declares_cannot_be_rebound() {
    test(|rig| {
        let [mut old, mut new] = cells(&rig.stream(), [0; 2]);
        let graph = Graph::record(&rig.device, |q| q.fill(&mut old, 1))?;
        // SAFETY: the graph is live, and writes only the declared buffer.
        let adopted = unsafe { Graph::copy_of_raw(&rig.device, graph.as_raw(), (&mut old,)) }?;
        assert_refused(
            adopted.instantiate()?.rebind(&old, &mut new),
            Refusal::Unsupported,
            None,
        );
        Ok(())
    });
}

#[test]
fn a_rebind_that_fails_half_way_is_undone_where_nothing_can_be_rebuilt() {
    test(|rig| {
        let mut stream = rig.stream();
        let [mut sum, old, mut new, mut other] = cells(&stream, [0, 1, 10, 0]);
        let (graph, nodes) = stream.capture_with(Default::default(), |q| {
            foreign_set(q, ForeignOptions::new(), &mut other, || 0)?;
            (0..3)
                .map(|_| rig.mix(q, &mut sum, &old, 1, 0))
                .collect::<cuda_graph::Result<Vec<_>>>()
        })?;
        let exec = graph.instantiate()?;
        // SAFETY: no launch depends on this one for its bounds.
        unsafe { exec.set_kernel_enabled(nodes[0], false) }?;
        let (result, _) = Fault::named("cudaGraphExecNodeSetParams")
            .code(cuda_graph::sys::cudaError_t::cudaErrorUnknown)
            .skip(2)
            .during(|| exec.rebind(&old, &mut new));
        assert_fails(result, ErrorKind::Cuda, "");
        exec.launch(&stream)?;
        assert_eq!(read(&stream, [&sum]), [2]);
        Ok(())
    });
}
