//! Custom operations that call CUDA by themselves.
//!
//! The functions that are declared here stand for CUDA C++ that is linked into the program. Those of `sys` pass no
//! hook, as in another shared library.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use anyhow::Result;
use candle_core::cuda::cudarc::driver::DevicePtr;
use candle_core::{Device, Storage, Tensor};
use cuda_graph::sys::{self, cudaStreamPerThread as STREAM, dim3};
use cuda_graph::{Kernel, Module};
use cuda_graph_candle::Traced;

use super::{count_up, cuda_tests, recording};
use crate::support::{values, vector};

const ANY_WAY: sys::cudaMemcpyKind = sys::cudaMemcpyKind::cudaMemcpyDefault;

type Pointer = *mut c_void;
type Operation<'a> = &'a dyn Fn(&Tensor);
type Launcher = unsafe extern "C" fn(
    *const c_void,
    dim3,
    dim3,
    *mut Pointer,
    usize,
    sys::cudaStream_t,
) -> sys::cudaError_t;

unsafe extern "C" {
    fn __cudaLaunchKernel(
        kernel: *const c_void,
        grid: dim3,
        block: dim3,
        arguments: *mut Pointer,
        shared: usize,
        stream: sys::cudaStream_t,
    ) -> sys::cudaError_t;
    pub fn cudaMalloc(address: *mut Pointer, bytes: usize) -> u32;
    pub fn cudaFree(address: Pointer) -> u32;
    fn cudaMemcpyAsync(
        to: Pointer,
        from: Pointer,
        bytes: usize,
        kind: sys::cudaMemcpyKind,
        stream: sys::cudaStream_t,
    ) -> u32;
    fn cudaMemsetAsync(to: Pointer, value: i32, bytes: usize, stream: sys::cudaStream_t) -> u32;
    fn cudaStreamSynchronize(stream: sys::cudaStream_t) -> u32;
}

pub fn address_of(tensor: &Tensor) -> Pointer {
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cuda(storage) = &*storage else {
        panic!("the tensor is not on the GPU");
    };
    let slice = storage.as_cuda_slice::<f32>().unwrap();
    (slice.device_ptr(slice.stream()).0 as usize + 4 * layout.start_offset()) as Pointer
}

/// The kernel `y += 2 * x`.
pub struct AddTwice(Kernel);

impl AddTwice {
    pub fn load() -> Result<Self> {
        // SAFETY: the PTX is the simulator's own.
        let module =
            unsafe { Module::load(&cuda_graph::Device::new(0)?, cuda_graph_sim::kernels::BASIC) }?;
        Ok(Self(module.kernel("axpy")?))
    }

    /// Runs it, past every hook, on contiguous tensors of one size.
    pub fn unhooked(&self, y: &Tensor, x: &Tensor) {
        assert!(y.is_contiguous() && x.is_contiguous() && y.elem_count() == x.elem_count());
        // SAFETY: both have that many elements.
        unsafe { self.launch(None, address_of(y), address_of(x), x.elem_count()) };
    }

    /// # Safety
    /// Both addresses have `len` elements.
    unsafe fn launch(&self, with: Option<Launcher>, mut y: Pointer, mut x: Pointer, len: usize) {
        let (mut factor, mut len) = (2f32, len as u32);
        let mut arguments: [Pointer; 4] = [
            (&raw mut y).cast(),
            (&raw mut x).cast(),
            (&raw mut factor).cast(),
            (&raw mut len).cast(),
        ];
        let (kernel, size) = (self.0.as_raw(), dim3 { x: 32, y: 1, z: 1 });
        // SAFETY: the caller's promise, and the arguments are the kernel's.
        let status = unsafe {
            match with {
                Some(launch) => launch(kernel, size, size, arguments.as_mut_ptr(), 0, STREAM),
                None => {
                    sys::cudaLaunchKernel(kernel, size, size, arguments.as_mut_ptr(), 0, STREAM)
                }
            }
        };
        assert_eq!(status, sys::cudaError_t::cudaSuccess);
    }
}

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
            let (symbol, mut place) = (
                libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()),
                std::mem::zeroed(),
            );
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
