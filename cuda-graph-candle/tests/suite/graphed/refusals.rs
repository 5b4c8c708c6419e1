//! Functions that cannot be graphs: each gives right results, or its error if the caller prefers.

use anyhow::Result;
use candle_core::{DType, Device, Tensor, Var};
use cuda_graph_candle::{NotGraphable, Options};

use super::wrap;
use crate::support::{churn, cuda_tests, on_both, values, vector};

/// Checks the function that `make` gives against itself unwrapped, and returns why it is no graph.
pub fn refusal<F>(
    device: &Device,
    make: impl Fn() -> candle_core::Result<F>,
) -> Result<NotGraphable>
where
    F: FnMut(&Tensor) -> candle_core::Result<Tensor> + Send + 'static,
{
    let mut reasons = Vec::new();
    for options in [Options::new(), Options::new().eager_fallback(false)] {
        let (mut plain, mut function) = (make()?, make()?);
        let wrapped = wrap(device, options, move |[x]| function(x))?;
        let mut errors = 0;
        for call in 1..=8u8 {
            // A first call with zeros shows no write.
            let [x, y] = [(); 2].map(|()| vector((call - 1).into(), 4, device));
            let (x, y) = (x?, y?);
            device.set_seed(call.into())?;
            match wrapped.call([&x]) {
                Ok(result) => {
                    assert_eq!(errors, 0, "it worked again after an error");
                    device.set_seed(call.into())?;
                    assert_eq!(values(&result)?, values(&plain(&y)?)?, "call {call}");
                    assert_eq!(values(&x)?, values(&y)?, "the input of call {call}");
                }
                Err(error) => {
                    assert_eq!(
                        NotGraphable::of(&error),
                        wrapped.stats().last_refusal.as_ref(),
                        "{error}"
                    );
                    errors += 1;
                }
            }
            churn(device)?;
        }
        let stats = wrapped.stats();
        assert_eq!(
            (errors == 0, stats.graph_calls),
            (reasons.is_empty(), 0),
            "{stats}"
        );
        reasons.push(stats.last_refusal.unwrap());
    }
    assert_eq!(reasons[0], reasons[1]);
    Ok(reasons.remove(0))
}

on_both! {
    fn a_wrapped_layer_learns_as_a_plain_one_does(device) {
        let weight = Var::from_tensor(&vector(3.0, 4, device)?)?;
        let inner = weight.as_tensor().clone();
        let scale = wrap(device, Options::new(), move |[x]| x * &inner)?;
        let square = wrap(device, Options::new(), |[x]| x.sqr())?;
        for value in [1.0, 2.0, 3.0, 4.0, 5.0, 6.0] {
            let x = vector(value, 4, device)?;
            assert_eq!(values(&square.call([&x])?)?, [value * value; 4]);
            let gradients = square.call([&scale.call([&x])?])?.backward()?;
            assert_eq!(values(gradients.get(&weight).unwrap())?, [6.0 * value * value; 4]);
        }
        let reason = device.is_cuda().then_some(NotGraphable::Gradients);
        assert_eq!([scale.stats().last_refusal, square.stats().last_refusal], [reason.clone(), reason]);
        Ok(())
    }
}

cuda_tests! {
    fn a_download_after_work_in_place(device) {
        let reason = refusal(device, || {
            let total = Tensor::zeros(4, DType::F32, device)?;
            Ok(move |x: &Tensor| {
                total.slice_set(&(&total + x)?, 0, 0)?;
                x * f64::from(values(&total)?[0])
            })
        })?;
        assert_eq!(reason, NotGraphable::Downloads);
        Ok(())
    }

    fn caches_that_grow_by_concatenation_in_several_layers(device) {
        let reason = refusal(device, || {
            let mut layers = [(); 3].map(|()| None::<Tensor>);
            Ok(move |x: &Tensor| {
                let mut x = x.unsqueeze(0)?;
                for cache in &mut layers {
                    let all = cache.as_ref().map_or(Ok(x.copy()?), |old| Tensor::cat(&[old, &x], 0))?;
                    x = (cache.insert(all).narrow(0, 0, 1)? + x)?;
                }
                Ok(x)
            })
        })?;
        assert!(matches!(reason, NotGraphable::Grows { bytes: 48, .. }), "{reason}");
        assert!(reason.to_string().contains("Traced"));
        Ok(())
    }

    fn states_that_are_replaced_even_before_a_download(device) {
        for downloads in [false, true] {
            let reason = refusal(device, || {
                let mut states = [vector(0.0, 4, device)?, vector(0.0, 4, device)?];
                Ok(move |x: &Tensor| {
                    for state in &mut states {
                        *state = (&*state + x)?;
                    }
                    if downloads {
                        values(&states[0])?;
                    }
                    &states[0] * &states[1]
                })
            })?;
            assert_eq!(reason, if downloads { NotGraphable::Downloads } else { NotGraphable::ReplacesTensors });
        }
        Ok(())
    }

    fn a_write_to_an_input(device) {
        let double = |x: &Tensor| x.slice_set(&(x + x)?, 0, 0).and_then(|()| x + 1.0);
        assert_eq!(refusal(device, || Ok(double))?, NotGraphable::WritesInput);
        Ok(())
    }

    fn a_write_to_an_input_that_begins_after_the_first_call(device) {
        let reason = refusal(device, || {
            let mut calls = 0;
            Ok(move |x: &Tensor| {
                calls += 1;
                if calls > 1 {
                    x.slice_set(&(x + x)?, 0, 0)?;
                }
                x + 1.0
            })
        })?;
        assert_eq!(reason, NotGraphable::WritesInput);
        Ok(())
    }

    fn a_result_on_the_cpu_or_an_input_there(device) {
        let download = |x: &Tensor| x.to_device(&Device::Cpu);
        assert_eq!(refusal(device, || Ok(download))?, NotGraphable::OtherDevice);
        let wrapped = wrap(device, Options::new(), |[x]| x + 1.0)?;
        assert_eq!(values(&wrapped.call([&vector(1.0, 4, &Device::Cpu)?])?)?, [2.0; 4]);
        assert_eq!(wrapped.stats().last_refusal, Some(NotGraphable::OtherDevice));
        Ok(())
    }

    fn a_value_that_is_counted_in_the_closure_wherever_it_goes(device) {
        type Use = fn(&Tensor, &Tensor, usize) -> candle_core::Result<Tensor>;
        let uses: [Use; 4] = [
            |x, _, count| x + count as f64,
            |x, _, count| x + vector(count as f32, 4, x.device())?,
            |x, table, count| x + table.narrow(0, count, 4)?,
            // Some samplers take each timestep twice.
            |x, _, count| x + (count / 2) as f64,
        ];
        for use_count in uses {
            let reason = refusal(device, || {
                let (table, mut count) = (Tensor::arange(0f32, 20.0, device)?, 0..);
                Ok(move |x: &Tensor| use_count(x, &table, count.next().unwrap()))
            })?;
            assert_eq!(reason, NotGraphable::Varies);
        }
        Ok(())
    }

    fn a_function_that_changes_once_it_is_frozen_is_found_out(device) {
        let mut calls = 0;
        let wrapped = wrap(device, Options::new(), move |[x]| {
            calls += 1;
            x + if calls > 4 { 2.0 } else { 1.0 }
        })?;
        let zero = vector(0.0, 4, device)?;
        let results = Vec::from_iter((0..40).map(|_| wrapped.call([&zero])));
        let errors = Vec::from_iter(results.iter().enumerate().filter_map(|(at, one)| Some((at, one.as_ref().err()?))));
        let [(36, error)] = errors[..] else { panic!("{errors:?}") };
        assert!(error.to_string().contains("32 results may be wrong"), "{error}");
        assert_eq!(NotGraphable::of(error), Some(&NotGraphable::Varies));
        assert_eq!((values(&wrapped.call([&zero])?)?, wrapped.stats().graphs), (vec![2.0; 4], 0));
        Ok(())
    }

    fn seeded_random_numbers(device) {
        let noise = |x: &Tensor| x + x.randn_like(0.0, 1.0)?;
        assert_eq!(refusal(device, || Ok(noise))?, NotGraphable::RandomNumbers);
        Ok(())
    }

    fn a_wait_for_the_gpu(device) {
        let reason = refusal(device, || Ok(|x: &Tensor| x.device().synchronize().and_then(|()| x + 1.0)))?;
        assert!(reason.to_string().contains("waits for the GPU"), "{reason}");
        Ok(())
    }

    fn a_mask_that_is_built_on_first_use_is_no_reason_until_it_is_dropped(device) {
        let mask = std::sync::Arc::new(std::sync::Mutex::new((2.0, None)));
        let shared = mask.clone();
        let wrapped = wrap(device, Options::new().eager_fallback(false), move |[x]| {
            let (value, mask) = &mut *shared.lock().unwrap();
            if mask.is_none() {
                *mask = Some(vector(*value, 2000, x.device())?);
            }
            x.narrow(0, 0, 1000)? * mask.as_ref().unwrap().narrow(0, 1000, 1000)?
        })?;
        for value in [2.0, 3.0] {
            *mask.lock().unwrap() = (value, None);
            for call in 0..7u8 {
                let product = wrapped.call([&vector(call.into(), 2000, device)?])?;
                assert_eq!(values(&product)?, [value * f32::from(call); 1000]);
            }
        }
        let stats = wrapped.stats();
        assert_eq!((stats.graph_calls, stats.invalidations), (3 + 2, 1), "{stats}");
        Ok(())
    }
}
