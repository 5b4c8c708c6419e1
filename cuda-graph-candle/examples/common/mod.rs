//! Finding a model's files, in a folder or on the model hub.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hf_hub::HFClientSync;
use tokenizers::Tokenizer;

/// The path of `file`, which is downloaded first if `model` is a name on the hub and not a folder.
///
/// `HF_ENDPOINT` names another hub, and `HF_HOME` the folder under which downloads are kept.
pub fn model_file(model: &str, file: &str) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        let path = Path::new(model).join(file);
        ensure!(path.is_file(), "the folder {model} has no {file}");
        return Ok(path);
    }
    let (owner, name) = hf_hub::split_id(model);
    let is_name = |part: &str| part.starts_with(char::is_alphanumeric) && !part.contains('/');
    ensure!(
        is_name(owner) && is_name(name),
        "{model:?} is neither a folder nor a name of the form owner/model"
    );
    let hub = HFClientSync::new().context("cannot set up a client for the model hub")?;
    let repository = hub.model(owner, name);
    let request = || repository.download_file().filename(file);
    // The hub is not asked about a file that is already here, so later runs need no network.
    if let Ok(path) = request().local_files_only(true).send() {
        return Ok(path);
    }
    eprintln!("Downloading {file} of {model}");
    request()
        .send()
        .with_context(|| format!("{model} is no folder, and its {file} cannot be downloaded"))
}

/// A model's `config.json`.
pub fn load_config<T: serde::de::DeserializeOwned>(model: &str) -> Result<T> {
    let path = model_file(model, "config.json")?;
    serde_json::from_slice(&fs::read(&path)?).with_context(|| {
        format!(
            "{} is not the configuration of this kind of model",
            path.display()
        )
    })
}

/// A model's `tokenizer.json`.
pub fn load_tokenizer(model: &str) -> Result<Tokenizer> {
    let path = model_file(model, "tokenizer.json")?;
    Tokenizer::from_file(&path)
        .map_err(anyhow::Error::msg)
        .with_context(|| format!("{} is not a tokenizer", path.display()))
}

/// A model's `model.safetensors`, as `dtype`.
pub fn load_weights(
    model: &str,
    dtype: candle_core::DType,
    device: &candle_core::Device,
) -> Result<candle_nn::VarBuilder<'static>> {
    let path = model_file(model, "model.safetensors")?;
    candle_nn::VarBuilder::from_buffered_safetensors(fs::read(&path)?, dtype, device)
        .with_context(|| format!("{} holds no weights", path.display()))
}
