//! Solves a linear system by Jacobi's method, whose two buffers trade places on every iteration.
//! A graph can follow that in three ways, and each must give the known answer.

#[path = "../common/mod.rs"]
mod common;
mod cpu;
mod solver;

use cuda_graph::prelude::*;
use cuda_graph::{Condition, Result};
use solver::Solver;

/// Ends a solve that does not converge.
const MOST_ITERATIONS: u32 = 10_000;

/// The host loops, and patches the two buffers in the exec.
fn by_swapping(stream: &Stream, solver: &mut Solver) -> Result<()> {
    let mut again = PinnedBuffer::new(&stream.device(), 1)?;
    let exec = record_iteration(solver, &mut again)?.instantiate()?;
    for _ in 0..MOST_ITERATIONS {
        exec.launch(stream)?;
        exec.swap(&mut solver.x, &mut solver.next)?;
        solver.swap();
        if again.read()?[0] == 0 {
            break;
        }
    }
    Ok(())
}

/// The host loops, records the iteration anew, and updates the exec from the whole graph.
fn by_updating(stream: &Stream, solver: &mut Solver) -> Result<()> {
    let mut again = PinnedBuffer::new(&stream.device(), 1)?;
    let exec = record_iteration(solver, &mut again)?.instantiate()?;
    for _ in 0..MOST_ITERATIONS {
        exec.launch(stream)?;
        solver.swap();
        exec.update(&record_iteration(solver, &mut again)?)?;
        if again.read()?[0] == 0 {
            break;
        }
    }
    Ok(())
}

/// The device loops, in one launch. The body's buffers are fixed, so it copies `next` to `x`.
fn on_the_device(stream: &Stream, solver: &mut Solver) -> Result<()> {
    let graph = Graph::record(&stream.device(), |q| {
        q.while_loop(Condition::from(&solver.again), Some(MOST_ITERATIONS), |q| {
            solver.iterate(q)?;
            q.copy(&solver.next, &mut solver.x)
        })
    })?;
    graph.instantiate()?.launch(stream)
}

/// One iteration that tells the host whether to go on.
fn record_iteration(solver: &mut Solver, again: &mut PinnedBuffer<u32>) -> Result<Graph> {
    Graph::record(&again.device(), |q| {
        solver.iterate(q)?;
        q.copy(&solver.again, again)
    })
}

fn main() -> std::process::ExitCode {
    cpu::register_twins();
    common::run(jacobi)
}

fn jacobi(device: &Device) -> common::Checked {
    let n = common::size(512, 32);
    let (known_iterations, known_error) = cpu::answer(n, solver::TOLERANCE);
    println!("{n} unknowns: expecting {known_iterations} iterations, error {known_error:.3e}");

    let stream = Stream::new(device)?;
    let mut table = common::Table::default();
    for (way, solve) in [
        ("host loop, update", by_updating as fn(&_, &mut _) -> _),
        ("host loop, swap", by_swapping),
        ("device loop", on_the_device),
    ] {
        let mut solver = Solver::new(&stream, n)?;
        let time = common::time(device, || {
            solver.reset(&mut stream.queue())?;
            solve(&stream, &mut solver)
        })?;
        let iterations = stream.download(&solver.iterations)?[0];
        let error = cpu::error(&stream.download(&solver.x)?);
        table.row(
            way,
            time,
            &format!("{iterations} iterations, error {error:.3e}"),
        );
        let is_right = iterations == known_iterations && (error - known_error).abs() < 1e-6;
        common::ensure(is_right, "that is not the expected answer")?;
    }
    Ok(())
}
