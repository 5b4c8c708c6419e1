//! Calls from several threads.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Barrier, mpsc};
use std::thread;

use candle_core::{DType, Tensor};
use cuda_graph_candle::Options;

use super::wrap;
use crate::support::{cuda_tests, gpu_tests, values, vector};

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
            scope.spawn(|| (0..3).try_for_each(|_| scale.call([&vector(1.0, 4, device)?]).map(drop)).unwrap());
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

gpu_tests! {
    fn a_result_that_another_thread_reads_at_once_is_right_as_in_plain_candle(device) {
        // Each product waits for the last, and nothing can fuse them.
        let same = Tensor::eye(8, DType::F32, device)?;
        let chain = wrap(device, Options::new(), move |[x]| (0..200).try_fold(x.clone(), |x, _| x.matmul(&same)))?;
        let input = |call: u8| vector(call.into(), 8, device)?.unsqueeze(0);
        chain.prepare([[&input(0)?]])?;
        let (sender, results) = mpsc::sync_channel::<Tensor>(0);
        let wrong = thread::scope(|scope| {
            let reader = scope.spawn(move || {
                let is_wrong = |(call, result): &(u8, Tensor)| values(result).unwrap() != [f32::from(*call); 8];
                (1..=100).zip(results).filter(is_wrong).count()
            });
            for call in 1..=100 {
                sender.send(chain.call([&input(call)?])?)?;
            }
            anyhow::Ok(reader.join().unwrap())
        })?;
        // The few calls that run the function again are as exposed as plain candle's.
        assert!(wrong <= 2 && chain.stats().graph_calls >= 98, "{wrong} wrong; {}", chain.stats());
        Ok(())
    }
}
