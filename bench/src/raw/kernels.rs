//! Kernels and their arguments.

use std::array;
use std::ffi::{CStr, CString, c_void};
use std::ops::Range;
use std::ptr::null_mut;

use anyhow::Result;
use cuda_graph_sys::*;

use super::{Buffer, Owned};
use crate::WORK_PTX;

pub struct Library {
    handle: Owned<CUlib_st>,
    /// The runtime may load lazily from it.
    _image: CString,
}

impl Library {
    pub fn load(ptx: &'static str) -> Result<Self> {
        let image = CString::new(ptx)?;
        let code = image.as_ptr().cast();
        // SAFETY: the image is PTX that NVRTC wrote, and outlives the library. There are no options.
        let handle = unsafe {
            create!(
                cudaLibraryUnload,
                cudaLibraryLoadData,
                code,
                null_mut(),
                null_mut(),
                0,
                null_mut(),
                null_mut(),
                0
            )
        }?;
        Ok(Self {
            handle,
            _image: image,
        })
    }

    pub fn kernel(&self, name: &CStr) -> Result<*const c_void> {
        let mut kernel = null_mut();
        // SAFETY: the library is live, and `kernel` is valid for writes.
        unsafe {
            call!(
                cudaLibraryGetKernel,
                &mut kernel,
                self.handle.raw,
                name.as_ptr()
            )
        }?;
        Ok(kernel.cast_const().cast())
    }
}

/// A kernel, its shape and its arguments.
#[derive(Clone, Copy)]
pub struct Call {
    pub(super) kernel: *const c_void,
    pub(super) grid: dim3,
    pub(super) block: dim3,
    /// CUDA's hosts are little-endian, so a narrower argument starts where its slot does.
    args: [u64; 4],
}

impl Call {
    /// One thread for each of `len` elements in blocks of 256, or a single thread for one.
    pub fn new(kernel: *const c_void, len: usize, args: [u64; 4]) -> Self {
        let along_x = |x| dim3 { x, y: 1, z: 1 };
        Self {
            kernel,
            grid: along_x(len.div_ceil(256) as u32),
            block: along_x(if len == 1 { 1 } else { 256 }),
            args,
        }
    }

    /// A kernel with the parameters of `step`.
    pub fn step(kernel: *const c_void, x: &Buffer<f32>, a: f32) -> Self {
        Self::new(
            kernel,
            x.len(),
            [x.as_ptr() as u64, a.to_bits().into(), x.len() as u64, 0],
        )
    }

    pub(super) fn pointers(&mut self) -> [*mut c_void; 4] {
        let first = self.args.as_mut_ptr();
        array::from_fn(|i| first.wrapping_add(i).cast())
    }

    /// Lends the parameters of a kernel node to `work`.
    pub(super) fn as_node<T>(mut self, work: impl FnOnce(&mut cudaGraphNodeParams) -> T) -> T {
        let mut args = self.pointers();
        let mut kernel = cudaKernelNodeParamsV2::default();
        compat::set_kernel_node_func(&mut kernel, self.kernel.cast_mut());
        (kernel.gridDim, kernel.blockDim) = (self.grid, self.block);
        kernel.kernelParams = args.as_mut_ptr();
        let mut node = cudaGraphNodeParams {
            type_: cudaGraphNodeType::cudaGraphNodeTypeKernel,
            ..Default::default()
        };
        node.__bindgen_anon_1.kernel = kernel;
        work(&mut node)
    }
}

/// The kernels of work.cu.
pub struct Kernels {
    step: *const c_void,
    weigh: *const c_void,
    heavy: *const c_void,
    heavy_into: *const c_void,
    decrement: *const c_void,
    _library: Library,
}

// SAFETY: it never changes, and any thread may launch a kernel by its handle.
unsafe impl Sync for Kernels {}

impl Kernels {
    pub fn load() -> Result<Self> {
        let library = Library::load(WORK_PTX)?;
        Ok(Self {
            step: library.kernel(c"step")?,
            weigh: library.kernel(c"weigh")?,
            heavy: library.kernel(c"heavy")?,
            heavy_into: library.kernel(c"heavy_into")?,
            decrement: library.kernel(c"decrement")?,
            _library: library,
        })
    }

    pub fn step(&self, x: &Buffer<f32>, a: f32) -> Call {
        Call::step(self.step, x, a)
    }

    pub fn weigh(&self, x: &Buffer<f32>, weights: &Buffer<f32>) -> Call {
        self.weigh_part(x, weights, 0..x.len().min(weights.len()))
    }

    pub fn weigh_part(&self, x: &Buffer<f32>, weights: &Buffer<f32>, part: Range<usize>) -> Call {
        assert!(part.len() <= x.len() && part.end <= weights.len());
        let first = weights.as_ptr().wrapping_add(part.start);
        Call::new(
            self.weigh,
            part.len(),
            [x.as_ptr() as u64, first as u64, part.len() as u64, 0],
        )
    }

    /// A step that adds 1 to the first `len` elements.
    pub fn step_part(&self, x: &Buffer<f32>, len: usize) -> Call {
        assert!(len <= x.len());
        Call::new(
            self.step,
            len,
            [x.as_ptr() as u64, 1f32.to_bits().into(), len as u64, 0],
        )
    }

    pub fn heavy(&self, x: &Buffer<f32>, rounds: u32) -> Call {
        Call::new(
            self.heavy,
            x.len(),
            [x.as_ptr() as u64, rounds.into(), x.len() as u64, 0],
        )
    }

    pub fn heavy_into(&self, to: *mut f32, from: *const f32, rounds: u32, len: usize) -> Call {
        Call::new(
            self.heavy_into,
            len,
            [to as u64, from as u64, rounds.into(), len as u64],
        )
    }

    pub fn decrement(&self, left: &Buffer<u32>) -> Call {
        Call::new(self.decrement, 1, [left.as_ptr() as u64, 0, 0, 0])
    }
}
