//! A wrapped function behaves as the function does.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::thread;

use candle_core::{DType, Device, Module, Tensor};
use cuda_graph_candle::{Graphed, Options};

use crate::support::{churn, gpu_tests, graph_calls, on_both, values, vector, wrap};

/// `x + [0, 1, 2, 3]`, with an upload that candle keeps in its thread's cache.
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
            inner.copy()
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
        let split = wrap(device, Options::new(), |[a, b]| Ok([(a - b)?.t()?, b.clone(), a.narrow(0, 0, 0)?]))?;
        let nothing = wrap(device, Options::new(), |[]| Ok(Vec::new()))?;
        for call in 0..5u8 {
            let a = Tensor::arange(0f32, 12.0, device)?.reshape((4, 3))?.narrow(0, 1, 2)?.t()?;
            let b = Tensor::new(f32::from(call), device)?.broadcast_as((3, 2))?;
            let [difference, same, empty] = split.call([&a, &b])?;
            let expected: Vec<f32> = (3..9u8).map(|n| f32::from(n) - f32::from(call)).collect();
            assert_eq!((difference.dims(), values(&difference)?), (&[2, 3][..], expected));
            assert_eq!((values(&same)?, empty.dims()), (vec![call.into(); 6], &[0, 2][..]));
            assert!(nothing.call([])?.is_empty());
        }
        assert_eq!(split.stats().graph_calls, graph_calls(device, 5));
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
                scope.spawn(move || (0..50).for_each(|call| check((100 * thread + call).into()).unwrap()));
            }
        });
        let stats = add.stats();
        assert_eq!((stats.graph_calls, stats.invalidations), (graph_calls(device, 404), 0));
        thread::spawn(move || drop(add)).join().unwrap();
        Ok(())
    }

    fn an_error_or_a_panic_at_any_stage_leaves_it_usable(device) {
        for (failing_call, panics) in [(1, false), (2, false), (3, false), (1, true), (2, true), (3, true)] {
            let mut calls = 0;
            let add = wrap(device, Options::new(), move |inputs| {
                calls += 1;
                let sum = add_ramp(inputs)?;
                match calls == failing_call {
                    true if panics => panic!("on purpose"),
                    true => candle_core::bail!("on purpose"),
                    false => Ok(sum),
                }
            })?;
            for call in 1..=8u8 {
                let x = vector(call.into(), 4, device)?;
                match catch_unwind(AssertUnwindSafe(|| add.call([&x]))) {
                    Ok(Ok(sum)) => assert!(call != failing_call && values(&sum)? == ramp_from(call.into())),
                    Ok(Err(error)) => assert!(call == failing_call && error.to_string().contains("on purpose")),
                    Err(_) => assert!(call == failing_call && panics),
                }
            }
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

gpu_tests! {
    fn each_set_of_shapes_and_types_has_a_graph_within_the_capacity(device) {
        let double = wrap(device, Options::new().capacity(3), |[x]| x + x)?;
        let run = |len, dtype, calls| -> anyhow::Result<()> {
            for call in 0..calls {
                let x = vector(f32::from(call), len, device)?.to_dtype(dtype)?;
                let y = double.call([&x])?;
                assert_eq!((y.dtype(), values(&y)?), (dtype, vec![f32::from(2 * call); len]));
            }
            Ok(())
        };
        for (len, dtype) in [(4, DType::F32), (4, DType::BF16), (8, DType::U32)] {
            run(len, dtype, 4u8)?;
        }
        // Shapes that never come again push no graph out.
        (100..300).try_for_each(|len| run(len, DType::F32, 1))?;
        let stats = double.stats();
        assert_eq!((stats.graphs, stats.captures, stats.evictions), (3, 3, 0));
        assert!(stats.bytes >= 3 * (16 + 8 + 32), "{stats}");
        run(4, DType::F32, 1)?;
        run(5, DType::F32, 3)?;
        run(4, DType::F32, 1)?;
        let stats = double.stats();
        assert_eq!((stats.graphs, stats.evictions, stats.graph_calls), (3, 1, 3 * 2 + 3));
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
            for _ in 0..4 {
                assert_eq!(values(&scale.call([&one])?)?, [value; 4]);
            }
        }
        let stats = scale.stats();
        assert_eq!((stats.captures, stats.invalidations, stats.graphs), (3, 2, 1));
        Ok(())
    }

    fn random_numbers_are_new_at_every_call(device) {
        let noise = wrap(device, Options::new(), |[x]| x.rand_like(0.0, 1.0))?;
        let (x, mut seen) = (vector(0.0, 64, device)?, Vec::new());
        for _ in 0..8 {
            let drawn = values(&noise.call([&x])?)?;
            assert!(!seen.contains(&drawn), "{}", noise.stats());
            seen.push(drawn);
        }
        Ok(())
    }

    fn a_device_with_its_own_stream_works_once_event_tracking_is_off(_default) {
        let device = Device::new_cuda_with_stream(0)?;
        let add = wrap(&device, Options::new(), add_ramp)?;
        let refused = add.call([&vector(0.0, 4, &device)?]).unwrap_err();
        assert!(refused.to_string().contains("disable_event_tracking"), "{refused}");
        #[cfg(feature = "cuda")]
        // SAFETY: the device has one stream.
        unsafe { device.as_cuda_device()?.disable_event_tracking() };
        for start in [1.0, 2.0, 3.0, 4.0] {
            assert_eq!(values(&add.call([&vector(start, 4, &device)?])?)?, ramp_from(start));
        }
        assert_eq!(add.stats().graph_calls, 2);
        Ok(())
    }
}
