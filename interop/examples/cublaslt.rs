//! A bf16 matrix product on the tensor cores, through cuBLASLt, inside a recorded graph.

use std::ffi::{c_int, c_void};
use std::ptr;

use cuda_graph::prelude::*;
use cuda_graph::sys;
use cuda_graph_interop::{Affine, call, check, need_gpu, open};
use half::bf16;

const SIDE: usize = 256;
const WORKSPACE: usize = 32 << 20;
/// `CUDA_R_32F`, `CUDA_R_16BF` and `CUBLAS_COMPUTE_32F`.
const F32: c_int = 0;
const BF16: c_int = 14;
const SUM_IN_F32: c_int = 68;

fn main() -> anyhow::Result<()> {
    need_gpu()?;
    let (device, lt) = (
        Device::new(0)?,
        open(&format!("libcublasLt.so.{}", sys::CUDART_VERSION / 1000))?,
    );
    let (stream, affine) = (Stream::new(&device)?, Affine::load(&device)?);
    let [mut handle, mut product, mut inputs, mut result] = [ptr::null_mut::<c_void>(); 4];
    // SAFETY: the arguments have the types of cublasLt.h. The handles are never destroyed.
    unsafe {
        call!(lt, cublasLtCreate(&mut handle))?;
        call!(lt, cublasLtMatmulDescCreate(&mut product, SUM_IN_F32, F32))?;
        call!(
            lt,
            cublasLtMatrixLayoutCreate(&mut inputs, BF16, SIDE, SIDE, SIDE)
        )?;
        call!(
            lt,
            cublasLtMatrixLayoutCreate(&mut result, F32, SIDE, SIDE, SIDE)
        )?;
    }
    let matrix = |period: usize| {
        (0..SIDE * SIDE)
            .map(|i| (i % period) as f32 - 2.0)
            .collect::<Vec<_>>()
    };
    let upload = |values: &[f32]| {
        stream.upload(
            &values
                .iter()
                .copied()
                .map(bf16::from_f32)
                .collect::<Vec<_>>(),
        )
    };
    let (left, right) = (matrix(7), matrix(5));
    let (a, b, mut output) = (
        upload(&left)?,
        upload(&right)?,
        stream.zeroed::<f32>(SIDE * SIDE)?,
    );

    let graph = Graph::record(&device, |q| {
        // cuBLASLt takes its workspace as an argument, so that can be scratch like any temporary.
        let (mut c, mut workspace) = (q.scratch::<f32>(SIDE * SIDE)?, q.scratch::<u8>(WORKSPACE)?);
        // SAFETY: the layouts fit the buffers, and only `c` and the workspace are written.
        unsafe {
            q.foreign(
                (&a, &b, &mut c, &mut workspace),
                |stream, (a, b, c, workspace)| {
                    let (one, zero, any_algorithm) = (&1.0f32, &0.0f32, ptr::null::<c_void>());
                    call!(
                        lt,
                        cublasLtMatmul(
                            handle,
                            product,
                            one,
                            a,
                            inputs,
                            b,
                            inputs,
                            zero,
                            c,
                            result,
                            c,
                            result,
                            any_algorithm,
                            workspace,
                            WORKSPACE,
                            stream
                        )
                    )
                },
            )?;
        }
        affine.launch(q, &mut output, &c, (2.0, 1.0))
    })?;
    graph.instantiate()?.launch(&stream)?;

    // The matrices are in column-major order.
    let entry = |i: usize| {
        (0..SIDE)
            .map(|k| left[k * SIDE + i % SIDE] * right[i / SIDE * SIDE + k])
            .sum::<f32>()
    };
    check(
        "a bf16 product in a graph",
        &stream.download(&output)?,
        (0..SIDE * SIDE).map(|i| 2.0 * entry(i) + 1.0),
    )
}
