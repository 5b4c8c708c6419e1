//! Lifting the kernels that take a tensor of indices: `index_select`, `gather` and `scatter`.

use candle_core::DType::{U8, U32};

use super::{Lifter, element_count};
use crate::fusion::terms::{ELEMENT, Store, TermId};

impl Lifter<'_> {
    /// In a tensor of the shape `[left, size, right]`, the index for an element of one of the shape `[left, own, right]`,
    /// with `chosen` in the middle.
    fn with_middle(
        &mut self,
        [left, size, own, right]: [u32; 4],
        chosen: TermId,
    ) -> Option<TermId> {
        element_count([left, size, right])?;
        let outer = self.index(&[(left, size * right), (own, 0), (right, 1)])?;
        let size = self.terms.number(size);
        let chosen = self.terms.apply("checked($0, $1)", U32, &[chosen, size]);
        let middle = self.terms.times(chosen, right);
        Some(self.terms.sum(outer, middle))
    }

    fn pick(&mut self, source: usize, sizes: [u32; 4], chosen: TermId) -> Option<Store> {
        let index = self.with_middle(sizes, chosen)?;
        let picked = self.load(source, self.element, index)?;
        let value = self.terms.apply(
            "is_index($0) ? $1 : from_bits<$T>(0)",
            self.element,
            &[chosen, picked],
        );
        self.store(source + 1, sizes[0] * sizes[2] * sizes[3], value)
    }

    pub(super) fn index_select(&mut self) -> Option<Store> {
        let sizes @ [left, _, own, right] = self.numbers(6)?;
        // candle applies the layout of the indices to the source, which is right only if they are contiguous.
        if self.layout(2, 0)? != ELEMENT {
            return None;
        }
        let index = self.index(&[(left, 0), (own, 1), (right, 0)])?;
        let chosen = self.load(3, self.first, index)?;
        self.pick(4, sizes, chosen)
    }

    pub(super) fn gather(&mut self) -> Option<Store> {
        let chosen = self.load(1, self.first, ELEMENT)?;
        self.pick(2, self.numbers(4)?, chosen)
    }

    pub(super) fn scatter(&mut self) -> Option<Store> {
        // With more than one index along the axis, the last of two equal ones must win.
        let [left, 1, size, right] = self.numbers(3)? else {
            return None;
        };
        let chosen = self.load(0, self.first, ELEMENT)?;
        let value = self.load(1, self.element, ELEMENT)?;
        let index = self.with_middle([left, size, 1, right], chosen)?;
        let guard = Some(self.terms.apply("is_index($0)", U8, &[chosen]));
        Some(Store {
            index,
            guard,
            ..self.store(2, left * right, value)?
        })
    }
}
