//! Checks NCCL's collectives in every mode, and under a manager that patches, rebuilds and evicts around them.
//!
//! It takes the same arguments as the example `nccl`.

use anyhow::{Result, ensure};
use cuda_graph::prelude::*;
use cuda_graph::{ManagerOptions, Outcome};
use cuda_graph_interop::nccl::{Collective, Rank};
use cuda_graph_interop::{Affine, Mode, check, check_refused};

const LEN: usize = 1024;

/// Three collectives between kernels of our own.
struct Step<'a> {
    rank: &'a Rank,
    affine: Affine,
    input: DeviceBuffer<f32>,
    mine: DeviceBuffer<f32>,
    results: [(Collective, DeviceBuffer<f32>); 3],
    output: DeviceBuffer<f32>,
}

impl<'a> Step<'a> {
    fn new(rank: &'a Rank, stream: &Stream) -> Result<Self> {
        Ok(Self {
            rank,
            affine: Affine::load(&rank.device)?,
            input: stream.upload(&(0..LEN).map(|i| (i % 100) as f32).collect::<Vec<_>>())?,
            mine: stream.zeroed(LEN)?,
            results: [
                (Collective::AllReduce, stream.zeroed(LEN)?),
                (Collective::AllGather, stream.zeroed(LEN * rank.count)?),
                (Collective::PassOn, stream.zeroed(LEN)?),
            ],
            output: stream.zeroed(LEN)?,
        })
    }

    /// Each rank gives `scale * input + its number`. It may do so many pointless things before each collective.
    fn issue(
        &mut self,
        q: &mut Queue<'_>,
        scale: f32,
        detours: usize,
        may_capture: bool,
    ) -> cuda_graph::Result<NodeId> {
        self.affine.launch(
            q,
            &mut self.mine,
            &self.input,
            (scale, self.rank.index as f32),
        )?;
        for (collective, result) in &mut self.results {
            (0..detours).try_for_each(|_| q.fill(result, -1.0).map(drop))?;
            // SAFETY: `main` drops every graph before the rank leaves.
            unsafe {
                self.rank
                    .issue(q, *collective, (&self.mine, result), may_capture)
            }?;
        }
        self.affine
            .launch(q, &mut self.output, &self.results[0].1, (2.0, 1.0))
    }

    fn check(&self, stream: &Stream, scale: f32, what: impl std::fmt::Debug) -> Result<()> {
        let Rank { index, count, .. } = *self.rank;
        let given = |rank: usize| (0..LEN).map(move |i| scale * (i % 100) as f32 + rank as f32);
        let sums = (0..LEN).map(|i| {
            (0..count)
                .map(|rank| scale * (i % 100) as f32 + rank as f32)
                .sum::<f32>()
        });
        let expected = (sums.map(|sum| 2.0 * sum + 1.0))
            .chain((0..count).flat_map(given))
            .chain(given((index + count - 1) % count));
        let got = [
            stream.download(&self.output)?,
            stream.download(&self.results[1].1)?,
            stream.download(&self.results[2].1)?,
        ];
        check(
            &format!("rank {index} of {count}: {what:?}"),
            &got.concat(),
            expected,
        )
    }
}

fn run(rank: &Rank) -> Result<()> {
    let mut stream = Stream::new(&rank.device)?;
    let graphs = GraphManager::with_options(&rank.device, ManagerOptions::new().capacity(1))?;
    let (mut step, mut scales) = (Step::new(rank, &stream)?, (1u8..).map(f32::from));
    // Eager comes first, so that NCCL makes its connections outside a capture.
    for (mode, scale) in Mode::ALL.into_iter().zip(&mut scales) {
        mode.run(&graphs, &mut stream, |q| step.issue(q, scale, 0, true))?;
        step.check(&stream, scale, mode)?;
    }

    // Only the last rank's step changes shape, so only it rebuilds. No rank captures again.
    rank.calls.set(0);
    for (detours, scale) in [0, 1, 1, 3, 0].into_iter().zip(&mut scales) {
        let detours = if rank.index + 1 == rank.count {
            detours
        } else {
            0
        };
        let outcome = graphs.run("step", &stream, |q| step.issue(q, scale, detours, false))?;
        ensure!(
            rank.index + 1 == rank.count || matches!(outcome, Outcome::Patched { .. }),
            "{outcome:?}"
        );
        step.check(&stream, scale, outcome)?;
    }
    ensure!(rank.calls.get() == 0, "a collective was captured again");

    // A graph is evicted while its launch is still running. Rank 0 alone then tries to go on, and is stopped.
    graphs.run("step", &stream, |q| step.issue(q, 20.0, 0, false))?;
    graphs.run("other", &stream, |q| q.empty())?;
    step.check(&stream, 20.0, "evicted while running")?;
    if rank.index == 0 {
        let alone = graphs.run("step", &stream, |q| step.issue(q, 21.0, 0, false));
        check_refused("capturing again on one rank", alone, "may_capture")?;
    }
    graphs.run("step", &stream, |q| step.issue(q, 22.0, 0, true))?;
    drop(graphs);
    step.check(
        &stream,
        22.0,
        "captured again by all, and dropped while running",
    )
}

fn main() -> Result<()> {
    let rank = Rank::join()?;
    run(&rank)?;
    rank.leave()
}
