//! Wrappers among other threads.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::thread;

use anyhow::Result;
use candle_core::{Device, Tensor};
use cuda_graph::sys;
use cuda_graph_candle::Traced;

use super::memory::allocated;
use super::{count_up, recording};
use crate::custom::address_of;
use crate::support::{cuda_tests, values, vector};

/// Calls a model with a product in it, and checks the result.
fn check_call(traced: &Traced, device: &Device, start: usize) -> Result<()> {
    let y = traced.call(|| {
        let x = count_up(&vector(start as f32, 4, device)?.reshape((2, 2))?, 10)?;
        count_up(&x.matmul(&x)?, 30)
    })?;
    assert_eq!(values(&y)?, [(2 * (start + 10).pow(2) + 30) as f32; 4]);
    Ok(())
}

/// Keeps calling the wrapper for as long as another thread does `other`.
fn beside(
    traced: &Traced,
    device: &Device,
    other: impl FnOnce() -> Result<()> + Send,
) -> Result<()> {
    let has_begun = AtomicBool::new(false);
    thread::scope(|scope| {
        let other = scope.spawn(|| {
            while !has_begun.load(Ordering::Relaxed) {
                thread::yield_now();
            }
            other()
        });
        let mut calls = 0;
        while !other.is_finished() {
            has_begun.store(true, Ordering::Relaxed);
            check_call(traced, device, calls % 100)?;
            calls += 1;
        }
        other.join().unwrap()
    })
}

/// Runs `other` on another thread, while a call of the wrapper has recorded some work and waits for that thread.
fn in_mid_call<T: Send>(
    traced: &Traced,
    device: &Device,
    other: impl FnOnce() -> T + Send,
) -> Result<T> {
    let (y, value) = traced.call(|| {
        let x = count_up(&vector(0.0, 2, device)?, 5)?;
        let value = thread::scope(|scope| scope.spawn(other).join().unwrap());
        Ok((count_up(&x, 5)?, value))
    })?;
    assert_eq!(values(&y)?, [10.0; 2]);
    Ok(value)
}

cuda_tests! {
    fn threads_call_one_wrapper_and_two_at_once(device) {
        let wrappers = [recording(device)?, recording(device)?];
        thread::scope(|scope| {
            for thread in 0..4 {
                let traced = &wrappers[thread % 2];
                scope.spawn(move || {
                    for call in 0..20 {
                        check_call(traced, device, 20 * thread + call).unwrap();
                    }
                });
            }
        });
        assert!(wrappers.iter().all(|traced| traced.stats().graph_launches > 0));
        Ok(())
    }

    fn threads_that_end_with_their_work_still_running_share_one_heap(device) {
        let (traced, state) = (recording(device)?, vector(0.0, 2, device)?);
        device.synchronize()?;
        let step = || traced.call(|| state.slice_set(&count_up(&state, 20)?, 0, 0));
        for _ in 0..10 {
            thread::scope(|scope| scope.spawn(step).join().unwrap())?;
        }
        assert_eq!(traced.call(|| values(&state))?, [200.0; 2]);
        assert!(traced.stats().bytes <= 256 << 10 && traced.stats().graph_launches >= 16, "{}", traced.stats());
        Ok(())
    }

    fn a_result_is_not_reused_while_the_thread_that_dropped_it_still_reads_it(device) {
        let (traced, (sender, receiver)) = (recording(device)?, mpsc::sync_channel::<Tensor>(0));
        let before = allocated(device)?;
        thread::scope(|scope| {
            let reader = scope.spawn(move || {
                let squares: Vec<_> = receiver.iter().map(|y| y.sqr().unwrap()).collect();
                values(&Tensor::cat(&squares, 0)?)
            });
            for start in 0..30 {
                let y = traced.call(|| count_up(&vector(start as f32, 1, device)?, 6))?;
                device.synchronize()?;
                sender.send(y)?;
            }
            drop(sender);
            assert_eq!(reader.join().unwrap()?, Vec::from_iter((6..36).map(|y| (y * y) as f32)));
            anyhow::Ok(())
        })?;
        // This thread has never bound a context.
        let last = traced.call(|| vector(0.0, 1, device))?;
        thread::spawn(move || drop((traced, last))).join().unwrap();
        assert!(allocated(device)? <= before);
        Ok(())
    }

    fn other_threads_use_candle_seed_it_and_drop_devices(device) {
        let traced = recording(device)?;
        beside(&traced, device, || {
            for seed in 0..6 {
                let own = Device::new_cuda(0)?;
                for device in [device, &own] {
                    device.set_seed(seed)?;
                    let x = Tensor::randn(0f32, 1.0, (2, 2), device)?;
                    assert_eq!(values(&x.matmul(&x)?.affine(0.0, 3.0)?)?, [3.0; 4]);
                }
                own.as_cuda_device()?.cuda_stream().context().synchronize()?;
            }
            Ok(())
        })
    }

    fn threads_seed_and_draw_random_numbers_inside_their_calls(device) {
        let traced = Traced::new(device)?;
        let serve = || (0..40).try_for_each(|request| traced.call(|| {
            let x = count_up(&vector(0.0, 4, device)?, 5)?;
            if request % 4 == 0 {
                device.set_seed(request)?;
            }
            assert_eq!(values(&(x + (Tensor::randn(0f32, 1.0, 4, device)? * 0.0)?)?)?, [5.0; 4]);
            Ok(())
        }));
        thread::scope(|scope| {
            let threads = [scope.spawn(serve), scope.spawn(serve), scope.spawn(serve)];
            threads.into_iter().try_for_each(|thread| thread.join().unwrap())
        })?;
        assert!(traced.stats().graph_launches > 0);
        Ok(())
    }

    fn a_closure_may_wait_for_a_thread_that_uses_candle_and_drops_a_device(device) {
        let (traced, own) = (recording(device)?, Device::new_cuda(0)?);
        let seen = in_mid_call(&traced, device, move || values(&count_up(&vector(1.0, 1, &own)?, 2)?))?;
        assert_eq!(seen?, [3.0]);
        Ok(())
    }

    fn a_closure_that_waits_for_a_thread_that_needs_the_whole_gpu_does_not_hang(device) {
        let context = device.as_cuda_device()?.cuda_stream().context().clone();
        assert!(in_mid_call(&recording(device)?, device, || context.synchronize())?.is_err());
        Ok(context.synchronize()?)
    }

    fn without_graphs_other_threads_may_use_stream_0_and_wait_for_the_device(device) {
        let (traced, x) = (Traced::without_graphs(device)?, vector(1.0, 4, device)?);
        // SAFETY: the tensor has four elements.
        let statuses = in_mid_call(&traced, device, || unsafe {
            [sys::cudaMemsetAsync(address_of(&x), 0, 16, sys::cudaStreamLegacy).0, sys::cudaDeviceSynchronize().0]
        })?;
        assert_eq!((statuses, values(&x)?), ([0; 2], vec![0.0; 4]));
        assert!(traced.stats().bytes > 0 && traced.stats().kernels == 0);
        Ok(())
    }
}
