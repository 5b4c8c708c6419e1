//! Says what one launch of a known kernel writes, as a term.
//!
//! This file reads arguments, and lifts element-wise kernels, copies and fills. Each other kind has a file of its own.

mod indexing;
mod reductions;
mod rope;

use candle_core::DType::{self, U8};

use super::terms::{ELEMENT, Store, Term, TermId, Terms};
use crate::program::{ALL_TYPES, KnownKernel, Meaning, Memory, Place, WORD};

/// Generated kernels count in 32 bits, with room to round up.
const MOST_ELEMENTS: u64 = 1 << 30;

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
    pub(super) blocks: u32,
    /// The number of threads in each block.
    pub(super) threads: u32,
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

/// Lifts one launch. Its methods name arguments by their position among the parameters of candle's kernel.
struct Lifter<'a> {
    launch: &'a Launch,
    /// The type of the first operand.
    first: DType,
    /// The type of all other operands.
    element: DType,
    constants: &'a [Vec<u8>],
    terms: &'a mut Terms,
}

/// The product of some sizes, if it is neither 0 nor too large.
fn element_count(sizes: impl IntoIterator<Item = u32>) -> Option<u32> {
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
    element_count(axes.iter().map(|axis| axis.0))?;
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

    fn number(&self, at: usize) -> Option<u32> {
        self.bits(at)?.try_into().ok()
    }

    fn numbers<const N: usize>(&self, from: usize) -> Option<[u32; N]> {
        let numbers = (from..from + N).map(|at| self.number(at));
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
        let target = self.place(at, element)?;
        let count = element_count([count])?;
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
        let parameters = self.launch.known.family.parameters;
        for (at, letter) in parameters.bytes().enumerate().skip(3) {
            match letter {
                b'r' => {
                    let element = if operands == 0 {
                        self.first
                    } else {
                        self.element
                    };
                    let index = self.layout(2, operands)?;
                    arguments.push(self.load(at, element, index)?);
                    operands += 1;
                }
                b'w' => target = Some(at),
                _ => arguments.push(self.literal(at, self.element)?),
            }
        }
        let value = self.terms.apply(code, result, &arguments);
        self.store(target?, self.number(0)?, value)
    }

    fn elements_in_bytes(&self, at: usize) -> Option<u32> {
        let bytes = self.number(at)?;
        let size = self.element.size_in_bytes() as u32;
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
        let value = self.literal(3, self.element)?;
        let index = self.layout(2, 0)?;
        Some(Store {
            index,
            ..self.store(4, self.number(0)?, value)?
        })
    }

    fn copy_rows(&mut self) -> Option<Store> {
        let [rows, width, from, to] = self.numbers(2)?;
        let source = self.index(&[(rows, from), (width, 1)])?;
        let index = self.index(&[(rows, to), (width, 1)])?;
        let value = self.load(0, self.element, source)?;
        Some(Store {
            index,
            ..self.store(1, rows * width, value)?
        })
    }
}
