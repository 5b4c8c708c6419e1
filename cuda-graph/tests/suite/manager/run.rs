//! What `run` does when a step changes.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};

use cuda_graph::prelude::*;
use cuda_graph::{Error, ErrorKind, ForeignOptions, ManagerOptions, Priority, Refusal};
use cuda_graph_sim::Fault;
use cuda_graph_sim::kernels::Affine;

use super::{Did, did, manager};
use crate::rig::{release_all, test};
use crate::support::graphs::{assert_fails, cells, foreign_set, read, settled_use};

#[test]
fn values_buffers_and_sizes_are_patched_and_the_work_runs_once() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), manager(rig, ManagerOptions::new()));
        let ([mut runs], mut x) = (cells(&stream, [0]), stream.zeroed(2)?);
        let (ones, tens) = (stream.upload(&[1, 1])?, stream.upload(&[10, 10])?);
        let mut step = |source: &DeviceBuffer<u32>, len, extra| {
            did(graphs.run(&0, &stream, |q| {
                rig.add(q, &mut runs, 1)?;
                rig.mix(q, &mut x.view_mut(..len)?, &source.view(..len)?, 1, extra)
            }))
        };
        assert_eq!(
            [step(&ones, 2, 0), step(&ones, 2, 0)],
            [Did::Build, Did::Replay]
        );
        assert_eq!(
            [
                step(&ones, 2, 100),
                step(&tens, 2, 100),
                step(&tens, 1, 100)
            ],
            [Did::Patch(1); 3]
        );
        assert_eq!(step(&tens, 1, 100), Did::Replay);
        assert_eq!(
            (read(&stream, [&runs]), stream.download(&x)?),
            ([6], vec![433, 213])
        );
        Ok(())
    });
}

#[test]
fn a_rebuild_says_why_and_where() {
    test(|rig| {
        let (stream, graphs, add) = (
            rig.stream(),
            manager(rig, ManagerOptions::new()),
            rig.module.kernel("add_scalar")?,
        );
        let ([mut a, mut b], mut pinned) =
            (cells(&stream, [0; 2]), PinnedBuffer::new(&rig.device, 1)?);
        let source = stream.upload(&[5])?;
        let mut step = |variant| {
            let config = LaunchConfig::new(1, 1);
            did(graphs.run(&0, &stream, |q| {
                q.fill(&mut a, 1)?;
                match variant {
                    "nothing" => q.copy(&source.view(..0)?, &mut b.view_mut(..0)?),
                    "copy" => q.copy(&source, &mut b),
                    "to pinned" => q.copy(&source, &mut pinned),
                    "edge" => q.copy(&a, &mut pinned),
                    // SAFETY: the kernel writes one element.
                    "kernel" => unsafe { q.launch(&add, config, (&mut b, 10u32, 1u32)) },
                    // SAFETY: as above.
                    "urgent" => unsafe {
                        q.launch(
                            &add,
                            config.priority(Priority::High),
                            (&mut b, 100u32, 1u32),
                        )
                    },
                    _ => return Ok(()),
                }
                .map(drop)
            }))
        };
        assert_eq!(step("nothing"), Did::Build);
        for (variant, reason, node) in [
            ("copy", Refusal::Parameters, Some(1)),
            ("to pinned", Refusal::Parameters, Some(1)),
            ("edge", Refusal::Topology, Some(1)),
            ("kernel", Refusal::NodeKind, Some(1)),
            ("urgent", Refusal::Attributes, Some(1)),
            ("shorter", Refusal::Topology, None),
        ] {
            assert_eq!(step(variant), Did::Rebuild(reason, node), "{variant}");
        }
        assert_eq!((read(&stream, [&b]), pinned.read()?[0]), ([115], 1));
        Ok(())
    });
}

#[test]
fn another_kernel_in_the_same_place_runs() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), manager(rig, ManagerOptions::new()));
        let [mut x] = cells(&stream, [1]);
        for name in ["add_scalar", "mul_scalar", "add_scalar"] {
            // The module goes with the last graph that uses it.
            let kernel = crate::rig::Rig::new(&rig.device)?.module.kernel(name)?;
            // SAFETY: both kernels write one element.
            graphs.run(&0, &stream, |q| unsafe {
                q.launch(&kernel, LaunchConfig::new(1, 1), (&mut x, 3u32, 1u32))
            })?;
        }
        assert_eq!(read(&stream, [&x]), [15]);
        Ok(())
    });
}

#[test]
fn buffers_compare_by_identity_and_replaced_ones_are_released() {
    test(|rig| {
        let (stream, graphs, pool) = (
            rig.stream(),
            manager(rig, ManagerOptions::new()),
            MemoryPool::new(&rig.device)?,
        );
        let [mut sum] = cells(&stream, [0]);
        for value in 0..100 {
            let input = pool.upload(&stream, &[value])?;
            let outcome = did(graphs.run(&0, &stream, |q| rig.mix(q, &mut sum, &input, 1, 0)));
            assert_eq!(
                outcome,
                if value == 0 {
                    Did::Build
                } else {
                    Did::Patch(1)
                }
            );
        }
        assert_eq!((read(&stream, [&sum]), settled_use(&pool)?), ([4950], 4));
        graphs.clear();
        assert_eq!(settled_use(&pool)?, 0);
        Ok(())
    });
}

#[test]
fn each_run_has_its_own_upload_closure_and_kept_values() {
    test(|rig| {
        let (stream, graphs, token) = (
            rig.stream(),
            manager(rig, ManagerOptions::new()),
            Arc::new(()),
        );
        let ([mut x], mut pinned, (send, received)) = (
            cells(&stream, [0]),
            PinnedBuffer::new(&rig.device, 1)?,
            mpsc::channel(),
        );
        for (turn, (value, expected)) in [(5, Did::Build), (5, Did::Patch(1)), (6, Did::Patch(2))]
            .into_iter()
            .enumerate()
        {
            let send = send.clone();
            let outcome = graphs.run(&0, &stream, |q| {
                q.keep_alive(token.clone());
                rig.slow_fill(q, &mut x, 0, 5)?;
                q.upload(&[value], &mut x)?;
                q.copy(&x, &mut pinned)?;
                q.host((&pinned,), move |(x,): (&[u32],)| {
                    send.send((turn, x[0])).unwrap()
                })
            });
            assert_eq!(did(outcome), expected);
        }
        release_all(&rig.device)?;
        assert_eq!(
            (
                received.try_iter().collect::<Vec<_>>(),
                Arc::strong_count(&token)
            ),
            (vec![(0, 5), (1, 5), (2, 6)], 2)
        );
        Ok(())
    });
}

#[test]
fn foreign_work_is_skipped_only_while_its_key_and_buffers_hold() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), manager(rig, ManagerOptions::new()));
        let mut buffers = cells(&stream, [0; 2]);
        for (keyed, byte, index, expected) in [
            (true, 1, 0, true),
            (true, 1, 0, false),
            (true, 2, 0, true),
            (true, 2, 1, true),
            (false, 2, 1, true),
            (false, 3, 1, true),
        ] {
            let (mut called, options) = (
                false,
                if keyed {
                    ForeignOptions::new().key(byte.into())
                } else {
                    ForeignOptions::new()
                },
            );
            stream.queue().fill(&mut buffers[index], 0)?;
            graphs.run(&0, &stream, |q| {
                foreign_set(q, options, &mut buffers[index], || {
                    called = true;
                    byte
                })
            })?;
            assert_eq!(
                (called, read(&stream, [&buffers[index]])),
                (expected, [u32::from_ne_bytes([byte; 4])])
            );
        }
        Ok(())
    });
}

#[test]
fn a_run_undoes_what_was_done_to_its_exec_by_hand() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), manager(rig, ManagerOptions::new()));
        let [mut x, mut other] = cells(&stream, [0; 2]);
        for tampering in 0..4 {
            stream.queue().fill(&mut x, 0)?;
            let (_, node) = graphs.run_with(&0, &stream, |q| q.fill(&mut x, 1))?;
            assert_eq!(read(&stream, [&x, &other]), [1, 0]);
            let exec = graphs.get(&0).unwrap();
            match tampering {
                0 => exec.set_enabled(node, false),
                1 => exec.set_fill(node, &mut other, 2),
                _ => exec.rebind(&x, &mut other),
            }?;
        }
        Ok(())
    });
}

#[test]
fn a_run_that_fails_or_panics_runs_nothing_and_the_next_is_right() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), manager(rig, ManagerOptions::new()));
        let [mut x] = cells(&stream, [0]);
        graphs.run(&0, &stream, |q| rig.add(q, &mut x, 1))?;
        let failed = graphs.run(&0, &stream, |q| {
            rig.add(q, &mut x, 10)
                .and(Err::<(), _>(Error::other("mine")))
        });
        assert_fails(failed, ErrorKind::Other, "mine");
        let panics = || {
            graphs.run(&0, &stream, |q| {
                rig.add(q, &mut x, 100).map(|_| panic!("on purpose"))
            })
        };
        assert!(catch_unwind(AssertUnwindSafe(panics)).is_err());
        assert_fails(
            graphs.run_with(&0, &stream, |q| q.scratch::<u32>(1)),
            ErrorKind::InvalidArgument,
            "outlives",
        );
        assert_eq!(
            did(graphs.run(&0, &stream, |q| rig.add(q, &mut x, 1))),
            Did::Replay
        );
        assert_eq!(read(&stream, [&x]), [2]);
        Ok(())
    });
}

#[test]
fn a_guard_stops_a_run_that_was_patched_to_write_under_it() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), manager(rig, ManagerOptions::new()));
        let (mut first, mut second) = (
            PinnedBuffer::<u32>::new(&rig.device, 1)?,
            PinnedBuffer::new(&rig.device, 1)?,
        );
        let child = Graph::record(&rig.device, |q| q.fill(&mut second, 2u32))?;
        graphs.run(&0, &stream, |q| {
            q.child(&Graph::record(&rig.device, |q| q.fill(&mut first, 1))?)
        })?;
        let guard = second.read()?;
        assert_fails(
            graphs.run(&0, &stream, |q| q.child(&child)),
            ErrorKind::Busy,
            "guard",
        );
        stream.synchronize()?;
        assert_eq!(*guard, [0]);
        drop(guard);
        graphs.run(&0, &stream, |q| q.child(&child))?;
        assert_eq!(*second.read()?, [2]);
        Ok(())
    });
}

#[test]
fn a_closure_may_use_its_own_manager() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), manager(rig, ManagerOptions::new()));
        let [mut x] = cells(&stream, [0]);
        for _ in 0..3 {
            graphs.run(&0, &stream, |q| {
                graphs.run(&0, &stream, |q| rig.add(q, &mut x, 1))?;
                rig.add(q, &mut x, 10)
            })?;
        }
        assert_eq!(read(&stream, [&x]), [33]);
        Ok(())
    });
}

#[test]
fn arguments_are_compared_to_their_last_byte_and_by_their_size() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), manager(rig, ManagerOptions::new()));
        let (affine, add) = (
            rig.module.kernel("affine")?,
            rig.module.kernel("add_scalar")?,
        );
        let (mut wide, [mut x], one) = (
            stream.upload(&[1u64])?,
            cells(&stream, [0]),
            LaunchConfig::new(1, 1),
        );
        // SAFETY: each kernel writes the one element of its buffer, or is refused.
        unsafe {
            for (scale, expected) in [(2, Did::Build), (10, Did::Patch(1))] {
                let by = Affine {
                    offset: 0,
                    scale,
                    n: 1,
                };
                assert_eq!(
                    did(graphs.run(&0, &stream, |q| q.launch(&affine, one, (&mut wide, by)))),
                    expected
                );
            }
            let shorter = graphs.run(&0, &stream, |q| q.launch(&affine, one, (&mut wide, 0u32)));
            assert_fails(shorter, ErrorKind::InvalidArgument, "4 bytes");
            graphs.run(&1, &stream, |q| q.launch(&add, one, (&mut x, 1u32, 1u32)))?;
            let longer = graphs.run(&1, &stream, |q| q.launch(&add, one, (&mut x, 1u64, 1u32)));
            assert_fails(longer, ErrorKind::InvalidArgument, "8 bytes");
        }
        assert_eq!(stream.download(&wide)?, [20]);
        Ok(())
    });
}

#[test]
fn a_value_is_kept_from_the_run_that_gives_it_until_one_that_does_not() {
    test(|rig| {
        let (stream, graphs, token) = (
            rig.stream(),
            manager(rig, ManagerOptions::new()),
            Arc::new(()),
        );
        let [mut x] = cells(&stream, [0]);
        for keeps in [false, true, false] {
            graphs.run(&0, &stream, |q| {
                if keeps {
                    q.keep_alive(token.clone());
                }
                q.fill(&mut x, 1)
            })?;
            release_all(&rig.device)?;
            assert_eq!(Arc::strong_count(&token) > 1, keeps);
        }
        Ok(())
    });
}

#[test]
fn a_patch_that_cuda_fails_is_reported_as_a_rebuild() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), manager(rig, ManagerOptions::new()));
        let [mut x] = cells(&stream, [0]);
        let mut add = |amount| did(graphs.run(&0, &stream, |q| rig.add(q, &mut x, amount)));
        add(1);
        let (outcome, _) = Fault::named("cudaGraphExecNodeSetParams").during(|| add(10));
        assert_eq!(
            (outcome, read(&stream, [&x])),
            (Did::Rebuild(Refusal::Parameters, None), [11])
        );
        Ok(())
    });
}

#[test]
fn a_run_drops_an_edge_that_a_patch_by_hand_made_needless() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), manager(rig, ManagerOptions::new()));
        let [mut x, mut y] = cells(&stream, [0; 2]);
        let (_, second) = graphs.run_with(&0, &stream, |q| {
            q.fill(&mut x, 1).and_then(|_| q.fill(&mut x, 2))
        })?;
        graphs.get(&0).unwrap().set_fill(second, &mut y, 2)?;
        let outcome = graphs.run(&0, &stream, |q| {
            q.fill(&mut x, 1).and_then(|_| q.fill(&mut y, 2))
        });
        assert_eq!(did(outcome), Did::Rebuild(Refusal::Topology, Some(1)));
        Ok(())
    });
}

#[test]
fn a_run_undoes_a_value_that_was_set_by_hand() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), manager(rig, ManagerOptions::new()));
        let [mut x] = cells(&stream, [0]);
        let (_, add) = graphs.run_with(&0, &stream, |q| rig.add(q, &mut x, 1))?;
        // SAFETY: the amount added does not matter.
        unsafe { graphs.get(&0).unwrap().set_arg(add, 1, 100u32) }?;
        let outcome = graphs.run(&0, &stream, |q| rig.add(q, &mut x, 1));
        assert_eq!((did(outcome), read(&stream, [&x])), (Did::Patch(1), [2]));
        Ok(())
    });
}
