//! A wrapped function behaves as the function does.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::thread;

use candle_core::{DType, Device, Module, Tensor};
use cuda_graph_candle::{Graphed, Options};

use super::{for_backend, graph_calls, wrap};
use crate::support::{churn, cuda_tests, on_both, values, vector};

/// `x + [0, 1, 2, 3]`, with an upload.
fn add_ramp([x]: [&Tensor; 1]) -> candle_core::Result<Tensor> {
    x + Tensor::new(&[0f32, 1.0, 2.0, 3.0], x.device())?
}

fn ramp_from(start: f32) -> [f32; 4] {
    [0.0, 1.0, 2.0, 3.0].map(|step| start + step)
}

on_both! {
    fn each_calls_work_runs_once_and_no_later_call_changes_its_result(device) {
        let total = Tensor::zeros(4, DType::F32, device)?;
        let inner = total.clone();
        let add = wrap(device, Options::new(), move |[x]| {
            inner.slice_set(&(&inner + x)?, 0, 0)?;
            Ok(inner.clone())
        })?;
        let call = |value: u8| add.call([&vector(value.into(), 4, device)?]);
        let results = (1..=6).map(call).collect::<Result<Vec<_>, _>>()?;
        for (result, sum) in results.iter().zip([1.0, 3.0, 6.0, 10.0, 15.0, 21.0]) {
            assert_eq!(values(result)?, [sum; 4]);
        }
        assert_eq!(values(&total)?, [21.0; 4]);
        let stats = add.stats();
        assert_eq!((stats.graph_calls, stats.graph_calls + stats.eager_calls), (graph_calls(device, 6), 6));
        Ok(())
    }

    fn inputs_may_be_views_and_outputs_may_be_many_or_none(device) {
        let split = wrap(device, Options::new(), |[a, b]| Ok(((a + b.neg()?)?.t()?, b.clone(), a.narrow(0, 0, 0)?)))?;
        let nothing = wrap(device, Options::new(), |[]| Ok(Vec::new()))?;
        for call in 0..7u8 {
            let a = Tensor::arange(0f32, 12.0, device)?.reshape((4, 3))?.narrow(0, 1, 2)?.t()?;
            let b = Tensor::new(f32::from(call), device)?.broadcast_as((3, 2))?;
            let (difference, same, empty) = split.call([&a, &b])?;
            let expected: Vec<f32> = (3..9u8).map(|n| f32::from(n) - f32::from(call)).collect();
            assert_eq!((difference.dims(), values(&difference)?), (&[2, 3][..], expected));
            assert_eq!((values(&same)?, empty.dims()), (vec![call.into(); 6], &[0, 2][..]));
            assert!(nothing.call([])?.is_empty());
        }
        // The first call has the views themselves, and the others have copies.
        assert_eq!(split.stats().graph_calls, graph_calls(device, 7 - 1));
        Ok(())
    }

    fn an_input_is_never_mistaken_for_another_or_for_a_weight(device) {
        let weight = vector(3.0, 4, device)?;
        let inner = weight.clone();
        let combine = wrap(device, Options::new(), move |[a, b]| (a * 10.0)? + (b * &inner)?)?;
        for _ in 0..5 {
            assert_eq!(values(&combine.call([&weight, &weight])?)?, [39.0; 4]);
        }
        assert_eq!(values(&combine.call([&vector(1.0, 4, device)?, &vector(2.0, 4, device)?])?)?, [16.0; 4]);
        assert_eq!(combine.stats().graph_calls, graph_calls(device, 6 - 1));
        Ok(())
    }

    fn an_input_that_is_also_a_state_of_the_function_keeps_every_update(device) {
        for is_prepared in [false, true] {
            let (state, zero) = (vector(0.0, 4, device)?, vector(0.0, 4, device)?);
            let inner = state.clone();
            let step = wrap(device, Options::new(), move |[x]| {
                inner.slice_set(&(x + 1.0)?, 0, 0)?;
                x + 0.0
            })?;
            if is_prepared {
                step.prepare([[&zero]])?;
            }
            step.call([&zero])?;
            for count in 2..15u8 {
                assert_eq!(values(&step.call([&state])?)?, [f32::from(count); 4]);
            }
        }
        Ok(())
    }

    fn each_key_has_graphs_of_its_own(device) {
        let adapters = [vector(2.0, 4, device)?, vector(3.0, 4, device)?];
        // SAFETY: the work depends only on the key and the input.
        let scale = unsafe { Graphed::keyed(device, for_backend(device, Options::new()), move |&which: &usize, [x]| x * &adapters[which]) }?;
        let x = vector(5.0, 4, device)?;
        scale.prepare_with([(0, [&x]), (1, [&x])])?;
        let before = scale.stats().graph_calls;
        for (which, product) in [(0, 10.0), (1, 15.0), (0, 10.0)] {
            assert_eq!(values(&scale.call_with(&which, [&x])?)?, [product; 4]);
        }
        assert_eq!(scale.stats().graph_calls - before, if device.is_cuda() { 3 } else { 0 });
        Ok(())
    }

    fn uploads_of_any_size_are_frozen(device) {
        let add = wrap(device, Options::new(), |[x]| x + Tensor::arange(0f32, 1e5, x.device())?.narrow(0, 99_996, 4)?)?;
        for start in [1.0, 2.0, 3.0, 4.0, 5.0] {
            assert_eq!(values(&add.forward(&vector(start, 4, device)?)?)?, ramp_from(start + 99_996.0));
            churn(device)?;
        }
        assert_eq!(add.stats().graph_calls, graph_calls(device, 5));
        Ok(())
    }

    fn it_works_from_any_thread_also_after_those_that_captured_have_ended(device) {
        let add = wrap(device, Options::new(), add_ramp)?;
        let check = |start: f32| -> anyhow::Result<()> {
            assert_eq!(values(&add.forward(&vector(start, 4, device)?)?)?, ramp_from(start));
            Ok(())
        };
        for start in [1.0, 2.0, 3.0, 4.0] {
            thread::scope(|scope| scope.spawn(|| check(start)).join().unwrap())?;
            churn(device)?;
        }
        thread::scope(|scope| {
            for thread in 0..8u16 {
                let check = &check;
                scope.spawn(move || {
                    for call in 0..50 {
                        check((100 * thread + call).into()).unwrap();
                    }
                });
            }
        });
        let stats = add.stats();
        assert_eq!((stats.graph_calls, stats.invalidations), (graph_calls(device, 404), 0));
        thread::spawn(move || drop(add)).join().unwrap();
        Ok(())
    }

    fn an_error_or_a_panic_at_any_stage_leaves_it_usable(device) {
        for (failing_call, panics) in [(1, false), (2, false), (3, false), (1, true), (2, true), (3, true), (4, false), (4, true)] {
            let mut calls = 0u8;
            let add = wrap(device, Options::new(), move |inputs| {
                calls += 1;
                let sum = add_ramp(inputs)?;
                if calls != failing_call {
                    Ok(sum)
                } else if panics {
                    panic!("on purpose")
                } else {
                    candle_core::bail!("on purpose")
                }
            })?;
            let mut failures = 0;
            for call in 1..=14u8 {
                let x = vector(call.into(), 4, device)?;
                match catch_unwind(AssertUnwindSafe(|| add.call([&x]))) {
                    Ok(Ok(sum)) => assert_eq!(values(&sum)?, ramp_from(call.into())),
                    Ok(Err(error)) => failures += u8::from(!panics && error.to_string().contains("on purpose")),
                    Err(_) => failures += u8::from(panics),
                }
            }
            assert_eq!(failures, 1);
            assert_eq!(add.stats().graphs, usize::from(device.is_cuda()));
        }
        Ok(())
    }

    fn one_wrapped_function_may_call_another(device) {
        let inner = wrap(device, Options::new(), add_ramp)?;
        let outer = wrap(device, Options::new(), move |[x]| inner.forward(x)? * 2.0)?;
        for start in [1.0, 2.0, 3.0, 4.0, 5.0] {
            let doubled = ramp_from(start).map(|value| 2.0 * value);
            assert_eq!(values(&outer.forward(&vector(start, 4, device)?)?)?, doubled);
        }
        assert_eq!(outer.stats().graph_calls, graph_calls(device, 5));
        Ok(())
    }

    fn it_keeps_the_model_alive_and_lets_it_go(device) {
        let weights = Arc::new(vector(2.0, 4, device)?);
        let watch = Arc::downgrade(&weights);
        let scale = wrap(device, Options::new(), move |[x]| x * &*weights)?;
        let x = vector(3.0, 4, device)?;
        let last = (0..4).map(|_| scale.call([&x])).last().unwrap()?;
        assert_eq!(watch.strong_count(), 1);
        drop(scale);
        churn(device)?;
        assert_eq!((watch.strong_count(), values(&last)?), (0, vec![6.0; 4]));
        Ok(())
    }
}

#[test]
fn a_capacity_of_zero_is_refused() {
    let refused: anyhow::Result<Graphed<1>> =
        wrap(&Device::Cpu, Options::new().capacity(0), add_ramp);
    assert!(
        refused
            .unwrap_err()
            .to_string()
            .contains("at least one graph")
    );
}

cuda_tests! {
    fn each_set_of_shapes_and_types_has_a_graph(device) {
        let same = wrap(device, Options::new(), |[x]| x.copy())?;
        for call in 0..5u8 {
            for (len, dtype) in [(4, DType::F32), (4, DType::BF16), (8, DType::U32), (3, DType::U8)] {
                let x = vector(call.into(), len, &Device::Cpu)?.to_dtype(dtype)?.to_device(device)?;
                let y = same.call([&x])?.to_device(&Device::Cpu)?;
                assert_eq!((y.dtype(), values(&y)?), (dtype, vec![call.into(); len]));
            }
        }
        assert_eq!((same.stats().graphs, same.stats().graph_calls), (4, 8));
        Ok(())
    }

    fn weights_that_are_swapped_out_give_a_new_graph_and_no_stale_result(device) {
        let weights = Arc::new(Mutex::new(vector(0.0, 4, device)?));
        let shared = weights.clone();
        let scale = wrap(device, Options::new(), move |[x]| x * &*shared.lock().unwrap())?;
        let one = vector(1.0, 4, device)?;
        for value in [2.0, 3.0, 4.0] {
            device.synchronize()?;
            *weights.lock().unwrap() = vector(value, 4, device)?;
            churn(device)?;
            for _ in 0..8 {
                assert_eq!(values(&scale.call([&one])?)?, [value; 4]);
            }
        }
        let stats = scale.stats();
        assert_eq!((stats.captures, stats.invalidations, stats.graphs), (3, 2, 1));
        Ok(())
    }
}
