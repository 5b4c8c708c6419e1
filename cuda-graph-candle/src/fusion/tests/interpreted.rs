//! Random programs give the same values step by step as group by group.
//!
//! A value here is a hash of how it was computed, so any wrong element, order or operand shows.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use candle_core::DType::U32;
use fastrand::Rng;
use rustc_hash::FxHashMap;

use super::uses_of;
use crate::fusion::group::{Group, Node, fuse};
use crate::fusion::lift::{Launch, Value, lift};
use crate::fusion::row_store::{RowStore, rows_of};
use crate::fusion::terms::{Store, Term, TermId, Terms};
use crate::program::{KnownKernel, Memory, Place};

const PROGRAMS: u64 = 1500;

/// The elements of each memory, of four bytes each.
type Contents = FxHashMap<Memory, Vec<u64>>;

fn mix(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

struct Interpreter<'a> {
    terms: &'a Terms,
    contents: &'a Contents,
    /// Whether a reduction is of the thread's own row whatever its term says, as in a printed kernel.
    is_printed: bool,
    known: FxHashMap<(TermId, u64), u64>,
}

impl Interpreter<'_> {
    fn value(&mut self, id: TermId, element: u64) -> u64 {
        if let Some(&known) = self.known.get(&(id, element)) {
            return known;
        }
        let value = match self.terms[id].clone() {
            Term::Element => element,
            Term::Literal(_, bits) => bits,
            Term::Quotient(index, divisor) => self.value(index, element) / u64::from(divisor),
            Term::Load { place, index, .. } => {
                self.contents[&place.memory]
                    [place.offset as usize / 4 + self.value(index, element) as usize]
            }
            Term::Apply {
                code, arguments, ..
            } => {
                let values = Vec::from_iter(arguments.iter().map(|&one| self.value(one, element)));
                match code {
                    "$0 + $1" => values[0] + values[1],
                    "$0 * $1" => values[0] * values[1],
                    "$0 % $1" | "checked($0, $1)" => values[0] % values[1],
                    _ => mix((code, values)),
                }
            }
            Term::Reduce {
                order,
                matrix,
                of,
                row,
            } => {
                let columns = u64::from(matrix.columns);
                let row = if self.is_printed {
                    element / columns
                } else {
                    self.value(row, element)
                };
                assert!(row < matrix.rows.into());
                mix((
                    order,
                    Vec::from_iter((0..columns).map(|at| self.value(of, row * columns + at))),
                ))
            }
        };
        self.known.insert((id, element), value);
        value
    }

    /// Runs `store` for every `step`th of `count` elements.
    fn run(&mut self, store: &Store, [count, step]: [u32; 2], after: &mut Contents) {
        for element in (0..count.into()).step_by(step as usize) {
            let at = store.target.offset as usize / 4 + self.value(store.index, element) as usize;
            after.get_mut(&store.target.memory).unwrap()[at] = self.value(store.value, element);
        }
    }
}

fn run(
    store: &Store,
    elements: [u32; 2],
    is_printed: bool,
    terms: &Terms,
    contents: &mut Contents,
) {
    let before = contents.clone();
    let known = FxHashMap::default();
    Interpreter {
        terms,
        contents: &before,
        is_printed,
        known,
    }
    .run(store, elements, contents);
}

fn run_group(group: &Group, terms: &mut Terms, contents: &mut Contents) {
    for id in terms.closure(group.stores.iter().flat_map(Store::terms)) {
        let is_stored = |place: Place| {
            group
                .stores
                .iter()
                .any(|one| one.target.memory == place.memory)
        };
        assert!(
            !matches!(terms[id], Term::Load { place, .. } if is_stored(place)),
            "its threads would race"
        );
    }
    for store in &group.stores {
        match rows_of(store, terms).unwrap() {
            None => run(store, [store.count, 1], true, terms, contents),
            Some(RowStore {
                matrix,
                store,
                is_per_row,
            }) => {
                let step = if is_per_row { matrix.columns } else { 1 };
                run(
                    &store,
                    [matrix.rows * matrix.columns, step],
                    true,
                    terms,
                    contents,
                );
            }
        }
    }
}

struct Generator {
    random: Rng,
    /// Each memory so far, with its number of elements.
    memories: Vec<(Memory, u64)>,
    tables: Vec<Vec<u8>>,
}

impl Generator {
    /// A pointer to at least `len` elements, most often into the newest memory.
    fn pointer(&mut self, len: u64) -> Value {
        loop {
            let oldest = if self.random.bool() {
                self.memories.len() - 1
            } else {
                0
            };
            let (memory, room) = self.memories[self.random.usize(oldest..self.memories.len())];
            if room >= len {
                let skipped = if self.random.u8(..4) == 0 {
                    self.random.u64(..=room - len)
                } else {
                    0
                };
                return Value::Pointer(Place {
                    memory,
                    offset: 4 * skipped as i64,
                });
            }
        }
    }

    /// A table of strides, and then a pointer for each of so many views.
    fn views(&mut self, count: usize, [rows, columns]: [u64; 2]) -> Vec<Value> {
        let table = Place::start_of(Memory::Constant(self.tables.len()));
        let (mut words, mut values) = (vec![rows, columns], vec![Value::Pointer(table)]);
        for _ in 0..count {
            let kinds = [
                [columns, 1],
                [columns, 1],
                [1, rows],
                [1, 0],
                [0, 1],
                [0, 0],
                [columns + 1, 1],
            ];
            let [outer, inner] = self.random.choice(kinds).unwrap();
            words.extend([outer, inner]);
            values.push(self.pointer((rows - 1) * outer + (columns - 1) * inner + 1));
        }
        self.tables
            .push(words.iter().flat_map(|word| word.to_ne_bytes()).collect());
        values
    }

    fn launch(&mut self) -> Launch {
        let shape @ [rows, columns] = [
            self.random.choice([1, 2, 2, 4]).unwrap(),
            self.random.choice([2, 2, 4]).unwrap(),
        ];
        let kind = if self.random.u8(..5) == 0 {
            Memory::Output
        } else {
            Memory::Temporary
        };
        let all = rows * columns;
        let new = kind(self.memories.len());
        let out = vec![Value::Pointer(Place::start_of(new))];
        let numbers = |all: &[u64]| Vec::from_iter(all.iter().copied().map(Value::Number));
        #[rustfmt::skip]
        let (name, len, parts) = match self.random.u8(..11) {
            0 => ("ucopy_f32", all, vec![numbers(&[all, 2]), self.views(1, shape), out]),
            1 | 2 => ("badd_f32", all, vec![numbers(&[all, 2]), self.views(2, shape), out]),
            3 => ("fast_sum_small_f32", rows, vec![numbers(&[rows, columns, 2]), self.views(1, shape), out]),
            4 => ("fast_max_f32", rows, vec![numbers(&[all, columns, 2]), self.views(1, shape), out]),
            5 => ("softmax_f32", all, vec![vec![self.pointer(all)], out, numbers(&[columns])]),
            6 => ("rmsnorm_f32", all, vec![vec![self.pointer(all)], out, vec![self.pointer(columns)], numbers(&[columns, 32, 1])]),
            7 => ("copy2d_f32", 0, vec![vec![self.pointer(all), self.pointer(2 * all)], numbers(&[rows, columns, columns, 2 * columns])]),
            8 => ("is_u32_f32", all, vec![numbers(&[all, 0, 0]), vec![self.pointer(rows), self.pointer(2 * columns)], out, numbers(&[1, 2, rows, columns])]),
            9 => ("s_u32_f32", 0, vec![vec![self.pointer(all), self.pointer(all), self.pointer(2 * all)], numbers(&[rows, 1, 2, columns])]),
            _ => ("usqr_f32", rows, vec![numbers(&[rows, 1, 0]), vec![self.pointer(rows)], out]),
        };
        self.memories.extend((len > 0).then_some((new, len)));
        let values = parts.concat();
        Launch {
            known: KnownKernel::find(name, &vec![8; values.len()]).unwrap(),
            values,
            blocks: rows as u32,
            threads: 32,
        }
    }
}

#[test]
fn random_programs_keep_their_meaning() {
    let mut merges = 0;
    for seed in 0..PROGRAMS {
        let memories = [Memory::Outside(0), Memory::Outside(1), Memory::Input(0)]
            .map(|memory| (memory, 32))
            .into();
        let mut generator = Generator {
            random: Rng::with_seed(seed),
            memories,
            tables: Vec::new(),
        };
        let launches = Vec::from_iter((0..2 + seed % 14).map(|_| generator.launch()));
        let first = |&(memory, len)| {
            (
                memory,
                Vec::from_iter((0..len).map(|at: u64| mix((memory, at)))),
            )
        };
        let mut plain = Contents::from_iter(generator.memories.iter().map(first));
        let mut terms = Terms::new();
        let mut fused = plain.clone();
        let stores = Vec::from_iter(
            launches
                .iter()
                .map(|one| lift(one, U32, &generator.tables, &mut terms).unwrap()),
        );
        for store in &stores {
            run(store, [store.count, 1], false, &terms, &mut plain);
        }
        let node = |(launch, store): (&Launch, &Store)| Node {
            uses: uses_of(launch),
            is_barrier: false,
            store: Some((
                store.clone(),
                store.fills_temporary(4 * plain[&store.target.memory].len()),
            )),
        };
        for group in fuse(launches.iter().zip(&stores).map(node).collect(), &mut terms) {
            merges += group.steps.len() as u64 - 1;
            let original = &stores[group.steps[0]];
            if group.stores.is_empty() {
                run(original, [original.count, 1], false, &terms, &mut fused);
            } else {
                run_group(&group, &mut terms, &mut fused);
            }
        }
        for (memory, values) in plain
            .iter()
            .filter(|one| !matches!(one.0, Memory::Temporary(_)))
        {
            assert_eq!(
                values, &fused[memory],
                "program {seed}, {memory:?}: {launches:?}"
            );
        }
    }
    assert!(merges > PROGRAMS / 2, "only {merges} steps were fused");
}
