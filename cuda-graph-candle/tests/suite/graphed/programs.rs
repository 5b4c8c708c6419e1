//! Random functions of their inputs give the same bits frozen as plain.

use std::sync::Arc;

use candle_core::{Device, Result, Tensor};
use cuda_graph_candle::Options;
use fastrand::Rng;

use super::{graph_calls, wrap};
use crate::custom::AddTwice;
use crate::support::{bits, cuda_tests};

const PROGRAMS: u64 = 24;
const CALLS: u64 = 6;

fn numbers((rows, columns): (usize, usize), start: usize, device: &Device) -> Result<Tensor> {
    let values = (0..rows * columns).map(|at| ((at + start) as f32).sin());
    Tensor::from_iter(values, device)?.reshape((rows, columns))
}

/// Runs the random function of `seed` on matrices. It also updates `state` in place.
fn run(seed: u64, inputs: [&Tensor; 2], state: &Tensor, add: &AddTwice) -> Result<Vec<Tensor>> {
    let (mut random, device) = (Rng::with_seed(seed), state.device());
    let mut tensors = vec![
        inputs[0].clone(),
        inputs[1].clone(),
        inputs[0].t()?,
        state.clone(),
        state.narrow(0, 1, 2)?,
    ];
    for step in 0..random.usize(1..80) {
        let [x, y] = [(); 2].map(|()| tensors[random.usize(..tensors.len())].clone());
        let (rows, columns) = x.dims2()?;
        let corner = y.narrow(0, 0, 1)?.narrow(1, 0, 1)?;
        let result = match random.u8(..22) {
            0..3 => x.affine(0.5, step as f64)?.sin()?,
            3..5 => x.t()?,
            5..8 => corner.broadcast_add(&x)?.cos()?,
            8..11 => x
                .force_contiguous()?
                .matmul(&numbers((columns, random.usize(1..5)), step, device)?)?
                .sin()?,
            11..13 if rows < 12 => Tensor::cat(&[&x, &x.neg()?], 0)?,
            11..14 => x.narrow(0, rows / 2, rows - rows / 2)?,
            14 => x.zeros_like()?,
            15 => numbers((40, 50), step, device)?
                .narrow(0, 7, 3)?
                .narrow(1, 2, 4)?,
            16 => {
                let own = numbers((rows, columns), step, device)?;
                own.slice_set(&x.narrow(0, 0, 1)?.force_contiguous()?, 0, rows - 1)?;
                own
            }
            17..19 => {
                state.slice_set(
                    &corner.broadcast_as((1, 4))?.force_contiguous()?,
                    0,
                    random.usize(..4),
                )?;
                y
            }
            19 if seed.is_multiple_of(2) => {
                let sum = corner.broadcast_add(&x)?;
                add.unhooked(&sum, &x.force_contiguous()?);
                sum.sin()?
            }
            _ => (&x * &x)?.sin()?,
        };
        let at = random.usize(..tensors.len());
        tensors[at] = result;
    }
    Ok(tensors)
}

cuda_tests! {
    fn random_functions_equal_plain_candle(device) {
        let add = Arc::new(AddTwice::load()?);
        for seed in (0..PROGRAMS).map(|program| program + PROGRAMS * cuda_graph_sim::seed()) {
            let (plain_state, state, shared) = (numbers((4, 4), 0, device)?, numbers((4, 4), 0, device)?, add.clone());
            let options = Options::new().eager_fallback(false).import(seed % 8 > 0);
            let wrapped = wrap(device, options, move |inputs| run(seed, inputs, &state, &shared))?;
            for call in 0..CALLS as usize {
                let inputs = [numbers((3, 5), call, device)?, numbers((2, 2), 9 * call, device)?];
                let (actual, expected) = (wrapped.call(inputs.each_ref())?, run(seed, inputs.each_ref(), &plain_state, &add)?);
                for (actual, expected) in actual.iter().zip(&expected) {
                    assert!(bits(actual)? == bits(expected)?, "program {seed}, call {call}");
                }
            }
            assert_eq!(wrapped.stats().graph_calls, graph_calls(device, CALLS), "program {seed}");
        }
        Ok(())
    }
}
