//! [`KvCache`].

use std::sync::{Arc, Mutex};

use candle_core::{DType, Device, Result, Shape, Tensor, bail};

use crate::lock;

/// A decoder's keys and values in tensors of a fixed size, so that every step has the same shapes.
///
/// Outside the function that [`Graphed`](crate::Graphed) wraps, [`advance`](Self::advance) gives
/// the next tokens' positions as a tensor. Pass that tensor in as an input. Inside the function,
/// [`step`](Self::step) turns the positions into the writes to the cache and the attention mask. A
/// clone refers to the same cache, so keep one clone outside and move one into the function.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use cuda_graph_candle::{Graphed, KvCache};
///
/// let device = Device::cuda_if_available(0)?;
/// // One layer, with a batch of 1, 2 heads, room for 4 tokens, and 8 numbers for each head.
/// let cache = KvCache::new(1, (1, 2, 4, 8), DType::F32, &device)?;
/// let inner = cache.clone();
/// let attend = move |[x, positions]: [&Tensor; 2]| {
///     let step = inner.step(positions)?;
///     let (keys, values) = step.append(0, x, x)?;
///     let scores = x.matmul(&keys.t()?)?.broadcast_add(step.mask())?;
///     candle_nn::ops::softmax_last_dim(&scores)?.matmul(&values)
/// };
/// // SAFETY: all that varies is in the inputs, and in the cache, which is updated in place.
/// let attend = unsafe { Graphed::new(&device, attend) }?;
/// let x = Tensor::ones((1, 2, 1, 8), DType::F32, &device)?;
/// for _ in 0..4 {
///     assert_eq!(attend.call([&x, &cache.advance(1)?])?.dims(), [1, 2, 1, 8]);
/// }
/// assert!(cache.advance(1).is_err());
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct KvCache(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    /// The keys and the values of each layer.
    layers: Vec<(Tensor, Tensor)>,
    /// Every position, from 0 up to the capacity.
    positions: Tensor,
    len: Mutex<usize>,
}

/// Access to a [`KvCache`] for the tokens of one call, from [`KvCache::step`].
#[derive(Debug)]
pub struct KvStep<'a> {
    cache: &'a KvCache,
    /// The position of each element of a layer's new keys.
    destinations: Tensor,
    mask: Tensor,
}

impl KvCache {
    /// Creates an empty cache. Each layer's keys and values have the shape
    /// `(batch, heads, capacity, head size)`.
    ///
    /// Attention reads the whole capacity at every step, so ask for no more than you need.
    pub fn new(
        layers: usize,
        shape: impl Into<Shape>,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        let shape = shape.into();
        let (_, _, capacity, _) = shape.dims4()?;
        let Ok(end) = u32::try_from(capacity) else {
            bail!(
                "a KV cache holds at most {} tokens, not {capacity}",
                u32::MAX
            );
        };
        if layers == 0 || shape.dims().contains(&0) {
            bail!("a KV cache of {layers} layers of shape {shape:?} could hold nothing");
        }
        let zeros = || Tensor::zeros(&shape, dtype, device);
        let layers = (0..layers).map(|_| Ok((zeros()?, zeros()?)));
        Ok(Self(Arc::new(Shared {
            layers: layers.collect::<Result<_>>()?,
            positions: Tensor::arange(0, end, device)?,
            len: Mutex::new(0),
        })))
    }

    /// How many tokens the cache has room for.
    pub fn capacity(&self) -> usize {
        self.0.positions.elem_count()
    }

    /// How many tokens are in the cache, which is how many positions [`advance`](Self::advance) has
    /// given out.
    pub fn len(&self) -> usize {
        *lock(&self.0.len)
    }

    /// Whether the cache has no tokens.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Reserves the positions of the next `tokens` tokens, and returns them as a vector of `u32`.
    /// Call this outside the wrapped function.
    ///
    /// # Errors
    ///
    /// If the tokens do not fit. The cache is then unchanged.
    pub fn advance(&self, tokens: usize) -> Result<Tensor> {
        let (mut len, capacity) = (lock(&self.0.len), self.capacity());
        if tokens > capacity - *len {
            bail!(
                "{tokens} more tokens do not fit in a KV cache that holds {len} of {capacity}; \
                 truncate it, or make a larger one"
            );
        }
        let positions = self.0.positions.narrow(0, *len, tokens)?;
        *len += tokens;
        Ok(positions)
    }

    /// Forgets all but the first `len` tokens. With 0 the cache starts a new sequence, and the same
    /// graphs still work.
    pub fn truncate(&self, len: usize) -> Result<()> {
        let mut held = lock(&self.0.len);
        if len < *held {
            // The mask gives them a weight of zero, but zero times a NaN would still be NaN.
            for tensor in self
                .0
                .layers
                .iter()
                .flat_map(|(keys, values)| [keys, values])
            {
                tensor.narrow(2, len, *held - len)?.zero_set()?;
            }
            *held = len;
        }
        Ok(())
    }

    /// Prepares one call's use of the cache. `positions` is from [`advance`](Self::advance).
    ///
    /// If `positions` comes from elsewhere, a position past the capacity is an index out of range.
    /// In candle that is an error on a CPU, and a fault on a GPU.
    pub fn step(&self, positions: &Tensor) -> Result<KvStep<'_>> {
        let (keys, tokens) = (&self.0.layers[0].0, positions.dims1()?);
        let (batch, heads, capacity, head_size) = keys.dims4()?;
        if tokens > capacity {
            bail!("{tokens} tokens do not fit in a KV cache with room for {capacity}");
        }
        let column = positions.reshape((tokens, 1))?;
        let destinations = column.broadcast_as((batch, heads, tokens, head_size))?;
        let visible = self.0.positions.broadcast_le(&column)?;
        Ok(KvStep {
            cache: self,
            destinations: destinations.contiguous()?,
            // The logarithm of 1 is 0, and that of 0 is minus infinity.
            mask: visible
                .to_dtype(DType::F32)?
                .log()?
                .to_dtype(keys.dtype())?,
        })
    }
}

impl KvStep<'_> {
    /// Writes a layer's new keys and values, each of shape `(batch, heads, tokens, head size)`.
    /// Returns all of that layer's keys and values, over the whole capacity. The results are the
    /// cache's own tensors, which later steps change.
    pub fn append(&self, layer: usize, keys: &Tensor, values: &Tensor) -> Result<(Tensor, Tensor)> {
        let layers = &self.cache.0.layers;
        let Some((all_keys, all_values)) = layers.get(layer) else {
            bail!(
                "there is no layer {layer} in a KV cache of {}",
                layers.len()
            );
        };
        let (shape, dtype) = (self.destinations.shape(), all_keys.dtype());
        for new in [keys, values] {
            if (new.shape(), new.dtype()) != (shape, dtype) {
                bail!(
                    "the KV cache takes {dtype:?} {shape:?} at this step, not {:?} {:?}",
                    new.dtype(),
                    new.shape()
                );
            }
        }
        all_keys.scatter_set(&self.destinations, &keys.contiguous()?, 2)?;
        all_values.scatter_set(&self.destinations, &values.contiguous()?, 2)?;
        Ok((all_keys.clone(), all_values.clone()))
    }

    /// The mask to add to the attention scores, of shape `(tokens, capacity)`. It is 0 at the
    /// positions that a token may attend to, and minus infinity at later and empty positions.
    pub fn mask(&self) -> &Tensor {
        &self.mask
    }
}
