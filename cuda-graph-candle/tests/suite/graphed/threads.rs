//! Calls from several threads.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Barrier, mpsc};
use std::thread;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use cuda_graph_candle::Options;

use super::wrap;
use crate::support::{bits, cuda_tests, gpu_tests, values, vector};

cuda_tests! {
    fn a_graph_that_is_being_made_while_the_wrapper_is_cleared_is_not_kept(device) {
        let (factor, (third, in_third)) = (Arc::new(AtomicU32::new(2)), mpsc::channel());
        let (shared, mut calls) = (factor.clone(), 1..);
        let scale = wrap(device, Options::new(), move |[x]| {
            let y = (x * f64::from(shared.load(Ordering::SeqCst)))?;
            if calls.next() == Some(3) {
                third.send(()).unwrap();
            }
            // A long graph gives the other thread time.
            (0..300).try_fold(y, |y, _| y + 0.0)
        })?;
        thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..3 {
                    scale.call([&vector(1.0, 4, device).unwrap()]).unwrap();
                }
            });
            in_third.recv()?;
            factor.store(5, Ordering::SeqCst);
            anyhow::Ok(scale.clear()?)
        })?;
        assert_eq!(values(&scale.call([&vector(1.0, 4, device)?])?)?, [5.0; 4]);
        Ok(())
    }

    fn threads_freeze_and_launch_many_shapes_at_once_and_each_call_counts_once(device) {
        let total = Tensor::zeros(1, DType::F32, device)?;
        let inner = total.clone();
        device.synchronize()?;
        let double = wrap(device, Options::new().capacity(6), move |[x]| {
            inner.slice_set(&(&inner + 1.0)?, 0, 0)?;
            x + x
        })?;
        let start = Barrier::new(4);
        thread::scope(|scope| {
            for seed in 0..4 {
                let (double, start, mut random) = (&double, &start, fastrand::Rng::with_seed(seed));
                scope.spawn(move || {
                    start.wait();
                    for _ in 0..100 {
                        let (value, len) = (random.f32(), random.usize(1..10));
                        let y = double.call([&vector(value, len, device).unwrap()]).unwrap();
                        assert_eq!(values(&y).unwrap(), vec![2.0 * value; len]);
                    }
                });
            }
        });
        let stats = double.stats();
        assert!(stats.graphs == 6 && stats.graph_calls > 150 && stats.last_refusal.is_none(), "{stats}");
        double.clear()?;
        assert_eq!(values(&total)?, [400.0]);
        Ok(())
    }
}

/// How many of 100 results are wrong when another thread reads each at once, with nothing to make it wait.
fn wrong_on_another_thread(
    device: &Device,
    function: impl Fn(&Tensor) -> candle_core::Result<Tensor>,
) -> Result<usize> {
    let (sender, results) = mpsc::sync_channel::<Tensor>(0);
    thread::scope(|scope| {
        let reader = scope.spawn(move || {
            let is_wrong =
                |(call, result): &(u8, Tensor)| values(result).unwrap() != [f32::from(*call); 8];
            (1..=100).zip(results).filter(is_wrong).count()
        });
        for call in 1..=100u8 {
            sender.send(function(&vector(call.into(), 8, device)?.unsqueeze(0)?)?)?;
        }
        Ok(reader.join().unwrap())
    })
}

gpu_tests! {
    fn a_result_that_another_thread_reads_at_once_is_as_right_as_in_plain_candle(device) {
        // Each product waits for the last, and nothing can fuse them.
        let same = Tensor::eye(8, DType::F32, device)?;
        let plain = move |x: &Tensor| (0..200).try_fold(x.clone(), |x, _| x.matmul(&same));
        let inner = plain.clone();
        let chain = wrap(device, Options::new(), move |[x]| inner(x))?;
        chain.prepare([[&vector(0.0, 8, device)?.unsqueeze(0)?]])?;
        // Plain candle, too, loses this race when other programs keep the GPU busy.
        let before = wrong_on_another_thread(device, &plain)?;
        let ours = wrong_on_another_thread(device, |x| chain.call([x]))?;
        let after = wrong_on_another_thread(device, &plain)?;
        // The few calls that run the function again are as exposed as plain candle's.
        assert!(ours <= 2 + before + after, "{ours} wrong, and plainly {before} and {after}");
        assert!(chain.stats().graph_calls >= 98, "{}", chain.stats());
        Ok(())
    }

    fn products_from_several_threads_have_the_bits_of_one_thread(device) {
        // Few rows and a long inner size make cuBLAS split the sum, for which it needs a workspace.
        let weights = Tensor::arange(0f32, 1536.0 * 384.0, device)?.sin()?.reshape((1536, 384))?;
        let inputs = Tensor::arange(0f32, 256.0 * 1536.0, device)?.cos()?.reshape((256, 1536))?;
        let plain = move |x: &Tensor| (0..8).try_fold(x.clone(), |x, _| x.matmul(&weights)?.matmul(&weights.t()?)?.sin());
        let expected = (1..=256).map(|rows| bits(&plain(&inputs.narrow(0, 0, rows)?)?)).collect::<Result<Vec<_>>>()?;
        let ours = wrap(device, Options::new(), move |[x]| plain(x))?;
        thread::scope(|scope| {
            for first in 1..=4 {
                let (ours, inputs, expected) = (&ours, &inputs, &expected);
                scope.spawn(move || {
                    for rows in (first..=256).step_by(4) {
                        let result = ours.call([&inputs.narrow(0, 0, rows).unwrap()]).unwrap();
                        assert!(bits(&result).unwrap() == expected[rows - 1], "{rows} rows");
                    }
                });
            }
        });
        Ok(())
    }
}
