//! Making an exec do what another graph does.

use std::sync::{Arc, mpsc};

use cuda_graph::prelude::*;
use cuda_graph::{ErrorKind, ForeignOptions, Outcome, Refusal};

use super::{assert_fails, assert_refused, build, cells, foreign_set, read, record, settled_use};
use crate::rig::{release_all, test};

#[test]
fn update_or_rebuild_says_which_it_did() {
    test(|rig| {
        let stream = rig.stream();
        let [mut x] = cells(&stream, [0]);
        let mut digits = |digits: &[u32]| {
            Graph::record(&rig.device, |q| {
                let mut zero = q.scratch(1)?;
                q.fill(&mut zero, 0)?;
                digits
                    .iter()
                    .try_for_each(|&digit| rig.mix(q, &mut x, &zero, 10, digit).map(drop))
            })
        };
        let (first, other, longer) = (digits(&[1, 2])?, digits(&[1, 3])?, digits(&[4, 5, 6])?);
        let exec = first.instantiate()?;
        let update = |graph| {
            exec.update_or_rebuild(graph)
                .and_then(|outcome| exec.launch(&stream).map(|()| outcome))
        };
        assert_eq!(update(&first)?, Outcome::Unchanged);
        assert!(matches!(update(&other)?, Outcome::Patched { .. }));
        assert!(matches!(
            update(&longer)?,
            Outcome::Rebuilt {
                reason: Refusal::Topology,
                ..
            }
        ));
        assert_eq!(read(&stream, [&x]), [1_213_456]);
        Ok(())
    });
}

#[test]
fn a_refused_update_names_the_node_and_the_old_exec_still_runs() {
    test(|rig| {
        let stream = rig.stream();
        let [mut a, mut b] = cells(&stream, [0; 2]);
        let (exec, _) = build(rig, |q| {
            q.fill(&mut a, 1).and_then(|_| rig.add(q, &mut b, 2))
        })?;
        let (other_kind, node) =
            record(rig, |q| q.fill(&mut a, 1).and_then(|_| q.fill(&mut b, 9)))?;
        assert_refused(exec.update(&other_kind), Refusal::NodeKind, Some(node));
        let (other_edges, node) = record(rig, |q| {
            q.fill(&mut a, 1).and_then(|_| rig.add(q, &mut a, 9))
        })?;
        assert_refused(exec.update(&other_edges), Refusal::Topology, Some(node));
        exec.launch(&stream)?;
        assert_eq!(read(&stream, [&a, &b]), [1, 2]);
        Ok(())
    });
}

#[test]
fn an_update_enables_every_node_and_its_ids_address_the_exec() {
    test(|rig| {
        let mut stream = rig.stream();
        // Captured foreign work leaves the update to CUDA.
        for foreign in [false, true] {
            let [mut x, mut y] = cells(&stream, [0; 2]);
            let mut capture = |value| {
                stream.capture_with(Default::default(), |q| {
                    if foreign {
                        foreign_set(q, ForeignOptions::new(), &mut y, || 0)?;
                    }
                    q.fill(&mut x, value)
                })
            };
            let ((first, old), (second, new)) = (capture(1)?, capture(2)?);
            let exec = first.instantiate()?;
            exec.set_enabled(old, false)?;
            exec.update(&second)?;
            drop((first, second));
            exec.launch(&stream)?;
            assert_eq!(read(&stream, [&x]), [2]);
            exec.set_fill(new, &mut x, 3)?;
            exec.launch(&stream)?;
            assert_eq!(read(&stream, [&x]), [3]);
        }
        Ok(())
    });
}

#[test]
fn ids_from_before_a_rebuild_are_refused() {
    test(|rig| {
        let [mut x] = cells(&rig.stream(), [0]);
        let (exec, old) = build(rig, |q| q.fill(&mut x, 1))?;
        exec.update_or_rebuild(&Graph::record(&rig.device, |q| {
            q.fill(&mut x, 2).and_then(|_| q.empty())
        })?)?;
        assert_fails(
            exec.set_fill(old, &mut x, 3),
            ErrorKind::InvalidArgument,
            "graph",
        );
        Ok(())
    });
}

#[test]
fn an_update_releases_closures_and_buffers_after_the_launches_in_flight() {
    test(|rig| {
        let (stream, pool) = (rig.stream(), MemoryPool::new(&rig.device)?);
        let (token, (send, received)) = (Arc::new(()), mpsc::channel());
        let graph = |value: u32| {
            let (mut slow, held) = (pool.alloc(&stream, 1)?, (token.clone(), send.clone()));
            Graph::record(&rig.device, |q| {
                let slow = rig.slow_fill(q, &mut slow, 0, 3)?;
                q.after(&[slow]).host((), move |()| {
                    let (_token, send) = &held;
                    send.send(value).unwrap();
                })
            })
        };
        let exec = graph(0)?.instantiate()?;
        for value in 1..=5 {
            exec.update(&graph(value)?)?;
            exec.launch(&stream)?;
        }
        release_all(&rig.device)?;
        assert_eq!(received.try_iter().collect::<Vec<_>>(), [1, 2, 3, 4, 5]);
        assert_eq!((Arc::strong_count(&token), settled_use(&pool)?), (2, 4));
        Ok(())
    });
}
