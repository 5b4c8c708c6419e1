//! Made-up weights of any shape, for timing a model whose real ones are not at hand.

use std::hash::{DefaultHasher, Hash, Hasher};

use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

/// The same weights on every run.
pub fn seeded_weights(dtype: DType, device: &Device) -> VarBuilder<'static> {
    VarBuilder::from_backend(Box::new(Seeded), dtype, device.clone())
}

struct Seeded;

impl SimpleBackend for Seeded {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        _: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        if shape.rank() < 2 {
            return Tensor::ones(shape, dtype, device);
        }
        let columns: usize = shape.dims()[1..].iter().product();
        let mut hasher = DefaultHasher::new();
        name.hash(&mut hasher);
        let mut random = fastrand::Rng::with_seed(hasher.finish());
        // At this scale a product is about as large as its input.
        let scale = (12.0 / columns as f32).sqrt();
        let values = (0..shape.elem_count()).map(|_| (random.f32() - 0.5) * scale);
        Tensor::from_iter(values, device)?
            .reshape(shape)?
            .to_dtype(dtype)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> Result<Tensor> {
        bail!("the shape of {name} is needed to make it up")
    }

    fn contains_tensor(&self, _: &str) -> bool {
        true
    }
}
