//! A `__global__` function, compiled by nvcc, as a node of a safe graph.

use cuda_graph::{
    CaptureStream, Device, ErrorKind, Graph, Kernel, LaunchConfig, Queue, Result, Stream,
};
use cuda_graph_consumer::consumer_axpy_symbol;

fn axpy(device: &Device) -> Result<Kernel> {
    // SAFETY: the function is linked into this program, against the runtime of `cuda-graph-sys`.
    unsafe { Kernel::from_symbol(device, consumer_axpy_symbol()) }
}

#[test]
#[ignore = "needs a GPU"]
fn a_linked_kernel_runs_eagerly_captured_and_recorded() -> Result<()> {
    const LEN: usize = 1000;
    let device = Device::new(0)?;
    let (kernel, mut stream) = (axpy(&device)?, Stream::new(&device)?);
    let ramp: Vec<_> = (0..LEN).map(|i| i as f32).collect();
    let x = stream.upload(&ramp)?;
    let mut y = stream.zeroed::<f32>(LEN)?;
    let mut add = |q: &mut Queue<'_>, a: f32| {
        let config = LaunchConfig::for_elements(LEN);
        // SAFETY: the kernel stays within `LEN` elements and writes only `y`.
        unsafe { q.launch(&kernel, config, (LEN as u32, a, &x, &mut y)) }
    };

    add(&mut stream.queue(), 1.0)?;
    let captured = stream.capture(|q| add(q, 10.0))?.instantiate()?;
    let recorded = Graph::record(&device, |q| add(q, 100.0))?.instantiate()?;
    for exec in [&captured, &recorded, &recorded] {
        exec.launch(&stream)?;
    }

    let expected: Vec<_> = ramp.iter().map(|x| 211.0 * x).collect();
    assert_eq!(stream.download(&y)?, expected);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_linked_kernels_arguments_are_checked() -> Result<()> {
    let device = Device::new(0)?;
    let (kernel, stream) = (axpy(&device)?, Stream::new(&device)?);
    assert_eq!(kernel.parameter_sizes(), [4, 4, 8, 8]);
    // SAFETY: with `n` zero the kernel would touch no memory.
    let launched = unsafe {
        stream
            .queue()
            .launch(&kernel, LaunchConfig::for_elements(1), (0_u32,))
    };
    assert_eq!(launched.unwrap_err().kind(), ErrorKind::InvalidArgument);
    Ok(())
}
