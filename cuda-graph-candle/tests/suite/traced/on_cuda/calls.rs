//! What one wrapper does, call after call, on one thread.

use std::panic::{AssertUnwindSafe, catch_unwind};

use candle_core::cuda::cudarc::driver::{LaunchConfig, PushKernelArg};
use candle_core::{DType, Device, Tensor, bail};
use cuda_graph_candle::{Options, Traced};

use super::{count_up, recording};
use crate::graphed::wrap;
use crate::support::{bits, cuda_tests, values, vector};

cuda_tests! {
    fn a_repeated_call_is_all_graphs_and_only_what_changes_is_patched(device) {
        let (traced, x) = (recording(device)?, vector(0.0, 8, device)?);
        let call = |last: f64| traced.call(|| count_up(&x, 299)? + last).and_then(|y| values(&y));
        for _ in 0..5 {
            assert_eq!(call(1.0)?, [300.0; 8]);
        }
        let before = traced.stats();
        assert_eq!(call(7.0)?, [306.0; 8]);
        let after = traced.stats();
        assert_eq!(after.kernels - before.kernels, 300);
        // Chunks of 16, 32, 64, 128 and the rest.
        assert_eq!(after.graph_launches - before.graph_launches, 5);
        assert_eq!(after.patches - before.patches, 1);
        assert_eq!(after.builds, before.builds);
        assert_eq!(after.flushes, before.flushes);
        assert_eq!(after.kernels_outside_graphs, before.kernels_outside_graphs);
        assert_eq!(after.without_graphs, None);
        Ok(())
    }

    fn a_product_is_captured_once_for_each_set_of_arguments(device) {
        let traced = recording(device)?;
        let weights = Tensor::arange(0f32, 25.0, device)?.reshape((5, 5))?.sin()?;
        let model = |rows| (0..6).try_fold(weights.narrow(0, 0, rows)?, |x, _| x.matmul(&weights)?.sin());
        let mut captured = Vec::new();
        for rows in [2, 3].repeat(5) {
            assert_eq!(bits(&traced.call(|| model(rows))?)?, bits(&model(rows)?)?);
            captured.push(traced.stats().products_captured);
        }
        assert!(captured[0] > 0 && captured[3] == captured[9], "{captured:?}");
        assert!(traced.stats().graph_launches > 0);
        Ok(())
    }

    fn a_download_in_the_middle_sees_the_work_before_it(device) {
        let traced = recording(device)?;
        for start in 0..4 {
            let y = traced.call(|| {
                let x = count_up(&vector(start as f32, 2, device)?, 10)?;
                count_up(&x, values(&x)?[0] as usize)
            })?;
            assert_eq!(values(&y)?, [2.0 * (start + 10) as f32; 2]);
        }
        assert!(traced.stats().flushes >= 4);
        Ok(())
    }

    fn uploads_copies_and_fills_of_any_size_and_alignment_are_exact(device) {
        let (traced, stream) = (recording(device)?, device.as_cuda_device()?.cuda_stream());
        for len in [1, 3, 16, 33, 256, 257, 3984, 3985, 70_001] {
            for offset in [0, 1, 4, 16] {
                let data: Vec<u8> = (0..len).map(|at| (at % 251 + 1) as u8).collect();
                let mut expected = vec![0; offset + len + 5];
                expected[offset..][..len].copy_from_slice(&data);
                expected[offset..][..len / 2].fill(0);
                let actual = traced.call(|| {
                    let work = || {
                        let source = stream.clone_htod(&data)?;
                        let mut target = stream.alloc_zeros::<u8>(expected.len())?;
                        stream.memcpy_dtod(&source, &mut target.slice_mut(offset..offset + len))?;
                        if len > 1 {
                            stream.memset_zeros(&mut target.slice_mut(offset..offset + len / 2))?;
                        }
                        stream.clone_dtoh(&target)
                    };
                    work().map_err(candle_core::Error::wrap)
                })?;
                assert!(actual == expected, "{len} bytes at {offset}");
            }
        }
        Ok(())
    }

    fn more_small_uploads_than_one_launch_holds_all_arrive(device) {
        let traced = recording(device)?;
        for call in 0..3 {
            let upload = |at| vector((at + call) as f32, 64, device);
            let all: Vec<_> = traced.call(|| (0..300).map(upload).collect())?;
            for (at, one) in all.iter().enumerate() {
                assert_eq!(values(one)?, [(at + call) as f32; 64]);
            }
        }
        Ok(())
    }

    fn an_upload_from_pinned_memory_follows_the_work_that_writes_it(device) {
        let (traced, stream) = (recording(device)?, device.as_cuda_device()?.cuda_stream());
        // SAFETY: the first copy fills it.
        let mut pinned = unsafe { stream.context().alloc_pinned::<f32>(4) }?;
        for value in [1.0, 2.0, 3.0] {
            let mut work = || {
                stream.memcpy_dtoh(&stream.clone_htod(&[value; 4])?, &mut pinned)?;
                stream.clone_dtoh(&stream.clone_htod(&pinned)?)
            };
            assert_eq!(traced.call(|| work().map_err(candle_core::Error::wrap))?, [value; 4]);
        }
        Ok(())
    }

    fn a_launch_that_cuda_refuses_fails_where_it_would_and_the_call_goes_on(device) {
        let (traced, cuda) = (recording(device)?, device.as_cuda_device()?);
        let kernel = cuda.get_or_load_custom_func("add_scalar", "basic", cuda_graph_sim::kernels::BASIC)?;
        for (grid, block, shared) in [(0, 1, 0), (1, 2048, 0), (1, 1, 1 << 20)] {
            let y = traced.call(|| {
                let x = count_up(&vector(0.0, 1, device)?, 5)?;
                let config = LaunchConfig { grid_dim: (grid, 1, 1), block_dim: (block, 1, 1), shared_mem_bytes: shared };
                // SAFETY: the kernel is given no elements.
                assert!(unsafe { kernel.builder().arg(&0u64).arg(&0u32).arg(&0u32).launch(config) }.is_err());
                count_up(&x, 5)
            })?;
            assert_eq!(values(&y)?, [10.0]);
        }
        Ok(())
    }

    fn the_work_before_an_error_or_a_panic_has_run(device) {
        let (traced, state) = (recording(device)?, vector(0.0, 2, device)?);
        let step = || state.slice_set(&count_up(&state, 10)?, 0, 0);
        for round in 1..=3 {
            let error = traced.call::<()>(|| { step()?; bail!("the closure's own") }).unwrap_err();
            assert!(error.to_string().contains("the closure's own"), "{error}");
            let panics = || traced.call::<()>(|| { step()?; panic!("on purpose") });
            assert!(catch_unwind(AssertUnwindSafe(panics)).is_err());
            assert_eq!(values(&state)?, [20.0 * round as f32; 2]);
        }
        assert!(traced.stats().graph_launches > 0);
        Ok(())
    }

    fn seeded_random_numbers_are_plain_candles(device) {
        let traced = recording(device)?;
        let model = || count_up(&Tensor::randn(0f32, 1.0, 6, device)?, 5)? * Tensor::rand(0f32, 1.0, 6, device)?;
        for seed in 0..4 {
            device.set_seed(seed)?;
            let expected = [bits(&model()?)?, bits(&model()?)?];
            let first = traced.call(|| { device.set_seed(seed)?; model() })?;
            assert_eq!([bits(&first)?, bits(&traced.call(model)?)?], expected);
        }
        Ok(())
    }

    fn wrappers_of_both_kinds_nest_either_way(device) {
        let (outer, inner) = (recording(device)?, std::sync::Arc::new(recording(device)?));
        let shared = inner.clone();
        let graphed = wrap(device, Options::new(), move |[x]| shared.call(|| count_up(x, 5)))?;
        let starts = Tensor::arange(0f32, 5.0, device)?;
        for start in [0.0, 1.0, 2.0, 3.0, 4.0] {
            let x = starts.narrow(0, start as usize, 1)?;
            assert_eq!(values(&graphed.call([&x])?)?, [start + 5.0]);
            let y = outer.call(|| {
                let x = inner.call(|| outer.call(|| count_up(&x, 3)))?;
                count_up(&graphed.call([&x])?, 2)
            })?;
            assert_eq!(values(&y)?, [start + 10.0]);
        }
        // Each outer call has ten additions, and the copy of the nested wrapper's result.
        assert_eq!((outer.stats().kernels, inner.stats().kernels), (55, 0));
        assert_eq!(graphed.stats().graph_calls, 2);
        Ok(())
    }

    fn a_device_with_a_stream_of_its_own_gets_graphs_once_that_is_safe(_device) {
        let device = &Device::new_cuda_with_stream(0)?;
        let reason_of = |traced: Traced| {
            for _ in 0..4 {
                let y = traced.call(|| count_up(&Tensor::zeros(3, DType::F32, device)?, 20))?;
                assert_eq!(values(&y)?, [20.0; 3]);
            }
            let stats = traced.stats();
            assert_eq!(stats.graph_launches > 0, stats.without_graphs.is_none());
            anyhow::Ok(stats.without_graphs.unwrap_or_default())
        };
        assert!(reason_of(Traced::new(device)?)?.contains("with_exclusive_stream"));
        // SAFETY: only this thread and one stream use the device.
        unsafe {
            assert!(reason_of(Traced::with_exclusive_stream(device)?)?.contains("disable_event_tracking"));
            device.as_cuda_device()?.disable_event_tracking();
            assert_eq!(reason_of(Traced::with_exclusive_stream(device)?)?, "");
        }
        Ok(())
    }

    fn a_device_that_is_made_and_dropped_in_each_call_leaves_no_stale_kernel(device) {
        let traced = recording(device)?;
        for call in 0..4 {
            let y = traced.call(|| {
                let x = vector(2.0, 2, &Device::new_cuda(0)?)?;
                values(&if call % 2 == 0 { count_up(&x, 8)? } else { (0..3).try_fold(x, |x, _| x.sqr())? })
            })?;
            assert_eq!(y, [[10.0; 2], [256.0; 2]][call % 2]);
        }
        Ok(())
    }
}
