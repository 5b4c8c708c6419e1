//! Uploads, computes and downloads chunk after chunk, double-buffered, on one stream and on three.
//!
//! The code has no events. The library sees what each operation reads and writes, and adds the waits.

#[path = "../common/mod.rs"]
mod common;
mod cpu;

use cuda_graph::prelude::*;

const ROUNDS: u32 = 400;

fn main() -> std::process::ExitCode {
    cpu::register_twins();
    common::run(pipeline)
}

fn pipeline(device: &Device) -> common::Checked {
    let (chunks, chunk) = common::size((24, 1 << 20), (6, 64));
    let len = chunks * chunk;
    println!("{chunks} chunks of {chunk} numbers");

    // SAFETY: the image is the PTX of pipeline.cu.
    let module = unsafe { Module::load(device, include_str!("kernels/pipeline.ptx")) }?;
    let kernel = module.kernel("scramble")?;
    let config = LaunchConfig::for_elements(chunk);

    // The input repeats, to spare the CPU, but with a prime period, so that no two chunks are alike.
    let period: Vec<u32> = (0..4093).collect();
    let repeat = |values: &[u32]| values.repeat(len.div_ceil(values.len()))[..len].to_vec();
    let input = PinnedBuffer::from_slice(device, &repeat(&period))?;
    let expected = repeat(&cpu::scramble(&period, ROUNDS));

    let (a, b, c) = (
        Stream::new(device)?,
        Stream::new(device)?,
        Stream::new(device)?,
    );
    let mut table = common::Table::default();
    for (way, [upload, compute, download]) in
        [("one stream", [&a; 3]), ("three streams", [&a, &b, &c])]
    {
        let slot = || upload.zeroed::<u32>(chunk);
        let mut slots = [(slot()?, slot()?), (slot()?, slot()?)];
        let mut output = PinnedBuffer::new(device, len)?;

        let time = common::time(device, || {
            for i in 0..chunks {
                let part = i * chunk..(i + 1) * chunk;
                let (raw, done) = &mut slots[i % 2];
                upload.queue().copy(&input.view(part.clone())?, raw)?;
                let args = (&mut *done, &*raw, ROUNDS, chunk as u32);
                // SAFETY: the kernel writes `chunk` elements of `done`, and reads those of `raw`.
                unsafe { compute.queue().launch(&kernel, config, args) }?;
                download.queue().copy(done, &mut output.view_mut(part)?)?;
            }
            Ok(())
        })?;

        common::ensure(*output.read()? == expected, "the output is not the CPU's")?;
        table.row(way, time, "matches the CPU");
    }
    Ok(())
}
