//! Counts, times, and the table that shows them.

use std::time::Duration;

use cuda_graph::prelude::*;
use cuda_graph::{ExecOptions, ManagerOptions, Trend};

use super::manager;
use crate::heap;
use crate::rig::test;
use crate::support::graphs::cells;

fn timed() -> ManagerOptions {
    ManagerOptions::new().exec(ExecOptions::new().timed(true))
}

#[test]
fn counts_survive_eviction_and_shared_memory_counts_once() {
    test(|rig| {
        let (stream, graphs) = (
            rig.stream(),
            manager(rig, ManagerOptions::new().capacity(2)),
        );
        let (mut x, mut pinned) = (
            stream.alloc::<u32>(100)?,
            PinnedBuffer::<u32>::new(&rig.device, 10)?,
        );
        for (key, value, longer) in [
            (0, 1, false),
            (0, 1, false),
            (0, 1, false),
            (0, 2, false),
            (0, 2, true),
            (1, 0, true),
            (1, 0, true),
            (2, 0, false),
        ] {
            graphs.run(&key, &stream, |q| {
                q.fill(&mut x, value)?;
                longer.then(|| q.fill(&mut pinned, 0)).transpose()
            })?;
        }
        let all = graphs.stats()?;
        assert_eq!(
            [
                all.launches,
                all.replays,
                all.patches,
                all.rebuilds,
                all.builds,
                all.evictions
            ],
            [8, 3, 1, 1, 3, 1]
        );
        assert_eq!(
            (all.memory.buffers, all.memory.pinned, all.total_gpu_time),
            (400, 40, Duration::ZERO)
        );
        let each: Vec<_> = all
            .graphs
            .iter()
            .map(|(key, one)| {
                (
                    *key,
                    one.launches,
                    one.replays,
                    one.memory.buffers,
                    one.gpu_time,
                )
            })
            .collect();
        assert_eq!(each, [(2, 1, 0, 400, None), (1, 2, 1, 400, None)]);

        let table = all.to_string();
        let rows: Vec<Vec<_>> = table
            .lines()
            .map(|line| line.split_whitespace().collect())
            .collect();
        assert_eq!(
            rows[0],
            [
                "graph", "launches", "replays", "patches", "rebuilds", "holds"
            ]
        );
        assert_eq!(
            rows[2..4],
            [
                ["1", "2", "1", "0", "0", "440", "B"],
                ["all", "8", "3", "1", "1", "440", "B"]
            ]
        );
        assert!(
            table
                .lines()
                .take(4)
                .all(|line| line.len() == table.find('\n').unwrap()),
            "{table}"
        );
        assert!(table.contains("3 built, 1 evicted"), "{table}");
        Ok(())
    });
}

#[test]
fn gpu_time_covers_what_the_kernels_slept() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), manager(rig, timed()));
        let [mut x] = cells(&stream, [0]);
        for ms in [2, 2, 2, 20] {
            graphs.run(&0, &stream, |q| rig.slow_fill(q, &mut x, 0, ms))?;
        }
        stream.synchronize()?;
        let stats = graphs.stats()?;
        let (gpu, enqueue) = (
            stats.graphs[0].1.gpu_time.unwrap(),
            stats.graphs[0].1.enqueue_time.unwrap(),
        );
        assert_eq!((gpu.count, enqueue.count, gpu.trend), (4, 4, Trend::Stable));
        // Lower bounds only: a busy machine can make anything slower.
        let ms = Duration::from_millis;
        assert!(
            gpu.p50 >= ms(1) && gpu.last >= ms(19) && gpu.p99 >= gpu.last && gpu.total >= ms(25),
            "{gpu:?}"
        );
        assert_eq!((gpu.mean, stats.total_gpu_time), (gpu.total / 4, gpu.total));
        let table = stats.to_string();
        assert!(
            ["enqueue p50", "GPU p99", "stable"]
                .iter()
                .all(|words| table.contains(words)),
            "{table}"
        );
        graphs.clear();
        assert_eq!(graphs.stats()?.total_gpu_time, gpu.total);
        Ok(())
    });
}

#[test]
fn timing_never_waits_and_keeps_bounded_memory() {
    test(|rig| {
        let (stream, graphs) = (rig.stream(), manager(rig, timed()));
        let [mut x] = cells(&stream, [0]);
        let exec = graphs.record(&0, |q| rig.add(q, &mut x, 1))?;
        let launch = |count| {
            (0..count)
                .try_for_each(|_| exec.launch(&stream))
                .and_then(|()| exec.stats())
        };
        let (stats, calls) = cuda_graph_sim::log_calls(|| launch(300));
        assert_eq!(stats?.enqueue_time.unwrap().count, 300);
        assert!(!calls.iter().any(|call| call.contains("Synchronize")));
        stream.synchronize()?;
        launch(1)?;
        let (stats, heap) = heap::measure(|| launch(5000));
        // A sample for each launch would take 80,000 bytes.
        assert!(
            stats?.gpu_time.is_some() && heap.net_bytes < 20_000,
            "{heap:?}"
        );
        Ok(())
    });
}

#[test]
fn a_hostile_key_keeps_to_its_row_of_the_table() {
    test(|rig| {
        let graphs = GraphManager::<String>::new(&rig.device)?;
        assert_eq!(graphs.stats()?.to_string().lines().count(), 3);
        graphs.record(&crate::support::graphs::HOSTILE.repeat(2000), |q| q.empty())?;
        assert_eq!(graphs.stats()?.to_string().lines().count(), 4);
        Ok(())
    });
}
