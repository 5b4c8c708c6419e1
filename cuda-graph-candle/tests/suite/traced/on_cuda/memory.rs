//! The heap, as a program sees it.

use candle_core::cuda::cudarc::driver::sys::{self as driver, CUmemPool_attribute};
use candle_core::{DType, Device, Tensor};
use cuda_graph_candle::Traced;
use cuda_graph_sim::{Child, Config};

use super::{count_up, recording};
use crate::custom::{cudaFree, cudaMalloc};
use crate::support::{cuda_tests, on_gpu, values, vector};

/// The bytes that candle and the wrappers have from the driver's pool.
pub fn allocated(device: &Device) -> anyhow::Result<u64> {
    device.synchronize()?;
    let (mut pool, mut bytes) = (std::ptr::null_mut(), 0u64);
    let used = CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT;
    // SAFETY: each output is a valid place of the right type.
    unsafe {
        driver::cuDeviceGetMemPool(&mut pool, 0).result()?;
        driver::cuMemPoolGetAttribute(pool, used, (&raw mut bytes).cast()).result()?;
    }
    Ok(bytes)
}

fn mebibytes(count: usize, device: &Device) -> candle_core::Result<Tensor> {
    Tensor::zeros(count << 20, DType::U8, device)
}

cuda_tests! {
    fn a_result_outlives_its_wrapper_and_then_all_memory_comes_back(device) {
        // An earlier test may have left a heap, which this wrapper then empties.
        recording(device)?;
        let (before, traced) = (allocated(device)?, recording(device)?);
        let x = vector(1.0, 4, device)?.reshape((2, 2))?;
        let y = traced.call(|| count_up(&x.matmul(&x)?, 6))?;
        drop((traced, x));
        assert!(allocated(device)? <= before + (128 << 10));
        let other = recording(device)?;
        assert_eq!(values(&other.call(|| count_up(&vector(0.0, 4, device)?, 9))?)?, [9.0; 4]);
        drop(other);
        assert_eq!(values(&y)?, [8.0; 4]);
        drop(y);
        assert!(allocated(device)? <= before);
        Ok(())
    }

    fn results_of_many_short_lived_wrappers_share_their_memory(device) {
        let before = allocated(device)?;
        let result = |value| recording(device)?.call(|| vector(value as f32, 1, device));
        let results = (0..100).map(result).collect::<candle_core::Result<Vec<_>>>()?;
        assert!(allocated(device)? <= before + (256 << 10));
        assert_eq!(values(&Tensor::cat(&results, 0)?)?, Vec::from_iter((0..100).map(|value| value as f32)));
        Ok(())
    }

    fn memory_that_a_large_call_needed_goes_back_after_some_small_ones(device) {
        let traced = recording(device)?;
        traced.call(|| Ok([mebibytes(3, device)?, mebibytes(8, device)?]))?;
        assert!(traced.stats().bytes >= 11 << 20);
        for _ in 0..40 {
            traced.call(|| count_up(&vector(0.0, 4, device)?, 4))?;
        }
        assert!(traced.stats().bytes < 1 << 20, "{}", traced.stats());
        Ok(())
    }

    fn sizes_that_come_back_find_their_addresses_again(device) {
        let (traced, mut random) = (recording(device)?, fastrand::Rng::with_seed(1));
        let weights = vector(1.0, 4, device)?.reshape((2, 2))?;
        let mut lengths = Vec::from_iter((0..60).map(|at| 40 + at * at * 10));
        let mut round = || {
            random.shuffle(&mut lengths);
            for &length in &lengths {
                traced.call(|| {
                    let sizes = [length, 2 * length, length / 8];
                    let [a, b, _] = sizes.map(|len| Tensor::zeros((len, 2), DType::F32, device));
                    count_up(&a?.narrow(0, 0, 2)?.matmul(&weights)?.matmul(&b?.narrow(0, 0, 2)?)?, 4)
                })?;
            }
            anyhow::Ok((traced.stats().flushes, traced.stats().products_captured))
        };
        round()?;
        assert_eq!(round()?, round()?);
        Ok(())
    }

    fn an_older_tensor_that_is_dropped_in_a_call_lasts_until_its_readers_have_run(device) {
        let (traced, other) = (recording(device)?, recording(device)?);
        for _ in 0..4 {
            let older = [vector(1.0, 100, device)?, other.call(|| vector(2.0, 100, device))?];
            let y = traced.call(move || {
                let sum = count_up(&(&older[0] + &older[1])?, 4)?;
                drop(older);
                count_up(&sum, 3)
            })?;
            other.call(|| vector(9.0, 100, device))?;
            assert_eq!(values(&y)?, [10.0; 100]);
        }
        Ok(())
    }
}

#[test]
#[ignore = "needs the simulator, through `cargo xtask candle`"]
fn simulated_full_gpu_takes_spare_memory_from_every_heap_and_then_gives_candles_own_error() {
    Child::simulated(Config::default().memory(96 << 20)).run(|| {
        on_gpu(|device| {
            let many = |count, size| (0..count).map(|_| mebibytes(size, device)).collect();
            let fill = |traced: &Traced, count, size| traced.call::<Vec<_>>(|| many(count, size));
            let (first, second) = (recording(device)?, recording(device)?);
            fill(&first, 8, 8)?;
            fill(&second, 4, 16)?;
            drop(mebibytes(64, device)?);
            fill(&first, 16, 4)?;
            fill(&first, 1, 64)?;
            let error = fill(&first, 16, 8).unwrap_err().to_string();
            assert!(error.contains("CUDA_ERROR_OUT_OF_MEMORY"), "{error}");
            fill(&second, 8, 8)?;
            let mut address = std::ptr::null_mut();
            // SAFETY: the output is a valid place, and is freed once.
            unsafe {
                assert_eq!(
                    [cudaMalloc(&mut address, 64 << 20), cudaFree(address)],
                    [0; 2]
                )
            };

            fill(&second, 8, 8)?;
            second.call(|| {
                count_up(&vector(0.0, 4, device)?, 4)?;
                let large = || mebibytes(64, device).map(drop);
                std::thread::scope(|scope| scope.spawn(large).join().unwrap())
            })?;
            Ok(())
        });
    });
}

#[test]
#[ignore = "needs the simulator, through `cargo xtask candle`"]
fn simulated_full_gpu_takes_the_workspace_back_and_does_not_wait_at_each_product() {
    Child::simulated(Config::default().memory(128 << 20)).run(|| {
        on_gpu(|device| {
            let (traced, x) = (recording(device)?, vector(1.0, 9, device)?.reshape((3, 3))?);
            let (product, _large) = traced.call(|| Ok((x.matmul(&x)?, mebibytes(100, device)?)))?;
            assert_eq!(values(&product)?, [3.0; 9]);
            let products = || (0..50).try_for_each(|_| x.matmul(&x).map(drop));
            let (result, calls) = cuda_graph_sim::log_calls(|| traced.call(products));
            let waits = calls
                .iter()
                .filter(|name| name.contains("Synchronize"))
                .count();
            assert!(waits <= 2, "{waits} waits");
            Ok(result?)
        });
    });
}
