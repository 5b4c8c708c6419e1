//! `Options::import`. The tests of the examples' models run with it too.

use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{Conv2d, Conv2dConfig, func, group_norm, linear};
use cuda_graph_candle::Options;

use crate::seeded::seeded_weights;
use crate::support::{bits, churn, gpu_tests, values, vector, wrap};

/// Three residual stages with a convolution on each branch, and a classifier.
fn convolutional_network(device: &Device) -> Result<impl Module + Send + use<>> {
    let weights = seeded_weights(DType::F32, device);
    let padded = Conv2dConfig {
        padding: 1,
        ..Default::default()
    };
    let mut stages = Vec::new();
    for (from, to) in [(3, 16), (16, 32), (32, 64)] {
        let weights = weights.pp(to);
        // An import refuses cuDNN's kernels. With filters that are not contiguous, candle uses its own.
        let convolution = |from, size, config, name| {
            let filters = weights.get((from, to, size, size), name)?.transpose(0, 1)?;
            candle_core::Result::Ok(Conv2d::new(filters, Some(weights.get(to, "bias")?), config))
        };
        let first = convolution(from, 3, padded, "first")?;
        let second = convolution(to, 3, padded, "second")?;
        let shortcut = convolution(from, 1, Default::default(), "shortcut")?;
        let norm = group_norm(4, to, 1e-5, weights.pp("norm"))?;
        stages.push(func(move |x| {
            let branch = x.apply(&first)?.apply(&norm)?.relu()?.apply(&second)?;
            (branch + x.apply(&shortcut)?)?.relu()?.max_pool2d(2)
        }));
    }
    let classes = linear(64, 10, weights.pp("classes"))?;
    Ok(func(move |x| {
        let features = stages
            .iter()
            .try_fold(x.clone(), |x, stage| x.apply(stage))?;
        features.flatten_from(2)?.mean(2)?.apply(&classes)
    }))
}

gpu_tests! {
    fn a_convolutional_network_equals_plain_candle_bit_for_bit(device) {
        let (plain, own) = (convolutional_network(device)?, convolutional_network(device)?);
        let classify = wrap(device, Options::new().import(true), move |[images]| own.forward(images))?;
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..8 {
            for (batch, side) in [(1, 32), (4, 64), (16, 24)] {
                let pixels = (0..batch * 3 * side * side).map(|_| random.f32()).collect();
                let images = Tensor::from_vec(pixels, (batch, 3, side, side), device)?;
                churn(device)?;
                assert_eq!(bits(&classify.call([&images])?)?, bits(&plain.forward(&images)?)?);
            }
        }
        let stats = classify.stats();
        assert_eq!((stats.imports, stats.graph_calls), (3, 18), "{stats}");
        Ok(())
    }

    fn all_shapes_keep_their_temporaries_in_one_arena(device) {
        const LARGEST: usize = 4 << 20;
        let mut held = Vec::new();
        for sizes in [&[LARGEST][..], &[LARGEST / 4, LARGEST / 2, LARGEST - 1, LARGEST]] {
            let sum = wrap(device, Options::new().import(true), |[x]| (x.sqr()? + x.exp()?)?.max(0))?;
            for &len in sizes {
                for _ in 0..4 {
                    assert_eq!(values(&sum.call([&vector(0.0, len, device)?])?)?, [1.0]);
                }
            }
            let stats = sum.stats();
            assert_eq!(stats.imports, sizes.len() as u64, "{stats}");
            let fixed: usize = sizes.iter().map(|len| 4 * (len + 1)).sum();
            held.push(stats.bytes - fixed);
        }
        assert!(held[0] >= 3 * 4 * LARGEST && held[1] == held[0], "{held:?}");
        Ok(())
    }

    fn a_function_that_cannot_be_imported_is_captured_and_says_why(device) {
        // Its number changes with each call, and has no effect.
        let mut calls = 0.0;
        let double = wrap(device, Options::new().import(true), move |[x]| {
            calls += 1.0;
            x.affine(2.0, 0.0)? + x.affine(0.0, calls)?.affine(0.0, 0.0)?
        })?;
        for value in [1.0, 2.0, 3.0, 4.0] {
            assert_eq!(values(&double.call([&vector(value, 4, device)?])?)?, [2.0 * value; 4]);
        }
        let stats = double.stats();
        assert_eq!((stats.captures, stats.imports, stats.graph_calls), (1, 0, 2));
        assert!(stats.to_string().contains("(kernel \"affine_f32\")"), "{stats}");
        Ok(())
    }
}
