//! The cache of fixed size.

use candle_core::{DType, Device, Tensor};
use cuda_graph_candle::{KvCache, Options};

use crate::support::{graph_calls, on_both, values, wrap};

const HIDDEN: f32 = f32::NEG_INFINITY;

fn fails<T: std::fmt::Debug>(result: candle_core::Result<T>, cause: &str) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains(cause), "{error}");
}

on_both! {
    fn it_holds_what_concatenation_would_and_masks_the_rest(device) {
        let cache = KvCache::new(2, (2, 3, 8, 2), DType::F32, device)?;
        let inner = cache.clone();
        let append = wrap(device, Options::new(), move |[new, positions]| {
            let step = inner.step(positions)?;
            let (keys, values) = step.append(1, new, &new.neg()?)?;
            Ok([keys, values, step.mask().clone()])
        })?;
        let mut appended = Vec::new();
        for tokens in [3, 1, 1, 1, 1, 1] {
            let start = cache.len();
            let new = Tensor::arange(0f32, (12 * tokens) as f32, device)?.reshape((2, 3, tokens, 2))?;
            appended.push((new + (100 * start + 1) as f64)?);
            let [keys, negated, mask] = append.call([appended.last().unwrap(), &cache.advance(tokens)?])?;
            let expected = Tensor::cat(&appended, 2)?.pad_with_zeros(2, 0, 8 - cache.len())?;
            assert_eq!(values(&keys)?, values(&expected)?);
            assert_eq!(values(&negated)?, values(&expected.neg()?)?);
            let row = |token| (0..8).map(move |at| if at <= start + token { 0.0 } else { HIDDEN });
            assert_eq!(values(&mask)?, (0..tokens).flat_map(row).collect::<Vec<_>>());
        }
        assert_eq!(append.stats().graph_calls, graph_calls(device, 5));

        fails(cache.advance(1), "holds 8 of 8");
        cache.truncate(2)?;
        fails(cache.advance(7), "7 more tokens do not fit");
        let [keys, ..] = append.call([&appended[1], &cache.advance(1)?])?;
        let expected = Tensor::cat(&[&appended[0].narrow(2, 0, 2)?, &appended[1]], 2)?;
        assert_eq!(values(&keys)?, values(&expected.pad_with_zeros(2, 0, 5)?)?);
        Ok(())
    }
}

#[test]
fn wrong_sizes_are_errors_that_write_nothing() -> candle_core::Result<()> {
    let new =
        |layers, capacity| KvCache::new(layers, (1, 1, capacity, 2), DType::F32, &Device::Cpu);
    fails(new(0, 4), "could hold nothing");
    fails(new(1, 0), "could hold nothing");
    fails(new(1, 1 << 40), "at most");
    let cache = new(1, 4)?;
    fails(cache.advance(usize::MAX), "do not fit");
    fails(
        cache.step(&Tensor::arange(0u32, 5, &Device::Cpu)?),
        "room for 4",
    );
    let ones = |tokens| Tensor::ones((1, 1, tokens, 2), DType::F32, &Device::Cpu);
    let step = cache.step(&cache.advance(1)?)?;
    fails(step.append(1, &ones(1)?, &ones(1)?), "no layer 1");
    fails(step.append(0, &ones(1)?, &ones(2)?), "not F32 [1, 1, 2, 2]");
    let second = cache.step(&cache.advance(1)?)?;
    let (keys, _) = second.append(0, &ones(1)?, &ones(1)?)?;
    assert_eq!(values(&keys)?, [0.0, 0.0, 1.0, 1.0, 0.0, 0.0, 0.0, 0.0]);
    Ok(())
}
