//! Rounding sizes, so that a few graphs serve them all.

use crate::error::{Result, bail};

/// Rounds sizes up to a few fixed ones, so that a few graphs serve them all.
///
/// ```
/// let batches = cuda_graph::Buckets::powers_of_two(48);
/// assert_eq!(batches.sizes(), [1, 2, 4, 8, 16, 32, 48]);
/// assert_eq!(batches.round_up(5), Some(8));
/// assert_eq!(batches.round_up(49), None);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Buckets(Vec<usize>);

impl Buckets {
    /// Creates a bucket for each of these sizes, which may be in any order.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `sizes` is empty.
    pub fn new(sizes: impl IntoIterator<Item = usize>) -> Result<Self> {
        let mut sizes: Vec<_> = sizes.into_iter().collect();
        if sizes.is_empty() {
            bail!(InvalidArgument, "there must be at least one bucket");
        }
        sizes.sort_unstable();
        sizes.dedup();
        Ok(Self(sizes))
    }

    /// Creates a bucket for each power of two below `largest`, and one for `largest` itself.
    pub fn powers_of_two(largest: usize) -> Self {
        Self(
            (0..usize::BITS)
                .map(|power| 1 << power)
                .take_while(|&size| size < largest)
                .chain([largest])
                .collect(),
        )
    }

    /// The smallest bucket that holds `size`, if any does.
    pub fn round_up(&self, size: usize) -> Option<usize> {
        self.0
            .get(self.0.partition_point(|&bucket| bucket < size))
            .copied()
    }

    /// The sizes, from small to large.
    pub fn sizes(&self) -> &[usize] {
        &self.0
    }
}
