//! Says what one launch of a known kernel writes, as a term.

use candle_core::DType::{self, BF16, F32, U8, U32};

use super::terms::{ELEMENT, Order, Rows, Store, Term, TermId, Terms};
use crate::program::{ALL_TYPES, KnownKernel, Meaning, Memory, Place, WORD};

/// Generated kernels count in 32 bits, with room to round up.
const MOST_ELEMENTS: u64 = 1 << 30;

/// A row must fit in shared memory.
const MOST_COLUMNS: u32 = 8192;

/// One argument. A null pointer is the number 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Value {
    Number(u64),
    Pointer(Place),
}

/// A launch of a known kernel, as plain data.
#[derive(Clone, Debug)]
pub(super) struct Launch {
    pub(super) known: KnownKernel,
    pub(super) values: Vec<Value>,
    /// The number of blocks, and of threads in each.
    pub(super) shape: [u32; 2],
}

/// Gives `None` for a launch that is to stay as it is. A kernel that moves bytes is said to move `bytes_as`.
pub(super) fn lift(
    launch: &Launch,
    bytes_as: DType,
    constants: &[Vec<u8>],
    terms: &mut Terms,
) -> Option<Store> {
    let [first, element] = launch.known.types.unwrap_or([bytes_as; 2]);
    let family = launch.known.family;
    if !(family.types.contains(&element) && ALL_TYPES.contains(&first)) {
        return None;
    }
    let mut lifter = Lifter {
        launch,
        first,
        element,
        constants,
        terms,
    };
    match family.meaning {
        Meaning::Opaque => None,
        Meaning::Each(code) => lifter.each(code, element),
        Meaning::Compare(code) => lifter.each(code, U8),
        Meaning::CopyBytes => lifter.copy_bytes(),
        Meaning::FillBytes => lifter.fill_bytes(),
        Meaning::SetAll => lifter.set_all(),
        Meaning::CopyRows => lifter.copy_rows(),
        Meaning::IndexSelect => lifter.index_select(),
        Meaning::Gather => lifter.gather(),
        Meaning::Scatter => lifter.scatter(),
        Meaning::Rope | Meaning::RopeInterleaved | Meaning::RopeTokensFirst => {
            lifter.rope(family.meaning)
        }
        Meaning::RmsNorm => lifter.rms_norm(),
        Meaning::LayerNorm => lifter.layer_norm(),
        Meaning::Softmax => lifter.softmax(),
        Meaning::Sum | Meaning::ShortSum | Meaning::Largest | Meaning::Smallest => {
            lifter.reduction(family.meaning)
        }
    }
}

/// Each method takes its arguments by their position among the parameters of candle's kernel.
struct Lifter<'a> {
    launch: &'a Launch,
    /// The type of the first operand, and of all others.
    first: DType,
    element: DType,
    constants: &'a [Vec<u8>],
    terms: &'a mut Terms,
}

/// The product of some sizes, if it is neither 0 nor too large.
fn product(sizes: impl IntoIterator<Item = u32>) -> Option<u32> {
    let within = |total: u64, size: u32| {
        Some(total * u64::from(size)).filter(|total| (1..=MOST_ELEMENTS).contains(total))
    };
    sizes
        .into_iter()
        .try_fold(1, within)
        .map(|total| total as u32)
}

/// `axes`, if a view with them reaches no element that is too far.
fn within_reach(axes: Vec<(u32, u32)>) -> Option<Vec<(u32, u32)>> {
    product(axes.iter().map(|axis| axis.0))?;
    let last: u64 = axes
        .iter()
        .map(|&(size, stride)| u64::from(size - 1) * u64::from(stride))
        .sum();
    (last < MOST_ELEMENTS).then_some(axes)
}

impl Lifter<'_> {
    fn bits(&self, at: usize) -> Option<u64> {
        match self.launch.values[at] {
            Value::Number(bits) => Some(bits),
            Value::Pointer(_) => None,
        }
    }

    fn numbers<const N: usize>(&self, from: usize) -> Option<[u32; N]> {
        let numbers = (from..from + N).map(|at| self.bits(at)?.try_into().ok());
        numbers.collect::<Option<Vec<_>>>()?.try_into().ok()
    }

    fn literal(&mut self, at: usize, element: DType) -> Option<TermId> {
        Some(self.terms.add(Term::Literal(element, self.bits(at)?)))
    }

    fn place(&self, at: usize, element: DType) -> Option<Place> {
        match self.launch.values[at] {
            Value::Pointer(place) if place.offset % element.size_in_bytes() as i64 == 0 => {
                Some(place)
            }
            _ => None,
        }
    }

    fn load(&mut self, at: usize, element: DType, index: TermId) -> Option<TermId> {
        let place = self.place(at, element)?;
        Some(self.terms.add(Term::Load {
            place,
            element,
            index,
        }))
    }

    /// Where each element of an operand lies. The table at `at` follows its rank, and has the sizes and then each operand's
    /// strides. Without one, every operand is contiguous.
    fn layout(&mut self, at: usize, operand: usize) -> Option<TermId> {
        let rank = self.bits(at - 1)? as usize;
        let table = match self.launch.values[at] {
            Value::Number(0) => return Some(ELEMENT),
            _ if rank == 0 => return Some(ELEMENT),
            Value::Pointer(Place {
                memory: Memory::Constant(index),
                offset: 0,
            }) => self.constants[index].as_chunks::<WORD>().0,
            _ => return None,
        };
        let word = |at: usize| u32::try_from(u64::from_ne_bytes(*table.get(at)?)).ok();
        let axes = (0..rank).map(|axis| Some((word(axis)?, word((operand + 1) * rank + axis)?)));
        let axes = within_reach(axes.collect::<Option<_>>()?)?;
        Some(if axes.iter().all(|axis| axis.0 == 1) {
            ELEMENT
        } else {
            self.terms.strided(ELEMENT, &axes)
        })
    }

    fn index(&mut self, axes: &[(u32, u32)]) -> Option<TermId> {
        Some(self.terms.strided(ELEMENT, &within_reach(axes.to_vec())?))
    }

    /// Writes `value` to each of `count` elements in a row, from the pointer at `at`.
    fn store(&self, at: usize, count: u32, value: TermId) -> Option<Store> {
        let element = self.terms.type_of(value);
        let (target, count) = (self.place(at, element)?, product([count])?);
        Some(Store {
            target,
            element,
            count,
            value,
            index: ELEMENT,
            guard: None,
        })
    }

    fn each(&mut self, code: &'static str, result: DType) -> Option<Store> {
        let (mut arguments, mut operands, mut target) = (Vec::new(), 0, None);
        for (at, letter) in self
            .launch
            .known
            .family
            .parameters
            .bytes()
            .enumerate()
            .skip(3)
        {
            match letter {
                b'r' => {
                    let (element, index) = (
                        if operands == 0 {
                            self.first
                        } else {
                            self.element
                        },
                        self.layout(2, operands)?,
                    );
                    arguments.push(self.load(at, element, index)?);
                    operands += 1;
                }
                b'w' => target = Some(at),
                _ => arguments.push(self.literal(at, self.element)?),
            }
        }
        let value = self.terms.apply(code, result, &arguments);
        self.store(target?, self.numbers::<1>(0)?[0], value)
    }

    fn elements_in_bytes(&self, at: usize) -> Option<u32> {
        let ([bytes], size) = (self.numbers(at)?, self.element.size_in_bytes() as u32);
        (bytes % size == 0).then_some(bytes / size)
    }

    fn copy_bytes(&mut self) -> Option<Store> {
        let value = self.load(1, self.element, ELEMENT)?;
        self.store(0, self.elements_in_bytes(2)?, value)
    }

    fn fill_bytes(&mut self) -> Option<Store> {
        let bits = u64::from_ne_bytes([self.bits(1)? as u8; WORD])
            >> (64 - 8 * self.element.size_in_bytes());
        let value = self.terms.add(Term::Literal(self.element, bits));
        self.store(0, self.elements_in_bytes(2)?, value)
    }

    fn set_all(&mut self) -> Option<Store> {
        let (value, index) = (self.literal(3, self.element)?, self.layout(2, 0)?);
        Some(Store {
            index,
            ..self.store(4, self.numbers::<1>(0)?[0], value)?
        })
    }

    fn copy_rows(&mut self) -> Option<Store> {
        let [rows, width, from, to] = self.numbers(2)?;
        let (source, index) = (
            self.index(&[(rows, from), (width, 1)])?,
            self.index(&[(rows, to), (width, 1)])?,
        );
        let value = self.load(0, self.element, source)?;
        Some(Store {
            index,
            ..self.store(1, rows * width, value)?
        })
    }

    /// In a tensor of the shape `[left, size, right]`, the place for an element of one of the shape `[left, own, right]`,
    /// with `chosen` in the middle.
    fn with_middle(
        &mut self,
        [left, size, own, right]: [u32; 4],
        chosen: TermId,
    ) -> Option<TermId> {
        product([left, size, right])?;
        let (outer, size) = (
            self.index(&[(left, size * right), (own, 0), (right, 1)])?,
            self.terms.number(size),
        );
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

    fn index_select(&mut self) -> Option<Store> {
        // candle applies the layout of the indices to the source, which is right only if they are contiguous.
        let (sizes @ [left, _, own, right], ELEMENT) = (self.numbers(6)?, self.layout(2, 0)?)
        else {
            return None;
        };
        let index = self.index(&[(left, 0), (own, 1), (right, 0)])?;
        let chosen = self.load(3, self.first, index)?;
        self.pick(4, sizes, chosen)
    }

    fn gather(&mut self) -> Option<Store> {
        let chosen = self.load(1, self.first, ELEMENT)?;
        self.pick(2, self.numbers(4)?, chosen)
    }

    fn scatter(&mut self) -> Option<Store> {
        // With more than one index along the axis, the last of two equal ones must win.
        let [left, 1, size, right] = self.numbers(3)? else {
            return None;
        };
        let (chosen, value) = (
            self.load(0, self.first, ELEMENT)?,
            self.load(1, self.element, ELEMENT)?,
        );
        let index = self.with_middle([left, size, 1, right], chosen)?;
        let guard = Some(self.terms.apply("is_index($0)", U8, &[chosen]));
        Some(Store {
            index,
            guard,
            ..self.store(2, left * right, value)?
        })
    }

    /// Each kind is a tensor of pairs. An axis has its size, and its stride in the tables of cosines and sines.
    fn rope(&mut self, kind: Meaning) -> Option<Store> {
        let last = self.launch.values.len() - 1;
        let [per_batch] = self.numbers(last)?;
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
                    product([tokens, size / 2])?,
                )
            }
        };
        let pairs = product(outer.iter().map(|axis| axis.0))?;
        let count = product([pairs, 2, inner])?;
        if let Some(batch) = count.checked_div(per_batch) {
            let batch = Some(batch).filter(|&batch| {
                batch > 0 && batch * per_batch == count && outer[0].0 % batch == 0
            })?;
            outer[0].0 /= batch;
            outer.insert(0, (batch, table));
        }
        let angle = self.index(&[&outer[..], &[(2, 0), (inner, 1)]].concat())?;
        let (low, half) = (
            self.index(&[(pairs, 2 * inner), (2, 0), (inner, 1)])?,
            self.terms.number(inner),
        );
        let (high, is_high) = (
            self.terms.sum(low, half),
            self.index(&[(pairs, 0), (2, 1), (inner, 0)])?,
        );
        let loads = [(0, low), (0, high), (1, angle), (2, angle)]
            .map(|(at, index)| self.load(at, self.element, index));
        let arguments = [loads[0]?, loads[1]?, loads[2]?, loads[3]?, is_high];
        // In candle's kernels, ptxas contracts the first product of each sum.
        let code = "$4 ? mul_add($0, $3, mul($1, $2)) : mul_add($0, $2, negate(mul($1, $3)))";
        let value = self.terms.apply(code, self.element, &arguments);
        self.store(3, count, value)
    }

    /// The rows of a norm or a softmax, of which each block has one, and their elements as f32.
    fn rows(&mut self, columns: u32) -> Option<(Rows, TermId)> {
        let x = self.load(0, self.element, ELEMENT)?;
        Some((matrix(self.launch.shape[0], columns)?, x))
    }

    /// A reduction over the row that each element is in.
    fn over_own_row(
        &mut self,
        fold: &'static str,
        lanes: Option<u32>,
        matrix: Rows,
        of: TermId,
    ) -> TermId {
        let (order, row) = (
            Order {
                fold,
                lanes,
                vector: 1,
            },
            self.terms.add(Term::Quotient(ELEMENT, matrix.columns)),
        );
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
        let ((matrix, x), columns) = (self.rows(columns)?, self.terms.number(columns));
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

    fn rms_norm(&mut self) -> Option<Store> {
        let (matrix, x) = self.rows(self.numbers::<1>(3)?[0])?;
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

    fn layer_norm(&mut self) -> Option<Store> {
        let (matrix, x) = self.rows(self.numbers::<1>(4)?[0])?;
        let (mean, square, epsilon) = (
            self.mean("Sum", 4)?,
            self.mean("SumOfSquares", 4)?,
            self.literal(6, F32)?,
        );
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

    fn softmax(&mut self) -> Option<Store> {
        let (matrix, x) = self
            .rows(self.numbers::<1>(2)?[0])
            .filter(|_| self.launch.shape[1] == 32)?;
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

    fn reduction(&mut self, kind: Meaning) -> Option<Store> {
        let ([count, columns], index) = (self.numbers(0)?, self.layout(3, 0)?);
        let rows = if matches!(kind, Meaning::ShortSum) {
            count
        } else {
            count.checked_div(columns)?
        };
        let (matrix, of) = (matrix(rows, columns)?, self.load(4, self.element, index)?);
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
                lanes: Some(self.launch.shape[1]),
                vector: 1,
            },
            // candle reads a contiguous tensor in vectors of 16 bytes, if it can.
            Meaning::Sum if self.place(4, self.element)?.offset % 16 != 0 => return None,
            Meaning::Sum => Order {
                fold: "Sum",
                lanes: Some(self.launch.shape[1]),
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
    product([rows, columns])
        .filter(|_| (2..=MOST_COLUMNS).contains(&columns))
        .map(|_| Rows { rows, columns })
}
