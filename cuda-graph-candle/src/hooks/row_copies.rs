//! Makes one launch of neighbouring copies of rows.
//!
//! `Tensor::cat` launches candle's `copy2d` once for each part. A stock decoder joins its cache and repeats its heads that
//! way, so those copies are a third of its launches. They grow with each token, so they are also most of its patches.

use std::ptr;

use cuda_graph::sys::cudaMemcpyKind;
use cuda_graph::{Kernel, LaunchConfig, Result, Stream};
use rustc_hash::FxHashMap;

use super::chunk::Chunk;
use super::transfers::Transfers;
use super::{Address, cuda};
use crate::program::word_at;

/// The length of `RowCopies` in `kernels/transfers.cu`, and the words of each copy there.
const MOST_COPIES: usize = 8;
const WORDS: usize = 5;

/// The widest load that the kernel has.
const WIDEST_UNIT: u64 = 16;

/// Rows of memory that lie at equal distances. All sizes are in bytes.
#[derive(Clone, Copy, Debug)]
struct Rows {
    start: Address,
    pitch: u64,
    width: u64,
    height: u64,
}

impl Rows {
    fn end(&self) -> Address {
        self.start + (self.height - 1) * self.pitch + self.width
    }

    /// Whether they are sure to share no byte: they lie apart, or are different columns of one matrix.
    fn avoid(&self, other: &Self) -> bool {
        let (low, high) = if self.start <= other.start {
            (self, other)
        } else {
            (other, self)
        };
        let column = (high.start - low.start).checked_rem(low.pitch);
        let lies_beside = |column| low.width <= column && column + high.width <= low.pitch;
        low.end() <= high.start || (low.pitch == high.pitch && column.is_some_and(lies_beside))
    }
}

#[derive(Clone, Copy)]
pub(super) struct RowCopy {
    source: Rows,
    target: Rows,
}

impl RowCopy {
    /// What a launch of `copy2d` does with elements of this `size`. Gives `None` if it copies nothing, if its threads are
    /// not as candle arranges them, or if its 32-bit indices would overflow.
    pub(super) fn of(config: LaunchConfig, arguments: &[u8], size: usize) -> Option<Self> {
        let (numbers, _) = arguments.get(16..)?.as_chunks();
        let numbers = <[[u8; 4]; 4]>::try_from(numbers).ok()?;
        let [height, width, from, to] = numbers.map(|one| u64::from(u32::from_ne_bytes(one)));
        let ([blocks, 1, 1], [threads, 1, 1]) = (config.grid_dim().get(), config.block_dim().get())
        else {
            return None;
        };
        let is_plain = (1..=u64::from(blocks) * u64::from(threads)).contains(&(height * width))
            && height * width.max(from).max(to) <= u32::MAX.into();
        let rows = |at, pitch| Rows {
            start: word_at(arguments, at),
            pitch: pitch * size as u64,
            width: width * size as u64,
            height,
        };
        is_plain.then(|| Self {
            source: rows(0, from),
            target: rows(8, to),
        })
    }

    /// Whether the two give the same result in any order.
    fn is_independent_of(&self, other: &Self) -> bool {
        self.target.avoid(&other.target)
            && self.target.avoid(&other.source)
            && self.source.avoid(&other.target)
    }

    /// How many bytes each thread moves at a time. It is at least an element.
    fn unit(&self) -> u64 {
        let Self { source, target } = self;
        let sizes = source.start | source.pitch | target.start | target.pitch | target.width;
        1 << (sizes | WIDEST_UNIT).trailing_zeros()
    }

    fn units(&self) -> u64 {
        self.target.height * self.target.width / self.unit()
    }

    fn words(&self) -> [u64; WORDS] {
        let (Self { source, target }, unit) = (self, self.unit());
        let pair = |low: u64, high: u64| high << 32 | low;
        [
            target.start,
            source.start,
            pair(target.pitch / unit, source.pitch / unit),
            pair(target.width / unit, self.units()),
            unit,
        ]
    }
}

pub(super) struct RowCopies {
    kernel: Kernel,
    /// The copies of the latest launch of `kernel`.
    latest: Vec<RowCopy>,
    /// Whether each of candle's kernels that has come does what [`RowCopy::of`] says.
    verdicts: FxHashMap<usize, bool>,
}

impl RowCopies {
    pub(super) fn new(transfers: &Transfers) -> Self {
        Self {
            kernel: transfers.copy_rows.clone(),
            latest: Vec::new(),
            verdicts: FxHashMap::default(),
        }
    }

    pub(super) fn forget_kernels(&mut self) {
        self.verdicts.clear();
    }

    /// Whether our kernel can stand in for this `copy2d`, or `None` until that has been [tried](Self::try_out).
    pub(super) fn verdict(&self, original: &Kernel) -> Option<bool> {
        self.verdicts.get(&(original.as_raw() as usize)).copied()
    }

    /// Runs a `copy2d`, which a later release of candle may have changed, and waits for `stream`. After an error, such
    /// as a full GPU, the next copy tries again.
    pub(super) fn try_out(&mut self, original: &Kernel, size: usize, stream: &Stream) {
        if let Ok(verdict) = copies_rows(original, size, stream) {
            self.verdicts.insert(original.as_raw() as usize, verdict);
        }
    }

    /// Adds `copy` to the last launch of `chunk` if it can run beside that, and otherwise adds a launch.
    pub(super) fn add_to(&mut self, chunk: &mut Chunk, copy: RowCopy) {
        if chunk.ends_with(&self.kernel)
            && self.latest.len() < MOST_COPIES
            && self.latest.iter().all(|one| one.is_independent_of(&copy))
        {
            chunk.pop();
        } else {
            self.latest.clear();
        }
        self.latest.push(copy);
        let (mut argument, mut most_units) = ([[[0; 8]; WORDS]; MOST_COPIES], 0);
        for (place, copy) in argument.iter_mut().zip(&self.latest) {
            *place = copy.words().map(u64::to_ne_bytes);
            most_units = most_units.max(copy.units());
        }
        let one = LaunchConfig::for_elements(Transfers::MOST_THREADS.min(most_units as usize));
        let grid = [one.grid_dim().get()[0], self.latest.len() as u32, 1];
        let config = LaunchConfig::new(grid, one.block_dim());
        chunk.push(
            &self.kernel,
            config,
            [argument.as_flattened().as_flattened()],
        );
    }
}

/// Whether `original` copies rows of elements of this `size` as expected, given four different sizes.
fn copies_rows(original: &Kernel, size: usize, stream: &Stream) -> Result<bool> {
    // The source and then the target. Each is large enough however the kernel takes its sizes.
    const HALF: usize = 256;
    let mut bytes: [u8; 2 * HALF] =
        std::array::from_fn(|at| if at < HALF { at as u8 | 1 << 7 } else { 0 });
    let mut expected = bytes;
    for row in 0..2 {
        expected.copy_within(4 * row * size..(4 * row + 3) * size, HALF + 5 * row * size);
    }
    let (raw, host, mut block) = (stream.as_raw(), bytes.as_mut_ptr().cast(), ptr::null_mut());
    // SAFETY: both blocks have that many bytes, and a copy of pageable memory is done with it when it returns. The
    // kernel is candle's of that name. The block comes from candle's pool, so that no other pool is left holding memory.
    unsafe {
        cuda!(cudaMallocAsync(&mut block, 2 * HALF, raw))?;
        let copy = |to, from| {
            cuda!(cudaMemcpyAsync(
                to,
                from,
                2 * HALF,
                cudaMemcpyKind::cudaMemcpyDefault,
                raw
            ))
        };
        let arguments = (block.addr(), block.addr() + HALF, 2u32, 3u32, 4u32, 5u32);
        let ran = copy(block, host)
            .and_then(|()| {
                stream
                    .queue()
                    .launch(original, LaunchConfig::new(1, 32), arguments)
            })
            .and_then(|_| copy(host, block));
        ran.and(cuda!(cudaFreeAsync(block, raw)))?;
    }
    Ok(bytes == expected)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn rows_that_are_said_to_avoid_each_other_share_no_byte() {
        let (mut random, mut interleaved) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..20_000 {
            let [a, b] = [(); 2].map(|()| Rows {
                start: random.u64(..24),
                pitch: random.u64(..7),
                width: random.u64(1..5),
                height: random.u64(1..5),
            });
            let [of_a, of_b] = [a, b].map(|rows| {
                let starts = (0..rows.height).map(|row| rows.start + row * rows.pitch);
                BTreeSet::from_iter(starts.flat_map(|start| start..start + rows.width))
            });
            assert!(!a.avoid(&b) || of_a.is_disjoint(&of_b), "{a:?} {b:?}");
            interleaved += usize::from(a.avoid(&b) && a.start < b.end() && b.start < a.end());
        }
        assert!(interleaved > 50, "{interleaved}");
    }
}
