//! A step that fits in a pool when it runs eagerly fits as a graph.

use std::cell::Cell;

use cuda_graph::ErrorKind::NotFound;
use cuda_graph::prelude::*;
use cuda_graph::{Arena, GraphOptions, PoolOptions, Result, sys};
use cuda_graph_sim::{Config, seed};
use fastrand::Rng;

use super::{WORDS, limited, manager_in};
use crate::rig::{Mode, Rig, test};
use crate::support::other::{GRAPHS, RawMemory, call};
use crate::support::{MIB, fails, on_machine, run_once};

const PAGE: usize = 2 * MIB;

/// A step over temporaries, of which it touches only the last element.
struct Step {
    /// The length of the output that it allocates for itself.
    output: usize,
    operations: Vec<Operation>,
}

enum Operation {
    /// Makes a temporary of this length from the newest one, if there is any.
    Make { len: usize, is_foreign: bool },
    /// Adds the live temporary at this position to the output, and drops it.
    Spend(usize),
}

impl Step {
    fn random(random: &mut Rng) -> Self {
        let (mut operations, mut live) = (Vec::new(), 0);
        let foreign_share = random.choice([0.0, 0.2, 1.0]).unwrap();
        let len = |random: &mut Rng| {
            let most = random.choice([64, WORDS, 12 * WORDS, 12 * WORDS]).unwrap();
            random.usize(1..=most)
        };
        for left in (0..random.usize(4..24)).rev() {
            let (len, is_foreign) = (len(random), random.f32() < foreign_share);
            operations.push(Operation::Make { len, is_foreign });
            live += 1;
            while live > 0 && (left == 0 || random.usize(..live + 3) > 2) {
                operations.push(Operation::Spend(random.usize(..live)));
                live -= 1;
            }
        }
        Self {
            output: len(random),
            operations,
        }
    }

    fn issue(
        &self,
        on: &Bench<'_>,
        q: &mut Queue<'_>,
        output: &mut DeviceBuffer<u32>,
    ) -> Result<()> {
        let (mut sum, mut live) = (output.view_mut(..1)?, Vec::<DeviceBuffer<u32>>::new());
        q.fill(&mut sum, 0)?;
        for (operation, number) in self.operations.iter().zip(1..) {
            match *operation {
                Operation::Make { len, is_foreign } => {
                    let mut made = q.scratch::<u32>(len)?;
                    let mut last = made.view_mut(len - 1..)?;
                    let from = live.last().map(|from| from.view(from.len() - 1..));
                    let from = from.unwrap_or_else(|| on.zero.view(..))?;
                    if is_foreign {
                        // SAFETY: it copies the one element of each, on the stream that it is given.
                        unsafe {
                            q.foreign((&mut last, &from), |stream, (to, from)| {
                                let kind = sys::cudaMemcpyKind::cudaMemcpyDefault;
                                call!(cudaMemcpyAsync(to.cast(), from.cast(), 4, kind, stream))
                            })
                        }?;
                    } else {
                        q.copy(&from, &mut last)?;
                    }
                    on.rig.add(q, &mut last, number)?;
                    live.push(made);
                }
                Operation::Spend(at) => {
                    let spent = live.remove(at);
                    on.rig
                        .mix(q, &mut sum, &spent.view(spent.len() - 1..)?, 3, 0)?;
                }
            }
        }
        Ok(())
    }
}

/// What one thread needs to run steps.
struct Bench<'a> {
    rig: &'a Rig,
    zero: DeviceBuffer<u32>,
    /// The bytes that the arena held during the last run.
    held: Cell<usize>,
}

impl<'a> Bench<'a> {
    fn new(rig: &'a Rig) -> Result<Self> {
        let zero = rig.stream().zeroed(1)?;
        Ok(Self {
            rig,
            zero,
            held: Cell::new(0),
        })
    }

    /// Runs `step` once, with all its memory in the pool of `graphs`, and returns its result.
    fn run(
        &self,
        step: &Step,
        mode: Mode,
        pool: &MemoryPool,
        graphs: &GraphManager<usize>,
        key: usize,
    ) -> Result<u32> {
        let (mut stream, allocator) = (self.rig.stream(), self.rig.stream());
        let work = |q: &mut Queue<'_>| {
            let mut output = pool.alloc(&allocator, step.output)?;
            step.issue(self, q, &mut output).map(|()| output)
        };
        let options = GraphOptions::new().arena(graphs.arena());
        let (graph, output) = match mode {
            Mode::Recorded => Graph::record_with(&self.rig.device, options, work)
                .map(|(graph, output)| (Some(graph), output)),
            Mode::Captured => stream
                .capture_with(options, work)
                .map(|(graph, output)| (Some(graph), output)),
            Mode::Eager | Mode::Managed => {
                graphs.set_eager(mode == Mode::Eager);
                graphs
                    .run_with(&key, &stream, work)
                    .map(|(_, output)| (None, output))
            }
        }?;
        if let Some(graph) = &graph {
            run_once(graph, &stream)?;
        }
        self.held.set(graphs.arena().bytes());
        Ok(stream.download(&output.view(..1)?)?[0])
    }

    /// The result of an eager run, and the smallest limit under which that works.
    fn eagerly(&self, step: &Step) -> Result<(u32, usize)> {
        let pool = MemoryPool::new(&self.rig.device)?;
        let result = self.run(
            step,
            Mode::Eager,
            &pool,
            &manager_in(&Arena::new(&pool))?,
            0,
        )?;
        Ok((result, pool.stats()?.peak))
    }
}

fn limited_to(rig: &Rig, bytes: usize) -> Result<MemoryPool> {
    MemoryPool::with_options(&rig.device, PoolOptions::new().limit(bytes))
}

fn cases(default: u64) -> impl Iterator<Item = u64> {
    let cases = std::env::var("CUDA_GRAPH_CASES").map_or(default, |cases| cases.parse().unwrap());
    (0..cases).map(|case| seed() * 1_000_000 + case)
}

/// Aligning each temporary may take this much more than the bytes that were asked for.
const ALIGNING: usize = 24 * 256;

#[test]
fn random_steps_fit_under_the_smallest_limit_at_which_they_run_eagerly() {
    test(|rig| {
        let bench = Bench::new(rig)?;
        for case in cases(40) {
            let step = Step::random(&mut Rng::with_seed(case));
            let (expected, need) = bench.eagerly(&step)?;
            for mode in GRAPHS {
                let pool = limited_to(rig, need + ALIGNING)?;
                let graphs = manager_in(&Arena::new(&pool))?;
                for _ in 0..3 {
                    let result = bench.run(&step, mode, &pool, &graphs, 0);
                    let result = result.map_err(|error| error.to_string());
                    assert_eq!(result, Ok(expected), "case {case}, {mode:?}");
                    // The limit does not count gaps, so this holds them in check.
                    let held = bench.held.get();
                    assert!(
                        held <= 2 * need + PAGE,
                        "case {case}, {mode:?}: {held} for {need}"
                    );
                }
                if mode == Mode::Managed {
                    let stats = graphs.stats()?;
                    assert_eq!((stats.builds, stats.rebuilds), (1, 0), "case {case}");
                }
            }
        }
        Ok(())
    });
}

#[test]
fn threads_with_several_managers_each_fit_under_the_sum_of_their_needs() {
    const THREADS: u64 = 4;
    test(|rig| {
        for case in cases(2) {
            let (bench, mut limit, mut all) = (Bench::new(rig)?, 0, Vec::new());
            for thread in 0..THREADS {
                let (mut random, mut steps) = (Rng::with_seed(case * THREADS + thread), Vec::new());
                let mut most = 0;
                for _ in 0..4 {
                    let step = Step::random(&mut random);
                    let (expected, need) = bench.eagerly(&step)?;
                    most = need.max(most);
                    steps.push((step, expected));
                }
                limit += most + ALIGNING;
                all.push((random, steps));
            }
            let pool = &limited_to(rig, limit)?;
            let thread = |(mut random, steps): (Rng, Vec<(Step, u32)>)| {
                let bench = Bench::new(rig)?;
                let managers = [(); 2].map(|()| manager_in(&Arena::new(pool)).unwrap());
                for _ in 0..30 {
                    let (key, mode) = (random.usize(..steps.len()), random.choice(GRAPHS).unwrap());
                    let (graphs, (step, expected)) = (&managers[random.usize(..2)], &steps[key]);
                    assert_eq!(bench.run(step, mode, pool, graphs, key)?, *expected);
                }
                Ok(())
            };
            let results: Vec<Result<()>> = std::thread::scope(|scope| {
                let threads =
                    Vec::from_iter(all.into_iter().map(|own| scope.spawn(|| thread(own))));
                threads.into_iter().map(|one| one.join().unwrap()).collect()
            });
            for result in results {
                assert_eq!(
                    result.map_err(|error| error.to_string()),
                    Ok(()),
                    "case {case}"
                );
            }
        }
        Ok(())
    });
}

/// Passes a number through temporaries of 20, 30, 40 and 30 MiB, of which 70 are live at most. With `has_side_work`
/// each also has a reader that the next does not wait for, so that reusing its memory takes an edge.
fn mixed_chain(
    rig: &Rig,
    q: &mut Queue<'_>,
    sum: &mut DeviceBuffer<u32>,
    has_side_work: bool,
) -> Result<()> {
    let mut last = q.scratch::<u32>(20 * WORDS)?;
    q.fill(&mut last.view_mut(..1)?, 1)?;
    for size in [30, 40, 30] {
        let mut next = q.scratch(size * WORDS)?;
        q.copy(&last.view(..1)?, &mut next.view_mut(..1)?)?;
        if has_side_work {
            rig.mix(q, sum, &last.view(..1)?, 1, 0)?;
        }
        last = next;
    }
    rig.mix(q, sum, &last.view(..1)?, 1, 0).map(drop)
}

#[test]
fn a_chain_of_mixed_sizes_holds_no_more_than_its_peak() {
    test(|rig| {
        let (stream, mut sum) = (rig.stream(), rig.stream().zeroed(1)?);
        let in_limit = GraphOptions::new().arena(&Arena::new(&limited(rig, 70)?));
        for (options, has_side_work) in [(GraphOptions::new(), false), (in_limit, true)] {
            let (graph, ()) = Graph::record_with(&rig.device, options, |q| {
                mixed_chain(rig, q, &mut sum, has_side_work)
            })?;
            run_once(&graph, &stream)?;
            assert_eq!(graph.memory().scratch, 70 * MIB);
        }
        assert_eq!(stream.download(&sum)?, [1 + 4]);
        Ok(())
    });
}

#[test]
fn so_it_fits_on_a_device_that_has_little_more() {
    on_machine(Config::default().memory(256 * MIB), |rig| {
        let (stream, graphs) = (rig.stream(), GraphManager::<u8>::new(&rig.device)?);
        let mut sum = stream.zeroed(1)?;
        let _others = RawMemory::of_bytes(rig.device.memory()?.free - 74 * MIB)?;
        graphs.run(&0, &stream, |q| mixed_chain(rig, q, &mut sum, true))?;
        assert_eq!(
            (graphs.arena().bytes(), stream.download(&sum)?),
            (70 * MIB, vec![4])
        );
        Ok(())
    });
}

#[test]
fn temporaries_of_rising_size_reuse_memory_though_their_addresses_are_fixed_at_once() {
    test(|rig| {
        let (bench, mut stream) = (Bench::new(rig)?, rig.stream());
        for is_foreign in [true, false] {
            let make = |nth| Operation::Make {
                len: nth * WORDS / 4,
                is_foreign,
            };
            let operations = (1..=64).flat_map(|nth| [make(nth), Operation::Spend(0)]);
            let step = Step {
                output: 1,
                operations: operations.collect(),
            };
            let (mut output, (expected, _)) = (stream.zeroed(1)?, bench.eagerly(&step)?);
            let work = |q: &mut Queue<'_>| step.issue(&bench, q, &mut output);
            let graph = if is_foreign {
                Graph::record(&rig.device, work)
            } else {
                stream.capture(work)
            }?;
            run_once(&graph, &stream)?;
            let held = graph.memory().scratch;
            assert!(held <= 2 * 16 * MIB + PAGE, "{held}");
            assert_eq!(stream.download(&output)?, [expected]);
        }
        Ok(())
    });
}

#[test]
fn a_step_whose_own_output_grows_to_the_limit_is_patched() {
    test(|rig| {
        let (stream, pool) = (rig.stream(), limited(rig, 16)?);
        let (graphs, source) = (manager_in(&Arena::new(&pool))?, stream.upload(&[5u32])?);
        let run = |size: usize| {
            let (_, output) = graphs.run_with(&0, &stream, |q| {
                // The exec's nodes still point at the last output, whose memory now leaves the process.
                pool.trim()?;
                let mut output = pool.alloc::<u32>(&stream, size * WORDS)?;
                q.fill(&mut output.view_mut(..2)?, 0)?;
                q.copy(&source, &mut output.view_mut(..1)?)?;
                rig.add(q, &mut output.view_mut(..2)?, size as u32)
                    .map(|_| output)
            })?;
            assert_eq!(
                stream.download(&output.view(..2)?)?,
                [size as u32 + 5, size as u32]
            );
            Ok(())
        };
        [2, 16, 16].into_iter().try_for_each(run)?;
        graphs.launch(&0, &stream)?;
        fails(run(17), cuda_graph::ErrorKind::OutOfMemory, "limit");
        fails(graphs.launch(&0, &stream), NotFound, "call run");
        assert!(graphs.get(&0).is_none());
        run(9)?;
        graphs.launch(&0, &stream)?;
        let stats = graphs.stats()?;
        assert_eq!((stats.builds, stats.patches), (1, 3));
        Ok(())
    });
}

#[test]
fn an_exec_that_the_user_holds_keeps_its_dropped_buffers_through_a_failed_run() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), GraphManager::<u8>::new(&rig.device)?);
        let mut sum = stream.zeroed(1)?;
        graphs.run(&0, &stream, |q| {
            rig.mix(q, &mut sum, &stream.upload(&[3u32])?, 1, 0)
        })?;
        let held = graphs.get(&0).unwrap();
        assert!(
            graphs
                .run(&0, &stream, |_| sum.view(2..).map(drop))
                .is_err()
        );
        held.launch(&stream)?;
        assert_eq!(stream.download(&sum)?, [6]);
        Ok(())
    });
}
