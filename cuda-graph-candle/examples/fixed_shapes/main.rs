//! Continues several prompts at once with a decoder whose shapes are fixed, so that each step is one frozen graph.

#[path = "../common/mod.rs"]
mod common;
mod decoder;
#[path = "../common/seeded.rs"]
mod seeded;

use std::num::NonZeroUsize;
use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};
use candle_transformers::models::llama::{LlamaConfig, LlamaEosToks};
use clap::Parser;
use cuda_graph_candle::Graphed;

use decoder::Decoder;

const PROMPTS: [&str; 3] = [
    "The three laws of motion are",
    "To bake bread, first",
    "Paris is",
];

/// Continues some prompts at once, always with the likeliest token
#[derive(Parser)]
struct Args {
    /// A folder with config.json, tokenizer.json and model.safetensors, or a name on the model hub
    #[arg(long, default_value = decoder::MODEL)]
    model: String,
    /// The most tokens to add to each prompt
    #[arg(long, default_value = "128")]
    tokens: NonZeroUsize,
    /// Use the CPU even if there is a GPU
    #[arg(long)]
    cpu: bool,
    /// Make the weights up. The text is nonsense, but the speed is the model's
    #[arg(long)]
    seeded: bool,
    #[arg(default_values = PROMPTS)]
    prompts: Vec<String>,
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
    let mut prompts = Vec::new();
    for text in &args.prompts {
        let encoding = tokenizer
            .encode(text.as_str(), true)
            .map_err(anyhow::Error::msg)?;
        ensure!(!encoding.is_empty(), "a prompt is empty");
        prompts.push(encoding.get_ids().to_vec());
    }
    let weights = if args.seeded {
        seeded::seeded_weights(device.bf16_default_to_f32(), &device)
    } else {
        common::load_weights(&args.model, device.bf16_default_to_f32(), &device)?
    };
    let rows = prompts.len();
    let longest = prompts.iter().map(Vec::len).max().unwrap_or(0);
    let decoder = Decoder::load(
        &weights,
        &config,
        rows,
        longest.saturating_add(args.tokens.get()),
    )?;
    let cache = decoder.cache.clone();

    // SAFETY: all that varies is in the inputs, and in the cache, which is updated in place.
    let step = unsafe { Graphed::new(&device, move |[tokens, at]| decoder.forward(tokens, at)) }?;
    let any_tokens = Tensor::from_vec(vec![1u32; rows], (rows, 1), &device)?;
    step.prepare([[&any_tokens, &cache.advance_rows(&vec![1; rows])?]])?;
    cache.truncate(0)?;

    let ends = match config.eos_token_id {
        Some(LlamaEosToks::Single(end)) => vec![end],
        Some(LlamaEosToks::Multiple(ends)) => ends,
        None => Vec::new(),
    };
    let mut answers = vec![Vec::new(); rows];
    let start = Instant::now();
    let take = |row: usize, token| {
        answers[row].push(token);
        Ok(answers[row].len() < args.tokens.get() && !ends.contains(&token))
    };
    let forward = |tokens: &Tensor, at: &Tensor| step.call([tokens, at]);
    decoder::generate(&prompts, &cache, &device, forward, take)?;
    let rate = answers.iter().map(Vec::len).sum::<usize>() as f64 / start.elapsed().as_secs_f64();
    for (prompt, answer) in args.prompts.iter().zip(&answers) {
        println!(
            "{prompt}{}\n",
            tokenizer.decode(answer, true).map_err(anyhow::Error::msg)?
        );
    }
    eprintln!("{rate:.1} tokens a second, with the prompts");
    eprintln!("{:?}: {}", device.location(), step.stats());
    Ok(())
}
