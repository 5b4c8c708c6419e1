//! What custom operations call.
//!
//! The functions that are declared here stand for CUDA C++ that is linked into the program. Those of `sys` pass no
//! hook, as in another shared library.

use std::ffi::c_void;

use anyhow::Result;
use candle_core::cuda::cudarc::driver::DevicePtr;
use candle_core::{Storage, Tensor};
use cuda_graph::sys::{self, cudaStreamPerThread as STREAM, dim3};
use cuda_graph::{Kernel, Module};

pub type Pointer = *mut c_void;
pub type Launcher = unsafe extern "C" fn(
    *const c_void,
    dim3,
    dim3,
    *mut Pointer,
    usize,
    sys::cudaStream_t,
) -> sys::cudaError_t;

unsafe extern "C" {
    pub fn __cudaLaunchKernel(
        kernel: *const c_void,
        grid: dim3,
        block: dim3,
        arguments: *mut Pointer,
        shared: usize,
        stream: sys::cudaStream_t,
    ) -> sys::cudaError_t;
    pub fn cudaMalloc(address: *mut Pointer, bytes: usize) -> u32;
    pub fn cudaFree(address: Pointer) -> u32;
    pub fn cudaMemcpyAsync(
        to: Pointer,
        from: Pointer,
        bytes: usize,
        kind: sys::cudaMemcpyKind,
        stream: sys::cudaStream_t,
    ) -> u32;
    pub fn cudaMemsetAsync(to: Pointer, value: i32, bytes: usize, stream: sys::cudaStream_t)
    -> u32;
    pub fn cudaStreamSynchronize(stream: sys::cudaStream_t) -> u32;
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

    /// Runs the kernel, past every hook, on contiguous tensors of one size.
    pub fn unhooked(&self, y: &Tensor, x: &Tensor) {
        assert!(y.is_contiguous() && x.is_contiguous() && y.elem_count() == x.elem_count());
        // SAFETY: both have that many elements.
        unsafe { self.launch(None, address_of(y), address_of(x), x.elem_count()) };
    }

    /// Runs the kernel through the hooks, on contiguous tensors of one size.
    pub fn hooked(&self, y: &Tensor, x: &Tensor) {
        assert!(y.is_contiguous() && x.is_contiguous() && y.elem_count() == x.elem_count());
        // SAFETY: both have that many elements.
        unsafe {
            self.launch(
                Some(__cudaLaunchKernel),
                address_of(y),
                address_of(x),
                x.elem_count(),
            )
        };
    }

    /// # Safety
    /// Both addresses have `len` elements.
    pub unsafe fn launch(
        &self,
        with: Option<Launcher>,
        mut y: Pointer,
        mut x: Pointer,
        len: usize,
    ) {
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
