//! Lifting the kernels that fold each row of a matrix: norms, softmax, sums, and the largest or smallest element.

use candle_core::DType::{BF16, F32};

use super::{Lifter, element_count};
use crate::fusion::terms::{ELEMENT, Order, Rows, Store, Term, TermId};
use crate::program::Meaning;

/// A row must fit in shared memory.
const MOST_COLUMNS: u32 = 8192;

impl Lifter<'_> {
    /// The rows of a norm or a softmax, of which each block has one, and the load of their elements.
    fn rows(&mut self, columns: u32) -> Option<(Rows, TermId)> {
        let x = self.load(0, self.element, ELEMENT)?;
        Some((matrix(self.launch.blocks, columns)?, x))
    }

    /// A reduction over the row that each element is in.
    fn over_own_row(
        &mut self,
        fold: &'static str,
        lanes: Option<u32>,
        matrix: Rows,
        of: TermId,
    ) -> TermId {
        let order = Order {
            fold,
            lanes,
            vector: 1,
        };
        let row = self.terms.add(Term::Quotient(ELEMENT, matrix.columns));
        self.terms.add(Term::Reduce {
            order,
            matrix,
            of,
            row,
        })
    }

    /// The mean that `fold` gives for each element's row. The columns and the number of threads are at `at`.
    fn mean(&mut self, fold: &'static str, at: usize) -> Option<TermId> {
        let [columns, lanes @ (32 | 1024)] = self.numbers(at)? else {
            return None;
        };
        let (matrix, x) = self.rows(columns)?;
        let columns = self.terms.number(columns);
        let total = self.over_own_row(fold, Some(lanes), matrix, x);
        Some(
            self.terms
                .apply("divide($0, (f32)$1)", F32, &[total, columns]),
        )
    }

    /// The weight at `at` for each element's column.
    fn weight(&mut self, at: usize, matrix: Rows) -> Option<TermId> {
        let column = self.index(&[(matrix.rows, 0), (matrix.columns, 1)])?;
        self.load(at, self.element, column)
    }

    pub(super) fn rms_norm(&mut self) -> Option<Store> {
        let (matrix, x) = self.rows(self.number(3)?)?;
        let arguments = [
            self.mean("SumOfSquares", 3)?,
            self.literal(5, F32)?,
            x,
            self.weight(2, matrix)?,
        ];
        let code = "to<$T>(mul(mul(rough_inverse_root(add($0, $1)), wide($2)), wide($3)))";
        let value = self.terms.apply(code, self.element, &arguments);
        self.store(1, matrix.rows * matrix.columns, value)
    }

    pub(super) fn layer_norm(&mut self) -> Option<Store> {
        let (matrix, x) = self.rows(self.number(4)?)?;
        let mean = self.mean("Sum", 4)?;
        let square = self.mean("SumOfSquares", 4)?;
        let epsilon = self.literal(6, F32)?;
        let code = "mul(sub(wide($0), $1), rough_inverse_root(add(mul_add(-$1, $1, $2), $3)))";
        let normed = self.terms.apply(code, F32, &[x, mean, square, epsilon]);
        let arguments = [normed, self.weight(2, matrix)?, self.weight(3, matrix)?];
        let value = self.terms.apply(
            "to<$T>(mul_add($0, wide($1), wide($2)))",
            self.element,
            &arguments,
        );
        self.store(1, matrix.rows * matrix.columns, value)
    }

    pub(super) fn softmax(&mut self) -> Option<Store> {
        let (matrix, x) = self
            .rows(self.number(2)?)
            .filter(|_| self.launch.threads == 32)?;
        let largest = self.over_own_row(self.extreme(Meaning::Largest), None, matrix, x);
        let weight = self.terms.apply(
            "exponential(sub($0, to<$T>($1)))",
            self.element,
            &[x, largest],
        );
        let total = self.over_own_row("Sum", Some(32), matrix, weight);
        let value = self.terms.apply(
            "mul($0, to<$T>(inverse($1)))",
            self.element,
            &[weight, total],
        );
        self.store(1, matrix.rows * matrix.columns, value)
    }

    fn extreme(&self, kind: Meaning) -> &'static str {
        match (kind, self.element) {
            (Meaning::Largest, F32) => "Largest",
            (Meaning::Largest, _) => "LargestOrNan",
            (_, F32) => "Smallest",
            _ => "SmallestOrNan",
        }
    }

    pub(super) fn reduction(&mut self, kind: Meaning) -> Option<Store> {
        let [count, columns] = self.numbers(0)?;
        let index = self.layout(3, 0)?;
        let rows = if matches!(kind, Meaning::ShortSum) {
            count
        } else {
            count.checked_div(columns)?
        };
        let matrix = matrix(rows, columns)?;
        let of = self.load(4, self.element, index)?;
        let order = match kind {
            // candle gives such a row to one thread, and we a warp, which only pays while the rows are few.
            Meaning::ShortSum if rows > 1 << 13 => return None,
            Meaning::ShortSum => Order {
                fold: "Sum",
                lanes: Some(1),
                vector: 1,
            },
            Meaning::Sum if index != ELEMENT => Order {
                fold: "Sum",
                lanes: Some(self.launch.threads),
                vector: 1,
            },
            // candle reads a contiguous tensor in vectors of 16 bytes, if it can.
            Meaning::Sum if self.place(4, self.element)?.offset % 16 != 0 => return None,
            Meaning::Sum => Order {
                fold: "Sum",
                lanes: Some(self.launch.threads),
                vector: if self.element == BF16 { 8 } else { 4 },
            },
            _ => Order {
                fold: self.extreme(kind),
                lanes: None,
                vector: 1,
            },
        };
        let total = self.terms.add(Term::Reduce {
            order,
            matrix,
            of,
            row: ELEMENT,
        });
        let value = self.terms.apply("to<$T>($0)", self.element, &[total]);
        self.store(5, rows, value)
    }
}

fn matrix(rows: u32, columns: u32) -> Option<Rows> {
    element_count([rows, columns])
        .filter(|_| (2..=MOST_COLUMNS).contains(&columns))
        .map(|_| Rows { rows, columns })
}
