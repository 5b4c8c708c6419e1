//! Printing a group as CUDA C++.
//!
//! A kernel has *parts*, each for the stores with one number of elements, and each with blocks of its own. A thread
//! computes a few elements, so each term is an array with a value for each of those.

use candle_core::DType;
use rustc_hash::{FxHashMap, FxHashSet};

use super::row_store::{RowStore, rows_of};
use super::terms::{Order, Rows, Store, Term, TermId, Terms};
use crate::program::{Access, Memory, Place};

/// How many bytes each block prefetches; see `prefetch` in the prelude.
const PREFETCH_BYTES: u32 = 32 << 10;

/// What the printer knows of the graph and the GPU.
pub(super) struct Target<'a> {
    /// Whether a kernel may start before the ones that it waits for have ended.
    pub(super) starts_early: bool,
    pub(super) multiprocessors: u32,
    /// Whether nothing in the graph writes this memory.
    pub(super) is_constant: &'a dyn Fn(Memory) -> bool,
}

/// A kernel that has no name yet.
pub(super) struct Printed {
    /// The kernel's parameters and its body.
    pub(super) text: String,
    pub(super) grid: [u32; 2],
    pub(super) threads: u32,
    /// What each parameter points at.
    pub(super) pointers: Vec<(Place, Access)>,
}

/// The stores of a kernel that have one number of elements.
#[derive(Default)]
struct Part {
    count: u32,
    matrix: Option<Rows>,
    /// The stores, each with whether it is written once for each row.
    stores: Vec<(Store, bool)>,
}

/// `prefetches` has the start and the size of weights that the kernels after this one will read.
pub(super) fn print(
    stores: &[Store],
    prefetches: &[(Place, u32)],
    target: &Target<'_>,
    terms: &mut Terms,
) -> Printed {
    let parts = parts_of(stores, terms);
    let team = parts
        .iter()
        .find_map(|part| part.matrix)
        .map(|matrix| team_size(matrix, target));
    let is_large = parts.iter().any(|part| part.count >= 1 << 14);
    let threads = team.unwrap_or(32).next_multiple_of(32);
    let threads = threads * ((if is_large { 256 } else { 128 }) / threads).max(1);
    let mut printer = Printer {
        terms,
        target,
        threads,
        parameters: Vec::new(),
        blocks: 0,
        body: String::new(),
    };
    for part in &parts {
        printer.part(part, team.unwrap_or(0));
    }
    for &(place, bytes) in prefetches {
        let start = printer.parameter(place, DType::U8, Access::Read);
        let first = printer.blocks;
        let line = format!("prefetch({start}, {bytes}u, blockIdx.x - {first}u);");
        printer.add_blocks(bytes.div_ceil(PREFETCH_BYTES), vec![line], Vec::new());
    }
    let Printer {
        parameters,
        blocks,
        body,
        ..
    } = printer;
    let declare = |(at, &(_, element, access)): (usize, &(Place, DType, Access))| {
        format!(
            "{}{}* p{at}",
            if access == Access::Read { "const " } else { "" },
            element.as_str()
        )
    };
    let declared = Vec::from_iter(parameters.iter().enumerate().map(declare)).join(", ");
    let start = if target.starts_early {
        "    let_next_start();\n"
    } else {
        ""
    };
    Printed {
        text: format!("({declared}) {{\n{start}{body}}}\n"),
        grid: [blocks, 1],
        threads,
        pointers: parameters
            .into_iter()
            .map(|(place, _, access)| (place, access))
            .collect(),
    }
}

fn parts_of(stores: &[Store], terms: &mut Terms) -> Vec<Part> {
    let mut parts = Vec::<Part>::new();
    for store in stores {
        let (count, matrix, store) =
            match rows_of(store, terms).expect("a group has no other stores") {
                Some(RowStore {
                    matrix,
                    store,
                    is_per_row,
                }) => (
                    matrix.rows * matrix.columns,
                    Some(matrix),
                    (store, is_per_row),
                ),
                None => (store.count, None, (store.clone(), false)),
            };
        let at = parts
            .iter()
            .position(|part| part.count == count)
            .unwrap_or_else(|| {
                parts.push(Part {
                    count,
                    ..Part::default()
                });
                parts.len() - 1
            });
        parts[at].matrix = parts[at].matrix.or(matrix);
        parts[at].stores.push(store);
    }
    parts
}

/// How many threads share a row. While the rows leave the GPU idle, each element gets a thread.
fn team_size(Rows { rows, columns }: Rows, target: &Target<'_>) -> u32 {
    let per_thread = if rows <= 2 * target.multiprocessors {
        1
    } else {
        4
    };
    columns.div_ceil(per_thread).next_multiple_of(32).min(1024)
}

struct Printer<'a> {
    terms: &'a Terms,
    target: &'a Target<'a>,
    threads: u32,
    parameters: Vec<(Place, DType, Access)>,
    blocks: u32,
    body: String,
}

/// The code of one part so far.
#[derive(Default)]
struct Lines {
    /// The lines that need no results of an earlier kernel.
    early: Vec<String>,
    late: Vec<String>,
    names: FxHashMap<TermId, String>,
    late_terms: FxHashSet<TermId>,
    /// The term whose values are in shared memory.
    stashed: Option<TermId>,
}

impl Lines {
    /// From now on, `code` stands for the term `id`.
    fn name(&mut self, id: TermId, code: String) {
        self.names.insert(id, code);
    }
}

impl Printer<'_> {
    fn parameter(&mut self, place: Place, element: DType, access: Access) -> String {
        let known = self
            .parameters
            .iter()
            .position(|&one| one == (place, element, access));
        let at = known.unwrap_or_else(|| {
            self.parameters.push((place, element, access));
            self.parameters.len() - 1
        });
        format!("p{at}")
    }

    fn add_blocks(&mut self, blocks: u32, early: Vec<String>, late: Vec<String>) {
        self.blocks += blocks;
        let wait = self
            .target
            .starts_early
            .then(|| "wait_for_earlier();".to_owned());
        self.body += &format!("    if (blockIdx.x < {}u) {{\n", self.blocks);
        for line in early.into_iter().chain(wait).chain(late) {
            self.body += &format!("        {line}\n");
        }
        self.body += "        return;\n    }\n";
    }

    /// Threads past the end compute the last element again, so that all reach every barrier, and store nothing.
    fn part(&mut self, part: &Part, team: u32) {
        let (first, threads, count) = (self.blocks, self.threads, part.count);
        let mut lines = Lines::default();
        let blocks = if let Some(Rows { rows, columns }) = part.matrix {
            let teams = threads / team;
            lines.early.extend([
                format!("const u32 E = {}, team = threadIdx.x / {team}, member = threadIdx.x % {team};", columns.div_ceil(team)),
                format!("const u32 row = (blockIdx.x - {first}u) * {teams} + team, first = min(row, {}u) * {columns};", rows - 1),
                format!("u32 i[E]; EACH(e, E) i[e] = first + min(member + e * {team}, {}u);", columns - 1),
                format!("bool inside[E]; EACH(e, E) inside[e] = row < {rows}u && member + e * {team} < {columns}u;"),
                format!("__shared__ f32 stash[{teams}][{columns}];"),
            ]);
            rows.div_ceil(teams)
        } else {
            let each = if count >= 1 << 21 {
                8
            } else if count >= 1 << 17 {
                4
            } else {
                1
            };
            lines.early.extend([
                format!(
                    "const u32 E = {each}, first = (blockIdx.x - {first}u) * {} + threadIdx.x;",
                    threads * each
                ),
                format!(
                    "u32 i[E]; EACH(e, E) i[e] = min(first + e * {threads}, {}u);",
                    count - 1
                ),
                format!("bool inside[E]; EACH(e, E) inside[e] = first + e * {threads} < {count}u;"),
            ]);
            count.div_ceil(threads * each)
        };
        for id in self
            .terms
            .closure(part.stores.iter().flat_map(|(store, _)| store.terms()))
        {
            self.term(id, team, &mut lines);
        }
        for (store, is_per_row) in &part.stores {
            let mut condition = String::from(if *is_per_row {
                "inside[e] && member + e == 0"
            } else {
                "inside[e]"
            });
            if let Some(guard) = store.guard {
                condition += &format!(" && {}", lines.names[&guard]);
            }
            let pointer = self.parameter(store.target, store.element, Access::Write);
            let (index, value) = (&lines.names[&store.index], &lines.names[&store.value]);
            lines.late.push(format!(
                "EACH(e, E) if ({condition}) {pointer}[{index}] = {value};"
            ));
        }
        self.add_blocks(blocks, lines.early, lines.late);
    }

    /// Prints the term `id`, whose parts have been printed, and gives it a name in `lines`.
    fn term(&mut self, id: TermId, team: u32, lines: &mut Lines) {
        let terms = self.terms;
        let name = format!("v{}", lines.names.len());
        let element = terms.type_of(id).as_str();
        let mut is_late = terms
            .parts(id)
            .iter()
            .any(|part| lines.late_terms.contains(part));
        let value = match terms[id] {
            Term::Element => return lines.name(id, "i[e]".into()),
            Term::Literal(DType::U32, number) => return lines.name(id, format!("{number}u")),
            Term::Literal(_, bits) => {
                return lines.name(id, format!("from_bits<{element}>({bits:#x}ull)"));
            }
            Term::Reduce {
                order, matrix, of, ..
            } => return self.reduce(id, (order, matrix, of), team, lines),
            Term::Quotient(index, divisor) => format!("{} / {divisor}u", lines.names[&index]),
            Term::Load {
                place,
                element,
                index,
            } => {
                is_late |= !(self.target.is_constant)(place.memory);
                format!(
                    "{}[{}]",
                    self.parameter(place, element, Access::Read),
                    lines.names[&index]
                )
            }
            Term::Apply {
                code,
                ref arguments,
                ..
            } => {
                let fill = |code: String, (at, argument)| {
                    code.replace(&format!("${at}"), &lines.names[argument])
                };
                arguments
                    .iter()
                    .enumerate()
                    .fold(code.replace("$T", element), fill)
            }
        };
        let line = format!("{element} {name}[E]; EACH(e, E) {name}[e] = {value};");
        if is_late {
            lines.late_terms.insert(id);
            lines.late.push(line);
        } else {
            lines.early.push(line);
        }
        lines.name(id, format!("{name}[e]"));
    }

    fn reduce(
        &self,
        id: TermId,
        (order, matrix, of): (Order, Rows, TermId),
        team: u32,
        lines: &mut Lines,
    ) {
        let name = format!("v{}", lines.names.len());
        let columns = matrix.columns;
        let sync = format!("sync_team<{team}>();");
        let stashed = lines.stashed.replace(of);
        if stashed != Some(of) {
            // Others may still be reading the last values.
            lines.late.extend(stashed.map(|_| sync.clone()));
            let column = format!("member + e * {team}");
            lines.late.push(format!(
                "EACH(e, E) if ({column} < {columns}u) stash[team][{column}] = wide({});",
                lines.names[&of]
            ));
            lines.late.push(sync);
        }
        let Order {
            fold,
            lanes,
            vector,
        } = order;
        lines.late.extend([
            format!("__shared__ f32 partial_{name}[{}][32];", self.threads / team),
            format!(
                "const f32 {name} = reduce<{fold}, {columns}, {}, {vector}, {team}>(stash[team], partial_{name}[team], first, member);",
                lanes.unwrap_or(team)
            ),
        ]);
        lines.late_terms.insert(id);
        lines.name(id, name);
    }
}
