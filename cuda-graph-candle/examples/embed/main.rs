//! Ranks sentences by how close they are to a query, with an unmodified BERT run as a graph.

#[path = "../common/mod.rs"]
mod common;
mod encoder;

use anyhow::Result;
use candle_core::Device;
use clap::Parser;
use cuda_graph_candle::Graphed;

/// Ranks sentences by how close in meaning they are to a query
#[derive(Parser)]
struct Args {
    /// A folder with config.json, tokenizer.json and model.safetensors, or a name on the model hub
    #[arg(long, default_value = encoder::MODEL)]
    model: String,
    #[arg(long, default_value = encoder::QUERY)]
    query: String,
    /// Use the CPU even if there is a GPU
    #[arg(long)]
    cpu: bool,
    #[arg(default_values = encoder::SENTENCES, hide_default_value = true)]
    sentences: Vec<String>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let device = if args.cpu {
        Device::Cpu
    } else {
        Device::cuda_if_available(0)?
    };
    let tokenizer = encoder::load_padding_tokenizer(&args.model)?;
    let bert = encoder::load_bert(&args.model, &device)?;

    // SAFETY: BERT's work depends only on its inputs, and the closure owns its weights.
    let embed =
        unsafe { Graphed::new(&device, move |[ids, mask]| encoder::embed(&bert, ids, mask)) }?;

    let sentences: Vec<&str> = args.sentences.iter().map(String::as_str).collect();
    let ranking = encoder::rank(&args.query, &sentences, |sentence| {
        let [ids, mask] = encoder::tokenize(&tokenizer, sentence, &device)?;
        Ok(embed.call([&ids, &mask])?)
    })?;
    println!("{}", args.query);
    for (cosine, sentence) in ranking {
        println!("{cosine:7.3}  {sentence}");
    }
    eprintln!("{:?}: {}", device.location(), embed.stats());
    Ok(())
}
