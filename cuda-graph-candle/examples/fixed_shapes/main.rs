//! Continues a prompt with a decoder whose shapes are fixed, so that each step is one frozen graph.

#[path = "../common/mod.rs"]
mod common;
mod decoder;
#[path = "../common/seeded.rs"]
mod seeded;

use std::io::{Write, stdout};
use std::num::NonZeroUsize;
use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::{Device, Error, Tensor};
use candle_transformers::models::llama::{LlamaConfig, LlamaEosToks};
use clap::Parser;
use cuda_graph_candle::{Graphed, Options};

use decoder::Decoder;

/// The prompt, two warm-ups and the capture come first, and are not timed.
const UNTIMED_TOKENS: usize = 4;

/// Continues a prompt, always with the likeliest token
#[derive(Parser)]
struct Args {
    /// A folder with config.json, tokenizer.json and model.safetensors, or a name on the model hub
    #[arg(long, default_value = decoder::MODEL)]
    model: String,
    /// The most tokens to add
    #[arg(long, default_value = "128")]
    tokens: NonZeroUsize,
    /// Use the CPU even if there is a GPU
    #[arg(long)]
    cpu: bool,
    /// Make the weights up. The text is nonsense, but the speed is the model's
    #[arg(long)]
    seeded: bool,
    #[arg(default_value = "The three laws of motion are")]
    prompt: String,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let device = if args.cpu {
        Device::Cpu
    } else {
        Device::cuda_if_available(0)?
    };
    let config: LlamaConfig = common::load_config(&args.model)?;
    let tokenizer = common::load_tokenizer(&args.model)?;
    let prompt = tokenizer
        .encode(args.prompt.as_str(), true)
        .map_err(anyhow::Error::msg)?;
    ensure!(!prompt.is_empty(), "the prompt is empty");
    let weights = match args.seeded {
        true => seeded::seeded_weights(device.bf16_default_to_f32(), &device),
        false => common::load_weights(&args.model, device.bf16_default_to_f32(), &device)?,
    };
    let decoder = Decoder::load(
        &weights,
        &config,
        prompt.len().saturating_add(args.tokens.get()),
    )?;
    let cache = decoder.cache.clone();

    let options = Options::new().import(true);
    // SAFETY: all that varies is in the inputs, and in the cache, which is updated in place. The kernels are candle's.
    let step = unsafe {
        Graphed::with_options(&device, options, move |[tokens, at]| {
            decoder.forward(tokens, at)
        })
    }?;

    let ends = match config.eos_token_id {
        Some(LlamaEosToks::Single(end)) => vec![end],
        Some(LlamaEosToks::Multiple(ends)) => ends,
        None => Vec::new(),
    };
    let (mut text, mut times) = (tokenizer.decode_stream(true), Vec::new());
    print!("{}", args.prompt);
    let take = |token| {
        times.push(Instant::now());
        print!(
            "{}",
            text.step(token).map_err(Error::msg)?.unwrap_or_default()
        );
        stdout().flush()?;
        Ok(times.len() < args.tokens.get() && !ends.contains(&token))
    };
    let forward = |tokens: &Tensor, at: &Tensor| step.call([tokens, at]);
    decoder::generate(prompt.get_ids(), &cache, &device, forward, take)?;
    println!();
    if let Some(timed @ [first, .., last]) = times.get(UNTIMED_TOKENS - 1..) {
        let rate = (timed.len() - 1) as f64 / (*last - *first).as_secs_f64();
        eprintln!("{rate:.1} tokens a second, after the first {UNTIMED_TOKENS}");
    }
    eprintln!("{:?}: {}", device.location(), step.stats());
    Ok(())
}
