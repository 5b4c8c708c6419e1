//! Stock decoders, and a UNet, in the shapes of published models, with made-up weights.

use std::io::Cursor;

use anyhow::Result;
use candle_core::quantized::gguf_file::{self, Value};
use candle_core::quantized::{GgmlDType, QTensor, ggml_file};
use candle_core::{DType, Device, Tensor};
use candle_nn::Activation;
use candle_transformers::models::stable_diffusion::unet_2d::{
    BlockConfig, UNet2DConditionModel, UNet2DConditionModelConfig,
};
use candle_transformers::models::{gemma3, mamba, qwen3, qwen3_moe};
use serde_json::{from_value, json};

use crate::seeded::seeded_weights;
use crate::stock::{self, Decoder, with_own_cache};

/// How many layers a model has, and how many tokens it knows.
pub type Size = (usize, usize);

/// SmolLM2-135M.
pub fn llama(device: &Device) -> Result<Decoder> {
    let config = from_value(json!({
        "hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152, "num_hidden_layers": 30,
        "num_attention_heads": 9, "num_key_value_heads": 3, "rms_norm_eps": 1e-5, "rope_theta": 100_000.0,
        "max_position_embeddings": 8192, "tie_word_embeddings": true,
    }))?;
    stock::llama(
        &seeded_weights(device.bf16_default_to_f32(), device),
        &config,
    )
}

/// Qwen3-0.6B's widths, with the settings of Qwen3-MoE too.
fn qwen3_config((layers, tokens): Size) -> serde_json::Value {
    json!({
        "vocab_size": tokens, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": layers,
        "num_attention_heads": 16, "head_dim": 128, "attention_bias": false, "num_key_value_heads": 8,
        "max_position_embeddings": 4096, "max_window_layers": layers, "tie_word_embeddings": true,
        "rope_theta": 1e6, "rms_norm_eps": 1e-6, "use_sliding_window": false, "hidden_act": "silu",
        "decoder_sparse_step": 1, "moe_intermediate_size": 256, "num_experts_per_tok": 2, "num_experts": 8,
        "norm_topk_prob": true,
    })
}

pub fn qwen3(size: Size, device: &Device) -> Result<Decoder> {
    let config = from_value(qwen3_config(size))?;
    let weights = seeded_weights(device.bf16_default_to_f32(), device);
    Ok(with_own_cache!(qwen3::ModelForCausalLM::new(
        &config, weights
    )?))
}

pub fn qwen3_moe(size: Size, device: &Device) -> Result<Decoder> {
    let config = from_value(qwen3_config(size))?;
    let weights = seeded_weights(device.bf16_default_to_f32(), device);
    Ok(with_own_cache!(qwen3_moe::ModelForCausalLM::new(
        &config, weights
    )?))
}

/// Qwen3-0.6B's widths in Q4_K, by way of a GGUF file in memory.
pub fn quantized_qwen3((layers, tokens): Size, device: &Device) -> Result<Decoder> {
    // Quantizing is slow, so every matrix repeats the blocks of one. Its odd length makes their rows differ.
    let source = seeded_weights(DType::F32, &Device::Cpu).get((1021, 1024), "source")?;
    let blocks = QTensor::quantize(&source, GgmlDType::Q4K)?
        .data()?
        .into_owned();
    let matrix = |rows: usize, columns: usize| {
        let len = rows * columns / GgmlDType::Q4K.block_size() * GgmlDType::Q4K.type_size();
        let bytes = blocks.repeat(len.div_ceil(blocks.len()));
        ggml_file::qtensor_from_ggml(
            GgmlDType::Q4K,
            &bytes[..len],
            vec![rows, columns],
            &Device::Cpu,
        )
    };
    let norm = |len| {
        QTensor::quantize(
            &Tensor::ones(len, DType::F32, &Device::Cpu)?,
            GgmlDType::F32,
        )
    };
    let mut tensors = vec![
        ("token_embd.weight".to_owned(), matrix(tokens, 1024)?),
        ("output_norm.weight".to_owned(), norm(1024)?),
    ];
    for layer in 0..layers {
        let parts = [
            ("attn_q", matrix(2048, 1024)?),
            ("attn_k", matrix(1024, 1024)?),
            ("attn_v", matrix(1024, 1024)?),
            ("attn_output", matrix(1024, 2048)?),
            ("ffn_gate", matrix(3072, 1024)?),
            ("ffn_up", matrix(3072, 1024)?),
            ("ffn_down", matrix(1024, 3072)?),
            ("attn_q_norm", norm(128)?),
            ("attn_k_norm", norm(128)?),
            ("attn_norm", norm(1024)?),
            ("ffn_norm", norm(1024)?),
        ];
        tensors.extend(parts.map(|(name, part)| (format!("blk.{layer}.{name}.weight"), part)));
    }
    let metadata = [
        ("general.architecture", &Value::String("qwen3".into())),
        ("qwen3.attention.head_count", &Value::U32(16)),
        ("qwen3.attention.head_count_kv", &Value::U32(8)),
        ("qwen3.attention.key_length", &Value::U32(128)),
        ("qwen3.attention.layer_norm_rms_epsilon", &Value::F32(1e-6)),
        ("qwen3.block_count", &Value::U32(layers as u32)),
        ("qwen3.context_length", &Value::U32(4096)),
        ("qwen3.embedding_length", &Value::U32(1024)),
        ("qwen3.rope.freq_base", &Value::F32(1e6)),
    ];
    let tensors: Vec<_> = tensors
        .iter()
        .map(|(name, tensor)| (name.as_str(), tensor))
        .collect();
    let mut file = Cursor::new(Vec::new());
    gguf_file::write(&mut file, &metadata, &tensors)?;
    file.set_position(0);
    Ok(stock::gguf(&mut file, device)?.0)
}

/// Gemma 3 270M's widths, with a window that is short enough to slide in a test.
pub fn gemma3((layers, tokens): Size, device: &Device) -> Result<Decoder> {
    let config = gemma3::Config {
        attention_bias: false,
        head_dim: 256,
        hidden_activation: Activation::GeluPytorchTanh,
        hidden_size: 640,
        intermediate_size: 2048,
        num_attention_heads: 4,
        num_hidden_layers: layers,
        num_key_value_heads: 1,
        rms_norm_eps: 1e-6,
        rope_theta: 1e6,
        rope_local_base_freq: 1e4,
        vocab_size: tokens,
        final_logit_softcapping: None,
        attn_logit_softcapping: None,
        query_pre_attn_scalar: 256,
        sliding_window: 32,
        sliding_window_pattern: 6,
        max_position_embeddings: 4096,
    };
    let weights = seeded_weights(device.bf16_default_to_f32(), device);
    Ok(with_own_cache!(gemma3::Model::new(
        false, &config, weights
    )?))
}

/// Mamba 130M's widths. The model takes one token at a time, also of a prompt.
pub fn mamba((layers, tokens): Size, device: &Device) -> Result<Decoder> {
    let config = mamba::Config {
        d_model: 768,
        n_layer: layers,
        vocab_size: tokens,
        pad_vocab_size_multiple: 8,
    };
    let model = mamba::Model::new(&config, seeded_weights(DType::F32, device))?;
    let device = device.clone();
    let new_state = move || mamba::State::new(1, &config, DType::F32, &device);
    let mut state = new_state()?;
    Ok(Box::new(move |tokens, position| {
        if position == 0 {
            state = new_state()?;
        }
        let last = tokens.dim(1)? - 1;
        for at in 0..last {
            model.forward(&tokens.get_on_dim(1, at)?, &mut state)?;
        }
        model.forward(&tokens.get_on_dim(1, last)?, &mut state)
    }))
}

/// A small UNet of Stable Diffusion's kind for images of four channels, and a text for it.
pub fn unet(device: &Device) -> Result<(UNet2DConditionModel, Tensor)> {
    let block = |out_channels, use_cross_attn| BlockConfig {
        out_channels,
        use_cross_attn,
        attention_head_dim: 4,
    };
    let config = UNet2DConditionModelConfig {
        blocks: vec![block(32, Some(1)), block(64, Some(1)), block(64, None)],
        layers_per_block: 1,
        cross_attention_dim: 48,
        ..Default::default()
    };
    let weights = seeded_weights(DType::F32, device);
    let unet = UNet2DConditionModel::new(weights.clone(), 4, 4, false, config)?;
    let text = weights.get((1, 12, 48), "text")?;
    Ok((unet, text))
}
