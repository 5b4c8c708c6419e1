//! Stock models under `Traced`, beside plain candle.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};
use cuda_graph_candle::Traced;

use crate::made_up::{self, Size};
use crate::pool::Pool;
use crate::stock::{Decoder, likeliest};
use crate::timing::{bits, median};
use crate::{Ratio, models, row};

const TOKENS: usize = 256;
const QWEN3_0_6B: Size = (28, 151_936);

pub fn decoder_rows(device: &Device) -> Result<String> {
    let llama = token_times(made_up::llama(device)?, device)?;
    let mut tsv = row("traced_llama", llama, Ratio::Gain(Some(2.2)));
    tsv += &row("fused_traced", llama, Ratio::Gain(Some(2.8)));
    let quantized = token_times(made_up::quantized_qwen3(QWEN3_0_6B, device)?, device)?;
    tsv += &row("traced_quantized", quantized, Ratio::Gain(Some(2.4)));
    Ok(tsv)
}

/// The first few layers of other stock decoders. These rows have no target.
pub fn family_rows(device: &Device) -> Result<String> {
    type Make = fn(Size, &Device) -> Result<Decoder>;
    let all: [(&str, Make, usize); 4] = [
        ("traced_qwen3", made_up::qwen3, 6),
        ("traced_gemma3", made_up::gemma3, 6),
        ("traced_mamba", made_up::mamba, 6),
        ("traced_experts", made_up::qwen3_moe, 3),
    ];
    let mut tsv = String::new();
    for (id, make, layers) in all {
        let times = token_times(make((layers, 4096), device)?, device)?;
        tsv += &row(id, times, Ratio::Gain(None));
    }
    Ok(tsv)
}

pub fn length_rows(device: &Device) -> Result<String> {
    let tsv = row(
        "traced_lengths",
        changing_lengths(device)?,
        Ratio::Gain(Some(1.6)),
    );
    Ok(tsv
        + &row(
            "traced_memory",
            peak_memory(device)?,
            Ratio::Cost(Some(1.5)),
        ))
}

fn call<T>(traced: Option<&Traced>, work: impl FnOnce() -> candle_core::Result<T>) -> Result<T> {
    Ok(match traced {
        Some(traced) => traced.call(work)?,
        None => work()?,
    })
}

/// Continues a prompt of so many tokens, and reads each new one. Returns the mean time of those, and a hash of the
/// bits of all their scores.
fn generate(
    model: &mut Decoder,
    traced: Option<&Traced>,
    prompt: u32,
    device: &Device,
) -> Result<(f64, u64)> {
    let (mut tokens, mut position) = (Vec::from_iter(100..100 + prompt), 0);
    let (mut seconds, mut hash) = (0.0, DefaultHasher::new());
    for step in 0..=TOKENS {
        let start = Instant::now();
        let input = Tensor::new(&tokens[position..], device)?.unsqueeze(0)?;
        let scores = call(traced, || model(&input, position))?;
        position = tokens.len();
        tokens.push(likeliest(&scores)?);
        if step > 0 {
            seconds += start.elapsed().as_secs_f64();
        }
        bits(&scores)?.hash(&mut hash);
    }
    Ok((seconds * 1e6 / TOKENS as f64, hash.finish()))
}

/// Each round has a prompt of another length, and the first is the warm-up.
fn token_times(mut model: Decoder, device: &Device) -> Result<[f64; 2]> {
    let traced = Traced::new(device)?;
    let mut times = [const { Vec::new() }; 2];
    for prompt in [16, 9, 23, 12] {
        let (plain, expected) = generate(&mut model, None, prompt, device)?;
        let (ours, actual) = generate(&mut model, Some(&traced), prompt, device)?;
        ensure!(actual == expected, "the results differ");
        times[0].push(ours);
        times[1].push(plain);
    }
    println!(
        "# the first sequence took {:.0}; {}",
        times[0][0],
        traced.stats()
    );
    Ok(times.map(|mut times| median(&mut times[1..])))
}

fn changing_lengths(device: &Device) -> Result<[f64; 2]> {
    const WARM_UP: usize = 300;
    let minilm = models::minilm(device)?;
    let traced = Traced::new(device)?;
    let mut times = [const { Vec::new() }; 2];
    let mut length = 0;
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..WARM_UP + 400 {
        length = (length + random.usize(1..60)) % 60;
        let inputs = models::minilm_inputs((1, 5 + length), &mut random, device)?;
        let mut results = Vec::new();
        for way in [round % 2, 1 - round % 2] {
            device.synchronize()?;
            let start = Instant::now();
            let output = call((way == 0).then_some(&traced), || minilm(inputs.each_ref()))?;
            device.synchronize()?;
            times[way].push(start.elapsed().as_secs_f64() * 1e6);
            results.push(bits(&output)?);
        }
        ensure!(results[0] == results[1], "the results differ");
    }
    println!("# {}", traced.stats());
    Ok(times.map(|mut times| median(&mut times[WARM_UP..])))
}

/// The most that candle's pool has held beyond the weights, in KiB. The wrapper's heap lies in that pool.
fn peak_memory(device: &Device) -> Result<[f64; 2]> {
    let mut model = made_up::qwen3(QWEN3_0_6B, device)?;
    let mut peak = |traced| {
        // This drops the cache of the last sequence.
        model(&Tensor::new(&[[1u32]], device)?, 0)?;
        let (peak, (time, hash)) =
            Pool::new()?.peak_held(device, || generate(&mut model, traced, 2048, device))?;
        anyhow::Ok((peak, time, hash))
    };
    let traced = Traced::new(device)?;
    let (plain_peak, plain_time, expected) = peak(None)?;
    let (our_peak, our_time, actual) = peak(Some(&traced))?;
    ensure!(actual == expected, "the results differ");
    println!(
        "# a token took {our_time:.0}, and plainly {plain_time:.0}; {}",
        traced.stats()
    );
    Ok([our_peak, plain_peak])
}
