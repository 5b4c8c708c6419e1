//! Random programs of hundreds of nodes in wide phases, which the library reshapes.

use cuda_graph::prelude::*;
use cuda_graph::{ForeignOptions, GraphOptions, ManagerOptions, Result, View, ViewMut, sys};
use proptest::prelude::*;

use super::{cases, runner};
use crate::rig::{Rig, test};
use crate::support::ok;

const ROWS: usize = 4;
/// The elements of a row. No phase has more nodes.
const WIDTH: usize = 96;

/// Node `i` of a phase writes element `i` of row `to`. What it reads lies in row `from`.
#[derive(Clone, Copy, Debug)]
struct Phase {
    kind: Kind,
    nodes: usize,
    to: usize,
    from: usize,
    shift: usize,
    value: u32,
}

#[derive(Clone, Copy, Debug)]
enum Kind {
    /// Each reads one element.
    OneToOne,
    /// Each reads one element, but is given the whole row.
    AllToAll,
    /// They all write the first element.
    Chain,
    Fills,
    /// Each reads a temporary of its own, which a fill or keyed foreign work has written.
    Temporaries {
        foreign: bool,
    },
    /// They each fill a part of one temporary, and then each read another's.
    SharedTemporary,
    /// As `OneToOne`, but the first node has a host function before it.
    Gated,
}

fn phase() -> impl Strategy<Value = Phase> {
    use Kind::*;
    let kinds = [
        OneToOne,
        AllToAll,
        AllToAll,
        Chain,
        Fills,
        Temporaries { foreign: false },
        Temporaries { foreign: true },
        SharedTemporary,
        Gated,
    ];
    (
        prop::sample::select(kinds.to_vec()),
        1..=WIDTH,
        0..ROWS,
        1..ROWS,
        0..WIDTH,
        0..256u32,
    )
        .prop_map(|(kind, nodes, to, apart, shift, value)| Phase {
            kind,
            nodes,
            to,
            from: (to + apart) % ROWS,
            shift,
            value,
        })
}

impl Phase {
    fn nodes(self) -> std::ops::Range<usize> {
        // Capturing foreign work is slow.
        0..self.nodes.min(
            if matches!(self.kind, Kind::Temporaries { foreign: true }) {
                4
            } else {
                WIDTH
            },
        )
    }

    /// The elements that node `index` writes and reads.
    fn elements(self, index: usize) -> (usize, usize) {
        (
            if matches!(self.kind, Kind::Chain) {
                0
            } else {
                index
            },
            (index + self.shift) % WIDTH,
        )
    }

    fn apply(self, rows: &mut [Vec<u32>]) {
        for index in self.nodes() {
            let (to, from) = self.elements(index);
            let source = match self.kind {
                Kind::Temporaries { foreign: true } => self.value * 0x0101_0101,
                Kind::Temporaries { foreign: false } => self.value + index as u32,
                Kind::SharedTemporary => self.value + ((index + self.shift) % self.nodes) as u32,
                _ => rows[self.from][from],
            };
            let target = &mut rows[self.to][to];
            *target = match self.kind {
                Kind::Fills => self.value,
                _ => target.wrapping_mul(3).wrapping_add(source),
            };
        }
    }

    fn issue(self, rig: &Rig, q: &mut Queue<'_>, rows: &mut [DeviceBuffer<u32>]) -> Result<()> {
        let mix = rig.module.kernel("mix")?;
        let [to, from] = rows.get_disjoint_mut([self.to, self.from]).unwrap();
        let mix =
            |q: &mut Queue<'_>, to: ViewMut<'_, u32>, from: View<'_, u32>, more: View<'_, u32>| {
                let args = (to, from, 3u32, 0u32, 1u32, cuda_graph::indirect(&more));
                // SAFETY: the kernel reads and writes the first element of each.
                unsafe { q.launch(&mix, LaunchConfig::new(1, 1), args) }
            };
        let mut shared = q.scratch::<u32>(if matches!(self.kind, Kind::SharedTemporary) {
            self.nodes
        } else {
            0
        })?;
        for index in 0..shared.len() {
            q.fill(
                &mut shared.view_mut(index..=index)?,
                self.value + index as u32,
            )?;
        }
        for index in self.nodes() {
            let (target, source) = self.elements(index);
            let (mut target, source) = (to.view_mut(target..=target)?, from.view(source..=source)?);
            let nothing = from.view(..0)?;
            match self.kind {
                Kind::Fills => q.fill(&mut target, self.value),
                Kind::AllToAll => mix(q, target, source, from.view(..)?),
                Kind::SharedTemporary => mix(
                    q,
                    target,
                    shared.view((index + self.shift) % self.nodes..)?,
                    nothing,
                ),
                Kind::Temporaries { foreign } => {
                    let mut temporary = q.scratch::<u32>(1 + 4 * self.shift)?;
                    match foreign {
                        true => self.fill_by_foreign_work(q, &mut temporary),
                        false => q.fill(&mut temporary, self.value + index as u32),
                    }?;
                    mix(q, target, temporary.view(..)?, nothing)
                }
                Kind::Gated if index == 0 => {
                    let host = q.host((), |()| {})?;
                    mix(q.after(&[host]), target, source, nothing)
                }
                Kind::OneToOne | Kind::Chain | Kind::Gated => mix(q, target, source, nothing),
            }?;
        }
        Ok(())
    }

    fn fill_by_foreign_work(
        self,
        q: &mut Queue<'_>,
        target: &mut DeviceBuffer<u32>,
    ) -> Result<NodeId> {
        let options = ForeignOptions::new().key(self.value.into());
        // SAFETY: it writes the first element of its buffer, and depends only on the key.
        unsafe {
            q.foreign_with(options, (target,), |stream, (target,)| {
                ok(sys::cudaMemsetAsync(
                    target.cast(),
                    self.value as i32,
                    4,
                    stream,
                ));
                Ok(())
            })
        }
    }
}

/// Runs the program as a graph, and then under a manager with one edit after another.
fn run(
    rig: &Rig,
    exact: bool,
    budget: Option<usize>,
    mut phases: Vec<Phase>,
    edits: &[(usize, Phase)],
    is_slow: bool,
) -> Result<bool> {
    let stream = rig.stream();
    let mut model = Vec::from_iter(
        (0..ROWS as u32).map(|row| Vec::from_iter((0..WIDTH as u32).map(|at| 1000 * row + at))),
    );
    let mut rows = model
        .iter()
        .map(|row| stream.upload(row))
        .collect::<Result<Vec<_>>>()?;
    let mut options = GraphOptions::new().exact(exact);
    if let Some(bytes) = budget {
        options = options.scratch_budget(bytes);
    }
    let managed = ManagerOptions::new().graph(options.clone());
    let mut late = stream.zeroed(1)?;
    let mut issue = |q: &mut Queue<'_>, phases: &[Phase]| {
        if is_slow {
            rig.slow_fill(q, &mut late, 1, 5)?;
        }
        phases.iter().for_each(|phase| phase.apply(&mut model));
        phases
            .iter()
            .try_for_each(|phase| phase.issue(rig, q, &mut rows))
    };
    let (graph, ()) = Graph::record_with(&rig.device, options, |q| issue(q, &phases))?;
    graph.instantiate()?.launch(&stream)?;
    let graphs = GraphManager::<u8>::with_options(&rig.device, managed)?;
    // After four slow launches an exec leaves its lanes, so the edits then meet its other shape.
    for _ in 0..if is_slow { 5 } else { 1 } {
        graphs.run(&0, &stream, |q| issue(q, &phases))?;
        if is_slow {
            stream.synchronize()?;
        }
    }
    for (
        nth,
        &(
            at,
            Phase {
                to,
                from,
                shift,
                value,
                ..
            },
        ),
    ) in edits.iter().enumerate()
    {
        let count = phases.len();
        let phase = &mut phases[at % count];
        *phase = if nth % 2 == 0 {
            Phase { shift, ..*phase }
        } else {
            Phase {
                to,
                from,
                value,
                ..*phase
            }
        };
        graphs.run(&0, &stream, |q| issue(q, &phases))?;
    }
    Ok(rows
        .iter()
        .map(|row| stream.download(row))
        .collect::<Result<Vec<_>>>()?
        == model)
}

fn check(exact: bool, budget: Option<usize>, is_slow: bool) {
    test(|rig| {
        let programs = (
            any::<u64>(),
            prop::collection::vec(phase(), 2..7),
            prop::collection::vec((any::<usize>(), phase()), 3),
        );
        let verdict = runner(cases().div_ceil(8), cuda_graph_sim::seed()).run(
            &programs,
            |(schedule, phases, edits)| {
                cuda_graph_sim::reseed(schedule);
                let is_right = run(rig, exact, budget, phases, &edits, is_slow);
                let violations = cuda_graph_sim::take_violations();
                prop_assert!(
                    matches!(is_right, Ok(true)) && violations.is_empty(),
                    "{is_right:?} {:?}",
                    violations.first()
                );
                Ok(())
            },
        );
        verdict.unwrap();
        Ok(())
    });
}

#[test]
fn shaped_graphs_keep_program_order() {
    check(false, None, false);
}

#[test]
fn graphs_that_leave_their_lanes_keep_program_order() {
    check(false, None, true);
}

#[test]
fn graphs_with_little_scratch_keep_program_order() {
    check(false, Some(4096), false);
}

#[test]
fn exact_graphs_keep_program_order() {
    check(true, None, false);
}
