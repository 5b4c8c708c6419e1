//! Custom operations, of which the wrapper knows nothing.

use candle_core::{Device, Tensor};
use cuda_graph::sys::{self, cudaStreamPerThread as STREAM};
use cuda_graph_candle::{NotGraphable, Options, Traced};

use super::refusals::refusal;
use super::{graph_calls, wrap};
use crate::custom::{AddTwice, address_of};
use crate::support::{churn, cuda_tests, values, vector};

cuda_tests! {
    fn unknown_kernels_keep_their_place_wherever_they_come(device) {
        for is_hooked in [false, true] {
            let (add, total) = (AddTwice::load()?, vector(0.0, 4, device)?);
            let inner = total.clone();
            let wrapped = wrap(device, Options::new().eager_fallback(false), move |[x]| {
                let add = |y: &Tensor, x: &Tensor| if is_hooked { add.hooked(y, x) } else { add.unhooked(y, x) };
                add(&inner, x);
                // It writes into an upload, which the next launch must find as it was.
                let sum = vector(1.0, 4, x.device())?;
                add(&sum, &(x + 1.0)?);
                let result = (&sum + &inner)?;
                add(&result, &sum);
                Ok(result)
            })?;
            for call in 1..=14u8 {
                let (value, so_far) = (f32::from(call), f32::from(call * (call + 1)));
                let result = wrapped.call([&vector(value, 4, device)?])?;
                assert_eq!(values(&result)?, [3.0 * (2.0 * value + 3.0) + so_far; 4]);
                churn(device)?;
            }
            assert_eq!(wrapped.stats().graph_calls, graph_calls(device, 14));
        }
        Ok(())
    }

    fn an_unknown_kernel_may_write_to_an_input(device) {
        let add = AddTwice::load()?;
        let wrapped = wrap(device, Options::new(), move |[y, x]| {
            add.unhooked(y, x);
            x + 1.0
        })?;
        let (y, one) = (vector(0.0, 4, device)?, vector(1.0, 4, device)?);
        for call in 1..=14u8 {
            wrapped.call([&y, &one])?;
            assert_eq!(values(&y)?, [f32::from(2 * call); 4], "call {call}");
        }
        assert!(wrapped.stats().graph_calls > 0);
        Ok(())
    }

    fn an_unknown_kernel_may_read_a_view(device) {
        let add = AddTwice::load()?;
        let double = wrap(device, Options::new(), move |[x]| {
            let y = x.zeros_like()?;
            add.hooked(&y, &x.contiguous()?);
            Ok(y)
        })?;
        let x = Tensor::arange(0f32, 6.0, device)?.reshape((2, 3))?.t()?;
        for _ in 0..6 {
            assert_eq!(values(&double.call([&x])?)?, [0.0, 6.0, 2.0, 8.0, 4.0, 10.0]);
        }
        Ok(())
    }

    fn a_wait_that_passes_no_hook_only_costs_the_graph(device) {
        let wait = |x: &Tensor| {
            let y = (x + 1.0)?;
            // SAFETY: the stream is this thread's.
            match unsafe { sys::cudaStreamSynchronize(STREAM) }.0 {
                0 => y + 1.0,
                code => candle_core::bail!("the wait failed with {code}"),
            }
        };
        let reason = refusal(device, || Ok(wait))?;
        assert!(reason.to_string().contains("waiting for the GPU"), "{reason}");
        let reason = refusal(device, || {
            let plain = Traced::without_graphs(device)?;
            Ok(move |x: &Tensor| plain.call(|| wait(x)))
        })?;
        assert!(reason.to_string().contains("without_graphs"), "{reason}");
        Ok(())
    }

    fn a_table_of_addresses_is_not_frozen(device) {
        let table = |x: &Tensor| {
            let y = (x + 1.0)?;
            Tensor::new(&[address_of(&y) as i64], x.device())?;
            Ok(y)
        };
        assert_eq!(refusal(device, || Ok(table))?, NotGraphable::Uploads);
        Ok(())
    }

    fn another_librarys_memory_that_is_freed_ends_the_graph(device) {
        let allocate = || {
            let mut address = std::ptr::null_mut();
            // SAFETY: the output is a valid place, and the fill is as large as the allocation.
            unsafe { assert_eq!([sys::cudaMalloc(&mut address, 16).0, sys::cudaMemsetAsync(address, 0, 16, STREAM).0], [0; 2]) };
            address as usize
        };
        let (add, memory) = (AddTwice::load()?, std::sync::Arc::new(std::sync::Mutex::new(allocate())));
        let shared = memory.clone();
        let wrapped = wrap(device, Options::new(), move |[x]| {
            let y = (x + 1.0)?;
            // SAFETY: both have four elements.
            unsafe { add.launch(None, address_of(&y), *shared.lock().unwrap() as _, 4) };
            Ok(y)
        })?;
        for _ in 0..2 {
            for _ in 0..6 {
                assert_eq!(values(&wrapped.call([&vector(1.0, 4, device)?])?)?, [2.0; 4]);
            }
            let old = std::mem::replace(&mut *memory.lock().unwrap(), allocate());
            // SAFETY: the work that uses the old allocation is done.
            assert_eq!(unsafe { sys::cudaFree(old as _) }.0, 0);
        }
        assert_eq!((wrapped.stats().invalidations, wrapped.stats().captures), (1, 2));
        // SAFETY: no call has used the last allocation, and `cudaFree` waits for its fill.
        assert_eq!(unsafe { sys::cudaFree(*memory.lock().unwrap() as _) }.0, 0);
        Ok(())
    }

    fn a_device_with_its_own_stream_gets_graphs_once_event_tracking_is_off(_default) {
        let device = Device::new_cuda_with_stream(0)?;
        let add = wrap(&device, Options::new(), |[x]| x + 1.0)?;
        let call = |value| {
            assert_eq!(values(&add.call([&vector(value, 4, &device)?])?)?, [value + 1.0; 4]);
            anyhow::Ok(())
        };
        call(0.0)?;
        assert!(add.stats().to_string().contains("disable_event_tracking"), "{}", add.stats());
        // SAFETY: the device has one stream.
        unsafe { device.as_cuda_device()?.disable_event_tracking() };
        for value in [1.0, 2.0, 3.0, 4.0, 5.0] {
            call(value)?;
        }
        assert_eq!(add.stats().graph_calls, 2);
        Ok(())
    }
}
