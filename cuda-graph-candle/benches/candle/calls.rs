//! The time of one call, from input tensor to output tensor with the GPU done.

use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use cuda_graph_candle::{Graphed, Options};

use crate::by_hand::ByHand;
use crate::median;
use crate::models::Model;

const WARM_UP_ROUNDS: usize = 20;
const ROUNDS: usize = 300;

/// In these orders each way comes directly after each of the others equally often.
const ORDERS: [[usize; 4]; 3] = [[0, 1, 2, 3], [0, 2, 1, 3], [1, 0, 3, 2]];

/// Medians, in microseconds.
pub struct CallTimes {
    pub plain: f64,
    pub by_hand: f64,
    pub captured: f64,
    pub imported: f64,
}

pub fn wrap<const N: usize>(
    model: &Model<N>,
    device: &Device,
    options: Options,
) -> Result<Graphed<N>> {
    let model = model.clone();
    // SAFETY: each model's work depends only on its inputs and on a cache that it updates in place. Its
    // kernels are candle's and cuBLAS's, and the closure shares its weights.
    Ok(unsafe { Graphed::with_options(device, options, move |inputs| model(inputs)) }?)
}

pub fn measure<const N: usize>(
    model: &Model<N>,
    device: &Device,
    new_inputs: impl Fn() -> Result<[Tensor; N]>,
) -> Result<CallTimes> {
    type Way<'a, const N: usize> = &'a dyn Fn(&[Tensor; N]) -> Result<Tensor>;
    let by_hand = ByHand::new(model, new_inputs()?)?;
    let captured = wrap(model, device, Options::new())?;
    let imported = wrap(model, device, Options::new().import(true))?;
    let ways: [Way<'_, N>; 4] = [
        &|inputs| Ok(model(inputs.each_ref())?),
        &|inputs| by_hand.call(inputs),
        &|inputs| Ok(captured.call(inputs.each_ref())?),
        &|inputs| Ok(imported.call(inputs.each_ref())?),
    ];
    let mut times = [const { Vec::new() }; 4];
    for order in ORDERS.iter().cycle().take(WARM_UP_ROUNDS + ROUNDS) {
        let (inputs, mut results) = (new_inputs()?, Vec::new());
        for &way in order {
            device.synchronize()?;
            let start = Instant::now();
            let output = ways[way](&inputs)?;
            device.synchronize()?;
            times[way].push(start.elapsed().as_secs_f64() * 1e6);
            results.push(output);
        }
        let results = results.iter().map(bits).collect::<Result<Vec<_>>>()?;
        ensure!(
            results.iter().all(|one| *one == results[0]),
            "the results differ"
        );
    }
    ensure!(captured.stats().eager_calls == 2, "{}", captured.stats());
    let stats = imported.stats();
    ensure!((stats.eager_calls, stats.imports) == (2, 1), "{stats}");
    let [plain, by_hand, captured, imported] =
        times.map(|mut times| median(&mut times[WARM_UP_ROUNDS..]));
    Ok(CallTimes {
        plain,
        by_hand,
        captured,
        imported,
    })
}

pub fn bits(output: &Tensor) -> Result<Vec<u32>> {
    let values = output.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?;
    Ok(values.into_iter().map(f32::to_bits).collect())
}
