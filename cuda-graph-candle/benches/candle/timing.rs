//! The time of one call, from input tensor to output tensor with the GPU done.

use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};

const WARM_UP_ROUNDS: usize = 10;
const ROUNDS: usize = 100;

pub fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub fn bits(output: &Tensor) -> Result<Vec<u32>> {
    let values = output.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?;
    Ok(values.into_iter().map(f32::to_bits).collect())
}

/// The median microseconds of each of some `ways`, which take turns with the same inputs and must give the same bits.
pub fn take_turns<I>(
    device: &Device,
    ways: usize,
    mut new_inputs: impl FnMut() -> Result<I>,
    mut call: impl FnMut(usize, &I) -> Result<Tensor>,
) -> Result<Vec<f64>> {
    let (mut times, mut order) = (vec![Vec::new(); ways], Vec::from_iter(0..ways));
    for _ in 0..WARM_UP_ROUNDS + ROUNDS {
        let inputs = new_inputs()?;
        let mut results = Vec::new();
        fastrand::shuffle(&mut order);
        for &way in &order {
            device.synchronize()?;
            let start = Instant::now();
            results.push(call(way, &inputs)?);
            device.synchronize()?;
            times[way].push(start.elapsed().as_secs_f64() * 1e6);
        }
        let results = results.iter().map(bits).collect::<Result<Vec<_>>>()?;
        ensure!(
            results.iter().all(|one| *one == results[0]),
            "the results differ"
        );
    }
    Ok(times
        .iter_mut()
        .map(|times| median(&mut times[WARM_UP_ROUNDS..]))
        .collect())
}
