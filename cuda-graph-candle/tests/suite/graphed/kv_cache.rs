//! The cache of fixed size.

use candle_core::{DType, Device, Tensor};
use cuda_graph_candle::{KvCache, Options};

use super::{graph_calls, wrap};
use crate::seeded::seeded_weights;
use crate::support::{on_both, values};

const HIDDEN: f32 = f32::NEG_INFINITY;

fn fails<T: std::fmt::Debug>(result: candle_core::Result<T>, cause: &str) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains(cause), "{error}");
}

/// Attention for one query of size 2, over keys whose values are their negatives.
fn attention(query: &[f32], past: &[[f32; 2]]) -> [f32; 2] {
    let weight =
        |token: &[f32; 2]| ((query[0] * token[0] + query[1] * token[1]) / 2f32.sqrt()).exp();
    let total: f32 = past.iter().map(weight).sum();
    [0, 1].map(|at| {
        past.iter()
            .map(|token| weight(token) * -token[at])
            .sum::<f32>()
            / total
    })
}

on_both! {
    gpu_tests:

    fn sequences_join_and_leave_while_the_window_grows(device) {
        let cache = KvCache::new(1, (2, 1, 1000, 2), DType::F32, device)?;
        let inner = cache.clone();
        let attend = wrap(device, Options::new(), move |[queries, new, positions]| {
            inner.step(positions)?.attend(0, queries, new, &new.neg()?)
        })?;
        let (mut rows, weights) = ([const { Vec::new() }; 2], seeded_weights(DType::F32, device));
        for call in 0..70 {
            if call == 40 {
                cache.truncate_row(1, 0)?;
                rows[1].clear();
            }
            let counts = match call {
                0 => [240, 3],
                40 => [1, 5],
                _ => [1, usize::from(call % 4 > 0)],
            };
            let tokens = counts[0].max(counts[1]);
            let queries = weights.get((2, 3, tokens, 2), &format!("queries {call}"))?;
            let new = weights.get((2, 1, tokens, 2), &format!("keys {call}"))?;
            let mixed = attend.call([&queries, &new, &cache.advance_rows(&counts)?])?;
            for (row, past) in rows.iter_mut().enumerate() {
                for token in tokens - counts[row]..tokens {
                    let pick = |all: &Tensor| values(&all.get(row)?.narrow(1, token, 1)?);
                    past.push([pick(&new)?[0], pick(&new)?[1]]);
                    let expected = Vec::from_iter(pick(&queries)?.chunks(2).flat_map(|query| attention(query, past)));
                    for (actual, expected) in pick(&mixed)?.into_iter().zip(expected) {
                        assert!((actual - expected).abs() < 1e-4, "call {call}, row {row}: {actual} for {expected}");
                    }
                }
            }
            assert_eq!(cache.row_lens(), rows.each_ref().map(Vec::len));
        }
        fails(cache.advance(1), "use advance_rows");
        // One for a window of 256, and one for 512.
        assert_eq!(attend.stats().graphs, if device.is_cuda() { 2 } else { 0 }, "{}", attend.stats());
        Ok(())
    }

    fn a_call_that_fails_leaves_no_hole_however_it_is_tried_again(device) {
        let cache = KvCache::new(1, (1, 1, 12, 2), DType::F32, device)?;
        let inner = cache.clone();
        let append = wrap(device, Options::new(), move |[new, positions]| Ok(inner.step(positions)?.append(0, new, new)?.0))?;
        let (good, bad) = (Tensor::ones((1, 1, 1, 2), DType::F32, device)?, Tensor::ones((1, 1, 1, 3), DType::F32, device)?);
        for call in 1..=9 {
            let mut positions = cache.advance(1)?;
            fails(append.call([&bad, &positions]), "the KV cache takes");
            match call % 3 {
                0 => {}
                1 => positions = cache.advance(1)?,
                _ => positions = cache.truncate(cache.len() - 1).and_then(|()| cache.advance(1))?,
            }
            let expected = Vec::from_iter((0..24).map(|at| f32::from(at < 2 * call)));
            assert_eq!((values(&append.call([&good, &positions])?)?, cache.len()), (expected, call));
        }
        Ok(())
    }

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
    fails(cache.advance_rows(&[1, 1]), "given 2 counts");
    fails(cache.truncate_row(1, 0), "no row 1");
    fails(
        cache.step(&Tensor::zeros((2, 1), DType::U32, &Device::Cpu)?),
        "with 1 rows",
    );
    let ones = |tokens| Tensor::ones((1, 1, tokens, 2), DType::F32, &Device::Cpu);
    let step = cache.step(&cache.advance(1)?)?;
    fails(step.append(1, &ones(1)?, &ones(1)?), "no layer 1");
    fails(step.append(0, &ones(1)?, &ones(2)?), "not F32 [1, 1, 2, 2]");
    fails(
        step.attend(0, &ones(2)?, &ones(1)?, &ones(1)?),
        "a multiple of 1, 1, 2]",
    );
    let second = cache.step(&cache.advance(1)?)?;
    let (keys, _) = second.append(0, &ones(1)?, &ones(1)?)?;
    assert_eq!(values(&keys)?, [0.0, 0.0, 1.0, 1.0, 0.0, 0.0, 0.0, 0.0]);
    Ok(())
}

#[test]
fn a_reservation_while_a_call_runs_gets_new_positions() -> anyhow::Result<()> {
    let cache = KvCache::new(1, (2, 1, 8, 2), DType::F32, &Device::Cpu)?;
    let inner = cache.clone();
    let reserve = wrap(&Device::Cpu, Options::new(), move |[_]| {
        inner.advance_rows(&[0, 1])
    })?;
    reserve.call([&cache.advance_rows(&[1, 0])?])?;
    assert_eq!(cache.row_lens(), [1, 1]);
    Ok(())
}

#[test]
fn a_mask_is_whole_and_positions_from_before_a_truncation_are_attended_to() -> anyhow::Result<()> {
    let cache = KvCache::new(1, (1, 1, 1024, 2), DType::F32, &Device::Cpu)?;
    let mask = cache.step(&cache.advance(300)?)?.mask().get(299)?;
    assert_eq!(values(&mask)?, [vec![0.0; 300], vec![HIDDEN; 724]].concat());
    let positions = cache.advance(1)?;
    cache.truncate(0)?;
    let x = (Tensor::ones((1, 1, 1, 2), DType::F32, &Device::Cpu)? * 10.0)?;
    assert_eq!(
        values(&cache.step(&positions)?.attend(0, &x, &x, &x)?)?,
        [10.0; 2]
    );
    Ok(())
}
