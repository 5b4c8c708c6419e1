//! What a manager has done.

use std::collections::HashMap;
use std::fmt;
use std::hash::Hash;
use std::time::Duration;

use super::GraphManager;
use crate::error::Result;
use crate::exec::{ExecStats, GraphExec, Timings};
use crate::graph::GraphMemory;
use crate::memory::PoolStats;

/// A snapshot of a manager's statistics. It prints as a table.
///
/// The counts include graphs that have since been evicted or removed. Many evictions beside few
/// replays mean that the keys change too often for the capacity.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ManagerStats<K = String> {
    /// The number of graph launches.
    pub launches: u64,
    /// The number of launches for which nothing had changed since the launch before.
    pub replays: u64,
    /// The number of patches and updates that were made in place.
    pub patches: u64,
    /// How often a graph had to be instantiated again.
    pub rebuilds: u64,
    /// How often a graph was stored under a key.
    pub builds: u64,
    /// The number of graphs that were evicted, to stay within the capacity or to free memory.
    pub evictions: u64,
    /// The number of runs that used no graph.
    pub eager_runs: u64,
    /// The GPU time of all [timed](crate::ExecOptions::timed) launches.
    pub total_gpu_time: Duration,
    /// The memory that the manager's graphs keep alive. Memory that they share counts once.
    pub memory: GraphMemory,
    /// The key and statistics of each graph, from the most recently used to the least.
    pub graphs: Vec<(K, ExecStats)>,
    /// The name and statistics of each pool from [`GraphManager::create_pool`].
    pub pools: Vec<(String, PoolStats)>,
}

impl<K> ManagerStats<K> {
    pub(super) fn empty() -> Self {
        Self {
            launches: 0,
            replays: 0,
            patches: 0,
            rebuilds: 0,
            builds: 0,
            evictions: 0,
            eager_runs: 0,
            total_gpu_time: Duration::ZERO,
            memory: GraphMemory::default(),
            graphs: Vec::new(),
            pools: Vec::new(),
        }
    }

    /// Counts what an exec has done between two of its snapshots.
    pub(super) fn add(&mut self, [before, now]: [&ExecStats; 2]) {
        let gpu_time = |stats: &ExecStats| stats.gpu_time.map_or(Duration::ZERO, |time| time.total);
        self.launches += now.launches - before.launches;
        self.replays += now.replays - before.replays;
        self.patches += now.patches - before.patches;
        self.rebuilds += now.rebuilds - before.rebuilds;
        self.total_gpu_time += gpu_time(now) - gpu_time(before);
    }
}

impl<K: Hash + Eq> GraphManager<K> {
    /// Returns the manager's current statistics, without waiting for any launch.
    pub fn stats(&self) -> Result<ManagerStats<K>>
    where
        K: Clone,
    {
        let store = self.store()?;
        let (mut all, pools) = (store.totals.clone(), store.pools.clone());
        let execs = store.graphs.iter();
        let execs: Vec<_> = execs
            .map(|(key, kept)| (key.clone(), kept.exec.clone()))
            .collect();
        drop(store);
        let mut resources = HashMap::new();
        for (key, exec) in execs {
            let stats = exec.stats_and_resources(|resource| {
                resources
                    .entry(resource.slot)
                    .or_insert_with(|| resource.clone());
            })?;
            all.add([&ExecStats::default(), &stats]);
            all.graphs.push((key, stats));
        }
        for (name, pool) in pools {
            all.pools.push((name, pool.stats()?));
        }
        let allocated = all.graphs.iter().map(|one| one.1.memory.allocation_nodes);
        let resources = resources.values().map(|resource| &**resource);
        all.memory = GraphMemory::of(resources, allocated.sum());
        Ok(all)
    }

    pub(super) fn count_departure(&self, exec: &GraphExec) {
        if let Ok(stats) = exec.hand_over_stats() {
            self.peek(|store| store.totals.add(stats.each_ref()));
        }
    }
}

fn size(bytes: usize) -> String {
    match bytes.checked_ilog(1024).unwrap_or(0).min(3) {
        0 => format!("{bytes} B"),
        unit => format!(
            "{:.1} {}iB",
            bytes as f64 / 1024f64.powi(unit as i32),
            ["K", "M", "G"][unit as usize - 1]
        ),
    }
}

impl<K: fmt::Debug> fmt::Display for ManagerStats<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let held = |memory: GraphMemory| {
            size(memory.buffers + memory.scratch + memory.pinned + memory.allocation_nodes)
        };
        let mut rows = vec![
            [
                "graph", "launches", "replays", "patches", "rebuilds", "holds",
            ]
            .map(String::from)
            .to_vec(),
        ];
        let mut row = |name: String, counts: [u64; 4], memory| {
            let cells = std::iter::once(name).chain(counts.map(|count| count.to_string()));
            rows.push(cells.chain([held(memory)]).collect())
        };
        for (key, stats) in &self.graphs {
            let counts = [stats.launches, stats.replays, stats.patches, stats.rebuilds];
            row(format!("{key:?}"), counts, stats.memory);
        }
        let counts = [self.launches, self.replays, self.patches, self.rebuilds];
        row("all".into(), counts, self.memory);
        if (self.graphs.iter()).any(|(_, stats)| stats.enqueue_time.is_some()) {
            rows[0].extend(["enqueue p50", "GPU p50", "GPU p99", "trend"].map(String::from));
            for (row, (_, stats)) in rows[1..].iter_mut().zip(&self.graphs) {
                let show = |times: Option<Timings>, pick: fn(Timings) -> String| {
                    times.map_or("-".into(), pick)
                };
                let median = |times: Timings| format!("{:.1?}", times.p50);
                row.push(show(stats.enqueue_time, median));
                row.push(show(stats.gpu_time, median));
                row.push(show(stats.gpu_time, |times| format!("{:.1?}", times.p99)));
                row.push(show(stats.gpu_time, |times| times.trend.to_string()));
            }
        }
        let width = |column: usize| {
            let cells = rows.iter().filter_map(|row| row.get(column));
            cells.map(|cell| cell.chars().count()).max().unwrap_or(0)
        };
        let widths: Vec<usize> = (0..rows[0].len()).map(width).collect();
        for row in &rows {
            // Padded by hand, since a format's width cannot be as long as a key can.
            let gap = |column: usize| " ".repeat(widths[column] - row[column].chars().count());
            write!(f, "{}{}", row[0], gap(0))?;
            for (column, cell) in row.iter().enumerate().skip(1) {
                write!(f, "  {}{cell}", gap(column))?;
            }
            writeln!(f)?;
        }
        write!(
            f,
            "{} built, {} evicted, {} run eagerly; {} of scratch; \"all\" counts shared memory once",
            self.builds,
            self.evictions,
            self.eager_runs,
            size(self.memory.scratch)
        )?;
        for (name, pool) in &self.pools {
            let (in_use, reserved) = (size(pool.in_use), size(pool.reserved));
            write!(f, "\npool {name:?}: {in_use} in use, {reserved} reserved")?;
        }
        Ok(())
    }
}
