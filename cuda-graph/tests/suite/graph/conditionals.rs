//! Control flow on the device, and what CUDA forbids of it.

use std::sync::mpsc;

use cuda_graph::prelude::*;
use cuda_graph::{Condition, Error, ErrorKind, ForeignOptions, GraphBuilder, Result};
use cuda_graph_sim::Fault;

use crate::rig::{Mode, test};
use crate::support::graphs::{assert_fails, build, cells, count_down, foreign_set, read};
use crate::support::{Gate, PATIENCE};

#[test]
fn each_launch_tests_the_condition_and_counts_turns_afresh() {
    test(|rig| {
        let (stream, other) = (rig.stream(), rig.stream());
        let [mut flag, mut then, mut either, mut turns] = cells(&stream, [0; 4]);
        let (exec, _) = build(rig, |q| {
            q.if_then(&flag, |q| rig.add(q, &mut then, 1))?;
            q.if_else(&flag, |q, taken| {
                rig.add(q, &mut either, if taken { 1 } else { 100 })
            })?;
            q.while_loop(&flag, Some(3), |q| rig.add(q, &mut turns, 1))
        })?;
        for value in [1, 0, 2, u32::MAX, 0] {
            other.queue().fill(&mut flag, value)?;
            exec.launch(&stream)?;
        }
        assert_eq!(read(&stream, [&then, &either, &turns]), [3, 203, 9]);
        Ok(())
    });
}

#[test]
fn loops_nest_with_scratch_and_foreign_work_inside() {
    test(|rig| {
        let mut stream = rig.stream();
        for mode in Mode::ALL {
            let [mut left, mut outer, mut inner] = cells(&stream, [3, 0, 0]);
            mode.run(&mut stream, |q| {
                q.while_loop(Condition::from(&left), Some(100), |q| {
                    let mut counter = q.scratch(1)?;
                    foreign_set(q, ForeignOptions::new(), &mut counter, || 0)?;
                    rig.mix(q, &mut counter, &left, 1, 0)?;
                    q.while_loop(Condition::from(&counter), Some(100), |q| {
                        count_down(rig, q, &mut counter, &mut inner)
                    })?;
                    count_down(rig, q, &mut left, &mut outer)
                })
            })?;
            assert_eq!(read(&stream, [&outer, &inner]), [3, 3 + 2 + 1], "{mode:?}");
        }
        Ok(())
    });
}

#[test]
fn a_loop_may_drop_the_scratch_that_it_tests() {
    test(|rig| {
        let mut stream = rig.stream();
        for mode in Mode::ALL {
            let [mut turns] = cells(&stream, [0]);
            mode.run(&mut stream, |q| {
                let mut again = q.scratch::<u32>(1)?;
                q.fill(&mut again, 1)?;
                q.while_loop(Condition::from(&again), Some(3), |q| {
                    drop(again);
                    let mut other = q.scratch(1)?;
                    foreign_set(q, ForeignOptions::new(), &mut other, || 0)?;
                    rig.mix(q, &mut turns, &other, 1, 1)
                })
            })?;
            assert_eq!(read(&stream, [&turns]), [3], "{mode:?}");
        }
        Ok(())
    });
}

#[test]
fn a_node_in_a_body_is_patched_by_its_id() {
    test(|rig| {
        let stream = rig.stream();
        let ([flag, mut x], mut inner) = (cells(&stream, [1, 0]), None);
        let (exec, _) = build(rig, |q| {
            q.if_then(&flag, |q| q.fill(&mut x, 1).map(|node| inner = Some(node)))
        })?;
        exec.set_fill(inner.unwrap(), &mut x, 2)?;
        exec.launch(&stream)?;
        assert_eq!(read(&stream, [&x]), [2]);
        exec.set_fill(inner.unwrap(), &mut x, 3)?;
        exec.set_enabled(inner.unwrap(), false)?;
        exec.launch(&stream)?;
        assert_eq!(read(&stream, [&x]), [2]);
        Ok(())
    });
}

#[test]
fn what_a_body_cannot_hold_is_refused_by_name() {
    test(|rig| {
        let (mut stream, event) = (rig.stream(), Event::new(&rig.device)?);
        let with_host = Graph::record(&rig.device, |q| q.host((), |()| {}))?;
        for mode in Mode::ALL {
            let [flag, mut x] = cells(&stream, [1, 0]);
            mode.run(&mut stream, |q| {
                q.if_then(&flag, |q| {
                    assert_fails(q.host((), |()| {}), ErrorKind::Unsupported, "host function");
                    assert_fails(q.record_event(&event), ErrorKind::Unsupported, "event");
                    assert_fails(q.wait_event(&event), ErrorKind::Unsupported, "event");
                    assert_fails(q.child(&with_host), ErrorKind::Unsupported, "host");
                    q.fill(&mut x, 1)
                })
            })?;
            assert_eq!(read(&stream, [&x]), [1], "{mode:?}");
        }
        Ok(())
    });
}

#[test]
fn a_graph_with_conditionals_is_no_child_and_has_one_exec_at_a_time() {
    test(|rig| {
        let stream = rig.stream();
        let [flag, mut x] = cells(&stream, [1, 0]);
        let graph = Graph::record(&rig.device, |q| q.if_then(&flag, |q| rig.add(q, &mut x, 1)))?;
        assert_fails(
            Graph::record(&rig.device, |q| q.child(&graph)),
            ErrorKind::Unsupported,
            "conditional",
        );
        graph.validate()?;
        let exec = graph.instantiate()?;
        assert_fails(graph.instantiate(), ErrorKind::Unsupported, "one exec");
        exec.launch(&stream)?;
        drop(exec);
        graph.instantiate()?.launch(&stream)?;
        assert_eq!(read(&stream, [&x]), [2]);
        Ok(())
    });
}

#[test]
fn a_malformed_conditional_is_refused_by_name() {
    test(|rig| {
        let stream = rig.stream();
        let ([flag], pair) = (cells(&stream, [1]), stream.zeroed::<u32>(2)?);
        let refused = |words, work: &dyn Fn(&mut Queue<'_>) -> Result<NodeId>| {
            assert_fails(
                Graph::record(&rig.device, work),
                ErrorKind::InvalidArgument,
                words,
            );
        };
        refused("2 elements", &|q| q.if_then(&pair, |_| Ok(())));
        refused("0 elements", &|q| q.if_then(&pair.view(..0)?, |_| Ok(())));
        refused("at least one case", &|q| q.switch(&flag, 0, |_, _| Ok(())));
        refused("no conditional tests", &|q| {
            q.with_condition(|q, _| q.empty())
        });
        refused("its own turns", &|q| {
            q.with_condition(|q, handle| q.while_loop(handle, Some(1), |_| Ok(())))
        });
        refused("enter or leave", &|q| {
            let outside = q.empty()?;
            q.if_then(&flag, |q| q.after(&[outside]).empty())
        });
        refused("outside that body", &|q| {
            let mut escaped = None;
            q.if_then(&flag, |q| {
                q.scratch(1).map(|scratch| escaped = Some(scratch))
            })?;
            q.fill(&mut escaped.unwrap(), 1u32)
        });
        let twice = |q: &mut Queue<'_>| {
            q.with_condition(|q, handle| {
                q.if_then(handle, |_| Ok(()))
                    .and_then(|_| q.if_then(handle, |_| Ok(())))
            })
        };
        assert_fails(
            Graph::record(&rig.device, twice),
            ErrorKind::Unsupported,
            "one conditional",
        );
        Ok(())
    });
}

#[test]
fn a_failed_body_fails_the_recording_even_if_the_error_is_ignored() {
    test(|rig| {
        let ([flag], mut builder) = (cells(&rig.stream(), [1]), GraphBuilder::new(&rig.device)?);
        let failed = builder.queue().if_then(&flag, |q| {
            q.empty().and(Err::<(), _>(Error::other("half a body")))
        });
        assert_fails(failed, ErrorKind::Other, "half a body");
        assert_fails(builder.finish(), ErrorKind::Other, "half a body");
        Ok(())
    });
}

#[test]
fn loops_whose_bodies_are_one_step_deep_run_side_by_side() {
    test(|rig| {
        let stream = rig.stream();
        let ([flag], mut counts) = (cells(&stream, [1]), cells(&stream, [0; 3]));
        let (graphs, launches) = if cuda_graph_sim::is_simulated() {
            (2, 2)
        } else {
            (200, 5)
        };
        for _ in 0..graphs {
            let (exec, _) = build(rig, |q| {
                q.while_loop(&flag, Some(9), |_| Ok(()))?;
                for (count, turns) in counts.iter_mut().zip([2, 7, 15]) {
                    q.while_loop(&flag, Some(turns), |q| rig.add(q, count, 1))?;
                }
                Ok(())
            })?;
            (0..launches).try_for_each(|_| exec.launch(&stream))?;
        }
        let expected = [2, 7, 15].map(|turns| turns * graphs * launches);
        assert_eq!(read(&stream, counts.each_ref()), expected);
        Ok(())
    });
}

#[test]
fn a_profile_that_fails_leaves_its_launch_to_finish() {
    test(|rig| {
        let stream = rig.stream();
        let [flag, mut x] = cells(&stream, [1, 0]);
        let (exec, _) = build(rig, |q| {
            q.if_then(&flag, |q| rig.slow_fill(q, &mut x, 7, 10))
        })?;
        let (profile, _) = Fault::named("cudaStreamSynchronize").during(|| exec.profile(&stream));
        assert_fails(profile, ErrorKind::OutOfMemory, "cudaStreamSynchronize");
        assert_eq!(read(&stream, [&x]), [7]);
        Ok(())
    });
}

#[test]
fn a_launch_that_must_rebuild_runs_no_destructor_under_the_execs_lock() {
    /// Says whether another thread could use the exec while this was being dropped.
    struct Probe(GraphExec, mpsc::Sender<bool>);
    impl Drop for Probe {
        fn drop(&mut self) {
            let (exec, (used, wait)) = (self.0.clone(), mpsc::channel());
            let user = std::thread::spawn(move || used.send(exec.as_raw().is_ok()));
            let free = wait.recv_timeout(PATIENCE) == Ok(true);
            self.1.send(free && user.join().is_ok()).unwrap();
        }
    }
    test(|rig| {
        let (stream, set) = (
            rig.stream(),
            Fault::named("cudaGraphExecNodeSetParams")
                .code(cuda_graph::sys::cudaError_t::cudaErrorUnknown),
        );
        let [flag, mut x, mut y] = cells(&stream, [1, 0, 0]);
        let (exec, fill) = build(rig, |q| {
            q.if_then(&flag, |q| q.fill(&mut x, 1))?;
            q.fill(&mut y, 1)
        })?;
        exec.launch(&stream)?;
        let patch = || set.during(|| exec.set_fill(fill, &mut y, 2)).0;
        let create =
            Fault::named("cudaGraphCreate").code(cuda_graph::sys::cudaError_t::cudaErrorUnknown);
        assert!(create.during(patch).0.is_err());
        let ((dropped, verdict), gate) = (mpsc::channel(), Gate::hold(&stream)?);
        stream.queue().keep_alive(Probe(exec.clone(), dropped));
        gate.open();
        stream.synchronize()?;
        set.during(|| exec.launch(&stream)).0?;
        assert_eq!(verdict.try_recv(), Ok(true));
        Ok(())
    });
}
