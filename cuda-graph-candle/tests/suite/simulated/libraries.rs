//! A cuBLAS that multiplies f32, and a cuRAND. They wait for the whole device where the real ones do.

use std::ptr::null_mut;
use std::sync::LazyLock;

use cuda_graph::sys::{self, cudaStream_t as Stream, dim3};
use cuda_graph::{Device, Kernel, Module};

use super::{bodies, give};

/// The kernel that the simulated cuBLAS launches. Its twin is in `twins.rs`.
static PRODUCT: LazyLock<Kernel> = LazyLock::new(|| {
    let ptx = ".version 8.0\n.target sm_75\n.address_size 64\n\
               .visible .entry product(.param .align 8 .b8 words[136]) { ret; }";
    // SAFETY: the simulator only reads its signature.
    let module = unsafe { Module::load(&Device::new(0).unwrap(), ptx) };
    module.unwrap().kernel("product").unwrap()
});

struct Blas {
    stream: Stream,
    workspace: u64,
}

struct Generator {
    stream: Stream,
    seed: u64,
    random: Option<fastrand::Rng>,
}

/// # Safety
/// `target` has room for `len` numbers.
unsafe fn generate(generator: &mut Generator, target: *mut f32, len: usize) -> u32 {
    // SAFETY: it takes no arguments.
    if generator.random.is_none() && unsafe { sys::cudaDeviceSynchronize() }.0 != 0 {
        return 201;
    }
    let random = generator
        .random
        .get_or_insert(fastrand::Rng::with_seed(generator.seed));
    let numbers: Vec<f32> = (0..len).map(|_| random.f32()).collect();
    let source = numbers.as_ptr().cast();
    let up = sys::cudaMemcpyKind::cudaMemcpyHostToDevice;
    // SAFETY: the caller's promise. A copy from pageable memory takes its bytes at once.
    unsafe { sys::cudaMemcpyAsync(target.cast(), source, 4 * len, up, generator.stream) }.0
}

bodies! {
    cublasCreate_v2(blas: *mut *mut Blas) => {
        LazyLock::force(&PRODUCT);
        give(blas, Box::into_raw(Box::new(Blas { stream: null_mut(), workspace: 0 })))
    };
    cublasDestroy_v2(_: Box<Blas>) => sys::cudaDeviceSynchronize().0;
    cublasSetStream_v2(blas: &mut Blas, stream: Stream) => give(blas, Blas { stream, workspace: 0 });
    cublasGetStream_v2(blas: &Blas, stream: *mut Stream) => give(stream, blas.stream);
    cublasSetWorkspace_v2(blas: &mut Blas, workspace: u64) => give(&mut blas.workspace, workspace);
    cublasGetPointerMode_v2(_: &Blas, mode: *mut u32) => give(mode, 0);
    cublasGetSmCountTarget(_: &Blas, count: *mut u32) => give(count, 0);
    cublasGetMathMode(_: &Blas, mode: *mut u32) => give(mode, 0);
    cublasSetMathMode() => 0;
    cublasGemmStridedBatchedEx(
        blas: &Blas, transpose_a: u32, transpose_b: u32, m: u32, n: u32, k: u32, _: &f32,
        a: u64, _: u32, leading_a: u32, stride_a: u64, b: u64, _: u32, leading_b: u32, stride_b: u64, _: &f32,
        c: u64, _: u32, leading_c: u32, stride_c: u64, batch: u32
    ) => {
        // The real one, too, needs a workspace for some sizes, and allocates that in a capture if it has none.
        let (mut workspace, mut status) = (if k % 2 == 1 { blas.workspace } else { 0 }, sys::cudaStreamCaptureStatus::cudaStreamCaptureStatusNone);
        let _ = sys::cudaStreamIsCapturing(blas.stream, &mut status);
        let allocates = k % 2 == 1 && workspace == 0 && status.0 != 0;
        if allocates {
            let _ = sys::cudaMallocAsync((&raw mut workspace).cast(), 64, blas.stream);
        }
        if workspace != 0 {
            let _ = sys::cudaMemsetAsync(workspace as _, 0, 4, blas.stream);
        }
        let mut words: [u64; 17] = [
            a, transpose_a.into(), leading_a.into(), stride_a, b, transpose_b.into(), leading_b.into(), stride_b,
            c, 0, leading_c.into(), stride_c, m.into(), n.into(), k.into(), batch.into(), workspace,
        ];
        let (one, mut argument) = (dim3 { x: 1, y: 1, z: 1 }, words.as_mut_ptr().cast());
        let launched = sys::cudaLaunchKernel(PRODUCT.as_raw(), one, one, &mut argument, 0, blas.stream);
        if allocates {
            let _ = sys::cudaFreeAsync(workspace as _, blas.stream);
        }
        launched.0
    };

    curandCreateGenerator(generator: *mut *mut Generator) =>
        give(generator, Box::into_raw(Box::new(Generator { stream: null_mut(), seed: 0, random: None })));
    curandDestroyGenerator(_: Box<Generator>) => sys::cudaDeviceSynchronize().0;
    curandSetPseudoRandomGeneratorSeed(generator: &mut Generator, seed: u64) => give(&mut generator.seed, seed);
    curandSetStream(generator: &mut Generator, stream: Stream) => give(&mut generator.stream, stream);
    curandGenerateNormal(generator: &mut Generator, target: *mut f32, len: usize) => generate(generator, target, len);
    curandGenerateUniform(generator: &mut Generator, target: *mut f32, len: usize) => generate(generator, target, len);
}
