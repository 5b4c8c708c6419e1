//! One manager on several threads.

use std::thread;

use cuda_graph::{ManagerOptions, Result};

use super::manager;
use crate::rig::test;
use crate::support::graphs::{cells, read};

const THREADS: u32 = 6;
const RUNS: u32 = 60;

#[test]
fn each_threads_run_has_its_own_values_under_shared_keys_and_evictions() {
    test(|rig| {
        for keys in [1, 5] {
            let graphs = manager(rig, ManagerOptions::new().capacity(2));
            let work = |thread: u32| -> Result<()> {
                let stream = rig.stream();
                let [mut sum] = cells(&stream, [0]);
                for run in 0..RUNS {
                    graphs.run(&(run % keys), &stream, |q| {
                        let mut scratch = q.scratch(1)?;
                        q.fill(&mut scratch, 1000 * thread)?;
                        thread::yield_now();
                        rig.mix(q, &mut sum, &scratch, 1, run)
                    })?;
                }
                assert_eq!(
                    read(&stream, [&sum]),
                    [(0..RUNS).map(|run| 1000 * thread + run).sum::<u32>()]
                );
                graphs.stats().map(drop)
            };
            thread::scope(|scope| {
                for thread in 0..THREADS {
                    scope.spawn(move || work(thread).unwrap());
                }
            });
            assert_eq!(
                graphs.stats()?.launches,
                u64::from(THREADS * RUNS),
                "with {keys} keys"
            );
        }
        Ok(())
    });
}
