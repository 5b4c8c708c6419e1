//! The rows and their targets.
//!
//! A row declares its kernels and extra buffers before its contest, so that they outlive every
//! side. Its raw launches rely on that, and on the lane being idle after each run.

mod arena;
mod branches;
mod build;
mod churn;
mod device_loop;
mod launch;
mod operands;
mod pages;
mod pipeline;
mod pool;
mod scratch;
mod shapes;
mod threads;
mod update;

use anyhow::Result;
use cuda_graph::GraphExec;

use crate::Bench;
use crate::measure::{Contest, timed, timed_until_done};
use crate::ours::Ours;
use crate::raw::{Exec, Raw};
use crate::report::Target::{AtLeast, AtMost};
use crate::report::{Figures, Row, Target, Unit};

const fn row(id: &'static str, target: Target, run: fn(&Bench) -> Result<Figures>) -> Row {
    Row {
        id,
        target,
        unit: Unit::Microseconds,
        run,
    }
}

const fn memory_row(id: &'static str, target: Target, run: fn(&Bench) -> Result<Figures>) -> Row {
    Row {
        id,
        target,
        unit: Unit::Bytes,
        run,
    }
}

/// Every row, in the order run. Those that churn the heap come last.
pub const ROWS: &[Row] = &[
    row("replay", AtMost(1.10), launch::replay),
    row("replay_buffers", AtMost(1.15), launch::replay_buffers),
    row("alternate", AtMost(2.0), launch::alternate),
    row("eager", AtMost(1.05), launch::eager),
    row("threads", AtMost(1.25), threads::threads),
    row("threads_shared", AtMost(1.15), threads::shared),
    row("branches", AtLeast(6.0), branches::in_place),
    row("branches_scratch", AtLeast(6.0), branches::with_scratch),
    row("shapes", AtMost(1.05), shapes::shapes),
    row("shapes_launch", AtMost(0.12), shapes::launch),
    row("shapes_mixed", AtMost(1.25), shapes::mixed),
    row("wide", AtLeast(4.0), shapes::wide),
    row("wide_body", AtMost(1.5), shapes::wide_body),
    row("patch", AtMost(1.10), update::patch),
    row("rerecord", AtLeast(15.0), update::rerecord),
    row("rerecord_view", AtLeast(12.0), operands::view),
    row("rerecord_buffer", AtLeast(12.0), operands::buffer),
    row("rerecord_edge", AtLeast(5.0), operands::edge),
    row("pool", AtLeast(10.0), pool::pool),
    memory_row("churn", AtMost(1.5), churn::churn),
    memory_row("arena", AtMost(1.25), arena::arena),
    memory_row("arena_any_order", AtMost(1.15), arena::any_order),
    memory_row("scratch_layers", AtMost(2.15), scratch::layers),
    memory_row("scratch_rising", AtMost(2.5), scratch::rising),
    row("grow", AtMost(1.25), pages::grow),
    row("wake", AtMost(1.25), pages::wake),
    row("pipeline", AtMost(1.10), pipeline::pipeline),
    row("device_loop", AtLeast(2.0), device_loop::device_loop),
    row("early_launch", AtLeast(1.2), launch::early_launch),
    row("build", AtMost(1.25), build::build),
    row("wide_build", AtMost(1.5), shapes::wide_build),
    row("build_growth", AtMost(1.5), build::growth),
];

/// Where the time of a launch ends.
#[derive(Clone, Copy)]
enum Until {
    Returned,
    Done,
}

impl Contest<'_> {
    /// Adds a side that launches `exec` on the lane's first stream.
    fn replay(&mut self, name: &'static str, until: Until, lane: Ours, exec: GraphExec) {
        self.side(name, lane, move |lane, _| {
            let stream = &lane.streams[0];
            match until {
                Until::Returned => timed(|| exec.launch(stream)),
                Until::Done => timed_until_done(lane, || exec.launch(stream)),
            }
        });
    }

    /// The same for a raw exec.
    ///
    /// # Safety
    ///
    /// What its nodes point at is in `lane`, or outlives the contest.
    unsafe fn replay_raw(&mut self, name: &'static str, until: Until, lane: Raw, exec: Exec) {
        self.side(name, lane, move |lane, _| {
            let stream = &lane.streams[0];
            // SAFETY: the caller upholds the contract.
            let launch = || unsafe { exec.launch(stream) };
            match until {
                Until::Returned => timed(launch),
                Until::Done => timed_until_done(lane, launch),
            }
        });
    }
}
