//! The README's example, which needs a GPU.

use cuda_graph::{Result, prelude::*};

const SOURCE: &str = r#"
extern "C" __global__ void scale(float* y, const float* x, float by, unsigned n) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = by * x[i];
}"#;

fn main() -> Result<()> {
    let device = Device::new(0)?;
    let stream = Stream::new(&device)?;
    let scale = Module::compile(&device, SOURCE)?.kernel("scale")?;
    let mut x = stream.upload(&[1.0f32, 2.0])?;

    // `&` reads and `&mut` writes. The graph's edges follow from that.
    let graph = Graph::record(&device, |q| {
        let mut y = q.scratch::<f32>(2)?;
        let shape = LaunchConfig::for_elements(2);
        // SAFETY: the kernel reads two elements of `x`, and writes two of `y`.
        unsafe { q.launch(&scale, shape, (&mut y, &x, 10.0f32, 2u32)) }?;
        q.copy(&y, &mut x)
    })?;

    let exec = graph.instantiate()?;
    for _ in 0..3 {
        exec.launch(&stream)?; // one call, however many kernels there are
    }
    assert_eq!(stream.download(&x)?, [1000.0, 2000.0]);
    Ok(())
}
