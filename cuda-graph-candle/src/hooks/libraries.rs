//! The hooks on cuBLAS, cuRAND and cuDNN: the calls of candle's that run kernels or wait for the device.

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::sync::Mutex;

use super::current::{after_flush, destroy, library, multiply, random, retry_if_full};
use super::symbols::{Forward, hooks};
use super::{Address, Handle, SUCCESS, Status, gate};
use crate::lock;
use crate::program::Access::{Read, Write};
use crate::program::{Matrix, Product, Shape};

type Pointer = *const c_void;

const CUBLAS_FULL: Status = 3;
const CURAND_FULL: Status = 102;
const CURAND_LAUNCH_FAILURE: Status = 201;

hooks! {
    fn cublasGemmStridedBatchedEx(
        handle: Handle, transpose_a: u32, transpose_b: u32, m: i32, n: i32, k: i32, alpha: Pointer,
        a: Address, type_a: u32, leading_a: i32, stride_a: i64,
        b: Address, type_b: u32, leading_b: i32, stride_b: i64, beta: Pointer,
        c: Address, type_c: u32, leading_c: i32, stride_c: i64, batch: i32, compute: u32, algorithm: i32,
    ) => |forward| multiply(forward, [a, b, c], || {
        let shape = Shape { transposes: [transpose_a, transpose_b], sizes: [m, n, k], batch, compute, algorithm };
        let matrices = [
            Matrix { element: type_a, leading: leading_a, stride: stride_a },
            Matrix { element: type_b, leading: leading_b, stride: stride_b },
            Matrix { element: type_c, leading: leading_c, stride: stride_c },
        ];
        Product::of(handle, shape, matrices, [alpha, beta])
    });
    fn cublasDgemmStridedBatched(
        handle: Handle, transpose_a: u32, transpose_b: u32, m: i32, n: i32, k: i32, alpha: Pointer,
        a: Address, leading_a: i32, stride_a: i64, b: Address, leading_b: i32, stride_b: i64, beta: Pointer,
        c: Address, leading_c: i32, stride_c: i64, batch: i32,
    ) => |forward| library(
        forward,
        || (stream_of(handle, real::cublasGetStream_v2), [(a, Read), (b, Read), (c, Write)]),
        ([transpose_a, transpose_b], [m, n, k, batch, leading_a, leading_b, leading_c], [stride_a, stride_b, stride_c]),
        |[a, b, c]| real::cublasDgemmStridedBatched(
            handle, transpose_a, transpose_b, m, n, k, alpha,
            a, leading_a, stride_a, b, leading_b, stride_b, beta, c, leading_c, stride_c, batch,
        ),
    );
    fn cublasGetStream_v2(handle: Handle, stream: *mut Handle) => |forward| forward();
    fn cublasCreate_v2(handle: *mut Handle) => |forward| retry_if_full(CUBLAS_FULL, forward);
    fn cublasDestroy_v2(handle: Handle) => |_| destroy(move || real::cublasDestroy_v2(handle));

    fn curandGenerateNormal(generator: Handle, target: Address, len: usize, mean: f32, deviation: f32) =>
        |forward| generate(generator, forward);
    fn curandGenerateNormalDouble(generator: Handle, target: Address, len: usize, mean: f64, deviation: f64) =>
        |forward| generate(generator, forward);
    fn curandGenerateUniform(generator: Handle, target: Address, len: usize) =>
        |forward| generate(generator, forward);
    fn curandGenerateUniformDouble(generator: Handle, target: Address, len: usize) =>
        |forward| generate(generator, forward);
    fn curandCreateGenerator(generator: *mut Handle, kind: u32) => random;
    fn curandSetPseudoRandomGeneratorSeed(generator: Handle, seed: u64) => |forward| {
        lock(&STARTED).remove(&generator);
        after_flush(forward)
    };
    fn curandDestroyGenerator(generator: Handle) => |_| {
        lock(&STARTED).remove(&generator);
        destroy(move || real::curandDestroyGenerator(generator))
    };

    fn cudnnCreate(handle: *mut Handle) => after_flush;
    fn cudnnDestroy(handle: Handle) => |_| destroy(move || real::cudnnDestroy(handle));
    fn cudnnGetConvolutionForwardAlgorithm_v7(
        handle: Handle, x: Handle, filter: Handle, convolution: Handle, y: Handle, wanted: i32, found: Pointer, results: Pointer,
    ) => after_flush;
    fn cudnnGetConvolutionForwardWorkspaceSize(
        handle: Handle, x: Handle, filter: Handle, convolution: Handle, y: Handle, algorithm: u32, bytes: Pointer,
    ) => after_flush;
    fn cudnnConvolutionForward(
        handle: Handle, alpha: Pointer, x_shape: Handle, x: Address, filter_shape: Handle, filter: Address,
        convolution: Handle, algorithm: u32, workspace: Address, workspace_bytes: usize, beta: Pointer,
        y_shape: Handle, y: Address,
    ) => |forward| library(
        forward,
        || (stream_of(handle, real::cudnnGetStream), [(x, Read), (filter, Read), (workspace, Write), (y, Write)]),
        (algorithm, workspace_bytes),
        |[x, filter, workspace, y]| real::cudnnConvolutionForward(
            handle, alpha, x_shape, x, filter_shape, filter, convolution, algorithm, workspace, workspace_bytes, beta, y_shape, y,
        ),
    );
    fn cudnnGetStream(handle: Handle, stream: *mut Handle) => |forward| forward();
}

/// Gives a handle that is no stream's if the library does not say.
///
/// # Safety
/// `handle` is live, and `get` is its library's function.
unsafe fn stream_of(handle: Handle, get: unsafe fn(Handle, *mut Handle) -> Status) -> Handle {
    let mut stream = Handle::MAX;
    // SAFETY: the caller's promise, and the output is a valid place.
    unsafe { get(handle, &mut stream) };
    stream
}

/// The generators that have made numbers since they were seeded.
static STARTED: Mutex<BTreeSet<Handle>> = Mutex::new(BTreeSet::new());

/// A generator sets itself up the first time, and waits for the whole device as it does.
fn generate(generator: Handle, forward: Forward<'_>) -> Status {
    random(&|| {
        if lock(&STARTED).contains(&generator) {
            return forward();
        }
        let status = gate::without_guards(|| retry_if_full(CURAND_FULL, forward));
        let status = status.unwrap_or(CURAND_LAUNCH_FAILURE);
        if status == SUCCESS {
            lock(&STARTED).insert(generator);
        }
        status
    })
}
