//! Custom operations that call CUDA by themselves.

use std::ffi::CStr;
use std::ptr::null_mut;

use anyhow::Result;
use candle_core::{Device, Tensor};
use cuda_graph::sys::{self, cudaStreamPerThread as STREAM};
use cuda_graph_candle::Traced;

use super::{count_up, recording};
use crate::custom::{
    __cudaLaunchKernel, AddTwice, address_of, cudaFree, cudaMalloc, cudaMemcpyAsync,
    cudaMemsetAsync, cudaStreamSynchronize,
};
use crate::support::{cuda_tests, values, vector};

const ANY_WAY: sys::cudaMemcpyKind = sys::cudaMemcpyKind::cudaMemcpyDefault;

type Operation<'a> = &'a dyn Fn(&Tensor);

/// Calls `operation` on a tensor of four 5s between recorded kernels, and gives what that tensor then holds.
fn between_kernels(
    traced: &Traced,
    device: &Device,
    operation: impl FnOnce(&Tensor),
) -> Result<Vec<f32>> {
    let y = traced.call(|| {
        let x = count_up(&vector(0.0, 4, device)?, 5)?;
        operation(&x);
        count_up(&x, 5)? - 5.0
    })?;
    Ok(values(&y)?)
}

#[test]
fn other_libraries_never_see_the_hooks() {
    for (name, library) in [
        (c"cuLaunchKernel", "libcuda."),
        (c"cudaMalloc", "libcudart."),
    ] {
        // SAFETY: the name is a C string, and `dladdr` fills in the zeroed struct with another.
        let file = unsafe {
            let symbol = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
            let mut place = std::mem::zeroed();
            assert_ne!(libc::dladdr(symbol, &mut place), 0);
            CStr::from_ptr(place.dli_fname).to_string_lossy()
        };
        assert!(file.contains(library), "{name:?} is in {file}");
    }
}

cuda_tests! {
    fn an_unhooked_kernel_joins_the_graph_in_its_place(device) {
        let (traced, add) = (recording(device)?, AddTwice::load()?);
        for _ in 0..4 {
            assert_eq!(between_kernels(&traced, device, |x| add.unhooked(x, x))?, [15.0; 4]);
        }
        let before = traced.stats();
        between_kernels(&traced, device, |x| add.unhooked(x, x))?;
        let after = traced.stats();
        assert_eq!(after.unhooked_operations - before.unhooked_operations, 1);
        assert_eq!(after.graph_launches - before.graph_launches, 1);
        assert_eq!(after.kernels_outside_graphs, before.kernels_outside_graphs);
        Ok(())
    }

    fn unhooked_copies_and_allocations_keep_their_order(device) {
        let (traced, add) = (recording(device)?, AddTwice::load()?);
        // SAFETY: the temporary and the tensor have four elements.
        let operation = |x: &Tensor| unsafe {
            let mut copy = null_mut();
            assert_eq!(sys::cudaMallocAsync(&mut copy, 16, STREAM).0, 0);
            assert_eq!(sys::cudaMemcpyAsync(copy, address_of(x), 16, ANY_WAY, STREAM).0, 0);
            add.launch(None, address_of(x), copy, 4);
            assert_eq!(sys::cudaFreeAsync(copy, STREAM).0, 0);
        };
        for _ in 0..4 {
            assert_eq!(between_kernels(&traced, device, operation)?, [15.0; 4]);
        }
        assert!(traced.stats().unhooked_operations >= 3);
        Ok(())
    }

    fn linked_code_may_allocate_wait_and_download_as_thrust_does(device) {
        let (traced, add) = (recording(device)?, AddTwice::load()?);
        // SAFETY: the temporary, the array and the tensor have four elements.
        let operation = |x: &Tensor| unsafe {
            let (mut temporary, mut seen) = (null_mut(), [0f32; 4]);
            assert_eq!(cudaMalloc(&mut temporary, 16), 0);
            assert_eq!(cudaMemsetAsync(temporary, 0, 16, STREAM), 0);
            add.launch(Some(__cudaLaunchKernel), temporary, address_of(x), 4);
            add.launch(None, address_of(x), temporary, 4);
            assert_eq!(cudaMemcpyAsync(seen.as_mut_ptr().cast(), temporary, 16, ANY_WAY, STREAM), 0);
            assert_eq!(cudaStreamSynchronize(STREAM), 0);
            assert_eq!(seen, [10.0; 4]);
            assert_eq!(cudaFree(temporary), 0);
        };
        for _ in 0..4 {
            assert_eq!(between_kernels(&traced, device, operation)?, [25.0; 4]);
        }
        assert_eq!(traced.stats().unhooked_operations, 4);
        Ok(())
    }

    fn unhooked_work_that_cannot_be_recorded_is_an_error_and_runs_without_graphs(device) {
        let (traced, plain, host) = (recording(device)?, Traced::without_graphs(device)?, [7f32; 4]);
        // SAFETY: the array and the tensor have four elements, and the temporary is freed once.
        let operations: [(Operation<'_>, f32); 4] = unsafe {
            [
                (&|_| _ = sys::cudaStreamSynchronize(STREAM), 5.0),
                (&|x| _ = sys::cudaMemcpyAsync(address_of(x), host.as_ptr().cast(), 16, ANY_WAY, STREAM), 7.0),
                (&|x| _ = sys::cudaMemsetAsync(address_of(x), 0, 16, sys::cudaStreamLegacy), 0.0),
                (&|_| {
                    let mut temporary = null_mut();
                    let _ = (sys::cudaMalloc(&mut temporary, 16), sys::cudaFree(temporary));
                }, 5.0),
            ]
        };
        for (operation, expected) in operations {
            let error = between_kernels(&traced, device, operation).unwrap_err().to_string();
            assert!(error.contains("only a part") && error.contains("Traced::without_graphs"), "{error}");
            assert_eq!(between_kernels(&plain, device, operation)?, [expected; 4]);
            let nested = |x: &Tensor| plain.call(|| { operation(x); Ok(()) }).unwrap();
            assert_eq!(between_kernels(&traced, device, nested)?, [expected; 4]);
        }
        Ok(())
    }

    fn nothing_can_be_downloaded_once_work_has_been_lost(device) {
        let traced = recording(device)?;
        let context = device.as_cuda_device()?.cuda_stream().context().clone();
        let lossy = |x: &Tensor| {
            // SAFETY: it is never read. cudarc would keep an error of its drop for the next operation.
            let _pinned = unsafe { context.alloc_pinned::<f32>(4) }.unwrap();
            let x = &count_up(x, 1).unwrap();
            // SAFETY: the stream is this thread's.
            let _ = unsafe { sys::cudaStreamSynchronize(STREAM) };
            assert!(values(x).is_err());
        };
        assert!(between_kernels(&traced, device, lossy).is_err());
        Ok(())
    }
}
