//! Stock models that are functions of one tensor, in the shapes of published ones, with made-up weights.

use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor};
use candle_transformers::models::clip::text_model::{ClipTextConfig, ClipTextTransformer};
use candle_transformers::models::{modernbert, resnet, t5, vit};
use serde_json::{from_value, json};

use crate::seeded::seeded_weights;

pub type Forward = Box<dyn FnMut(&Tensor) -> candle_core::Result<Tensor> + Send>;

pub struct Encoder {
    pub forward: Forward,
    /// Gives another input each time.
    pub input: Box<dyn FnMut() -> candle_core::Result<Tensor>>,
}

impl Encoder {
    pub fn of_tokens(
        shape: (usize, usize),
        device: &Device,
        forward: impl FnMut(&Tensor) -> candle_core::Result<Tensor> + Send + 'static,
    ) -> Self {
        let device = device.clone();
        let mut random = fastrand::Rng::with_seed(1);
        let input = move || {
            Tensor::from_iter(
                (0..shape.0 * shape.1).map(|_| random.u32(1000..4000)),
                &device,
            )?
            .reshape(shape)
        };
        Self {
            forward: Box::new(forward),
            input: Box::new(input),
        }
    }

    pub fn of_images(
        shape: (usize, usize, usize, usize),
        device: &Device,
        forward: impl FnMut(&Tensor) -> candle_core::Result<Tensor> + Send + 'static,
    ) -> Self {
        let device = device.clone();
        let mut random = fastrand::Rng::with_seed(1);
        let len = shape.0 * shape.1 * shape.2 * shape.3;
        let input = move || {
            Tensor::from_iter((0..len).map(|_| random.f32() - 0.5), &device)?.reshape(shape)
        };
        Self {
            forward: Box::new(forward),
            input: Box::new(input),
        }
    }
}

/// The first 6 layers of ModernBERT-base, at 128 tokens.
pub fn modernbert(device: &Device) -> Result<Encoder> {
    let config = from_value(json!({
        "vocab_size": 4096, "hidden_size": 768, "num_hidden_layers": 6, "num_attention_heads": 12,
        "intermediate_size": 1152, "max_position_embeddings": 512, "layer_norm_eps": 1e-5, "pad_token_id": 0,
        "global_attn_every_n_layers": 3, "global_rope_theta": 160_000.0, "local_attention": 128,
        "local_rope_theta": 10_000.0,
    }))?;
    let model = modernbert::ModernBert::load(seeded_weights(DType::F32, device), &config)?;
    Ok(Encoder::of_tokens((1, 128), device, move |ids| {
        model.forward(ids, &ids.ones_like()?)
    }))
}

/// The encoder of T5-small, at 64 tokens.
pub fn t5(device: &Device) -> Result<Encoder> {
    let config = t5::Config {
        vocab_size: 4096,
        use_cache: false,
        ..Default::default()
    };
    let mut model = t5::T5EncoderModel::load(seeded_weights(DType::F32, device), &config)?;
    Ok(Encoder::of_tokens((1, 64), device, move |ids| {
        model.forward(ids)
    }))
}

/// The first 6 layers of CLIP's text tower, at 77 tokens.
pub fn clip_text(device: &Device) -> Result<Encoder> {
    let config = ClipTextConfig {
        vocab_size: 4096,
        num_hidden_layers: 6,
        ..ClipTextConfig::vit_base_patch32()
    };
    let model = ClipTextTransformer::new(seeded_weights(DType::F32, device), &config)?;
    Ok(Encoder::of_tokens((1, 77), device, move |ids| {
        model.forward_with_mask(ids, usize::MAX)
    }))
}

/// The first 4 layers of ViT-base, for one image.
pub fn vit(device: &Device) -> Result<Encoder> {
    let config = vit::Config {
        num_hidden_layers: 4,
        ..vit::Config::vit_base_patch16_224()
    };
    let model = vit::Model::new(&config, 1000, seeded_weights(DType::F32, device))?;
    Ok(Encoder::of_images((1, 3, 224, 224), device, move |image| {
        model.forward(image)
    }))
}

/// ResNet-18, for one image.
pub fn resnet(device: &Device) -> Result<Encoder> {
    let model = resnet::resnet18(1000, seeded_weights(DType::F32, device))?;
    Ok(Encoder::of_images((1, 3, 224, 224), device, move |image| {
        model.forward(image)
    }))
}

/// One convolution, which is cuDNN's if candle has that feature.
pub fn convolution(device: &Device) -> Result<Encoder> {
    let config = candle_nn::Conv2dConfig {
        padding: 1,
        ..Default::default()
    };
    let layer = candle_nn::conv2d(16, 32, 3, config, seeded_weights(DType::F32, device))?;
    Ok(Encoder::of_images((4, 16, 32, 32), device, move |images| {
        layer.forward(images)?.relu()
    }))
}
