//! Writes the models that a bundle needs into a folder, small enough to carry to another machine.
//!
//! MiniLM keeps its real weights, as f16. The word embeddings that the tests and the example's own
//! sentences do not use are zeroed, so that they compress to nothing. SmolLM2 comes without weights.

#![allow(dead_code, reason = "the rest is for the examples")]

#[path = "../examples/common/mod.rs"]
mod common;
#[path = "../examples/fixed_shapes/decoder.rs"]
mod decoder;
#[path = "../examples/embed/encoder.rs"]
mod encoder;

use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor, safetensors};

/// The tests and the benchmark draw their tokens from below this.
const COMMON_WORDS: usize = 4000;

fn main() -> Result<()> {
    let folder = PathBuf::from(env::args_os().nth(1).context("usage: pack_models FOLDER")?);
    for model in [encoder::MODEL, decoder::MODEL] {
        fs::create_dir_all(folder.join(model))?;
        for file in ["config.json", "tokenizer.json"] {
            fs::write(
                folder.join(model).join(file),
                fs::read(common::model_file(model, file)?)?,
            )?;
        }
    }
    let path = common::model_file(encoder::MODEL, "model.safetensors")?;
    let mut weights = safetensors::load(path, &Device::Cpu)?;
    let words = weights.get_mut("embeddings.word_embeddings.weight");
    let words = words.context("the model has no word embeddings")?;
    let mut used = vec![0f32; words.dim(0)?];
    used[..COMMON_WORDS].fill(1.0);
    let tokenizer = encoder::load_padding_tokenizer(encoder::MODEL)?;
    for sentence in encoder::SENTENCES.into_iter().chain([encoder::QUERY]) {
        let encoding = tokenizer
            .encode(sentence, true)
            .map_err(anyhow::Error::msg)?;
        encoding
            .get_ids()
            .iter()
            .for_each(|&id| used[id as usize] = 1.0);
    }
    // Adding zero turns each negative zero into a plain one.
    *words = (words.broadcast_mul(&Tensor::new(used, &Device::Cpu)?.unsqueeze(1)?)? + 0.0)?;
    for tensor in weights
        .values_mut()
        .filter(|tensor| tensor.dtype() == DType::F32)
    {
        *tensor = tensor.to_dtype(DType::F16)?;
    }
    Ok(safetensors::save(
        &weights,
        folder.join(encoder::MODEL).join("model.safetensors"),
    )?)
}
