//! Lifting candle's three kernels for rotary embeddings.

use super::{Lifter, element_count};
use crate::fusion::terms::Store;
use crate::program::Meaning;

impl Lifter<'_> {
    /// Each kind of rotary embedding works on a tensor of pairs. An axis has its size, and its stride in the tables
    /// of cosines and sines.
    pub(super) fn rope(&mut self, kind: Meaning) -> Option<Store> {
        let per_batch = self.number(self.launch.values.len() - 1)?;
        // The axes before the one that tells the two of a pair apart, and the size of the one after it.
        let (mut outer, inner, table) = match kind {
            Meaning::Rope => {
                let [heads, per_head, size] = self.numbers(4)?;
                (
                    vec![(heads, 0), (per_head.checked_div(size)?, size / 2)],
                    size / 2,
                    per_head / 2,
                )
            }
            Meaning::RopeInterleaved => {
                let [heads, per_head] = self.numbers(4)?;
                (vec![(heads, 0), (per_head / 2, 1)], 1, per_head / 2)
            }
            _ => {
                let [batch, tokens, heads, size] = self.numbers(4)?;
                (
                    vec![(batch, 0), (tokens, size / 2), (heads, 0)],
                    size / 2,
                    element_count([tokens, size / 2])?,
                )
            }
        };
        let pairs = element_count(outer.iter().map(|axis| axis.0))?;
        let count = element_count([pairs, 2, inner])?;
        if let Some(batch) = count.checked_div(per_batch) {
            let batch = Some(batch).filter(|&batch| {
                batch > 0 && batch * per_batch == count && outer[0].0 % batch == 0
            })?;
            outer[0].0 /= batch;
            outer.insert(0, (batch, table));
        }
        let angle = self.index(&[&outer[..], &[(2, 0), (inner, 1)]].concat())?;
        let low = self.index(&[(pairs, 2 * inner), (2, 0), (inner, 1)])?;
        let half = self.terms.number(inner);
        let high = self.terms.sum(low, half);
        let is_high = self.index(&[(pairs, 0), (2, 1), (inner, 0)])?;
        let loads = [(0, low), (0, high), (1, angle), (2, angle)]
            .map(|(at, index)| self.load(at, self.element, index));
        let arguments = [loads[0]?, loads[1]?, loads[2]?, loads[3]?, is_high];
        // In candle's kernels, ptxas contracts the first product of each sum.
        let code = "$4 ? mul_add($0, $3, mul($1, $2)) : mul_add($0, $2, negate(mul($1, $3)))";
        let value = self.terms.apply(code, self.element, &arguments);
        self.store(3, count, value)
    }
}
