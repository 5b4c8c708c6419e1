//! Prints what the library was built with and what it finds on this machine, or why it finds nothing.
//!
//! Having no GPU is a finding. It fails only if there is a device that cannot run a graph.

use std::process::ExitCode;

use cuda_graph::prelude::*;
use cuda_graph::sys::build_info;

fn main() -> ExitCode {
    let versions = cuda_graph::versions();
    let show = |version: Option<(u32, u32)>| match version {
        Some((major, minor)) => format!("CUDA {major}.{minor}"),
        None => "not found".into(),
    };
    let origin =
        build_info::TOOLKIT_ROOT.unwrap_or("the bundled bindings, as the build found no toolkit");
    println!("toolkit    {}, from {origin}", show(Some(versions.toolkit)));
    println!("link mode  {}", build_info::LINK);
    println!("runtime    {}", show(versions.runtime));
    match versions.runtime {
        Some(_) => println!("driver     {}", show(versions.driver)),
        None => println!("driver     unknown, as only the runtime can ask it"),
    }
    if let Err(why) = cuda_graph::availability() {
        println!("devices    none: {why}");
    }

    let mut code = ExitCode::SUCCESS;
    for device in cuda_graph::devices() {
        if let Err(why) = examine(&device) {
            println!("           does not work: {why}");
            code = ExitCode::FAILURE;
        }
    }
    code
}

fn examine(device: &Device) -> Result<(), Box<dyn std::error::Error>> {
    let (major, minor) = device.compute_capability();
    println!("device {:<3} {}", device.ordinal(), device.name());
    println!(
        "           compute capability {major}.{minor}, {} multiprocessors",
        device.multiprocessors()
    );
    let memory = device.memory()?;
    println!(
        "           {} of {} MiB free",
        memory.free >> 20,
        memory.total >> 20
    );

    // A fill this wide takes a kernel, so it also shows that the driver can compile PTX.
    const PATTERN: u64 = 0x0123_4567_89ab_cdef;
    let mut stream = Stream::new(device)?;
    let mut values = stream.zeroed(4)?;
    let graph = stream.capture(|q| q.fill(&mut values, PATTERN))?;
    graph.instantiate()?.launch(&stream)?;
    if stream.download(&values)? != [PATTERN; 4] {
        return Err("a graph gave a wrong result".into());
    }
    println!("           captures and replays a graph");
    Ok(())
}
