//! Foreign work takes its place in program order.

use cuda_graph::prelude::*;
use cuda_graph::{ErrorKind, ForeignOptions, NodeKind};

use crate::rig::{Mode, test};
use crate::support::other::{GRAPHS, N, Other, RawMemory, RawStream, hand_over, raw_copy};

#[test]
fn it_runs_in_order_between_our_kernels() {
    test(|rig| {
        let (other, mut stream) = (Other::new(rig)?, rig.stream());
        for mode in Mode::ALL {
            let (mut x, mut y) = (stream.upload(&[1; N])?, stream.upload(&[2; N])?);
            mode.run(&mut stream, |q| {
                rig.slow_fill(q, &mut x, 3, 10)?;
                other.mix(q, &mut y, &x, 10)?;
                rig.add(q, &mut x, 1)?;
                rig.mix(q, &mut y, &x, 10, 0)?;
                other.slow_fill(q, &mut x, 5)?;
                rig.mix(q, &mut y, &x, 10, 0)
            })?;
            assert_eq!(stream.download(&y)?, [2345; N], "{mode:?}");
        }
        Ok(())
    });
}

#[test]
fn other_streams_and_the_host_wait_for_it_and_it_for_them() {
    test(|rig| {
        let (other, mut stream, second) = (Other::new(rig)?, rig.stream(), rig.stream());
        for mode in Mode::ALL {
            let (mut x, mut pinned) =
                (stream.zeroed(N)?, PinnedBuffer::<u32>::new(&rig.device, N)?);
            rig.slow_fill(&mut second.queue(), &mut x, 7, 10)?;
            mode.run(&mut stream, |q| {
                // SAFETY: both calls stay within the two buffers.
                unsafe {
                    q.foreign((&mut x, &mut pinned), |raw, (x, pinned)| {
                        raw_copy(raw, pinned, x)?;
                        other.raw_slow_fill(raw, x, 8)
                    })
                }
            })?;
            rig.add(&mut second.queue(), &mut x, 1)?;
            assert_eq!(*pinned.read()?, [7; N], "{mode:?}");
            assert_eq!(second.download(&x)?, [9; N], "{mode:?}");
        }
        Ok(())
    });
}

#[test]
fn an_undeclared_workspace_is_safe_across_streams_and_modes() {
    test(|rig| {
        let (other, workspace) = (Other::new(rig)?, RawMemory::new()?);
        let (mut first, mut second) = (rig.stream(), rig.stream());
        let through_workspace = |q: &mut Queue<'_>, out: &mut DeviceBuffer<u32>, value| {
            q.keep_alive(workspace.clone());
            // SAFETY: the calls touch `out`, and a workspace that is kept and that only foreign work uses.
            unsafe {
                q.foreign((out,), |raw, (out,)| {
                    other.raw_slow_fill(raw, workspace.ptr(), value)?;
                    raw_copy(raw, out, workspace.ptr())
                })
            }
        };
        for (one, two) in Mode::ALL
            .into_iter()
            .flat_map(|one| Mode::ALL.map(|two| (one, two)))
        {
            let (mut a, mut b, mut c) = (first.zeroed(N)?, first.zeroed(N)?, second.zeroed(N)?);
            one.run(&mut first, |q| {
                q.fork(|q| through_workspace(q, &mut a, 1))?;
                through_workspace(q, &mut b, 2)
            })?;
            two.run(&mut second, |q| through_workspace(q, &mut c, 3))?;
            let got = [
                first.download(&a)?,
                first.download(&b)?,
                first.download(&c)?,
            ];
            assert_eq!(got, [[1; N], [2; N], [3; N]], "{one:?}, {two:?}");
        }
        Ok(())
    });
}

#[test]
fn a_recording_orders_it_with_other_foreign_work_unless_told_not_to() {
    test(|rig| {
        let (other, stream) = (Other::new(rig)?, rig.stream());
        let (mut a, mut b, mut c, shared) = (
            stream.zeroed(N)?,
            stream.zeroed(N)?,
            stream.zeroed(N)?,
            stream.zeroed(N)?,
        );
        for unordered in [false, true] {
            let (options, mut ids) = (ForeignOptions::new().unordered(unordered), Vec::new());
            let graph = Graph::record(&rig.device, |q| {
                ids.push(other.mix_with(q, options.clone(), &mut a, &shared, 1)?);
                rig.mix(q, &mut c, &shared, 1, 0)?;
                ids.push(other.mix_with(q, options.clone(), &mut b, &shared, 1)?);
                Ok(())
            })?;
            let topology = graph.inspect()?;
            assert_eq!(topology.nodes()[0].kind, NodeKind::Foreign);
            assert_eq!(
                topology.edges(),
                Vec::from_iter((!unordered).then_some((ids[0], ids[1])))
            );
        }
        Ok(())
    });
}

#[test]
fn it_can_use_scratch_that_is_later_reused() {
    test(|rig| {
        let (other, mut stream) = (Other::new(rig)?, rig.stream());
        for mode in Mode::ALL {
            let mut out = stream.zeroed(N)?;
            mode.run(&mut stream, |q| {
                (1..=3).try_for_each(|round| {
                    let (mut theirs, mut ours) = (q.scratch(N)?, q.scratch(N)?);
                    q.fill(&mut ours, 2 * round)?;
                    other.slow_fill(q, &mut theirs, 2 * round - 1)?;
                    rig.mix(q, &mut out, &theirs, 10, 0)?;
                    other.mix(q, &mut out, &ours, 10).map(drop)
                })
            })?;
            assert_eq!(stream.download(&out)?, [123_456; N], "{mode:?}");
        }
        Ok(())
    });
}

#[test]
fn views_arrive_as_their_own_addresses() {
    test(|rig| {
        let (other, mut stream) = (Other::new(rig)?, rig.stream());
        for mode in Mode::ALL {
            let mut x = stream.upload(&[9, 1, 2, 3, 4, 5, 6, 7, 8])?;
            let empty = stream.alloc::<u32>(0)?;
            mode.run(&mut stream, |q| {
                let (front, back) = x.split_at_mut(5)?;
                // SAFETY: both views have `N` elements.
                unsafe {
                    q.foreign((&empty, back, front.view(1..)?), |raw, (_, back, front)| {
                        other.raw_mix(raw, back, front, 10)
                    })
                }
            })?;
            assert_eq!(
                stream.download(&x)?,
                [9, 1, 2, 3, 4, 51, 62, 73, 84],
                "{mode:?}"
            );
        }
        Ok(())
    });
}

#[test]
fn later_work_waits_for_every_branch_that_it_forks_and_joins() {
    test(|rig| {
        let (other, side, mut stream) = (Other::new(rig)?, RawStream::new()?, rig.stream());
        for mode in Mode::ALL {
            let (mut a, mut b) = (stream.zeroed(N)?, stream.zeroed(N)?);
            mode.run(&mut stream, |q| {
                for round in [1, 3] {
                    rig.add(q, &mut a, 1)?;
                    // SAFETY: the side stream is forked and joined, and each launch writes one buffer.
                    unsafe {
                        q.foreign((&mut a, &mut b), |raw, (a, b)| {
                            hand_over(raw, side.0)?;
                            other.raw_slow_fill(side.0, a, round)?;
                            other.raw_slow_fill(raw, b, round + 1)?;
                            hand_over(side.0, raw)
                        })?;
                    }
                    rig.mix(q, &mut a, &b, 10, 0)?;
                }
                Ok(())
            })?;
            assert_eq!(stream.download(&a)?, [34; N], "{mode:?}");
        }
        Ok(())
    });
}

#[test]
fn it_can_lie_in_a_child_and_in_a_conditional() {
    test(|rig| {
        let (other, mut stream) = (Other::new(rig)?, rig.stream());
        let (yes, no, one) = (
            stream.upload(&[1u32])?,
            stream.upload(&[0u32])?,
            stream.upload(&[1; N])?,
        );
        for mode in GRAPHS {
            let mut x = stream.zeroed(N)?;
            let captured = stream.capture(|q| other.mix(q, &mut x, &one, 10))?;
            let recorded = Graph::record(&rig.device, |q| other.mix(q, &mut x, &one, 100))?;
            mode.run(&mut stream, |q| {
                q.child(&captured)?;
                q.if_then(&no, |q| other.mix(q, &mut x, &one, 7))?;
                q.if_then(&yes, |q| other.mix(q, &mut x, &one, 10))?;
                q.child(&recorded)
            })?;
            assert_eq!(stream.download(&x)?, [1101; N], "{mode:?}");
        }
        Ok(())
    });
}

#[test]
fn threads_take_turns_at_it() {
    test(|rig| {
        let (other, total, stream) = (Other::new(rig)?, RawMemory::new()?, rig.stream());
        let (one, mut out) = (stream.upload(&[1; N])?, stream.zeroed(N)?);
        // SAFETY: the calls touch the buffers named, and memory that only foreign work uses, which
        // outlives the last of them.
        unsafe {
            stream
                .queue()
                .foreign((), |raw, ()| other.raw_slow_fill(raw, total.ptr(), 0))?;
            std::thread::scope(|scope| {
                for mode in Mode::ALL {
                    let (other, total, one) = (&other, &total, &one);
                    scope.spawn(move || {
                        let mut stream = rig.stream();
                        for _ in 0..25 {
                            let add = |raw, (one,)| other.raw_mix(raw, total.ptr(), one, 1);
                            mode.run(&mut stream, |q| q.foreign((one,), add)).unwrap();
                        }
                    });
                }
            });
            stream
                .queue()
                .foreign((&mut out,), |raw, (out,)| raw_copy(raw, out, total.ptr()))?;
        }
        assert_eq!(stream.download(&out)?, [100; N]);
        Ok(())
    });
}

#[test]
fn a_host_guard_refuses_it_before_the_closure_runs() {
    test(|rig| {
        let (stream, mut pinned) = (rig.stream(), PinnedBuffer::<u32>::new(&rig.device, N)?);
        std::mem::forget(pinned.write()?);
        // SAFETY: the closure issues nothing.
        let refused = unsafe { stream.queue().foreign((&pinned,), |_, _| panic!("it ran")) };
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::Busy);
        pinned.write().map(drop)
    });
}
