//! Code that allocates and launches for itself, as a C library does.

use std::ffi::c_void;
use std::ptr;

use cuda_graph::prelude::*;
use cuda_graph::sys::{self, cudaStream_t};
use cuda_graph::{ImportOptions, ImportReport, Operands, Pointers, Result};
use cuda_graph_sim::kernels::{Affine, Blend};

use crate::rig::Rig;
use crate::support::other::{call, made};

/// The length of most buffers. It fills a granule of CUDA's allocator, so that allocations lie end to end.
pub const LEN: usize = 128;

/// The library, set to one stream. Its calls are safe so that tests stay short: those pass only live pointers, to
/// as many elements as they say, or else never launch the work.
#[derive(Clone, Copy)]
pub struct Library<'a> {
    pub rig: &'a Rig,
    pub stream: cudaStream_t,
}

/// Imports `work` with the default options.
pub fn import<B: Operands>(
    rig: &Rig,
    buffers: B,
    work: impl FnMut(Library<'_>, Pointers<B>) -> Result<()>,
) -> Result<(Graph, ImportReport)> {
    import_with(rig, ImportOptions::new(), buffers, work)
}

/// Imports `work` with overlap, under which the graph's edges show which memory the import has found.
pub fn overlapped<B: Operands>(
    rig: &Rig,
    buffers: B,
    work: impl FnMut(Library<'_>, Pointers<B>) -> Result<()>,
) -> Result<(Graph, ImportReport)> {
    import_with(rig, ImportOptions::new().overlap(true), buffers, work)
}

pub fn import_with<B: Operands>(
    rig: &Rig,
    options: ImportOptions,
    buffers: B,
    mut work: impl FnMut(Library<'_>, Pointers<B>) -> Result<()>,
) -> Result<(Graph, ImportReport)> {
    // SAFETY: each test's work meets the contract, or is refused. The rig keeps the kernels.
    unsafe {
        Graph::import(&rig.device, options, buffers, |stream, pointers| {
            work(Library { rig, stream }, pointers)
        })
    }
}

pub fn arg<T>(value: &T) -> *mut c_void {
    ptr::from_ref(value).cast_mut().cast()
}

impl Library<'_> {
    pub fn on(self, stream: cudaStream_t) -> Self {
        Self { stream, ..self }
    }

    pub fn alloc(self, len: usize) -> Result<*mut u32> {
        // SAFETY: the output is a valid place.
        made(|raw| unsafe { call!(cudaMallocAsync(raw, 4 * len, self.stream)) })
            .map(<*mut c_void>::cast)
    }

    pub fn free(self, memory: *mut u32) -> Result<()> {
        // SAFETY: see the type.
        unsafe { call!(cudaFreeAsync(memory.cast(), self.stream)) }
    }

    /// Sets every byte of `len` elements.
    pub fn set(self, dst: *mut u32, byte: u8, len: usize) -> Result<()> {
        // SAFETY: see the type.
        unsafe {
            call!(cudaMemsetAsync(
                dst.cast(),
                byte.into(),
                4 * len,
                self.stream
            ))
        }
    }

    pub fn copy(self, dst: *mut u32, src: *const u32, len: usize) -> Result<()> {
        let kind = sys::cudaMemcpyKind::cudaMemcpyDefault;
        // SAFETY: see the type.
        unsafe {
            call!(cudaMemcpyAsync(
                dst.cast(),
                src.cast(),
                4 * len,
                kind,
                self.stream
            ))
        }
    }

    /// `dst[i] = dst[i] * a + src[i]`, with the pointers as arguments of their own.
    pub fn mix(self, dst: *mut u32, src: *const u32, a: u32, len: usize) -> Result<()> {
        let args = [
            arg(&dst),
            arg(&src),
            arg(&a),
            arg(&0u32),
            arg(&(len as u32)),
        ];
        self.launch(&self.rig.module.kernel("mix")?, 2, &args, &[])
    }

    /// The same plus both halves of `number`, with the pointers in a struct and `dst` given by its end.
    pub fn blend(
        self,
        dst: *mut u32,
        src: *const u32,
        a: u32,
        len: usize,
        number: u64,
    ) -> Result<()> {
        let blend = Blend {
            scale: a,
            n: len as u32,
            dst_end: dst.wrapping_add(len) as u64,
            number,
            src: src as u64,
        };
        self.launch(&self.rig.module.kernel("blend")?, 2, &[arg(&blend)], &[])
    }

    /// Has a kernel store `address` in `table`, which has room for one.
    pub fn store(self, table: *mut u32, address: *const u32) -> Result<()> {
        let by = Affine {
            offset: address as u64,
            scale: 0,
            n: 1,
        };
        self.launch(
            &self.rig.module.kernel("affine")?,
            1,
            &[arg(&table), arg(&by)],
            &[],
        )
    }

    /// Has a kernel copy `len` elements from the address that is stored in `table`.
    pub fn follow(self, dst: *mut u32, table: *const u32, len: usize) -> Result<()> {
        let len = len as u32;
        let args = [arg(&dst), arg(&table), arg(&1u32), arg(&len)];
        self.launch(&self.rig.module.kernel("sum_indirect")?, 1, &args, &[])
    }

    pub fn launch(
        self,
        kernel: &Kernel,
        blocks: u32,
        args: &[*mut c_void],
        attributes: &[sys::cudaLaunchAttribute],
    ) -> Result<()> {
        let along_x = |x| sys::dim3 { x, y: 1, z: 1 };
        let config = sys::cudaLaunchConfig_t {
            gridDim: along_x(blocks),
            blockDim: along_x(32),
            dynamicSmemBytes: 0,
            stream: self.stream,
            attrs: attributes.as_ptr().cast_mut(),
            numAttrs: attributes.len() as u32,
        };
        // SAFETY: see the type.
        unsafe {
            call!(cudaLaunchKernelExC(
                &config,
                kernel.as_raw(),
                args.as_ptr().cast_mut()
            ))
        }
    }

    /// `out = 3 * x + (5 * x + 2^32 - 1)`, which is `8 * x - 1`, through two temporaries that share nothing.
    pub fn two_branches(self, out: *mut u32, x: *const u32) -> Result<()> {
        let left = self.alloc(LEN)?;
        self.copy(left, x, LEN)?;
        self.mix(left, x, 2, LEN)?;
        let right = self.alloc(LEN)?;
        self.copy(right, x, LEN)?;
        self.blend(right, x, 4, LEN, u32::MAX.into())?;
        self.blend(left, right, 1, LEN, 0)?;
        self.free(right)?;
        self.blend(out, left, 0, LEN, 0)?;
        self.free(left)
    }
}

pub fn attribute(
    id: sys::cudaLaunchAttributeID,
    set: impl FnOnce(&mut sys::cudaLaunchAttributeValue),
) -> sys::cudaLaunchAttribute {
    let mut attribute = sys::cudaLaunchAttribute {
        id,
        ..Default::default()
    };
    set(&mut attribute.val);
    attribute
}
