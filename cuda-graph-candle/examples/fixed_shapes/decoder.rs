//! A Llama-style decoder whose every step has the same shapes.
//!
//! It differs from the usual one in three places, each marked "fixed shapes": the position is a tensor,
//! the cache has a fixed size, and the mask comes from the cache.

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
    /// A decoder for one sequence of at most `capacity` tokens.
    pub fn load(weights: &VarBuilder<'_>, config: &LlamaConfig, capacity: usize) -> Result<Self> {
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
        let shape = (1, config.num_key_value_heads(), capacity, head_size);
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

    /// Takes `(1, n)` tokens and their `n` positions, and gives the `(1, words)` logits after the last.
    pub fn forward(&self, tokens: &Tensor, positions: &Tensor) -> Result<Tensor> {
        // Fixed shapes: rows are picked by a tensor, where `narrow` would bake a position into the graph.
        let [cos, sin] = &self.rotations;
        let rotation = [
            cos.index_select(positions, 0)?,
            sin.index_select(positions, 0)?,
        ];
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
        // Fixed shapes: this takes the place of `Tensor::cat` with the earlier keys and values.
        let (keys, values) = step.append(index, &keys, &by_head(&self.value)?)?;

        // The heads that share a key head are stacked as rows, so the cache is never repeated.
        let (_, key_heads, capacity, _) = keys.dims4()?;
        let queries = queries.reshape((batch, key_heads, (), self.head_size))?;
        let scores = (queries.matmul(&keys.t()?)? / (self.head_size as f64).sqrt())?;
        // Fixed shapes: the mask hides the part of the cache that is still empty.
        let scores = scores
            .reshape(((), tokens, capacity))?
            .broadcast_add(step.mask())?;
        let shares = candle_nn::ops::softmax_last_dim(&scores)?;
        let mixed = shares
            .reshape((batch, key_heads, (), capacity))?
            .matmul(&values)?;
        let mixed = mixed
            .reshape((batch, (), tokens, self.head_size))?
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

/// Picks the likeliest token each time, and hands it to `take` until that says to stop.
pub fn generate(
    prompt: &[u32],
    cache: &KvCache,
    device: &Device,
    mut forward: impl FnMut(&Tensor, &Tensor) -> Result<Tensor>,
    mut take: impl FnMut(u32) -> Result<bool>,
) -> Result<()> {
    let mut tokens = Tensor::new(prompt, device)?.unsqueeze(0)?;
    loop {
        let positions = cache.advance(tokens.dim(1)?)?;
        tokens = forward(&tokens, &positions)?.argmax_keepdim(1)?;
        if !take(tokens.reshape(())?.to_scalar()?)? {
            return Ok(());
        }
    }
}
