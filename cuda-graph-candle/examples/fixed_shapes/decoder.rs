//! A Llama-style decoder whose every step has the same shapes.
//!
//! It differs from the usual one in two places, each marked "fixed shapes": the positions are a tensor,
//! and attention is the cache's.

use std::iter::repeat_n;

use candle_core::{DType, Device, Module, Result, Tensor, bail};
use candle_nn::{Embedding, Linear, RmsNorm, VarBuilder, linear_no_bias, rms_norm};
use candle_transformers::models::llama::LlamaConfig;
use cuda_graph_candle::{KvCache, KvStep};

pub const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

pub struct Decoder {
    embedding: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    head: Linear,
    /// The cosines and the sines of the rotary embedding, with a row for each position.
    rotations: [Tensor; 2],
    pub cache: KvCache,
}

struct Layer {
    attention_norm: RmsNorm,
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    mlp_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
    head_size: usize,
}

impl Decoder {
    /// A decoder for `rows` sequences at once, each of at most `capacity` tokens.
    pub fn load(
        weights: &VarBuilder<'_>,
        config: &LlamaConfig,
        rows: usize,
        capacity: usize,
    ) -> Result<Self> {
        if config.rope_scaling.is_some() {
            bail!("this example does not scale its rotary embedding, as the model asks");
        }
        if capacity > config.max_position_embeddings {
            let most = config.max_position_embeddings;
            bail!("{capacity} tokens were asked for, but the model takes at most {most}");
        }
        let (width, words, dtype) = (config.hidden_size, config.vocab_size, weights.dtype());
        let head_size = width / config.num_attention_heads;
        let embedding = candle_nn::embedding(words, width, weights.pp("model.embed_tokens"))?;
        let head = match config.tie_word_embeddings {
            Some(true) => Linear::new(embedding.embeddings().clone(), None),
            _ => linear_no_bias(width, words, weights.pp("lm_head"))?,
        };
        let layer = |index| Layer::load(&weights.pp(format!("model.layers.{index}")), config);
        let shape = (rows, config.num_key_value_heads(), capacity, head_size);
        Ok(Self {
            embedding,
            layers: (0..config.num_hidden_layers)
                .map(layer)
                .collect::<Result<_>>()?,
            norm: rms_norm(width, config.rms_norm_eps, weights.pp("model.norm"))?,
            head,
            rotations: rotations(
                config.rope_theta,
                head_size,
                capacity,
                dtype,
                weights.device(),
            )?,
            cache: KvCache::new(config.num_hidden_layers, shape, dtype, weights.device())?,
        })
    }

    /// Takes `(rows, n)` tokens and their positions, and gives the `(rows, words)` logits after each row's last.
    pub fn forward(&self, tokens: &Tensor, positions: &Tensor) -> Result<Tensor> {
        // Fixed shapes: rows are picked by a tensor, where `narrow` would bake a position into the graph.
        let pick = |table: &Tensor| {
            table.index_select(&positions.flatten_all()?, 0)?.reshape((
                tokens.dim(0)?,
                tokens.dim(1)?,
                (),
            ))
        };
        let rotation = [pick(&self.rotations[0])?, pick(&self.rotations[1])?];
        let step = self.cache.step(positions)?;

        let mut x = self.embedding.forward(tokens)?;
        for (index, layer) in self.layers.iter().enumerate() {
            x = (layer.attend(&layer.attention_norm.forward(&x)?, &rotation, &step, index)? + x)?;
            let normed = layer.mlp_norm.forward(&x)?;
            let hidden = (layer.gate.forward(&normed)?.silu()? * layer.up.forward(&normed)?)?;
            x = (layer.down.forward(&hidden)? + x)?;
        }
        let last = x
            .narrow(1, tokens.dim(1)? - 1, 1)?
            .squeeze(1)?
            .contiguous()?;
        self.head
            .forward(&self.norm.forward(&last)?)?
            .to_dtype(DType::F32)
    }
}

impl Layer {
    fn load(weights: &VarBuilder<'_>, config: &LlamaConfig) -> Result<Self> {
        let (width, hidden) = (config.hidden_size, config.intermediate_size);
        let head_size = width / config.num_attention_heads;
        let shared_width = head_size * config.num_key_value_heads();
        let linear = |from, to, name: &str| linear_no_bias(from, to, weights.pp(name));
        let norm = |name: &str| rms_norm(width, config.rms_norm_eps, weights.pp(name));
        Ok(Self {
            attention_norm: norm("input_layernorm")?,
            query: linear(width, width, "self_attn.q_proj")?,
            key: linear(width, shared_width, "self_attn.k_proj")?,
            value: linear(width, shared_width, "self_attn.v_proj")?,
            output: linear(width, width, "self_attn.o_proj")?,
            mlp_norm: norm("post_attention_layernorm")?,
            gate: linear(width, hidden, "mlp.gate_proj")?,
            up: linear(width, hidden, "mlp.up_proj")?,
            down: linear(hidden, width, "mlp.down_proj")?,
            head_size,
        })
    }

    fn attend(
        &self,
        x: &Tensor,
        [cos, sin]: &[Tensor; 2],
        step: &KvStep<'_>,
        index: usize,
    ) -> Result<Tensor> {
        let (batch, tokens, width) = x.dims3()?;
        let by_head = |projection: &Linear| {
            let x = projection
                .forward(x)?
                .reshape((batch, tokens, (), self.head_size))?;
            x.transpose(1, 2)?.contiguous()
        };
        let queries = candle_nn::rotary_emb::rope(&by_head(&self.query)?, cos, sin)?;
        let keys = candle_nn::rotary_emb::rope(&by_head(&self.key)?, cos, sin)?;
        // Fixed shapes: this takes the place of `Tensor::cat` with the earlier keys and values, and of the mask.
        let mixed = step
            .attend(index, &queries, &keys, &by_head(&self.value)?)?
            .transpose(1, 2)?;
        self.output.forward(&mixed.reshape((batch, tokens, width))?)
    }
}

fn rotations(
    theta: f32,
    head_size: usize,
    positions: usize,
    dtype: DType,
    device: &Device,
) -> Result<[Tensor; 2]> {
    let frequency = |pair: usize| theta.powf((2 * pair) as f32 / head_size as f32).recip();
    let frequencies = Tensor::from_iter((0..head_size / 2).map(frequency), device)?;
    let positions = Tensor::arange(0f32, positions as f32, device)?;
    let angles = positions.unsqueeze(1)?.broadcast_mul(&frequencies)?;
    Ok([
        angles.cos()?.to_dtype(dtype)?,
        angles.sin()?.to_dtype(dtype)?,
    ])
}

/// Continues each prompt in a row of its own, always with the likeliest token. `take` gets each row's number and new
/// token, and says whether that row goes on.
pub fn generate(
    prompts: &[Vec<u32>],
    cache: &KvCache,
    device: &Device,
    mut forward: impl FnMut(&Tensor, &Tensor) -> Result<Tensor>,
    mut take: impl FnMut(usize, u32) -> Result<bool>,
) -> Result<()> {
    let mut rows = prompts.to_vec();
    while let Some(longest @ 1..) = rows.iter().map(Vec::len).max() {
        // Shorter rows are padded at their start, so that the last column has each row's newest token.
        let padded = rows
            .iter()
            .flat_map(|row| repeat_n(&0, longest - row.len()).chain(row));
        let tokens = Tensor::from_vec(padded.copied().collect(), (rows.len(), longest), device)?;
        let positions = cache.advance_rows(&Vec::from_iter(rows.iter().map(Vec::len)))?;
        let likeliest = forward(&tokens, &positions)?.argmax(1)?.to_vec1()?;
        for (index, (row, token)) in rows.iter_mut().zip(likeliest).enumerate() {
            let goes_on = !row.is_empty() && take(index, token)?;
            *row = Vec::from_iter(goes_on.then_some(token));
        }
    }
    Ok(())
}
