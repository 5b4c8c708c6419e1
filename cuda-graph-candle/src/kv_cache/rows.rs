//! Which positions of each row are taken. This is plain data, with no tensor.

use std::ops::Range;

use candle_core::{Result, bail};

/// Attention reads at least so many positions, since fewer would be no faster.
const SMALLEST_WINDOW: usize = 256;

#[derive(Clone, Copy, Debug, Default)]
struct Row {
    len: usize,
    /// The row's length before the last reservation.
    earlier_len: usize,
    /// The end of all that may have been written, which padding can put past its length.
    written: usize,
}

#[derive(Debug)]
pub(super) struct Rows {
    rows: Vec<Row>,
    capacity: usize,
    /// Whether the call that was given the last reservation has failed, so that its positions are free again.
    pub(super) has_failed: bool,
}

impl Rows {
    pub(super) fn new(rows: usize, capacity: usize) -> Self {
        Self {
            rows: vec![Row::default(); rows],
            capacity,
            has_failed: false,
        }
    }

    pub(super) fn lens(&self) -> impl Iterator<Item = usize> {
        self.rows.iter().map(|row| row.len)
    }

    /// Where each row's next token goes.
    fn starts(&self) -> impl Iterator<Item = usize> {
        (self.rows.iter()).map(|row| {
            if self.has_failed {
                row.earlier_len
            } else {
                row.len
            }
        })
    }

    /// Gives the [starts](Self::starts) if each row has room for the largest of `counts`.
    pub(super) fn starts_for(&self, counts: &[usize]) -> Result<Vec<usize>> {
        let (rows, capacity) = (self.rows.len(), self.capacity);
        if counts.len() != rows {
            bail!(
                "a KV cache with {rows} rows was given {} counts",
                counts.len()
            );
        }
        let tokens = counts.iter().copied().max().unwrap_or(0);
        if let Some((row, len)) = self
            .starts()
            .enumerate()
            .find(|&(_, len)| tokens > capacity - len)
        {
            bail!(
                "{tokens} more tokens do not fit in a KV cache whose row {row} holds {len} of {capacity}; \
                 truncate it, or make a larger one"
            );
        }
        Ok(self.starts().collect())
    }

    /// Takes `counts`, for which [`starts_for`](Self::starts_for) has given `starts`.
    pub(super) fn reserve(&mut self, starts: &[usize], counts: &[usize]) {
        let tokens = counts.iter().copied().max().unwrap_or(0);
        for ((row, &start), count) in self.rows.iter_mut().zip(starts).zip(counts) {
            (row.earlier_len, row.len) = (start, start + count);
            row.written = row.written.max(start + tokens);
        }
        self.has_failed = false;
    }

    /// Shortens a row to at most `len`, and gives the positions that must be erased.
    pub(super) fn truncate(&mut self, row: usize, len: usize) -> Result<Range<usize>> {
        let rows = self.rows.len();
        let Some(row) = self.rows.get_mut(row) else {
            bail!("there is no row {row} in a KV cache of {rows}");
        };
        (row.len, row.earlier_len) = (row.len.min(len), row.earlier_len.min(len));
        Ok(row.len..std::mem::replace(&mut row.written, row.len))
    }

    /// The number of positions that attention must read. It seldom changes, since each value needs a graph.
    pub(super) fn window(&self) -> usize {
        let written = self.rows.iter().map(|row| row.written).max().unwrap_or(0);
        written
            .next_power_of_two()
            .max(SMALLEST_WINDOW)
            .min(self.capacity)
    }
}
