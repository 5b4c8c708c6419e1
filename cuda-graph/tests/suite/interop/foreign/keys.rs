//! The manager captures foreign work again unless its key and buffers are unchanged.

use cuda_graph::prelude::*;
use cuda_graph::{Error, ForeignOptions, Outcome, Result};

use crate::rig::{Rig, test};
use crate::support::other::{N, Other, raw_copy};

/// A manager, and foreign work to run under it.
struct Bench {
    other: Other,
    stream: Stream,
    graphs: GraphManager<u8>,
}

impl Bench {
    fn new(rig: &Rig) -> Result<Self> {
        Ok(Self {
            other: Other::new(rig)?,
            stream: rig.stream(),
            graphs: GraphManager::new(&rig.device)?,
        })
    }

    /// `dst[i] = dst[i] * a + src[i]`, keyed by `a`.
    fn mix(
        &self,
        q: &mut Queue<'_>,
        dst: &mut DeviceBuffer<u32>,
        src: &DeviceBuffer<u32>,
        a: u32,
    ) -> Result<NodeId> {
        self.other
            .mix_with(q, ForeignOptions::new().key(a.into()), dst, src, a)
    }

    /// The outcome, and the number of closures that ran.
    fn run<T>(&self, work: impl FnOnce(&mut Queue<'_>) -> Result<T>) -> Result<(Outcome, u32)> {
        self.other.take_mixes();
        Ok((
            self.graphs.run(&0, &self.stream, work)?,
            self.other.take_mixes(),
        ))
    }
}

#[test]
fn without_a_key_a_scalar_is_never_stale() {
    test(|rig| {
        let bench = Bench::new(rig)?;
        let (mut x, one) = (bench.stream.zeroed(N)?, bench.stream.upload(&[1; N])?);
        for a in [0, 10, 10, 100, 10] {
            let (outcome, _) = bench.run(|q| bench.other.mix(q, &mut x, &one, a))?;
            assert!(
                matches!(outcome, Outcome::Built | Outcome::Patched { nodes: 1, .. }),
                "{outcome:?}"
            );
        }
        assert_eq!(bench.stream.download(&x)?, [111_011; N]);
        Ok(())
    });
}

#[test]
fn the_closure_is_skipped_only_while_its_key_is_unchanged() {
    test(|rig| {
        let bench = Bench::new(rig)?;
        let (mut x, one) = (bench.stream.zeroed(N)?, bench.stream.upload(&[1; N])?);
        for (a, changed) in [
            (10, true),
            (10, false),
            (100, true),
            (100, false),
            (10, true),
        ] {
            let (outcome, calls) = bench.run(|q| bench.mix(q, &mut x, &one, a))?;
            assert_eq!(
                (outcome != Outcome::Unchanged, calls),
                (changed, changed.into())
            );
        }
        assert_eq!(bench.stream.download(&x)?, [1_101_011; N]);
        Ok(())
    });
}

#[test]
fn another_buffer_under_the_same_key_is_captured_again() {
    test(|rig| {
        let bench = Bench::new(rig)?;
        let mut x = bench.stream.zeroed(N)?;
        for digit in 1..=4 {
            let source = bench.stream.upload(&[digit; N])?;
            assert_eq!(bench.run(|q| bench.mix(q, &mut x, &source, 10))?.1, 1);
        }
        assert_eq!(bench.stream.download(&x)?, [1234; N]);
        Ok(())
    });
}

#[test]
fn our_own_nodes_are_patched_around_skipped_work_on_scratch() {
    test(|rig| {
        let bench = Bench::new(rig)?;
        let mut x = bench.stream.zeroed(N)?;
        for digit in 1..=4 {
            let (_, calls) = bench.run(|q| {
                (0..2).try_for_each(|_| {
                    let mut digits = q.scratch(N)?;
                    q.fill(&mut digits, digit)?;
                    bench.mix(q, &mut x, &digits, 10).map(drop)
                })
            })?;
            assert_eq!(calls, if digit == 1 { 2 } else { 0 });
        }
        assert_eq!(bench.stream.download(&x)?, [11_223_344; N]);
        Ok(())
    });
}

#[test]
fn keyed_work_follows_its_scratch_wherever_that_moves() {
    test(|rig| {
        let bench = Bench::new(rig)?;
        let (mut x, mut random) = (bench.stream.zeroed(N)?, cuda_graph_sim::seed());
        for digit in 1..=120 {
            // A few bits choose the shape, so that runs often differ in one respect.
            random = random
                .wrapping_mul(6_364_136_223_846_793_005)
                .wrapping_add(1);
            let [large, early_drop, extra, tail] =
                [0, 1, 2, 3].map(|bit| random >> (56 + 2 * bit) & 3 == 0);
            bench.run(|q| {
                let mut padding = q.scratch::<u32>(if large { 1 << 12 } else { N })?;
                q.fill(&mut padding, 999)?;
                q.copy(&padding.view(..N)?, &mut x)?;
                let _padding = (!early_drop).then_some(padding);
                let mut digits = q.scratch(N)?;
                q.fill(&mut x, 1)?;
                q.fill(&mut digits, digit)?;
                bench.mix(q, &mut x, &digits, 1000)?;
                if extra {
                    rig.add(q, &mut digits, 0)?;
                }
                bench.mix(q, &mut digits, &x, 0)?;
                bench.mix(q, &mut x, &digits, 1)?;
                tail.then(|| rig.add(q, &mut x, 0)).transpose()
            })?;
            assert_eq!(bench.stream.download(&x)?, [2 * (1000 + digit); N]);
        }
        Ok(())
    });
}

#[test]
fn work_that_changes_its_nodes_is_rebuilt() {
    test(|rig| {
        let bench = Bench::new(rig)?;
        let (mut x, one) = (bench.stream.zeroed(N)?, bench.stream.upload(&[1; N])?);
        for (copies, launches, expected) in [
            (0, 1, 1),
            (0, 3, 1111),
            (1, 0, 1),
            (0, 1, 11),
            (1, 1, 11),
            (0, 2, 1111),
        ] {
            // SAFETY: the calls touch only the two buffers.
            bench.run(|q| unsafe {
                q.foreign((&mut x, &one), |raw, (x, one)| {
                    (0..copies).try_for_each(|_| raw_copy(raw, x, one))?;
                    (0..launches).try_for_each(|_| bench.other.raw_mix(raw, x, one, 10))
                })
            })?;
            assert_eq!(bench.stream.download(&x)?, [expected; N]);
        }
        Ok(())
    });
}

#[test]
fn a_failed_run_leaves_no_key_behind() {
    test(|rig| {
        let bench = Bench::new(rig)?;
        let (mut x, one) = (bench.stream.zeroed(N)?, bench.stream.upload(&[1; N])?);
        bench.run(|q| bench.mix(q, &mut x, &one, 10))?;
        let failed = bench.run(|q| {
            bench
                .mix(q, &mut x, &one, 100)
                .and(Err::<(), _>(Error::other("late")))
        });
        assert_eq!(failed.unwrap_err().to_string(), "late");
        assert_eq!(
            bench.run(|q| bench.mix(q, &mut x, &one, 10))?,
            (Outcome::Unchanged, 0)
        );
        assert_eq!(bench.run(|q| bench.mix(q, &mut x, &one, 100))?.1, 1);
        assert_eq!(bench.stream.download(&x)?, [1101; N]);
        Ok(())
    });
}

#[test]
fn an_update_takes_the_new_foreign_work() {
    test(|rig| {
        let (other, mut stream) = (Other::new(rig)?, rig.stream());
        let one = stream.upload(&[1; N])?;
        for captured in [false, true] {
            let mut x = stream.upload(&[1; N])?;
            let mut make = |a| {
                let work = |q: &mut Queue<'_>| other.mix(q, &mut x, &one, a);
                if captured {
                    stream.capture(work)
                } else {
                    Graph::record(&rig.device, work)
                }
            };
            let (exec, new) = (make(10)?.instantiate()?, make(100)?);
            exec.launch(&stream)?;
            exec.update(&new)?;
            exec.launch(&stream)?;
            assert_eq!(stream.download(&x)?, [1101; N]);
        }
        Ok(())
    });
}

#[test]
fn a_key_is_found_wherever_it_stands_and_capturing_again_can_be_forbidden() {
    test(|rig| {
        let (other, mut stream, graphs) = (
            Other::new(rig)?,
            rig.stream(),
            GraphManager::<u8>::new(&rig.device)?,
        );
        let (mut x, ones, mut spare) = (
            stream.zeroed(N)?,
            stream.upload(&[1; N])?,
            stream.zeroed::<u32>(N)?,
        );
        // The same work twice, and then other work on the same buffers.
        let mut step = |q: &mut Queue<'_>, detours: usize, may_capture| {
            q.fill(&mut x, 0)?;
            for factor in [2, 2, 10] {
                (0..detours).try_for_each(|_| rig.add(q, &mut spare, 1).map(drop))?;
                let options = ForeignOptions::new()
                    .key(factor.into())
                    .may_capture(may_capture);
                other.mix_with(q, options, &mut x, &ones, factor)?;
            }
            Ok(())
        };
        let refused = |result: Result<()>| {
            crate::support::fails(result, cuda_graph::ErrorKind::Capture, "may_capture")
        };
        refused(graphs.run(&0, &stream, |q| step(q, 0, false)).map(drop));
        refused(stream.capture(|q| step(q, 0, false)).map(drop));
        step(&mut stream.queue(), 0, false)?;
        graphs.run(&0, &stream, |q| step(q, 0, true))?;
        assert_eq!(other.take_mixes(), 6);
        for detours in [1, 1, 3, 0, 2] {
            graphs.run(&0, &stream, |q| step(q, detours, false))?;
        }
        assert_eq!((other.take_mixes(), stream.download(&x)?), (0, vec![31; N]));
        Ok(())
    });
}
