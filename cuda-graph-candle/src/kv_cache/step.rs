//! One call's use of a cache.

use std::sync::OnceLock;

use candle_core::{DType, Result, Tensor, bail};

use super::Shared;

/// Access to a [`KvCache`](crate::KvCache) for the tokens of one call, from [`KvCache::step`](crate::KvCache::step).
#[derive(Debug)]
pub struct KvStep<'a> {
    cache: &'a Shared,
    /// The position of each element of a layer's new keys.
    destinations: Tensor,
    /// The positions, in a shape that broadcasts against those of the cache.
    column: Tensor,
    /// The mask over the window.
    mask: Tensor,
    /// The mask over the whole capacity, if that is more than the window and has been asked for.
    whole_mask: OnceLock<Tensor>,
    /// The number of positions that attention reads.
    window: usize,
}

impl<'a> KvStep<'a> {
    pub(super) fn new(cache: &'a Shared, positions: &Tensor) -> Result<Self> {
        let keys = &cache.layers[0][0];
        let (rows, heads, capacity, head_size) = keys.dims4()?;
        let (tokens, column) = match *positions.dims() {
            [tokens] => (tokens, positions.reshape((tokens, 1))?),
            [given, tokens] if given == rows => (tokens, positions.reshape((rows, 1, tokens, 1))?),
            _ => bail!(
                "positions of shape {:?} do not suit a KV cache with {rows} rows",
                positions.shape()
            ),
        };
        if tokens > capacity {
            bail!("{tokens} tokens do not fit in a KV cache with room for {capacity}");
        }
        let destinations = column.broadcast_as((rows, heads, tokens, head_size))?;
        let window = cache.window_for(positions).unwrap_or(capacity);
        Ok(Self {
            cache,
            destinations: destinations.contiguous()?,
            mask: mask_over(window, cache, &column)?,
            whole_mask: OnceLock::new(),
            column,
            window,
        })
    }

    /// [Appends](Self::append) a layer's new keys and values, and lets each of `queries` attend to its row's tokens so far.
    /// The scores are divided by the square root of the head size.
    ///
    /// `queries` and the result have the shape `(rows, query heads, tokens, head size)`. There may be several query heads
    /// for each head of the cache, and neighbours share one, as with `repeat_kv`. The cache is never copied.
    ///
    /// It reads only a *window* of the cache: the smallest power of two, from 256 up, that covers the longest row. So a
    /// large capacity costs no time. [`Graphed`](crate::Graphed) makes a graph for each window by itself.
    pub fn attend(
        &self,
        layer: usize,
        queries: &Tensor,
        keys: &Tensor,
        values: &Tensor,
    ) -> Result<Tensor> {
        let (rows, heads, tokens, head_size) = self.destinations.dims4()?;
        let query_heads = queries.dims4()?.1;
        if queries.dims() != [rows, query_heads, tokens, head_size] || query_heads % heads != 0 {
            bail!(
                "the KV cache takes queries of shape [{rows}, a multiple of {heads}, {tokens}, {head_size}] at this step, not {:?}",
                queries.shape()
            );
        }
        let (keys, values) = self.append(layer, keys, values)?;
        let keys = keys.narrow(2, 0, self.window)?;
        let values = values.narrow(2, 0, self.window)?;
        // The heads that share a head of the cache are stacked as rows of one matrix.
        let stacked = query_heads / heads * tokens;
        let scores = queries
            .reshape((rows, heads, stacked, head_size))?
            .matmul(&keys.t()?)?;
        let scores = (scores / (head_size as f64).sqrt())?
            .reshape((rows, query_heads, tokens, self.window))?
            .broadcast_add(&self.mask)?;
        let shares = candle_nn::ops::softmax_last_dim(&scores)?.reshape((
            rows,
            heads,
            stacked,
            self.window,
        ))?;
        shares.matmul(&values)?.reshape(queries.shape())
    }

    /// Writes a layer's new keys and values, each of shape `(rows, heads, tokens, head size)`, for attention of your own.
    /// Returns all of that layer's keys and values, over the whole capacity. The results are the cache's own tensors,
    /// which later steps change.
    pub fn append(&self, layer: usize, keys: &Tensor, values: &Tensor) -> Result<(Tensor, Tensor)> {
        let layers = &self.cache.layers;
        let Some([all_keys, all_values]) = layers.get(layer) else {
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

    /// The mask to add to the scores of your own attention. It is 0 at the positions that a token may attend to, and
    /// minus infinity at later and empty ones. Its shape is `(tokens, capacity)`, or `(rows, 1, tokens, capacity)` if
    /// each row has its own positions.
    ///
    /// If there is no memory for it, that is logged, and the result is too narrow to be added to the scores.
    pub fn mask(&self) -> &Tensor {
        let capacity = self.cache.positions.elem_count();
        if self.window == capacity {
            return &self.mask;
        }
        self.whole_mask.get_or_init(|| {
            mask_over(capacity, self.cache, &self.column).unwrap_or_else(|error| {
                log::error!("a KV cache cannot make its mask: {error}");
                self.mask.clone()
            })
        })
    }
}

/// The mask over the first `len` positions.
fn mask_over(len: usize, cache: &Shared, column: &Tensor) -> Result<Tensor> {
    let visible = cache.positions.narrow(0, 0, len)?.broadcast_le(column)?;
    // The logarithm of 1 is 0, and that of 0 is minus infinity.
    visible
        .to_dtype(DType::F32)?
        .log()?
        .to_dtype(cache.layers[0][0].dtype())
}
