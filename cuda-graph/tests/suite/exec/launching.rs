//! Uploading, counting and updating an exec.

use cuda_graph::prelude::*;
use cuda_graph::{ErrorKind, Refusal, Result};
use cuda_graph_sim::kernels;

use crate::rig::{release_all, test};
use crate::support::*;

#[test]
fn an_upload_runs_nothing_and_clones_share_a_launch_count() {
    test(|rig| {
        let mut stream = rig.stream();
        let mut x = stream.zeroed(1)?;
        let graph = stream.capture(|q| rig.add(q, &mut x, 1))?;
        let (exec, separate) = (graph.instantiate()?, graph.instantiate()?);
        assert_eq!(count(&calls(|| exec.upload(&stream)), "cudaGraphUpload"), 1);
        assert_eq!((stream.download(&x)?, exec.launch_count()), (vec![0], 0));
        for exec in [&exec, &exec.clone(), &separate] {
            exec.launch(&stream)?;
        }
        assert_eq!(
            (
                stream.download(&x)?,
                exec.launch_count(),
                separate.launch_count()
            ),
            (vec![3], 2, 1)
        );
        Ok(())
    });
}

#[test]
fn an_update_changes_later_launches_and_spares_those_in_flight() {
    test(|rig| {
        let mut stream = rig.stream();
        let (mut digits, mut delay) = (stream.zeroed(1)?, stream.alloc(1)?);
        let mut appending = |stream: &mut Stream, digit| {
            let mut source = stream.alloc(1)?;
            stream.capture(|q| {
                rig.slow_fill(q, &mut delay, 0, 2)?;
                q.upload(&[digit], &mut source)?;
                rig.mix(q, &mut digits, &source, 10, 0)
            })
        };
        let exec = appending(&mut stream, 1)?.instantiate()?;
        for digit in 2..=6 {
            exec.launch(&stream)?;
            let graph = appending(&mut stream, digit)?;
            assert_eq!(
                count(&calls(|| exec.update(&graph)), "cudaGraphInstantiate"),
                0
            );
        }
        exec.launch(&stream)?;
        assert_eq!(stream.download(&digits)?, [123_456]);
        Ok(())
    });
}

#[test]
fn an_update_moves_ownership_and_ordering_to_the_new_buffers() {
    test(|rig| {
        let (mut a, b, pool) = (rig.stream(), rig.stream(), MemoryPool::new(&rig.device)?);
        let (old, mut new, mut out) = (pool.upload(&a, &[1u32])?, pool.alloc(&b, 2)?, a.zeroed(1)?);
        let exec = a
            .capture(|q| rig.mix(q, &mut out, &old, 10, 0))?
            .instantiate()?;
        exec.launch(&a)?;
        exec.update(&a.capture(|q| rig.mix(q, &mut out, &new.view(1..)?, 10, 0))?)?;
        rig.slow_fill(&mut b.queue(), &mut new, 2, SLOW)?;
        drop((old, new));
        exec.launch(&a)?;
        assert_eq!(b.download(&out)?, [12]);
        release_all(&rig.device)?;
        assert_eq!(pool.stats()?.in_use, 8);
        Ok(())
    });
}

#[test]
fn another_shape_is_refused_with_a_reason_and_the_exec_still_runs() {
    test(|rig| {
        let mut stream = rig.stream();
        let (mut x, mut y) = (stream.zeroed(1)?, stream.zeroed(1)?);
        let mut then = |rest: &dyn Fn(&mut Queue<'_>, &mut DeviceBuffer<u32>) -> Result<NodeId>,
                        first: u32,
                        forked: bool| {
            stream.capture(|q| {
                if forked {
                    q.fork(|q| rig.add(q, &mut x, first))?;
                } else {
                    rig.add(q, &mut x, first)?;
                }
                rest(q, &mut y)
            })
        };
        let exec = then(&|q, y| rig.add(q, y, 1), 1, false)?.instantiate()?;
        let others = [
            (
                then(&|q, y| rig.add(q, y, 9).and(rig.add(q, y, 9)), 9, false)?,
                Refusal::Topology,
                2,
            ),
            (
                then(&|q, y| rig.add(q, y, 9), 9, true)?,
                Refusal::Topology,
                1,
            ),
            (then(&|q, y| q.fill(y, 9), 9, false)?, Refusal::NodeKind, 1),
        ];
        for (graph, reason, index) in &others {
            let error = fails(
                exec.update(graph),
                ErrorKind::Refused,
                "the exec is unchanged",
            );
            let node = graph.inspect()?.nodes()[*index].id;
            assert_eq!(
                (error.refusal(), error.node()),
                (Some(*reason), Some(node)),
                "{error}"
            );
            assert_no_pending_error();
            exec.launch(&stream)?;
        }
        assert_eq!([stream.download(&x)?, stream.download(&y)?], [[3], [3]]);
        exec.update_or_rebuild(&others[0].0)?;
        exec.launch(&stream)?;
        assert_eq!([stream.download(&x)?, stream.download(&y)?], [[12], [21]]);
        Ok(())
    });
}

#[test]
fn an_update_that_needs_an_edge_the_exec_lacks_is_refused() {
    test(|rig| {
        let mut stream = rig.stream();
        let (mut x, mut y) = (stream.zeroed(1)?, stream.zeroed(1)?);
        let parallel = Graph::record(&rig.device, |q| {
            rig.add(q, &mut x, 1).and(rig.add(q, &mut y, 1))
        })?;
        let exec = parallel.instantiate()?;
        let chain = stream.capture(|q| rig.add(q, &mut x, 10).and(rig.add(q, &mut x, 10)))?;
        assert_eq!(
            exec.update(&chain).unwrap_err().refusal(),
            Some(Refusal::Topology)
        );
        exec.launch(&stream)?;
        assert_eq!([stream.download(&x)?, stream.download(&y)?], [[1], [1]]);
        Ok(())
    });
}

#[test]
fn sm90_an_update_of_the_cluster_size_acts_as_a_fresh_instantiation() {
    test(|rig| {
        let mut stream = rig.stream();
        // SAFETY: the image is PTX that NVRTC wrote.
        let kernel = unsafe { Module::load(&rig.device, kernels::SM90) }?.kernel("cluster_size")?;
        let (mut seen, plain) = (stream.zeroed::<u32>(1)?, LaunchConfig::new(8, 1));
        let graphs = [plain.cluster(4), plain, plain.cluster(2)].map(|config| {
            // SAFETY: the kernel writes one element.
            stream
                .capture(|q| unsafe { q.launch(&kernel, config, (&mut seen,)) })
                .unwrap()
        });
        let exec = graphs[0].instantiate()?;
        for (graph, size) in graphs.iter().zip([4, 1, 2]) {
            exec.update(graph)?;
            exec.launch(&stream)?;
            assert_eq!(stream.download(&seen)?, [size]);
        }
        Ok(())
    });
}
