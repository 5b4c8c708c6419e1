//! The models that are timed, and their inputs.

use std::sync::Arc;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use cuda_graph_candle::{Graphed, KvCache, Options};

use crate::common::load_config;
use crate::decoder::{self, Decoder};
use crate::encoder;
use crate::seeded::seeded_weights;

pub type Model<const N: usize> =
    Arc<dyn Fn([&Tensor; N]) -> candle_core::Result<Tensor> + Send + Sync>;

/// MiniLM with its real weights.
pub fn minilm(device: &Device) -> Result<Model<3>> {
    let bert = encoder::load_bert(encoder::MODEL, device)?;
    Ok(Arc::new(move |[ids, types, mask]| {
        bert.forward(ids, types, Some(mask))
    }))
}

pub fn minilm_inputs(
    shape: (usize, usize),
    random: &mut fastrand::Rng,
    device: &Device,
) -> Result<[Tensor; 3]> {
    let ids = (0..shape.0 * shape.1).map(|_| random.u32(1000..4000));
    let types = Tensor::zeros(shape, DType::U32, device)?;
    let mask = types.ones_like()?;
    Ok([Tensor::from_vec(ids.collect(), shape, device)?, types, mask])
}

/// One step of a decoder in SmolLM2-135M's shape, in bf16 with made-up weights. Running a step again writes the
/// same keys and values again, so the ways to run it can share one cache.
pub fn decoder(capacity: usize, device: &Device) -> Result<(Model<2>, KvCache)> {
    let weights = seeded_weights(DType::BF16, device);
    let config = load_config(decoder::MODEL)?;
    let decoder = Decoder::load(&weights, &config, 1, capacity)?;
    let cache = decoder.cache.clone();
    Ok((
        Arc::new(move |[tokens, at]| decoder.forward(tokens, at)),
        cache,
    ))
}

pub fn wrap<const N: usize>(
    model: &Model<N>,
    device: &Device,
    options: Options,
) -> Result<Graphed<N>> {
    let model = model.clone();
    // SAFETY: each model's work depends only on its inputs and on a cache that it updates in place, and the closure
    // shares its weights.
    Ok(unsafe { Graphed::with_options(device, options, move |inputs| model(inputs)) }?)
}
