//! Models under `Graphed`: a server's traffic, its memory, and a cache's capacity.

use std::sync::Mutex;
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};
use cuda_graph_candle::Options;

use crate::models::{self, wrap};
use crate::pool::Pool;
use crate::timing::take_turns;
use crate::{Ratio, row};

pub fn rows(device: &Device) -> Result<String> {
    let (single, batched) = (serving(1, device)?, serving(32, device)?);
    let cost = |[ours, plain]: [f64; 2]| ours / plain;
    let worst = if cost(single) > cost(batched) {
        single
    } else {
        batched
    };
    let mut tsv = row("serving", worst, Ratio::Gain(Some(1.0)));
    tsv += &row(
        "frozen_memory",
        frozen_memory(device)?,
        Ratio::Cost(Some(1.75)),
    );
    tsv += &row(
        "cache_capacity",
        cache_capacity(device)?,
        Ratio::Cost(Some(1.1)),
    );
    Ok(tsv)
}

/// The time for each request, with four threads that read their results. Nothing is prepared, and no round is left out.
fn serving(most_rows: usize, device: &Device) -> Result<[f64; 2]> {
    const THREADS: u64 = 4;
    const ROUNDS: u64 = 2;
    let requests = if most_rows == 1 { 150 } else { 30 };
    let minilm = models::minilm(device)?;
    let ours = wrap(&minilm, device, Options::new())?;
    let plain = Mutex::new(&minilm);
    device.synchronize()?;
    let serve = |is_ours: bool, seed: u64| {
        let (mut random, mut results) = (fastrand::Rng::with_seed(seed), Vec::new());
        for _ in 0..requests {
            let shape = (random.usize(1..=most_rows), random.usize(3..=256));
            let inputs = models::minilm_inputs(shape, &mut random, device)?;
            let tokens = if is_ours {
                ours.call(inputs.each_ref())
            } else {
                plain.lock().unwrap()(inputs.each_ref())
            }?;
            results.push(tokens.get_on_dim(1, 0)?.flatten_all()?.to_vec1::<f32>()?);
        }
        anyhow::Ok(results)
    };
    let (mut seconds, mut inexact) = ([0.0; 2], [0; 2]);
    for round in 0..ROUNDS {
        let seeds = round * THREADS..(round + 1) * THREADS;
        let expected = seeds
            .clone()
            .map(|seed| serve(false, seed))
            .collect::<Result<Vec<_>>>()?
            .concat();
        for way in [round % 2, 1 - round % 2] {
            let start = Instant::now();
            let results = thread::scope(|scope| {
                let threads = Vec::from_iter(
                    seeds
                        .clone()
                        .map(|seed| scope.spawn(move || serve(way == 0, seed))),
                );
                threads
                    .into_iter()
                    .map(|one| one.join().unwrap())
                    .collect::<Result<Vec<_>>>()
            })?;
            seconds[way as usize] += start.elapsed().as_secs_f64();
            let pairs = results.concat().into_iter().zip(&expected);
            inexact[way as usize] += pairs.filter(|(ours, alone)| ours != *alone).count();
        }
    }
    let times = seconds.map(|seconds| seconds * 1e6 / (ROUNDS * THREADS * requests) as f64);
    println!(
        "# up to {most_rows} rows: {:.0} against {:.0}; {}",
        times[0],
        times[1],
        ours.stats()
    );
    // Plain candle's may differ, since cuBLAS chooses its kernels by which of its workspaces are free.
    ensure!(
        inexact[0] == 0,
        "of our results and plain candle's, {inexact:?} differ from one thread's"
    );
    Ok(times)
}

/// What the wrapper holds for 32 shapes, and the most that plain candle has allocated at once for the largest.
fn frozen_memory(device: &Device) -> Result<[f64; 2]> {
    let minilm = models::minilm(device)?;
    let mut random = fastrand::Rng::with_seed(1);
    let mut shapes =
        Vec::from_iter((1..=8).flat_map(|rows| [16, 32, 48, 64].map(|len| (rows, len))));
    shapes.sort_by_key(|(rows, len)| rows * len);
    let inputs = shapes
        .into_iter()
        .map(|shape| models::minilm_inputs(shape, &mut random, device))
        .collect::<Result<Vec<_>>>()?;
    let ours = wrap(&minilm, device, Options::new())?;
    let start = Instant::now();
    ours.prepare(inputs.iter().map(<[Tensor; 3]>::each_ref))?;
    let stats = ours.stats();
    ensure!(stats.graphs == 32, "{stats}");
    println!("# preparing took {:.1?}; {stats}", start.elapsed());
    let (peak, _) = Pool::new()?.peak_in_use(device, || Ok(minilm(inputs[31].each_ref())?))?;
    Ok([stats.bytes as f64 / 1024.0, peak])
}

/// The step after a prompt of 20 tokens, with a capacity of 8,192 and of 256.
fn cache_capacity(device: &Device) -> Result<[f64; 2]> {
    let prompt = Tensor::arange(100u32, 120, device)?.unsqueeze(0)?;
    let mut steps = Vec::new();
    for capacity in [8192, 256] {
        let (step, cache) = models::decoder(capacity, device)?;
        step([&prompt, &cache.advance_rows(&[20])?])?;
        let step = wrap(&step, device, Options::new())?;
        let positions = cache.advance_rows(&[1])?;
        step.prepare([[&prompt.narrow(1, 3, 1)?, &positions]])?;
        steps.push((step, positions));
    }
    let token = || Ok(Tensor::new(&[[fastrand::u32(..4000)]], device)?);
    let times = take_turns(device, steps.len(), token, |way, token| {
        Ok(steps[way].0.call([token, &steps[way].1])?)
    })?;
    Ok([times[0], times[1]])
}
