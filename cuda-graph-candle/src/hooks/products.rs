//! Makes matrix products with a handle of the wrapper's, and remembers which kernels cuBLAS launches for each.
//!
//! Choosing them takes cuBLAS several times as long as a launch. So a product that is recorded is captured the first time
//! that its arguments are seen, and afterwards its launches are only copied.

use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::ptr;

use candle_core::cuda::cudarc::cublas::sys as cublas;
use cuda_graph::sys::cudaStream_t;
use cuda_graph::{Device, Error, Launch, Result, Stream};
use lru::LruCache;
use rustc_hash::FxBuildHasher;

use super::guard::{Capture, Captured};
use super::libraries::real;
use super::{Address, Handle, SUCCESS, current};
use crate::TracedStats;
use crate::program::{ALIGNMENT, Matrix, Product, Shape};

/// Enough for a model with a hundred products at each of 256 lengths. Each takes a kilobyte or two of host memory.
const MOST_REMEMBERED: usize = 1 << 15;

// The hooks take cuBLAS's enums as numbers, since a later release may have values that cudarc does not know.
unsafe extern "C" {
    fn cublasGetMathMode(handle: Handle, mode: *mut u32) -> u32;
    fn cublasSetMathMode(handle: Handle, mode: u32) -> u32;
}

/// The addresses of a product's three matrices and of its workspace. With no workspace, cuBLAS allocates one.
pub(super) type Addresses = [Address; 4];

impl Product {
    /// A call's product, and its stream. Gives `None` for types and settings that candle does not use.
    ///
    /// # Safety
    /// The arguments are those of a call of `cublasGemmStridedBatchedEx`.
    pub(super) unsafe fn of(
        handle: Handle,
        shape: Shape,
        matrices: [Matrix; 3],
        scalars: [*const c_void; 2],
    ) -> Option<(Self, Handle)> {
        use cublas::cublasComputeType_t::*;
        use cublas::cublasPointerMode_t::*;
        use cublas::cudaDataType_t::*;
        let is_real = [CUDA_R_32F, CUDA_R_16F, CUDA_R_16BF]
            .map(|element| element as u32)
            .contains(&matrices[2].element);
        let (_, scalar_bytes) = [
            (CUBLAS_COMPUTE_32F, 4),
            (CUBLAS_COMPUTE_32F_FAST_TF32, 4),
            (CUBLAS_COMPUTE_32F_FAST_16BF, 4),
            (CUBLAS_COMPUTE_16F, 2),
        ]
        .into_iter()
        .find(|&(compute, _)| is_real && compute as u32 == shape.compute)?;

        let (mut stream, mut math_mode) = (ptr::null_mut(), 0);
        let (mut pointers, mut multiprocessors) = (CUBLAS_POINTER_MODE_DEVICE, 0);
        // SAFETY: the caller's promise, and each output is a valid place.
        let statuses = unsafe {
            [
                cublas::cublasGetStream_v2(handle as _, &mut stream) as u32,
                cublas::cublasGetPointerMode_v2(handle as _, &mut pointers) as u32,
                cublas::cublasGetSmCountTarget(handle as _, &mut multiprocessors) as u32,
                cublasGetMathMode(handle, &mut math_mode),
            ]
        };
        if statuses != [SUCCESS; 4] || pointers != CUBLAS_POINTER_MODE_HOST || multiprocessors != 0
        {
            return None;
        }
        let scalars = scalars.map(|scalar| {
            let mut bytes = [0; 4];
            // SAFETY: in this mode each scalar is on the host, and has the compute type.
            unsafe { ptr::copy_nonoverlapping(scalar.cast(), bytes.as_mut_ptr(), scalar_bytes) };
            u32::from_ne_bytes(bytes)
        });
        let product = Self {
            shape,
            matrices,
            scalars,
            math_mode,
        };
        Some((product, stream as Handle))
    }
}

pub(super) struct Products {
    /// A product that is more than launches has `None`.
    known: LruCache<(Product, Addresses), Option<Vec<Launch>>, FxBuildHasher>,
    /// How much of a workspace each product uses, by the remainders of its addresses.
    workspaces: LruCache<(Product, [Address; 3]), usize, FxBuildHasher>,
    handle: OwnHandle,
    /// It is only ever captured.
    stream: Stream,
}

/// A handle of cuBLAS whose stream and workspace we can set.
#[derive(Clone, Copy)]
struct OwnHandle {
    raw: Handle,
    workspace_bytes: usize,
}

impl Products {
    /// The workspace that a handle has by default. cuBLAS's choice of kernels, and so the bits, depend on it.
    fn default_workspace_bytes(device: &Device) -> usize {
        // Its form is `:KiB:count`, once or more.
        let setting = std::env::var("CUBLAS_WORKSPACE_CONFIG").unwrap_or_default();
        let sizes = setting.split(':').skip(1).step_by(2);
        let chosen = sizes.filter_map(|size| size.parse::<usize>().ok()?.checked_mul(1 << 10));
        let is_hopper_or_later = device.compute_capability().0 >= 9;
        (chosen.max()).unwrap_or(if is_hopper_or_later {
            32 << 20
        } else {
            4 << 20
        })
    }

    pub(super) fn new(device: &Device) -> Result<Self> {
        let (stream, mut handle) = (Stream::new(device)?, 0);
        // SAFETY: the output is a valid place.
        Error::check_status("cublasCreate", unsafe {
            real::cublasCreate_v2(&mut handle)
        })?;
        let most = NonZeroUsize::new(MOST_REMEMBERED).expect("it is not zero");
        let (mut known, mut workspaces) = (
            LruCache::unbounded_with_hasher(FxBuildHasher),
            LruCache::unbounded_with_hasher(FxBuildHasher),
        );
        known.resize(most);
        workspaces.resize(most);
        Ok(Self {
            known,
            workspaces,
            handle: OwnHandle {
                raw: handle,
                workspace_bytes: Self::default_workspace_bytes(device),
            },
            stream,
        })
    }

    pub(super) fn workspace_bytes(&self) -> usize {
        self.handle.workspace_bytes
    }

    /// Makes `product` at once.
    ///
    /// # Safety
    /// `stream` is live, the first three addresses are right for the product, and the last is that of
    /// [`workspace_bytes`](Self::workspace_bytes) which are free in the stream's order.
    pub(super) unsafe fn issue(
        &self,
        product: Product,
        stream: cudaStream_t,
        addresses: Addresses,
    ) -> Result<()> {
        // SAFETY: the caller's promise, and one call at a time has the tracer that owns the handle.
        unsafe { self.handle.issue(product, stream, addresses) }
    }

    /// The launches of `product`, if it can be recorded. They may use [`workspace_bytes`](Self::workspace_bytes) at the
    /// last address.
    ///
    /// # Safety
    /// The caller holds a permit of the gate.
    pub(super) unsafe fn launches(
        &mut self,
        product: Product,
        addresses: Addresses,
        stats: &mut TracedStats,
    ) -> Option<&[Launch]> {
        let (stream, handle) = (&self.stream, self.handle);
        let launches = || {
            stats.products_captured += 1;
            // SAFETY: the caller's promise; the stream and the handle are ours.
            unsafe { handle.capture(product, stream, addresses) }?.launches(&stream.device())
        };
        // After an error the program's own call reports it, and the next call tries again.
        self.known
            .try_get_or_insert((product, addresses), launches)
            .ok()?
            .as_deref()
    }

    /// How much of a workspace `product` uses, if it uses one. A captured handle that has none allocates just that.
    ///
    /// # Safety
    /// As for [`launches`](Self::launches).
    pub(super) unsafe fn workspace_used(
        &mut self,
        product: Product,
        [a, b, c]: [Address; 3],
    ) -> Option<usize> {
        let (stream, handle) = (&self.stream, self.handle);
        let used = || {
            // SAFETY: as above.
            let sizes = unsafe { handle.capture(product, stream, [a, b, c, 0]) }?.allocations()?;
            Ok::<_, Error>(match sizes[..] {
                [bytes] => bytes,
                _ => handle.workspace_bytes,
            })
        };
        let key = (
            product,
            [a, b, c].map(|address| address % ALIGNMENT as Address),
        );
        self.workspaces.try_get_or_insert(key, used).ok().copied()
    }
}

impl OwnHandle {
    /// # Safety
    /// No other thread uses it, and `stream` is live. Unless that is being captured, the addresses are right for the product.
    unsafe fn issue(
        self,
        product: Product,
        stream: cudaStream_t,
        [at_a, at_b, at_c, workspace]: Addresses,
    ) -> Result<()> {
        let (handle, shape, [a, b, c]) = (self.raw, product.shape, product.matrices);
        let ([transpose_a, transpose_b], [m, n, k]) = (shape.transposes, shape.sizes);
        let [alpha, beta] = product
            .scalars
            .each_ref()
            .map(|one| ptr::from_ref(one).cast());
        // SAFETY: the caller's promise. The other arguments are those that the program gave.
        unsafe {
            // Setting the stream takes the last workspace away.
            let status = cublas::cublasSetStream_v2(handle as _, stream.cast());
            Error::check_status("cublasSetStream", status as u32)?;
            if workspace != 0 {
                let status = cublas::cublasSetWorkspace_v2(
                    handle as _,
                    workspace as _,
                    self.workspace_bytes,
                );
                Error::check_status("cublasSetWorkspace", status as u32)?;
            }
            Error::check_status(
                "cublasSetMathMode",
                cublasSetMathMode(handle, product.math_mode),
            )?;
            #[rustfmt::skip]
            let status = real::cublasGemmStridedBatchedEx(
                handle, transpose_a, transpose_b, m, n, k, alpha,
                at_a, a.element, a.leading, a.stride,
                at_b, b.element, b.leading, b.stride, beta,
                at_c, c.element, c.leading, c.stride, shape.batch, shape.compute, shape.algorithm,
            );
            Error::check_status("cublasGemmStridedBatchedEx", status)
        }
    }

    /// # Safety
    /// The caller holds a permit of the gate, and no other thread uses the handle or the stream.
    unsafe fn capture(
        self,
        product: Product,
        stream: &Stream,
        addresses: Addresses,
    ) -> Result<Captured> {
        let raw = stream.as_raw();
        // SAFETY: the caller's promise.
        let (captured, issued) =
            unsafe { Capture::of(raw, || self.issue(product, raw, addresses)) }?;
        issued.map(|()| captured)
    }
}

impl Drop for Products {
    fn drop(&mut self) {
        let handle = self.handle.raw;
        // SAFETY: the handle is ours, and is not used again.
        current::destroy(move || unsafe { real::cublasDestroy_v2(handle) });
    }
}
