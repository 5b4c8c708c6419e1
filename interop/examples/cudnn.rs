//! A cuDNN convolution between two kernels of our own, inside a recorded graph.

use std::ffi::{c_int, c_void};
use std::ptr;

use cuda_graph::prelude::*;
use cuda_graph_interop::{Affine, Mode, call, check, need_gpu, open};

/// One image of so many channels and pixels a side. As many filters of 3 x 3 make another of the same shape.
const CHANNELS: usize = 8;
const SIDE: usize = 32;
const PIXELS: usize = SIDE * SIDE;
/// `CUDNN_TENSOR_NCHW`, `CUDNN_DATA_FLOAT`, `CUDNN_CROSS_CORRELATION` and the algorithm `IMPLICIT_PRECOMP_GEMM`.
const NCHW: c_int = 0;
const F32: c_int = 0;
const CORRELATE: c_int = 1;
const ALGORITHM: c_int = 1;

fn main() -> anyhow::Result<()> {
    need_gpu()?;
    let (device, cudnn) = (Device::new(0)?, open("libcudnn.so.9")?);
    let (mut stream, affine, graphs) = (
        Stream::new(&device)?,
        Affine::load(&device)?,
        GraphManager::new(&device)?,
    );
    let [mut handle, mut image, mut filter, mut convolution] = [ptr::null_mut::<c_void>(); 4];
    let (channels, side, mut bytes) = (CHANNELS as c_int, SIDE as c_int, 0usize);
    // SAFETY: the arguments have the types of cudnn.h. The handles are never destroyed.
    unsafe {
        call!(cudnn, cudnnCreate(&mut handle))?;
        call!(cudnn, cudnnCreateTensorDescriptor(&mut image))?;
        call!(
            cudnn,
            cudnnSetTensor4dDescriptor(image, NCHW, F32, 1, channels, side, side)
        )?;
        call!(cudnn, cudnnCreateFilterDescriptor(&mut filter))?;
        call!(
            cudnn,
            cudnnSetFilter4dDescriptor(filter, F32, NCHW, channels, channels, 3, 3)
        )?;
        call!(cudnn, cudnnCreateConvolutionDescriptor(&mut convolution))?;
        call!(
            cudnn,
            cudnnSetConvolution2dDescriptor(convolution, 1, 1, 1, 1, 1, 1, CORRELATE, F32)
        )?;
        call!(
            cudnn,
            cudnnGetConvolutionForwardWorkspaceSize(
                handle,
                image,
                filter,
                convolution,
                image,
                ALGORITHM,
                &mut bytes
            )
        )?;
    }
    let pixels: Vec<f32> = (0..CHANNELS * PIXELS).map(|i| (i % 11) as f32).collect();
    let taps: Vec<f32> = (0..CHANNELS * CHANNELS * 9)
        .map(|i| (i % 5) as f32 - 2.0)
        .collect();
    let (input, weights, mut output) = (
        stream.upload(&pixels)?,
        stream.upload(&taps)?,
        stream.zeroed(pixels.len())?,
    );
    let convolved = |i: usize| {
        let term = |tap: usize| {
            let (row, column) = (
                (i % PIXELS / SIDE + tap % 9 / 3).wrapping_sub(1),
                (i % SIDE + tap % 3).wrapping_sub(1),
            );
            (row < SIDE && column < SIDE).then(|| {
                pixels[tap / 9 * PIXELS + row * SIDE + column]
                    * taps[i / PIXELS * CHANNELS * 9 + tap]
            })
        };
        (0..CHANNELS * 9).filter_map(term).sum::<f32>()
    };

    // The eager run comes first, since cuDNN loads and compiles kernels in its first call.
    for (mode, scale) in [(Mode::Eager, 1.0), (Mode::Recorded, 3.0)] {
        mode.run(&graphs, &mut stream, |q| {
            let (mut x, mut y, mut workspace) = (
                q.scratch(pixels.len())?,
                q.scratch(pixels.len())?,
                q.scratch::<u8>(bytes)?,
            );
            affine.launch(q, &mut x, &input, (scale, 0.0))?;
            // SAFETY: the descriptors fit the buffers, and only `y` and the workspace are written.
            unsafe {
                q.foreign(
                    (&x, &weights, &mut y, &mut workspace),
                    |stream, (x, w, y, workspace)| {
                        call!(cudnn, cudnnSetStream(handle, stream))?;
                        call!(
                            cudnn,
                            cudnnConvolutionForward(
                                handle,
                                &1.0f32,
                                image,
                                x,
                                filter,
                                w,
                                convolution,
                                ALGORITHM,
                                workspace,
                                bytes,
                                &0.0f32,
                                image,
                                y
                            )
                        )
                    },
                )?;
            }
            affine.launch(q, &mut output, &y, (1.0, 0.5))
        })?;
        let expected = (0..pixels.len()).map(|i| scale * convolved(i) + 0.5);
        check(
            &format!("a convolution, {mode:?}"),
            &stream.download(&output)?,
            expected,
        )?;
    }
    Ok(())
}
