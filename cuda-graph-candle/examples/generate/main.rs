//! Continues a prompt with one of candle-transformers' own decoders, with and without `Traced`.

#[path = "../common/mod.rs"]
mod common;
#[path = "../common/seeded.rs"]
mod seeded;
mod stock;

use std::fs::File;
use std::io::{BufReader, Write, stdout};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use candle_transformers::models::llama::{LlamaConfig, LlamaEosToks};
use clap::Parser;
use cuda_graph_candle::Traced;

use stock::Decoder;

/// Continues a prompt, always with the likeliest token
#[derive(Parser)]
struct Args {
    /// A folder with a Llama's config.json, tokenizer.json and model.safetensors, or a name on the model hub
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// Take the weights from a GGUF file of a Llama or a Qwen3, and only the tokenizer from the model.
    /// It is a path, or owner/model/file on the hub
    #[arg(long, conflicts_with = "seeded", requires = "model")]
    gguf: Option<PathBuf>,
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
    let tokenizer = common::load_tokenizer(&args.model)?;
    let prompt = (tokenizer.encode(args.prompt.as_str(), true)).map_err(anyhow::Error::msg)?;
    ensure!(!prompt.is_empty(), "the prompt is empty");
    let (mut model, ends) = load(&args, &device)?;
    let task = Task {
        prompt: prompt.get_ids(),
        most_tokens: args.tokens.get(),
        ends,
        device: &device,
    };

    let mut text = tokenizer.decode_stream(true);
    print!("{}", args.prompt);
    let traced = Traced::new(&device)?;
    let mut wrapped = |tokens: &Tensor, position| traced.call(|| model(tokens, position));
    let (tokens, first) = task.run(&mut wrapped, |token| {
        let piece = text.step(token).map_err(anyhow::Error::msg)?;
        print!("{}", piece.unwrap_or_default());
        Ok(stdout().flush()?)
    })?;
    println!();
    let (_, again) = task.run(&mut wrapped, |_| Ok(()))?;
    let (plain_tokens, plain) = task.run(&mut model, |_| Ok(()))?;
    ensure!(tokens == plain_tokens, "plain candle gave other tokens");
    if let (Some(plain), Some(first), Some(again)) = (plain, first, again) {
        eprintln!(
            "tokens a second: {plain:.0} plain; traced, {first:.0} at first and then {again:.0}"
        );
    }
    eprintln!("{:?}: {}", device.location(), traced.stats());
    Ok(())
}

/// The model, and the tokens that end its text.
fn load(args: &Args, device: &Device) -> Result<(Decoder, Vec<u32>)> {
    if let Some(gguf) = &args.gguf {
        let path = match gguf.to_str().and_then(|name| name.rsplit_once('/')) {
            Some((model, file)) if !gguf.exists() => common::model_file(model, file)?,
            _ => gguf.clone(),
        };
        let load = || stock::gguf(&mut BufReader::new(File::open(&path)?), device);
        let (model, end) = load().with_context(|| format!("cannot load {}", path.display()))?;
        return Ok((model, Vec::from_iter(end)));
    }
    let config: LlamaConfig = common::load_config(&args.model)?;
    let weights = if args.seeded {
        seeded::seeded_weights(device.bf16_default_to_f32(), device)
    } else {
        common::load_weights(&args.model, device.bf16_default_to_f32(), device)?
    };
    let ends = match &config.eos_token_id {
        Some(LlamaEosToks::Single(end)) => vec![*end],
        Some(LlamaEosToks::Multiple(ends)) => ends.clone(),
        None => Vec::new(),
    };
    Ok((stock::llama(&weights, &config)?, ends))
}

struct Task<'a> {
    prompt: &'a [u32],
    most_tokens: usize,
    ends: Vec<u32>,
    device: &'a Device,
}

impl Task<'_> {
    /// Hands each new token to `show`. Returns them all, and how many came in a second after the first two. Those
    /// include the prompt, and loading the kernels.
    fn run(
        &self,
        model: &mut impl FnMut(&Tensor, usize) -> candle_core::Result<Tensor>,
        mut show: impl FnMut(u32) -> Result<()>,
    ) -> Result<(Vec<u32>, Option<f64>)> {
        let (mut tokens, mut position, mut times) = (self.prompt.to_vec(), 0, Vec::new());
        while times.len() < self.most_tokens {
            let input = Tensor::new(&tokens[position..], self.device)?.unsqueeze(0)?;
            let token = stock::likeliest(&model(&input, position)?)?;
            times.push(Instant::now());
            position = tokens.len();
            tokens.push(token);
            show(token)?;
            if self.ends.contains(&token) {
                break;
            }
        }
        let rate = match times[..] {
            [_, second, .., last] => Some((times.len() - 2) as f64 / (last - second).as_secs_f64()),
            _ => None,
        };
        Ok((tokens, rate))
    }
}
