//! A decoder's cache of a fixed size.

mod reservations;
mod rows;
mod step;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use candle_core::{DType, Device, Result, Shape, Tensor, TensorId, bail};

use crate::lock;
pub(crate) use reservations::Reservations;
#[cfg(feature = "cuda")]
pub(crate) use reservations::with_windows;
use rows::Rows;
pub use step::KvStep;

/// A decoder's keys and values in tensors of a fixed size, so that its steps have the same shapes.
///
/// Outside the function that [`Graphed`](crate::Graphed) wraps, [`advance`](Self::advance) or
/// [`advance_rows`](Self::advance_rows) gives the next tokens' positions as a tensor. Pass that very tensor in as an
/// input. Inside the function, [`step`](Self::step) uses the positions to write to the cache and to attend. A clone
/// refers to the same cache, so keep one clone outside and move one into the function.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use cuda_graph_candle::{Graphed, KvCache};
///
/// let device = Device::cuda_if_available(0)?;
/// // One layer, with 2 rows, 1 head of keys, room for 4 tokens, and 8 numbers for each head.
/// let cache = KvCache::new(1, (2, 1, 4, 8), DType::F32, &device)?;
/// let inner = cache.clone();
/// let attend = move |[queries, x, positions]: [&Tensor; 3]| inner.step(positions)?.attend(0, queries, x, x);
/// // SAFETY: all that varies is in the inputs, and in the cache, which is updated in place.
/// let attend = unsafe { Graphed::new(&device, attend) }?;
/// let queries = Tensor::ones((2, 3, 1, 8), DType::F32, &device)?;
/// let x = Tensor::ones((2, 1, 1, 8), DType::F32, &device)?;
/// for counts in [[1, 0], [1, 1], [1, 1]] {
///     assert_eq!(attend.call([&queries, &x, &cache.advance_rows(&counts)?])?.dims(), [2, 3, 1, 8]);
/// }
/// assert_eq!(cache.row_lens(), [3, 2]);
/// cache.truncate_row(0, 0)?; // another sequence can now take that row
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct KvCache(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    /// A number that no other cache ever has.
    id: u64,
    /// The keys and the values of each layer.
    layers: Vec<[Tensor; 2]>,
    /// Every position, from 0 up to the capacity.
    positions: Tensor,
    rows: Mutex<Rows>,
    /// The positions that the cache has given out lately, the last at the end.
    published: Mutex<Vec<TensorId>>,
}

impl KvCache {
    /// Creates an empty cache. Each layer's keys and values have the shape `(rows, heads, capacity, head size)`, and
    /// each row holds one sequence.
    pub fn new(
        layers: usize,
        shape: impl Into<Shape>,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        static LAST_ID: AtomicU64 = AtomicU64::new(0);
        let shape = shape.into();
        let (rows, _, capacity, _) = shape.dims4()?;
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
        let layers = (0..layers).map(|_| Ok([zeros()?, zeros()?]));
        Ok(Self(Arc::new(Shared {
            id: LAST_ID.fetch_add(1, Ordering::Relaxed),
            layers: layers.collect::<Result<_>>()?,
            positions: Tensor::arange(0, end, device)?,
            rows: Mutex::new(Rows::new(rows, capacity)),
            published: Mutex::default(),
        })))
    }

    /// How many tokens each row has room for.
    pub fn capacity(&self) -> usize {
        self.0.positions.elem_count()
    }

    /// How many tokens the longest row has.
    pub fn len(&self) -> usize {
        lock(&self.0.rows).lens().max().unwrap_or(0)
    }

    /// How many tokens each row has.
    pub fn row_lens(&self) -> Vec<usize> {
        lock(&self.0.rows).lens().collect()
    }

    /// Whether the cache has no tokens.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Reserves the positions of the next `tokens` tokens in every row, and returns them as a vector of `u32`.
    /// Call this outside the wrapped function.
    ///
    /// If a call of a [`Graphed`](crate::Graphed) with these positions fails, the next reservation starts at them again.
    /// Until then [`len`](Self::len) still counts them.
    ///
    /// # Errors
    ///
    /// If the tokens do not fit, or the rows differ in length. The cache is then unchanged.
    pub fn advance(&self, tokens: usize) -> Result<Tensor> {
        let counts = vec![tokens; self.row_count()?];
        self.reserve(&counts, |starts| {
            if starts.iter().any(|&start| start != starts[0]) {
                bail!("the rows of this KV cache hold {starts:?} tokens, so they share no positions; use advance_rows");
            }
            self.0.positions.narrow(0, starts[0], tokens)
        })
    }

    /// [Reserves](Self::advance) positions for so many tokens in each row, and returns them with the shape
    /// `(rows, most tokens)`.
    ///
    /// A row with fewer tokens, or with none, is padded at its *start*. Give the model any token there: no real token
    /// attends to it. Every row needs room for its padding too.
    pub fn advance_rows(&self, counts: &[usize]) -> Result<Tensor> {
        let tokens = counts.iter().copied().max().unwrap_or(0);
        self.reserve(counts, |starts| {
            // The padding gets the positions after the real tokens, which hides it from them.
            let row =
                |(&start, &count)| (start + count..start + tokens).chain(start..start + count);
            let positions = starts
                .iter()
                .zip(counts)
                .flat_map(row)
                .map(|position: usize| position as u32);
            Tensor::from_vec(
                positions.collect(),
                (counts.len(), tokens),
                self.0.positions.device(),
            )
        })
    }

    fn row_count(&self) -> Result<usize> {
        self.0.layers[0][0].dim(0)
    }

    /// Takes room for `counts` more tokens. `positions` is given where each row's room starts, and makes the result.
    fn reserve(
        &self,
        counts: &[usize],
        positions: impl FnOnce(&[usize]) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let mut rows = lock(&self.0.rows);
        let starts = rows.starts_for(counts)?;
        let positions = positions(&starts)?;
        rows.reserve(&starts, counts);
        self.0.publish(&positions);
        Ok(positions)
    }

    /// Forgets all but the first `len` tokens of every row. With 0 the cache starts anew, and the same graphs still work.
    ///
    /// It waits for this thread's GPU work, so that any thread may make the next call.
    pub fn truncate(&self, len: usize) -> Result<()> {
        self.truncate_rows(0..self.row_count()?, len)
    }

    /// [Truncates](Self::truncate) one row.
    pub fn truncate_row(&self, row: usize, len: usize) -> Result<()> {
        self.truncate_rows([row], len)
    }

    fn truncate_rows(&self, range: impl IntoIterator<Item = usize>, len: usize) -> Result<()> {
        let mut rows = lock(&self.0.rows);
        let window = rows.window();
        for row in range {
            let stale = rows.truncate(row, len)?;
            if rows.window() < window {
                self.0.forget_positions();
            }
            if stale.is_empty() {
                continue;
            }
            // The mask gives stale positions a weight of zero, but zero times a NaN would still be NaN.
            for tensor in self.0.layers.iter().flatten() {
                tensor
                    .narrow(0, row, 1)?
                    .narrow(2, stale.start, stale.len())?
                    .zero_set()?;
            }
        }
        self.0.positions.device().synchronize()
    }

    /// Prepares one call's use of the cache. `positions` is from [`advance`](Self::advance) or
    /// [`advance_rows`](Self::advance_rows).
    ///
    /// If `positions` comes from elsewhere, attention reads the whole capacity, and a position past it is an index out
    /// of range. In candle that is an error on a CPU, and a fault on a GPU.
    pub fn step(&self, positions: &Tensor) -> Result<KvStep<'_>> {
        KvStep::new(&self.0, positions)
    }
}
