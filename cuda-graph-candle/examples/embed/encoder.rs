//! Sentence embeddings from candle-transformers' BERT, which is used as it comes.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_transformers::models::bert::BertModel;
use tokenizers::{PaddingParams, Tokenizer, TruncationParams};

use crate::common::{load_config, load_tokenizer, load_weights};

pub const MODEL: &str = "sentence-transformers/all-MiniLM-L6-v2";

pub const QUERY: &str = "How do I make a small model run faster on a GPU?";
pub const SENTENCES: [&str; 8] = [
    "The soup needs more salt and a little lemon.",
    "Launching many short kernels as one graph speeds up a neural network.",
    "Our train was late because of the snow.",
    "A faster graphics card makes games smoother.",
    "She planted tomatoes along the south wall.",
    "The orchestra tuned up before the concert.",
    "Interest rates stayed the same this month.",
    "The cat slept on the warm laptop all day.",
];

/// Sentences are padded to a multiple of this many tokens, so that a few graphs serve every length.
const PADDING: usize = 16;
/// The model was trained on no longer sentences, and longer ones are cut.
const MOST_TOKENS: usize = 256;

pub fn load_bert(model: &str, device: &Device) -> Result<BertModel> {
    let weights = load_weights(model, DType::F32, device)?;
    Ok(BertModel::load(weights, &load_config(model)?)?)
}

pub fn load_padding_tokenizer(model: &str) -> Result<Tokenizer> {
    let mut tokenizer = load_tokenizer(model)?;
    tokenizer.with_padding(Some(PaddingParams {
        pad_to_multiple_of: Some(PADDING),
        ..PaddingParams::default()
    }));
    let truncation = TruncationParams {
        max_length: MOST_TOKENS,
        ..TruncationParams::default()
    };
    tokenizer
        .with_truncation(Some(truncation))
        .map_err(anyhow::Error::msg)?;
    Ok(tokenizer)
}

/// A sentence's token ids, and the mask that tells them from padding, each `(1, tokens)`.
pub fn tokenize(tokenizer: &Tokenizer, sentence: &str, device: &Device) -> Result<[Tensor; 2]> {
    let encoding = tokenizer
        .encode(sentence, true)
        .map_err(anyhow::Error::msg)?;
    let row = |values: &[u32]| Tensor::new(values, device)?.unsqueeze(0);
    Ok([
        row(encoding.get_ids())?,
        row(encoding.get_attention_mask())?,
    ])
}

/// For each sentence, the mean of its tokens' vectors, scaled to a length of 1.
pub fn embed(bert: &BertModel, ids: &Tensor, mask: &Tensor) -> candle_core::Result<Tensor> {
    let tokens = bert.forward(ids, &ids.zeros_like()?, Some(mask))?;
    let mask = mask.to_dtype(DType::F32)?.unsqueeze(2)?;
    let sum = tokens.broadcast_mul(&mask)?.sum(1)?;
    sum.broadcast_div(&sum.sqr()?.sum_keepdim(1)?.sqrt()?)
}

/// Sentences by the cosine between their embedding and the query's, the closest first.
pub fn rank<'a>(
    query: &str,
    sentences: &[&'a str],
    mut embed: impl FnMut(&str) -> Result<Tensor>,
) -> Result<Vec<(f32, &'a str)>> {
    let query = embed(query)?;
    let mut ranking = Vec::new();
    for &sentence in sentences {
        let cosine = (embed(sentence)? * &query)?.sum_all()?.to_scalar::<f32>()?;
        ranking.push((cosine, sentence));
    }
    ranking.sort_by(|a, b| b.0.total_cmp(&a.0));
    Ok(ranking)
}
