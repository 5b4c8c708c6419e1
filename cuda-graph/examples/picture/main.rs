//! Records a step that is written as a straight line, and prints the branches that the library finds.
//!
//! `cargo run -p cuda-graph --example picture | dot -Tsvg > docs/graph.svg`

#[path = "../common/mod.rs"]
mod common;
mod cpu;

use cuda_graph::prelude::*;

const SIDE: u32 = 64;

fn main() -> std::process::ExitCode {
    cpu::register_twins();
    common::run(picture)
}

fn picture(device: &Device) -> common::Checked {
    // SAFETY: the image is the PTX of picture.cu.
    let module = unsafe { Module::load(device, include_str!("kernels/picture.ptx")) }?;
    let gradient = module.kernel("gradient")?;
    let strongest = module.kernel("strongest")?;
    let histogram = module.kernel("histogram")?;

    let stream = Stream::new(device)?;
    let n = SIDE * SIDE;
    let pixels: Vec<u8> = (0..n).map(|i| (i * i / 7) as u8).collect();
    let plane = |name| {
        stream
            .alloc::<u8>(pixels.len())
            .map(|plane| plane.named(name))
    };
    let (mut image, mut edges) = (plane("image")?, plane("edges")?);
    let (mut dx, mut dy) = (plane("dx")?, plane("dy")?);
    let mut counts = stream.alloc::<u32>(256)?.named("counts");
    let host_image = PinnedBuffer::from_slice(device, &pixels)?.named("host_image");
    let mut host_edges = PinnedBuffer::new(device, pixels.len())?.named("host_edges");
    let mut host_counts = PinnedBuffer::new(device, 256)?.named("host_counts");

    let config = LaunchConfig::for_elements(pixels.len());
    let graph = Graph::record(device, |q| {
        q.label("upload").copy(&host_image, &mut image)?;
        q.label("clear").fill(&mut counts, 0)?;
        // SAFETY: each plane has `n` pixels, `counts` has one element for each shade, and each
        // kernel writes only its first argument.
        unsafe {
            q.label("across")
                .launch(&gradient, config, (&mut dx, &image, 1u32, n))?;
            q.label("down")
                .launch(&gradient, config, (&mut dy, &image, SIDE, n))?;
            q.label("combine")
                .launch(&strongest, config, (&mut edges, &dx, &dy, n))?;
            q.label("count")
                .launch(&histogram, config, (&mut counts, &image, n))?;
        }
        q.label("download").copy(&edges, &mut host_edges)?;
        q.label("download").copy(&counts, &mut host_counts)
    })?;
    print!("{}", graph.to_dot()?);

    graph.instantiate()?.launch(&stream)?;
    let found = (host_edges.read()?.to_vec(), host_counts.read()?.to_vec());
    common::ensure(
        found == cpu::analyse(&pixels),
        "the result is not the CPU's",
    )
}
