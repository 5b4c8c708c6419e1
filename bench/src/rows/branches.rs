//! `branches` and `branches_scratch`: independent chains, written one after another.

use std::iter::{once, repeat_n};

use anyhow::Result;
use cuda_graph::{DeviceBuffer, Graph, Queue};
use cudarc::driver::CudaSlice;

use super::Until;
use crate::Bench;
use crate::measure::{Contest, Schedule, timed_until_done};
use crate::model::{self, Start};
use crate::ours::{self, OURS, Ours};
use crate::raw::{self, Call, Raw};
use crate::report::Figures;
use crate::with_cudarc::{CUDARC, Cudarc, Launcher};

const CHAINS: usize = 8;
const DEPTH: usize = 16;

/// Each kernel changes its chain's buffer in place.
pub fn in_place(bench: &Bench) -> Result<Figures> {
    let rounds = bench.heavy_rounds();
    compare(
        bench,
        0,
        |kernels, q, x| (0..DEPTH).try_for_each(|_| kernels.heavy(q, x, rounds).map(drop)),
        |kernels, x, _| repeat_n(kernels.heavy(x, rounds), DEPTH).collect(),
        |on, x, _| (0..DEPTH).try_for_each(|_| on.heavy(x, rounds)),
    )
}

/// Each kernel writes a fresh buffer, but for the last, which writes the chain's result. The other
/// sides allocate theirs beforehand, so that their graphs hold nothing but kernels.
pub fn with_scratch(bench: &Bench) -> Result<Figures> {
    let (rounds, len) = (bench.heavy_rounds(), bench.elements());
    compare(
        bench,
        DEPTH - 1,
        |kernels, q, x| {
            let mut last = q.scratch(len)?;
            kernels.heavy_into(q, &mut last, x, rounds)?;
            for _ in 2..DEPTH {
                let mut next = q.scratch(len)?;
                kernels.heavy_into(q, &mut next, &last, rounds)?;
                last = next;
            }
            kernels.heavy_into(q, x, &last, rounds).map(drop)
        },
        |kernels, x, spare| {
            let (from, to) = (once(x).chain(spare), spare.iter().chain(once(x)));
            (to.zip(from))
                .map(|(to, from)| kernels.heavy_into(to.as_ptr(), from.as_ptr(), rounds, len))
                .collect()
        },
        |on, x, spare| {
            on.heavy_into(&mut spare[0], x, rounds)?;
            for next in 1..spare.len() {
                let (written, fresh) = spare.split_at_mut(next);
                on.heavy_into(&mut fresh[0], &written[next - 1], rounds)?;
            }
            on.heavy_into(x, &spare[spare.len() - 1], rounds)
        },
    )
}

/// Each closure issues one chain. The raw and cudarc ones are lent `spares` buffers for it.
fn compare(
    bench: &Bench,
    spares: usize,
    chain: impl Fn(&ours::Kernels, &mut Queue<'_>, &mut DeviceBuffer<f32>) -> cuda_graph::Result<()>,
    raw_chain: impl Fn(&raw::Kernels, &raw::Buffer<f32>, &[raw::Buffer<f32>]) -> Vec<Call>,
    cudarc_chain: impl Fn(&Launcher, &mut CudaSlice<f32>, &mut [CudaSlice<f32>]) -> Result<()>,
) -> Result<Figures> {
    let len = bench.elements();
    // A third run would bring the values to where a missing kernel does not show.
    let (start, schedule) = (Start::huge(CHAINS, len), Schedule::new(bench, 200, 2));
    let (kernels, raw_kernels) = (ours::Kernels::load(bench)?, raw::Kernels::load()?);
    let raw_spare = (0..CHAINS * spares).map(|_| raw::Buffer::device(len));
    let raw_spare = raw_spare.collect::<Result<Vec<_>>>()?;
    let mut spare = Vec::new();
    let of_chain = |chain| chain * spares..(chain + 1) * spares;
    let mut contest = Contest::new(schedule, &start);

    let mut lane = Ours::new(bench, 1, &start)?;
    let graph = Graph::record(&bench.device, |q| {
        lane.x.iter_mut().try_for_each(|x| chain(&kernels, q, x))
    })?;
    contest.replay(OURS, Until::Done, lane, graph.instantiate()?);

    let (lane, graph) = (Raw::new(1, &start)?, raw::Graph::new()?);
    for (i, x) in lane.x.iter().enumerate() {
        graph.add_chain(raw_chain(&raw_kernels, x, &raw_spare[of_chain(i)]).into_iter())?;
    }
    // SAFETY: it uses the lane's buffers, `raw_spare` and `raw_kernels`.
    unsafe { contest.replay_raw("raw DAG", Until::Done, lane, graph.instantiate()?) };

    if bench.cudarc {
        let mut lane = Cudarc::untracked(&start)?;
        for _ in 0..CHAINS * spares {
            spare.push(lane.on.stream.alloc_zeros(len)?);
        }
        let graph = lane.on.capture(|| {
            (lane.x.iter_mut().enumerate())
                .try_for_each(|(i, x)| cudarc_chain(&lane.on, x, &mut spare[of_chain(i)]))
        })?;
        contest.side(CUDARC, lane, move |lane, _| {
            timed_until_done(lane, || graph.launch())
        });
    }
    let rounds = bench.heavy_rounds() * (schedule.runs * DEPTH) as u32;
    Ok(contest
        .run(&start.after(|_, x| model::heavy(x, rounds)))?
        .against(CUDARC))
}
