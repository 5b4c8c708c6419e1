//! What the tests share.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};

/// Runs a test alone on the GPU or the simulator, since a guard forbids things to the whole process. Then checks that
/// candle still works.
pub fn on_gpu(body: impl FnOnce(&Device) -> Result<()>) {
    cuda_graph_sim::exclusive(|| {
        #[cfg(feature = "cuda")]
        crate::simulated::install();
        let device = Device::new_cuda(0).unwrap();
        body(&device).unwrap();
        let x = vector(3.0, 4, &device).unwrap();
        assert_eq!(values(&x.sqr().unwrap()).unwrap(), [9.0; 4]);
    });
}

/// Defines tests that run on a GPU, or else on the simulator.
macro_rules! cuda_tests {
    ($(fn $name:ident($device:ident) $body:block)*) => {$(
        #[test]
        #[cfg_attr(not(feature = "cuda"), ignore = "needs the feature `cuda`")]
        fn $name() {
            crate::support::on_gpu(|$device| $body);
        }
    )*};
}

/// Defines tests that the simulator cannot run.
macro_rules! gpu_tests {
    ($(fn $name:ident($device:ident) $body:block)*) => {$(
        #[test]
        #[ignore = "needs a GPU and the feature `cuda`"]
        fn $name() {
            crate::support::on_gpu(|$device| $body);
        }
    )*};
}

/// Defines each test for the CPU, and with `cuda_tests` or the macro that is named.
macro_rules! on_both {
    ($(fn $name:ident($device:ident) $body:block)*) => {
        on_both! { cuda_tests: $(fn $name($device) $body)* }
    };
    ($tests:ident: $(fn $name:ident($device:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            fn body($device: &candle_core::Device) -> anyhow::Result<()> $body

            #[test]
            fn cpu() {
                body(&candle_core::Device::Cpu).unwrap();
            }

            crate::support::$tests! { fn gpu(device) { body(device) } }
        }
    )*};
}
pub(crate) use {cuda_tests, gpu_tests, on_both};

pub fn vector(value: f32, len: usize, device: &Device) -> candle_core::Result<Tensor> {
    Tensor::from_vec(vec![value; len], len, device)
}

pub fn values(tensor: &Tensor) -> candle_core::Result<Vec<f32>> {
    tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1()
}

/// A tensor's elements as bits, so that a comparison is exact. None may be a NaN, which would hide a fault.
pub fn bits(tensor: &Tensor) -> Result<Vec<u32>> {
    let values = values(tensor)?;
    anyhow::ensure!(
        values.iter().all(|value| value.is_finite()),
        "not finite: {values:?}"
    );
    Ok(values.into_iter().map(f32::to_bits).collect())
}

/// Fills whatever memory has been freed with junk, on the host and on the device.
pub fn churn(device: &Device) -> Result<()> {
    let count = if cuda_graph_sim::is_simulated() {
        12
    } else {
        600
    };
    let sizes = || (0..count).map(|index| 1 << (index % 18));
    let on_host: Vec<Vec<u8>> = sizes().map(|bytes| vec![0xff; bytes]).collect();
    let junk = sizes().map(|len| Tensor::ones(len, DType::F32, device)? * f64::NAN);
    let on_device = junk.collect::<candle_core::Result<Vec<_>>>()?;
    std::hint::black_box((on_host, on_device));
    Ok(device.synchronize()?)
}
