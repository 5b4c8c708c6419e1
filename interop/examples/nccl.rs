//! A data-parallel job: each rank keeps a shard of the samples, and an all-reduce inside the step's graph sums
//! their corrections. The weights must equal those that one process learns from all the samples.
//!
//! `nccl` runs one rank. For more, start `nccl RANK RANKS FILE` once for each GPU, where `FILE` is a new path that
//! all ranks can reach.

use anyhow::{Result, ensure};
use cuda_graph::prelude::*;
use cuda_graph_interop::check;
use cuda_graph_interop::nccl::{Collective, Rank};

const FEATURES: usize = 16;
const SAMPLES: usize = 4099;
const STEPS: usize = 50;

/// Small whole numbers, so that every sum is exact in any order. Each is already times its label.
fn samples() -> Vec<[f32; FEATURES]> {
    let number = |index: usize| {
        ((index as u32)
            .wrapping_mul(2_654_435_761)
            .rotate_left(13)
            .wrapping_mul(40_503)
            >> 16) as f32
            % 9.0
            - 4.0
    };
    let sample = |row: usize| {
        let features: [f32; FEATURES] = std::array::from_fn(|at| number(row * FEATURES + at));
        let score: f32 = (features.iter().zip(1u8..))
            .map(|(feature, weight)| feature * f32::from(weight))
            .sum();
        features.map(|feature| feature * (score + 0.5).signum())
    };
    (0..SAMPLES).map(sample).collect()
}

/// Learns from `shard`, together with the other ranks if there is a `rank`.
fn train(device: &Device, shard: &[[f32; FEATURES]], rank: Option<&Rank>) -> Result<Vec<f32>> {
    let (stream, graphs) = (Stream::new(device)?, GraphManager::<u8>::new(device)?);
    // SAFETY: the image is PTX that NVRTC wrote.
    let module = unsafe { Module::load(device, include_str!("../kernels/perceptron.ptx")) }?;
    let (add_mistakes, correct) = (module.kernel("add_mistakes")?, module.kernel("correct")?);
    let (samples, mut weights) = (stream.upload(shard)?, stream.zeroed::<f32>(FEATURES)?);
    // NCCL's buffers are not scratch, so that their addresses never change and it is captured only once.
    let (mut mine, mut total) = (stream.alloc(FEATURES)?, stream.alloc(FEATURES)?);

    // SAFETY: the kernels stay within the samples and the three vectors, and the manager is dropped before the rank.
    let mut step = |q: &mut Queue<'_>, may_capture: bool| unsafe {
        q.fill(&mut mine, 0.0)?;
        let args = (&mut mine, &weights, &samples, shard.len() as u32);
        q.launch(&add_mistakes, LaunchConfig::for_elements(shard.len()), args)?;
        match rank {
            Some(rank) => rank.issue(q, Collective::AllReduce, (&mine, &mut total), may_capture),
            None => q.copy(&mine, &mut total),
        }?;
        q.launch(
            &correct,
            LaunchConfig::new(1, FEATURES as u32),
            (&mut weights, &total),
        )
    };
    // The first step is eager, so that NCCL makes its connections outside a capture.
    step(&mut stream.queue(), false)?;
    for number in 1..STEPS {
        graphs.run(&0, &stream, |q| step(q, number == 1))?;
    }
    Ok(stream.download(&weights)?)
}

fn main() -> Result<()> {
    let (rank, all) = (Rank::join()?, samples());
    let shard = &all[SAMPLES * rank.index / rank.count..SAMPLES * (rank.index + 1) / rank.count];
    let (weights, alone) = (
        train(&rank.device, shard, Some(&rank))?,
        train(&rank.device, &all, None)?,
    );
    let margin =
        |sample: &[f32; FEATURES]| sample.iter().zip(&weights).map(|(x, w)| x * w).sum::<f32>();
    let right = all.iter().filter(|sample| margin(sample) > 0.0).count();
    ensure!(
        right > SAMPLES * 9 / 10,
        "the weights get only {right} samples right"
    );
    let what = format!(
        "rank {} of {} learnt what one process does, {right} of {SAMPLES} right",
        rank.index, rank.count
    );
    check(&what, &weights, alone)?;
    rank.leave()
}
