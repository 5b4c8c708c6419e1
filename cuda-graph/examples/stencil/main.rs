//! Heat spreads over a plate: launch by launch, then as a captured graph, then with the graph
//! updated to a new rate. Each result is checked against the CPU.

#[path = "../common/mod.rs"]
mod common;
mod cpu;

use cuda_graph::prelude::*;

fn main() -> std::process::ExitCode {
    cpu::register_twins();
    common::run(stencil)
}

fn stencil(device: &Device) -> common::Checked {
    let (side, steps) = common::size((128, 500), (16, 10));
    println!("{steps} steps of diffusion on {side} x {side} cells");

    // SAFETY: the image is the PTX of stencil.cu.
    let module = unsafe { Module::load(device, include_str!("kernels/stencil.ptx")) }?;
    let kernel = module.kernel("diffuse")?;
    let mut stream = Stream::new(device)?;
    let start = cpu::hot_patch(side);
    let initial = stream.upload(&start)?;

    // The work, written once. The queue decides whether it runs now or becomes a graph.
    let diffuse = |q: &mut Queue<'_>, plate: &mut DeviceBuffer<f32>, rate: f32| {
        let config = LaunchConfig::for_elements(side * side);
        let (mut now, mut next) = (q.scratch(side * side)?, q.scratch(side * side)?);
        q.copy(&initial, &mut now)?;
        for _ in 0..steps {
            // SAFETY: the kernel writes `side * side` cells of `next`, and reads those of `now`.
            unsafe { q.launch(&kernel, config, (&mut next, &now, rate, side as u32)) }?;
            std::mem::swap(&mut now, &mut next);
        }
        q.copy(&now, plate).map(drop)
    };

    let mut table = common::Table::default();
    let mut check = |way, time, found: Vec<f32>, rate| {
        common::ensure_close(&found, &cpu::diffuse(&start, rate, steps), 1e-4)
            .map(|()| table.row(way, time, &format!("rate {rate}: matches the CPU")))
    };

    // Eagerly: one call to CUDA for each step.
    let mut plate = stream.zeroed(side * side)?;
    let time = common::time(device, || diffuse(&mut stream.queue(), &mut plate, 0.1))?;
    check("eager", time, stream.download(&plate)?, 0.1)?;

    // Captured once, and replayed: one call for all the steps.
    let mut plate = stream.zeroed(side * side)?;
    let graph = stream.capture(|q| diffuse(q, &mut plate, 0.1))?;
    let exec = graph.instantiate()?;
    let time = common::time(device, || exec.launch(&stream))?;
    check("captured, replayed", time, stream.download(&plate)?, 0.1)?;

    // Updated in place, which is cheaper than instantiating again.
    exec.update(&stream.capture(|q| diffuse(q, &mut plate, 0.2))?)?;
    let time = common::time(device, || exec.launch(&stream))?;
    check("updated, replayed", time, stream.download(&plate)?, 0.2)
}
