//! Expressions for one element of a tensor, in terms of that element's index.

use candle_core::DType;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::program::{Memory, Place};

/// A term's number among [`Terms`]. Equal terms have equal ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct TermId(usize);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Term {
    /// The index of the element that is being computed.
    Element,
    /// A value, by its bits.
    Literal(DType, u64),
    /// An index divided by a number. It has a form of its own, so that a row's number is always the same term.
    Quotient(TermId, u32),
    Load {
        place: Place,
        element: DType,
        index: TermId,
    },
    /// C++ in which `$0` is the first argument, and `$T` the result's type.
    Apply {
        code: &'static str,
        result: DType,
        arguments: Vec<TermId>,
    },
    /// An f32 for one `row` of a matrix. Within `of`, [`Term::Element`] runs over that whole matrix.
    Reduce {
        order: Order,
        matrix: Rows,
        of: TermId,
        row: TermId,
    },
}

/// The sizes of a matrix whose rows are reduced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Rows {
    pub(super) rows: u32,
    pub(super) columns: u32,
}

/// How one of candle's kernels folds a row, which decides the bits of a sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Order {
    /// The name of a struct in the prelude.
    pub(super) fold: &'static str,
    /// The number of threads that share the row, or `None` if the order does not matter.
    pub(super) lanes: Option<u32>,
    /// How many elements a thread takes at once.
    pub(super) vector: u32,
}

/// What an operation writes: `value`, at `index` after `target`, for each of `count` elements.
#[derive(Clone, Debug)]
pub(super) struct Store {
    pub(super) target: Place,
    pub(super) element: DType,
    pub(super) count: u32,
    pub(super) value: TermId,
    pub(super) index: TermId,
    /// Elements for which the guard is 0 write nothing.
    pub(super) guard: Option<TermId>,
}

impl Store {
    pub(super) fn terms(&self) -> impl Iterator<Item = TermId> + use<> {
        [self.value, self.index].into_iter().chain(self.guard)
    }

    pub(super) fn terms_mut(&mut self) -> impl Iterator<Item = &mut TermId> {
        [&mut self.value, &mut self.index]
            .into_iter()
            .chain(&mut self.guard)
    }

    /// Whether the store writes all of a temporary of this size, each element at its own index.
    pub(super) fn fills_temporary(&self, bytes: usize) -> bool {
        matches!(
            self.target,
            Place {
                memory: Memory::Temporary(_),
                offset: 0
            }
        ) && self.guard.is_none()
            && (self.index == ELEMENT || self.count == 1)
            && self.count as usize * self.element.size_in_bytes() == bytes
    }
}

/// All the terms of one program, each stored once.
pub(super) struct Terms {
    terms: Vec<Term>,
    ids: FxHashMap<Term, TermId>,
}

impl std::ops::Index<TermId> for Terms {
    type Output = Term;

    fn index(&self, id: TermId) -> &Term {
        &self.terms[id.0]
    }
}

/// The id of [`Term::Element`], which is always the first term.
pub(super) const ELEMENT: TermId = TermId(0);

impl Terms {
    pub(super) fn new() -> Self {
        let mut terms = Self {
            terms: Vec::new(),
            ids: FxHashMap::default(),
        };
        terms.add(Term::Element);
        terms
    }

    pub(super) fn add(&mut self, term: Term) -> TermId {
        let term = match term {
            Term::Quotient(index, 1) => return index,
            Term::Quotient(index, outer) => match self[index] {
                Term::Quotient(index, inner) if inner.checked_mul(outer).is_some() => {
                    Term::Quotient(index, inner * outer)
                }
                _ => term,
            },
            term => term,
        };
        *self.ids.entry(term).or_insert_with_key(|term| {
            self.terms.push(term.clone());
            TermId(self.terms.len() - 1)
        })
    }

    #[cfg(test)]
    pub(super) fn len(&self) -> usize {
        self.terms.len()
    }

    pub(super) fn type_of(&self, id: TermId) -> DType {
        match self[id] {
            Term::Element | Term::Quotient(..) => DType::U32,
            Term::Literal(result, _)
            | Term::Load {
                element: result, ..
            }
            | Term::Apply { result, .. } => result,
            Term::Reduce { .. } => DType::F32,
        }
    }

    pub(super) fn apply(
        &mut self,
        code: &'static str,
        result: DType,
        arguments: &[TermId],
    ) -> TermId {
        match (code, arguments) {
            ("$0", &[same]) => same,
            _ => self.add(Term::Apply {
                code,
                result,
                arguments: arguments.to_vec(),
            }),
        }
    }

    pub(super) fn number(&mut self, value: u32) -> TermId {
        self.add(Term::Literal(DType::U32, value.into()))
    }

    pub(super) fn sum(&mut self, a: TermId, b: TermId) -> TermId {
        let zero = self.number(0);
        if a == zero {
            b
        } else if b == zero {
            a
        } else {
            self.apply("$0 + $1", DType::U32, &[a, b])
        }
    }

    pub(super) fn times(&mut self, index: TermId, factor: u32) -> TermId {
        let number = self.number(factor);
        match factor {
            0 => number,
            1 => index,
            _ => self.apply("$0 * $1", DType::U32, &[index, number]),
        }
    }

    /// Where the element at `index` lies, in a view with these sizes and strides. The outermost axis comes first.
    pub(super) fn strided(&mut self, index: TermId, axes: &[(u32, u32)]) -> TermId {
        let mut runs = Vec::<(u32, u32)>::new();
        for &(size, stride) in axes.iter().filter(|&&(size, _)| size > 1) {
            match runs.last_mut() {
                Some(outer) if Some(outer.1) == size.checked_mul(stride) => {
                    *outer = (outer.0 * size, stride)
                }
                _ => runs.push((size, stride)),
            }
        }
        let (mut offset, mut inner) = (self.number(0), 1);
        for (axis, &(size, stride)) in runs.iter().enumerate().rev() {
            let mut position = self.add(Term::Quotient(index, inner));
            if axis > 0 {
                let size = self.number(size);
                position = self.apply("$0 % $1", DType::U32, &[position, size]);
            }
            let part = self.times(position, stride);
            offset = self.sum(part, offset);
            inner *= size;
        }
        offset
    }

    /// The terms that are needed to compute `id`. A reduction is computed for the thread's own row, so its `row` is not.
    pub(super) fn parts(&self, id: TermId) -> &[TermId] {
        match &self[id] {
            Term::Element | Term::Literal(..) => &[],
            Term::Quotient(part, _)
            | Term::Load { index: part, .. }
            | Term::Reduce { of: part, .. } => std::slice::from_ref(part),
            Term::Apply { arguments, .. } => arguments,
        }
    }

    /// `roots` and all their parts, each after its own parts.
    pub(super) fn closure(&self, roots: impl IntoIterator<Item = TermId>) -> Vec<TermId> {
        fn visit(terms: &Terms, id: TermId, seen: &mut FxHashSet<TermId>, order: &mut Vec<TermId>) {
            if seen.insert(id) {
                for &part in terms.parts(id) {
                    visit(terms, part, seen, order);
                }
                order.push(id);
            }
        }
        let (mut seen, mut order) = (FxHashSet::default(), Vec::new());
        for root in roots {
            visit(self, root, &mut seen, &mut order);
        }
        order
    }

    /// `id` for the element at `index`.
    pub(super) fn at(&mut self, id: TermId, index: TermId) -> TermId {
        if index == ELEMENT {
            return id;
        }
        let mut done = FxHashMap::from_iter([(ELEMENT, index)]);
        self.rewrite(id, false, &mut done, &mut |_, same| Some(same))
            .expect("nothing refuses")
    }

    /// Builds `id` anew from the bottom up, with what `change` makes of each term. `done` has the terms whose results are
    /// known. The inside of a reduction is left as it is unless `enters_reductions`.
    pub(super) fn rewrite(
        &mut self,
        id: TermId,
        enters_reductions: bool,
        done: &mut FxHashMap<TermId, TermId>,
        change: &mut impl FnMut(&mut Self, TermId) -> Option<TermId>,
    ) -> Option<TermId> {
        if let Some(&result) = done.get(&id) {
            return Some(result);
        }
        let mut term = self[id].clone();
        let parts = match &mut term {
            Term::Element | Term::Literal(..) => Vec::new(),
            Term::Reduce { of, row, .. } if enters_reductions => vec![of, row],
            Term::Quotient(part, _)
            | Term::Load { index: part, .. }
            | Term::Reduce { row: part, .. } => vec![part],
            Term::Apply { arguments, .. } => arguments.iter_mut().collect(),
        };
        for part in parts {
            *part = self.rewrite(*part, enters_reductions, done, change)?;
        }
        let rebuilt = self.add(term);
        let result = change(self, rebuilt)?;
        done.insert(id, result);
        Some(result)
    }
}
