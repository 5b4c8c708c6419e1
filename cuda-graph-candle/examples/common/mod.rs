//! Finding a model's files, in a folder or on the model hub.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use tokenizers::Tokenizer;
use ureq::tls::{RootCerts, TlsConfig};

/// The path of `file`, which is downloaded first if `model` is a name on the hub and not a folder.
///
/// `HF_ENDPOINT` names another hub, and `HF_HOME` the folder under which downloads are kept.
pub fn model_file(model: &str, file: &str) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        let path = Path::new(model).join(file);
        ensure!(path.is_file(), "the folder {model} has no {file}");
        return Ok(path);
    }
    let is_name = |part: &str| part.starts_with(char::is_alphanumeric);
    ensure!(
        matches!(model.split('/').collect::<Vec<_>>()[..], [owner, name] if is_name(owner) && is_name(name)),
        "{model:?} is neither a folder nor a name of the form owner/model"
    );
    let home = env::var_os("HF_HOME").map(PathBuf::from);
    let home = home.or_else(|| Some(env::home_dir()?.join(".cache/huggingface")));
    let folder = home
        .context("set HF_HOME to a folder for downloads")?
        .join("cuda-graph-candle");
    let path = folder.join(model).join(file);
    if !path.is_file() {
        let hub = env::var("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        download(&format!("{hub}/{model}/resolve/main/{file}"), &path).with_context(|| {
            format!("{model} is no folder, and its {file} cannot be downloaded")
        })?;
    }
    Ok(path)
}

fn download(url: &str, path: &Path) -> Result<()> {
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
    let agent = ureq::Agent::config_builder().tls_config(tls.build());
    let body = agent.build().new_agent().get(url).call()?.into_body();
    eprintln!("Downloading {url}");
    let style = ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes}, {eta} left")?;
    let progress = ProgressBar::new(body.content_length().unwrap_or(0)).with_style(style);
    let folder = path.parent().context("a file needs a folder")?;
    fs::create_dir_all(folder)?;
    // It gets its name once it is whole, so that an interrupted download is never taken for the file.
    let mut partial = tempfile::NamedTempFile::new_in(folder)?;
    io::copy(&mut progress.wrap_read(body.into_reader()), &mut partial)?;
    progress.finish_and_clear();
    partial.persist(path)?;
    Ok(())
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
