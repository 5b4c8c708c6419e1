//! Random programs, compared with a sequential model.
//!
//! `CUDA_GRAPH_CASES` sets the number of cases of each test, and `CUDA_GRAPH_SEED` chooses them.
//! `CUDA_GRAPH_NO_CONDITIONALS` leaves out what compute-sanitizer cannot run.

mod buffers;
mod changes;
mod generate;
mod issue;
mod kinds;
mod mistakes;
mod program;
mod sequential;
mod wide;
mod world;

use std::sync::Mutex;
use std::thread;

use cuda_graph::prelude::*;
use cuda_graph::{Result, sys};
use cuda_graph_sim::{Child, Fault};
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{RngAlgorithm, TestError, TestRng, TestRunner};

use self::generate::{
    any_step, launch_step, manager_step, memory_step, mistaken_step, patch_step, program,
    stream_step,
};
use self::program::Program;
use self::world::{Shared, Tally, World, ensure};
use crate::rig::{Rig, test};

/// Fewer cases than this need not reach every kind of step.
const DEFAULT_CASES: u32 = 100;

pub fn cases() -> u32 {
    std::env::var("CUDA_GRAPH_CASES").map_or(DEFAULT_CASES, |cases| {
        cases.parse().expect("CUDA_GRAPH_CASES must be a number")
    })
}

fn runner(cases: u32, seed: u64) -> TestRunner {
    let config = ProptestConfig {
        cases,
        failure_persistence: None,
        max_shrink_iters: 4000,
        max_shrink_time: 20_000,
        ..ProptestConfig::default()
    };
    TestRunner::new_with_rng(
        config,
        TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4)),
    )
}

/// A shareable one where there are such, beside the device's plain one.
fn new_pool(rig: &Rig) -> Result<MemoryPool> {
    let options = cuda_graph::PoolOptions::new();
    #[cfg(unix)]
    let options = options.shareable(true);
    MemoryPool::with_options(&rig.device, options)
}

/// Runs the programs at once, on as many threads. Each thread takes steps of every program, so
/// their buffers and execs pass from thread to thread.
fn execute(rig: &Rig, pool: &MemoryPool, tally: &Tally, programs: &[Program]) -> Result<()> {
    let (shared, per_thread) = (
        Shared::new(rig, pool, tally, programs.len() > 1)?,
        Stream::per_thread(&rig.device)?,
    );
    let worlds = programs
        .iter()
        .map(|program| World::new(&shared, program, &per_thread).map(Mutex::new))
        .collect::<Result<Vec<_>>>()?;
    let work = |first: usize, per_thread: &Stream| -> Result<()> {
        let mut turns = worlds.iter().cycle().skip(first);
        loop {
            let mut any_left = false;
            for world in turns.by_ref().take(worlds.len()) {
                any_left |= world.lock().unwrap().advance(per_thread)?;
            }
            if !any_left {
                return Ok(());
            }
        }
    };
    thread::scope(|scope| {
        let others: Vec<_> = (1..worlds.len())
            .map(|first| scope.spawn(move || work(first, &*Stream::per_thread(&rig.device)?)))
            .collect();
        others
            .into_iter()
            .fold(work(0, &per_thread), |result, other| {
                result.and(other.join().unwrap())
            })
    })?;
    worlds
        .into_iter()
        .try_for_each(|world| world.into_inner().unwrap().finish(&per_thread))?;
    shared.check_ticks()
}

/// Fails on an error, a wrong value, or anything that the simulator objects to.
fn judge(rig: &Rig, pool: &MemoryPool, tally: &Tally, programs: &[Program]) -> Result<()> {
    cuda_graph_sim::reseed(programs[0].schedule);
    let result = execute(rig, pool, tally, programs).and(rig.device.synchronize());
    let violations = cuda_graph_sim::take_violations();
    ensure(violations.is_empty(), || format!("{:?}", violations[0])).and(result)
}

fn check<const THREADS: usize>(step: impl Strategy<Value = program::Step>, reached: &[&str]) {
    test(|rig| {
        let (seed, pool, tally) = (cuda_graph_sim::seed(), new_pool(rig)?, Tally::default());
        let cases = cases().div_ceil(THREADS as u32);
        let verdict = runner(cases, seed).run(
            &proptest::array::uniform::<_, THREADS>(program(step)),
            |programs| {
                // A lost device fails every program, so shrinking would blame an empty one.
                if rig.device.synchronize().is_err() {
                    return Ok(());
                }
                judge(rig, &pool, &tally, &programs)
                    .map_err(|error| TestCaseError::fail(error.to_string()))
            },
        );
        if let Err(TestError::Fail(why, programs)) = &verdict {
            panic!("with CUDA_GRAPH_SEED={seed}: {why}\n{programs:?}");
        }
        verdict.unwrap();
        let (tally, programs) = (tally.into_inner().unwrap(), cases * THREADS as u32);
        println!("{programs} programs: {tally:?}");
        for what in reached.iter().filter(|_| programs >= DEFAULT_CASES) {
            assert!(tally.contains_key(what), "no program reached {what:?}");
        }
        Ok(())
    });
}

#[test]
fn streams_and_graphs_keep_program_order() {
    check::<1>(
        prop_oneof![stream_step(), launch_step()],
        &["launch", "busy"],
    );
}

#[test]
fn checked_launches_find_no_fault_in_right_programs() {
    Child::new().env("CUDA_GRAPH_CHECK", "1").run(|| {
        let rig = Rig::new(&Device::new(0).unwrap()).unwrap();
        let (pool, mut runner) = (new_pool(&rig).unwrap(), runner(1, cuda_graph_sim::seed()));
        for _ in 0..cases() / 2 {
            let program = program(any_step()).new_tree(&mut runner).unwrap().current();
            judge(
                &rig,
                &pool,
                &Tally::default(),
                std::slice::from_ref(&program),
            )
            .unwrap_or_else(|error| panic!("{error}\n{program:?}"));
        }
    });
}

#[test]
fn patched_execs_keep_program_order() {
    check::<1>(
        prop_oneof![1 => stream_step(), 2 => launch_step(), 3 => patch_step()],
        &[
            "patch",
            "set_child",
            "toggle",
            "rebind",
            "swap",
            "update",
            "refusal",
        ],
    );
}

#[test]
fn a_managed_run_equals_an_eager_one() {
    check::<1>(
        prop_oneof![2 => stream_step(), 1 => launch_step(), 8 => manager_step()],
        &["run built", "run unchanged", "run patched", "run rebuilt"],
    );
}

#[test]
fn memory_of_every_kind_grows_sleeps_and_moves_in_program_order() {
    check::<1>(
        prop_oneof![2 => stream_step(), 2 => launch_step(), 1 => patch_step(), 1 => manager_step(), 3 => memory_step()],
        &["grow", "sleeping buffer", "sleeping arena", "prefetch"],
    );
}

#[test]
fn a_step_with_a_mistake_gives_the_sequential_result_or_an_error() {
    check::<1>(
        prop_oneof![1 => any_step(), 1 => mistaken_step()],
        &[
            "harmless host write",
            "refused host write",
            "harmless download",
            "refused download",
            "harmless eager work",
            "refused eager work",
            "harmless launch",
            "refused launch",
            "refused sleep",
            "mended slip",
            "refused slip",
        ],
    );
}

#[test]
fn threads_share_execs_buffers_pools_and_a_manager() {
    check::<4>(any_step(), &["launch", "patch", "run rebuilt"]);
}

/// Whether some program that passes has a race once one of its waits reports success and does nothing.
fn a_lost_wait_shows() -> bool {
    let rig = Rig::new(&Device::new(0).unwrap()).unwrap();
    let (pool, tally) = (MemoryPool::new(&rig.device).unwrap(), Tally::default());
    let cases = (
        program(prop_oneof![stream_step(), launch_step()]),
        0..8usize,
    );
    let mut runner = runner(1, 0);
    let cases: Vec<_> = (0..DEFAULT_CASES)
        .map(|_| cases.new_tree(&mut runner).unwrap().current())
        .collect();
    let run = |program: &Program| judge(&rig, &pool, &tally, std::slice::from_ref(program));
    cases.iter().for_each(|(program, _)| run(program).unwrap());
    cases.iter().any(|(program, skip)| {
        let (result, _) = Fault::named("cudaStreamWaitEvent")
            .code(sys::cudaError_t::cudaSuccess)
            .skip(*skip)
            .during(|| run(program));
        result.is_err_and(|error| error.to_string().contains("Race"))
    })
}

#[test]
fn faults_a_missing_wait_between_streams_is_found() {
    Child::simulated(Default::default()).run(|| assert!(a_lost_wait_shows()));
}
