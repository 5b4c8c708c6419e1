//! candle-transformers' decoders, which are used as they come.

use std::io::{Read, Seek};

use anyhow::{Context, Result, bail};
use candle_core::quantized::gguf_file::Content;
use candle_core::{Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{Cache, Llama, LlamaConfig};
use candle_transformers::models::{quantized_llama, quantized_qwen3};

/// Takes some tokens and the position of the first, and gives the scores for the token after them. Position 0
/// starts a new sequence.
pub type Decoder = Box<dyn FnMut(&Tensor, usize) -> candle_core::Result<Tensor> + Send>;

/// Makes a [`Decoder`] of a model that keeps its own cache.
macro_rules! with_own_cache {
    ($model:expr) => {{
        let mut model = $model;
        Box::new(move |tokens: &candle_core::Tensor, position: usize| {
            if position == 0 {
                model.clear_kv_cache();
            }
            model.forward(tokens, position)
        })
    }};
}
#[allow(unused_imports, reason = "the tests use it for more models")]
pub(crate) use with_own_cache;

pub fn llama(weights: &VarBuilder<'_>, config: &LlamaConfig) -> Result<Decoder> {
    let config = config.clone().into_config(false);
    let llama = Llama::load(weights.clone(), &config)?;
    let empty = Cache::new(true, weights.dtype(), &config, weights.device())?;
    let mut cache = empty.clone();
    Ok(Box::new(move |tokens, position| {
        if position == 0 {
            cache = empty.clone();
        }
        llama.forward(tokens, position, &mut cache)
    }))
}

/// A quantized Llama or Qwen3, and the token that ends its text if the file names one.
pub fn gguf(file: &mut (impl Read + Seek), device: &Device) -> Result<(Decoder, Option<u32>)> {
    let content = Content::read(file).context("it is not a GGUF file")?;
    let end = content.metadata.get("tokenizer.ggml.eos_token_id");
    let end = end.map(|end| end.to_u32()).transpose()?;
    let architecture = content.metadata.get("general.architecture");
    let architecture = architecture
        .context("it names no architecture")?
        .to_string()?;
    let decoder: Decoder = match architecture.as_str() {
        "llama" => with_own_cache!(quantized_llama::ModelWeights::from_gguf(
            content, file, device
        )?),
        "qwen3" => with_own_cache!(quantized_qwen3::ModelWeights::from_gguf(
            content, file, device
        )?),
        other => bail!("its architecture is {other:?}, and this example knows llama and qwen3"),
    };
    Ok((decoder, end))
}

/// The token with the highest score.
pub fn likeliest(scores: &Tensor) -> candle_core::Result<u32> {
    scores.flatten_all()?.argmax(0)?.to_scalar()
}
