//! `Traced`.

use candle_core::{Device, Result, Tensor};
use cuda_graph_candle::Traced;

#[cfg(feature = "cuda")]
mod on_cuda;

#[cfg(not(feature = "cuda"))]
#[test]
#[ignore = "needs the feature `cuda`"]
fn on_cuda() {
    panic!("this build has no CUDA");
}

#[test]
fn on_a_cpu_it_calls_the_closure() -> Result<()> {
    let traced = Traced::new(&Device::Cpu)?;
    let x = traced.call(|| Tensor::new(&[1f32, 2.0], &Device::Cpu)?.sqr())?;
    assert_eq!(x.to_vec1::<f32>()?, [1.0, 4.0]);
    assert!(traced.call(|| x.reshape(3)).is_err());
    assert_eq!((traced.stats().calls, traced.stats().kernels), (2, 0));
    Ok(())
}
