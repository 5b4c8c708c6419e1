//! Functions that cannot be graphs: each gives its error, or right results if the caller prefers.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use cuda_graph_candle::{NotGraphable, Options};

use crate::support::{churn, gpu_tests, values, vector, wrap};

const CALLS: u8 = 8;

/// Checks the function that `make` gives against itself unwrapped, and returns why it is no graph.
fn refusal<F>(device: &Device, make: impl Fn() -> candle_core::Result<F>) -> Result<NotGraphable>
where
    F: FnMut(&Tensor) -> candle_core::Result<Tensor> + Send + 'static,
{
    let mut reasons = Vec::new();
    for fallback in [false, true] {
        let (mut plain, mut function) = (make()?, make()?);
        let options = Options::new().eager_fallback(fallback);
        let wrapped = wrap(device, options, move |[x]| function(x))?;
        let mut errors = 0;
        for call in 1..=CALLS {
            let [x, y] = [(); 2].map(|()| vector(call.into(), 4, device));
            let (x, y) = (x?, y?);
            match wrapped.call([&x]) {
                Ok(result) => {
                    assert_eq!(errors, 0, "it worked again after an error");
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
        assert_eq!(errors == 0, fallback, "{}", wrapped.stats());
        assert_eq!(wrapped.stats().graphs, 0);
        reasons.extend(wrapped.stats().last_refusal);
    }
    assert_eq!(reasons[0], reasons[1]);
    Ok(reasons.remove(0))
}

gpu_tests! {
    fn a_download_after_work_in_place(device) {
        let reason = refusal(device, || {
            let total = Tensor::zeros(4, DType::F32, device)?;
            Ok(move |x: &Tensor| {
                total.slice_set(&(&total + x)?, 0, 0)?;
                x * f64::from(total.sum_all()?.to_scalar::<f32>()?)
            })
        })?;
        assert_eq!(reason, NotGraphable::Downloads);
        Ok(())
    }

    fn a_large_upload(device) {
        let upload = |x: &Tensor| x + vector(1.0, 2000, x.device())?.narrow(0, 0, 4)?;
        assert_eq!(refusal(device, || Ok(upload))?, NotGraphable::Uploads);
        Ok(())
    }

    fn caches_that_grow_by_concatenation_in_several_layers(device) {
        let reason = refusal(device, || {
            let mut layers = [(); 3].map(|()| None::<Tensor>);
            Ok(move |x: &Tensor| {
                let mut x = x.unsqueeze(0)?;
                for cache in &mut layers {
                    let all = cache.as_ref().map_or(Ok(x.copy()?), |old| Tensor::cat(&[old, &x], 0))?;
                    x = cache.insert(all).sum_keepdim(0)?;
                }
                Ok(x)
            })
        })?;
        assert!(matches!(reason, NotGraphable::Grows { bytes: 48, .. }), "{reason}");
        assert!(reason.to_string().contains("KvCache"));
        Ok(())
    }

    fn a_state_that_is_replaced(device) {
        let reason = refusal(device, || {
            let mut state = Tensor::zeros(4, DType::F32, device)?;
            Ok(move |x: &Tensor| {
                state = (&state + x)?;
                Ok(state.clone())
            })
        })?;
        assert_eq!(reason, NotGraphable::ReplacesTensors);
        Ok(())
    }

    fn a_state_that_is_replaced_half_way_says_that_part_of_the_call_ran(device) {
        let mut states = [vector(0.0, 4, device)?, vector(0.0, 4, device)?];
        let wrapped = wrap(device, Options::new().eager_fallback(true), move |[x]| {
            for state in &mut states {
                *state = (&*state + x)?;
            }
            Ok(states.clone())
        })?;
        let one = vector(1.0, 4, device)?;
        (0..2).try_for_each(|_| wrapped.call([&one]).map(drop))?;
        let error = wrapped.call([&one]).unwrap_err();
        assert_eq!(NotGraphable::of(&error), Some(&NotGraphable::ReplacesTensors));
        assert!(error.to_string().contains("only part of this call has run"), "{error}");
        churn(device)?;
        let [first, second] = wrapped.call([&one])?;
        assert_eq!((values(&first)?, values(&second)?), (vec![4.0; 4], vec![3.0; 4]));
        Ok(())
    }

    fn a_state_that_is_replaced_before_a_download_ends_the_wrapper_and_nothing_else(device) {
        let mut state = vector(0.0, 4, device)?;
        let wrapped = wrap(device, Options::new().eager_fallback(true), move |[x]| {
            state = (&state + x)?;
            state.to_vec1::<f32>().map(|_| state.clone())
        })?;
        let one = vector(1.0, 4, device)?;
        (0..2).try_for_each(|_| wrapped.call([&one]).map(drop))?;
        for _ in 0..2 {
            let error = wrapped.call([&one]).unwrap_err();
            assert!(error.to_string().contains("takes no more calls"), "{error}");
        }
        churn(device)?;
        assert_eq!(values(&(&one + 1.0)?)?, [2.0; 4]);
        Ok(())
    }

    fn a_state_that_is_replaced_before_a_panic_has_its_memory(device) {
        let (mut state, mut calls) = (vector(0.0, 4, device)?, 0);
        let wrapped = wrap(device, Options::new(), move |[x]| {
            state = (&state + x)?;
            calls += 1;
            assert_ne!(calls, 3, "on purpose");
            Ok(state.clone())
        })?;
        let one = vector(1.0, 4, device)?;
        (0..2).try_for_each(|_| wrapped.call([&one]).map(drop))?;
        assert!(catch_unwind(AssertUnwindSafe(|| wrapped.call([&one]))).is_err());
        churn(device)?;
        assert_eq!(values(&wrapped.call([&one])?)?, [4.0; 4]);
        Ok(())
    }

    fn a_function_that_always_waits_is_refused_for_good(device) {
        let wrapped = wrap(device, Options::new(), |[x]| x.device().synchronize().and_then(|()| x + 1.0))?;
        let one = vector(1.0, 4, device)?;
        let worked: Vec<_> = (0..7).map(|_| wrapped.call([&one]).is_ok()).collect();
        assert_eq!(worked, [true, true, false, false, false, false, false]);
        Ok(())
    }

    fn a_write_to_an_input(device) {
        let double = |x: &Tensor| x.slice_set(&(x + x)?, 0, 0).and_then(|()| x + 1.0);
        assert_eq!(refusal(device, || Ok(double))?, NotGraphable::WritesInput);
        Ok(())
    }

    fn a_result_on_the_cpu_or_an_input_there(device) {
        let download = |x: &Tensor| x.to_device(&Device::Cpu);
        assert_eq!(refusal(device, || Ok(download))?, NotGraphable::OtherDevice);
        let wrapped = wrap(device, Options::new(), |[x]| x + 1.0)?;
        let error = wrapped.call([&vector(1.0, 4, &Device::Cpu)?]).unwrap_err();
        assert_eq!(NotGraphable::of(&error), Some(&NotGraphable::OtherDevice));
        Ok(())
    }

    fn an_upload_that_changes(device) {
        let mut position = 0f32;
        let wrapped = wrap(device, Options::new(), move |[x]| {
            position += 1.0;
            x.broadcast_add(&Tensor::new(position, x.device())?)
        })?;
        let zero = vector(0.0, 4, device)?;
        for position in [1.0, 2.0] {
            assert_eq!(values(&wrapped.call([&zero])?)?, [position; 4]);
        }
        assert_eq!(NotGraphable::of(&wrapped.call([&zero]).unwrap_err()), Some(&NotGraphable::Varies));
        Ok(())
    }

    fn a_wait_for_the_gpu(device) {
        for fallback in [false, true] {
            let options = Options::new().eager_fallback(fallback);
            let wrapped = wrap(device, options, |[x]| x.device().synchronize().and_then(|()| x + 1.0))?;
            let one = vector(1.0, 4, device)?;
            match (0..3).map(|_| wrapped.call([&one])).last().unwrap() {
                Ok(two) => assert!(fallback && values(&two)? == [2.0; 4]),
                Err(error) => assert!(!fallback && error.to_string().contains("waiting for the GPU"), "{error}"),
            }
        }
        Ok(())
    }

    fn a_mask_that_is_built_on_first_use_is_no_reason(device) {
        let mut mask = None;
        let wrapped = wrap(device, Options::new(), move |[x]| {
            if mask.is_none() {
                mask = Some(vector(2.0, 2000, x.device())?);
            }
            x * mask.as_ref().unwrap()
        })?;
        for call in 0..6u8 {
            let product = wrapped.call([&vector(call.into(), 2000, device)?])?;
            assert_eq!(values(&product)?, [f32::from(2 * call); 2000]);
        }
        assert_eq!(wrapped.stats().graph_calls, 3);
        Ok(())
    }
}
