//! Random programs are imported, and both the graph's edges and its results are compared with a model.
//!
//! Results alone would prove little on a GPU, where a graph with missing edges usually still gives the right ones.

mod program;

use std::collections::BTreeSet;

use cuda_graph::prelude::*;
use cuda_graph::{GraphOptions, ImportOptions, Result};

use self::program::{FIRST_TEMPORARY, INPUT, OUTPUT, Part, Program, STREAMS, Step, Work};
use super::library::{LEN, Library, import_with};
use crate::model::cases;
use crate::rig::{Rig, test};
use crate::support::graphs::edges_of;
use crate::support::other::{RawStream, hand_over};

/// Which address a kernel's number is.
#[derive(Clone, Copy, PartialEq)]
enum Numbers {
    /// That of the first capture, both times. It is a number, and must stay as it is.
    Fixed,
    /// That of the capture at hand, so that the import takes it for a pointer and moves it.
    Moving,
}

/// Issues the program. `first` gets the addresses of the first call.
fn issue(
    program: &Program,
    streams: [Library<'_>; STREAMS],
    mut addresses: Vec<*mut u32>,
    first: &mut Vec<u64>,
    numbers: Numbers,
) -> Result<()> {
    for &(stream, step) in &program.steps {
        let library = streams[stream];
        let new = addresses.get(first.len()..).unwrap_or_default();
        first.extend(new.iter().map(|&address| address as u64));
        let at = |part: Part| addresses[part.memory].wrapping_add(part.start);
        match step {
            Step::Allocate(temporary) => addresses.push(library.alloc(program.lens[temporary])?),
            Step::Free(temporary) => library.free(addresses[temporary])?,
            // SAFETY: both streams are live.
            Step::Wait(other) => unsafe { hand_over(streams[other].stream, library.stream) }?,
            Step::Write(to, Work::Set(byte)) => library.set(at(to), byte, to.len)?,
            Step::Write(to, Work::Copy(from)) => library.copy(at(to), at(from), to.len)?,
            Step::Write(to, Work::Mix(from)) => library.mix(at(to), at(from), 3, to.len)?,
            Step::Write(to, Work::Blend(from, like)) => {
                let number = match numbers {
                    Numbers::Fixed => first[like],
                    Numbers::Moving => addresses[like] as u64,
                };
                library.blend(at(to), at(from), 3, to.len, number)?
            }
        }
    }
    Ok(())
}

/// For each pair of nodes, whether a path leads from the second to the first.
fn paths(nodes: usize, is_edge: impl Fn(usize, usize) -> bool) -> Vec<Vec<bool>> {
    let mut follows = vec![vec![false; nodes]; nodes];
    for to in 0..nodes {
        for from in (0..to).filter(|&from| is_edge(from, to)) {
            let (earlier, own) = follows.split_at_mut(to);
            own[0]
                .iter_mut()
                .zip(&earlier[from])
                .for_each(|(own, theirs)| *own |= theirs);
            own[0][from] = true;
        }
    }
    follows
}

/// Whether two steps would race if nothing ordered them.
fn conflict((a, a_work): (Part, Work), (b, b_work): (Part, Work)) -> bool {
    let reads = |work: Work, part| work.source().is_some_and(|source| source.overlaps(part));
    a.overlaps(b) || reads(a_work, b) || reads(b_work, a)
}

/// Steps that conflict must be in order, and only steps that share memory may be.
fn check_order(program: &Program, edges: &[(usize, usize)]) -> Result<(), String> {
    let writes: Vec<_> = program.writes().collect();
    let named = |node: usize| {
        let (target, work) = writes[node];
        let like = match work {
            // A number that lies in real memory counts as a use of it.
            Work::Blend(_, like) if like < FIRST_TEMPORARY => Some(like),
            _ => None,
        };
        let all = [
            Some(target.memory),
            work.source().map(|part| part.memory),
            like,
        ];
        all.into_iter().flatten().filter(|&memory| memory != INPUT)
    };
    // A copy or a fill of memory that the closure holds may stand for one of a module's variable.
    let is_barrier = |node: usize| {
        matches!(writes[node].1, Work::Set(_) | Work::Copy(_))
            && named(node).any(|memory| (OUTPUT + 1..FIRST_TEMPORARY).contains(&memory))
    };
    let allowed = paths(writes.len(), |a, b| {
        is_barrier(a) || is_barrier(b) || named(a).any(|one| named(b).any(|other| one == other))
    });
    let actual = paths(writes.len(), |a, b| edges.binary_search(&(a, b)).is_ok());
    for (b, a) in (0..writes.len()).flat_map(|b| (0..b).map(move |a| (b, a))) {
        if conflict(writes[a], writes[b]) && !actual[b][a] {
            return Err(format!("node {b} does not follow node {a}"));
        }
        if actual[b][a] && !allowed[b][a] {
            return Err(format!("node {b} follows node {a} for no reason"));
        }
    }
    Ok(())
}

/// Pairs of nodes, by their place in the program: the second waits for the first.
type Edges = Vec<(usize, usize)>;

/// Imports a program and launches it twice. Returns its edges, and whether it computed what the model does.
fn run(rig: &Rig, seed: u64, numbers: Numbers, overlap: bool) -> Result<(Program, Edges, bool)> {
    cuda_graph_sim::reseed(seed);
    let (program, stream) = (Program::random(seed), rig.stream());
    let mut model: Vec<Vec<u32>> = (0..FIRST_TEMPORARY)
        .map(|memory| (0..LEN).map(|at| (1000 * memory + at) as u32).collect())
        .collect();
    let (x, mut out) = (
        stream.upload(&model[INPUT])?,
        stream.upload(&model[OUTPUT])?,
    );
    let held = [
        Held::new(&stream, &model[2])?,
        Held::new(&stream, &model[3])?,
    ];
    let (sides, mut first) = ([RawStream::new()?, RawStream::new()?], Vec::new());
    let graph = match seed % 3 {
        0 => GraphOptions::new(),
        1 => GraphOptions::new().scratch_budget(0),
        _ => GraphOptions::new().exact(true),
    };
    let (graph, _) = import_with(
        rig,
        (ImportOptions::new().graph(graph).overlap(overlap))
            .check_overlap(seed.is_multiple_of(8) && numbers == Numbers::Fixed)
            .same_work(seed.is_multiple_of(5)),
        (&x, &mut out),
        |library, (x, out)| {
            let streams = [library, library.on(sides[0].0), library.on(sides[1].0)];
            issue(
                &program,
                streams,
                vec![x.cast_mut(), out, held[0].0, held[1].0],
                &mut first,
                numbers,
            )
        },
    )?;
    let (exec, mut is_right) = (graph.instantiate()?, true);
    for _ in 0..2 {
        exec.launch(&stream)?;
        program.compute(&mut model, &first);
        is_right &= stream.download(&out)? == model[OUTPUT];
    }
    Ok((program, edges_of(&graph), is_right))
}

/// An allocation that the closure holds. It is longer than what is used, so that a pointer to the end of that
/// lies inside it, as the contract asks.
struct Held(*mut u32);

impl Held {
    fn new(stream: &Stream, values: &[u32]) -> Result<Self> {
        use crate::support::other::{call, made};
        let kind = cuda_graph::sys::cudaMemcpyKind::cudaMemcpyHostToDevice;
        // SAFETY: the memory has room for the values, and the wait ends the copy.
        unsafe {
            let memory = made(|memory| call!(cudaMalloc(memory, 4 * values.len() + 4)))?;
            call!(cudaMemcpyAsync(
                memory,
                values.as_ptr().cast(),
                4 * values.len(),
                kind,
                stream.as_raw()
            ))?;
            call!(cudaStreamSynchronize(stream.as_raw())).map(|()| Self(memory.cast()))
        }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // SAFETY: the memory is ours.
        let _ = unsafe { cuda_graph::sys::cudaFree(self.0.cast()) };
    }
}

fn seeds(count: u32) -> impl Iterator<Item = u64> {
    let first = cuda_graph_sim::seed() << 32;
    first..first + u64::from(count)
}

#[test]
fn random_programs_keep_their_order_and_their_results() {
    test(|rig| {
        for seed in seeds(3 * cases()) {
            let (program, edges, is_right) = run(rig, seed, Numbers::Fixed, true)
                .unwrap_or_else(|error| panic!("seed {seed}: {error}"));
            assert_eq!(
                (check_order(&program, &edges), is_right),
                (Ok(()), true),
                "seed {seed}: {program:?}"
            );
        }
        Ok(())
    });
}

/// For each of the program's nodes, those that its streams make it wait for.
fn stream_order(program: &Program) -> Vec<BTreeSet<usize>> {
    let (mut before, mut follows) = ([const { BTreeSet::new() }; STREAMS], Vec::new());
    for &(stream, step) in &program.steps {
        match step {
            Step::Wait(other) => {
                let theirs = before[other].clone();
                before[stream].extend(theirs);
            }
            Step::Write(..) => {
                follows.push(before[stream].clone());
                before[stream].insert(follows.len() - 1);
            }
            Step::Allocate(_) | Step::Free(_) => {}
        }
    }
    follows
}

#[test]
fn by_default_random_programs_keep_all_the_order_of_their_streams() {
    test(|rig| {
        for seed in seeds(cases()) {
            let (program, edges, is_right) = run(rig, seed, Numbers::Fixed, false)?;
            let wanted = stream_order(&program);
            let actual = paths(wanted.len(), |a, b| edges.binary_search(&(a, b)).is_ok());
            let is_kept = (wanted.iter().zip(&actual))
                .all(|(wanted, actual)| wanted.iter().all(|&earlier| actual[earlier]));
            assert!(is_kept && is_right, "seed {seed}: {program:?}");
        }
        Ok(())
    });
}

#[test]
fn the_check_of_order_fails_when_a_needed_edge_is_dropped() {
    test(|rig| {
        let mut dropped = 0;
        for seed in seeds(10) {
            let (program, edges, _) = run(rig, seed, Numbers::Fixed, true)?;
            let writes: Vec<_> = program.writes().collect();
            for (at, &(from, to)) in edges
                .iter()
                .enumerate()
                .filter(|(_, edge)| edge.1 < writes.len())
            {
                let rest = [&edges[..at], &edges[at + 1..]].concat();
                let is_implied =
                    || paths(to + 1, |a, b| rest.binary_search(&(a, b)).is_ok())[to][from];
                if conflict(writes[from], writes[to]) && !is_implied() {
                    assert!(
                        check_order(&program, &rest)
                            .unwrap_err()
                            .contains("does not follow")
                    );
                    dropped += 1;
                }
            }
        }
        assert!(dropped > 100, "only {dropped} edges were tried");
        Ok(())
    });
}

#[test]
fn the_check_of_results_fails_when_a_number_is_moved() {
    test(|rig| {
        let wrong = seeds(20).filter(|&seed| !run(rig, seed, Numbers::Moving, true).unwrap().2);
        assert!(wrong.count() >= 5);
        Ok(())
    });
}
