//! Making an exec do what another graph does.

use std::sync::{Arc, mpsc};

use cuda_graph::prelude::*;
use cuda_graph::{ErrorKind, ForeignOptions, Outcome, Refusal, sys};
use cuda_graph_sim::Fault;

use crate::rig::{release_all, test};
use crate::support::graphs::{
    assert_fails, assert_refused, build, cells, foreign_set, read, record, settled_use,
};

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

#[test]
fn captured_foreign_work_is_updated_in_place_and_also_from_a_recording() {
    test(|rig| {
        let mut stream = rig.stream();
        let [mut x] = cells(&stream, [0]);
        let mut set =
            |q: &mut Queue<'_>, byte| foreign_set(q, ForeignOptions::new(), &mut x, || byte);
        let exec = stream.capture(|q| set(q, 1))?.instantiate()?;
        let outcome = exec.update_or_rebuild(&stream.capture(|q| set(q, 2))?)?;
        assert!(matches!(outcome, Outcome::Patched { .. }), "{outcome:?}");
        assert_eq!((exec.stats()?.patches, exec.stats()?.rebuilds), (1, 0));
        exec.update_or_rebuild(&Graph::record(&rig.device, |q| set(q, 3))?)?;
        exec.launch(&stream)?;
        assert_eq!(read(&stream, [&x]), [0x0303_0303]);
        Ok(())
    });
}

#[test]
fn a_setter_finds_its_node_after_an_update_that_moved_it_past_foreign_work() {
    test(|rig| {
        let mut stream = rig.stream();
        let [mut x, mut y] = cells(&stream, [0; 2]);
        let first = stream.capture(|q| {
            foreign_set(q, ForeignOptions::new(), &mut y, || 1)?;
            q.fill(&mut x, 1)
        })?;
        let (second, fill) = stream.capture_with(Default::default(), |q| {
            let fill = q.fill(&mut x, 2)?;
            foreign_set(q, ForeignOptions::new(), &mut y, || 2).map(|_| fill)
        })?;
        let exec = first.instantiate()?;
        exec.update_or_rebuild(&second)?;
        exec.set_fill(fill, &mut x, 3)?;
        exec.launch(&stream)?;
        assert_eq!(read(&stream, [&x, &y]), [3, 0x0202_0202]);
        Ok(())
    });
}

#[test]
fn an_update_takes_other_launch_attributes_but_not_another_shape_with_them() {
    test(|rig| {
        let (stream, add) = (rig.stream(), rig.module.kernel("add_scalar")?);
        let [mut x] = cells(&stream, [0]);
        let mut adds = |count, cooperative, amount: u32| {
            Graph::record(&rig.device, |q| {
                let config = LaunchConfig::new(1, 1).cooperative(cooperative);
                (0..count).try_for_each(|_| {
                    // SAFETY: the kernel writes the one element of `x`.
                    unsafe { q.launch(&add, config, (&mut x, amount, 1u32)) }.map(drop)
                })
            })
        };
        let exec = adds(1, false, 1)?.instantiate()?;
        assert_eq!(
            exec.update(&adds(2, true, 10)?).unwrap_err().refusal(),
            Some(Refusal::Topology)
        );
        exec.launch(&stream)?;
        exec.update(&adds(1, true, 100)?)?;
        exec.launch(&stream)?;
        assert_eq!(read(&stream, [&x]), [101]);
        Ok(())
    });
}

#[test]
fn nodes_that_took_the_place_of_foreign_work_can_be_set_and_updated() {
    test(|rig| {
        let mut stream = rig.stream();
        let [mut x] = cells(&stream, [0]);
        let fills = |q: &mut Queue<'_>, x: &mut DeviceBuffer<u32>, value| {
            q.fill(x, 0).and_then(|_| q.fill(x, value))
        };
        // One operation of two nodes, which its graph numbers otherwise than the two fills.
        // SAFETY: the calls write the declared buffer, on the given stream.
        let foreign = stream.capture(|q| unsafe {
            q.foreign((&mut x,), |raw, (x,)| {
                for _ in 0..2 {
                    assert_eq!(sys::cudaMemsetAsync(x.cast(), 1, 4, raw).0, 0);
                }
                Ok(())
            })
        })?;
        let (second, last) = record(rig, |q| fills(q, &mut x, 2))?;
        let (third, _) = record(rig, |q| fills(q, &mut x, 3))?;
        for by_setter in [true, false] {
            let exec = foreign.instantiate()?;
            exec.update_or_rebuild(&second)?;
            if by_setter {
                exec.set_fill(last, &mut x, 3)?;
            } else {
                exec.update(&third)?;
            }
            exec.launch(&stream)?;
            assert_eq!(read(&stream, [&x]), [3], "{by_setter}");
        }
        Ok(())
    });
}

#[test]
fn an_update_that_fails_for_another_reason_than_its_shape_blames_no_node() {
    test(|rig| {
        let [mut x] = cells(&rig.stream(), [0]);
        let (exec, _) = build(rig, |q| q.fill(&mut x, 1))?;
        let (other, _) = record(rig, |q| rig.add(q, &mut x, 1))?;
        let (result, _) = Fault::named("cudaGraphExecUpdate")
            .code(cuda_graph::sys::cudaError_t::cudaErrorUnknown)
            .during(|| exec.update(&other));
        let error = result.unwrap_err();
        assert_eq!((error.refusal(), error.node()), (None, None), "{error}");
        Ok(())
    });
}
