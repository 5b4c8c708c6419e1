//! Kernels whose verdict is not left to the GPU: one that is wrong on purpose, and products that may be slower.

use std::cell::Cell;

use candle_core::{DType, Device, Result, Tensor};

use crate::{Graphed, Options};

thread_local! {
    static SUBTRACTS: Cell<bool> = const { Cell::new(false) };
}

/// Makes this thread's generated kernels wrong, if its test wants that.
pub(in crate::fusion) fn sabotage(text: &str) -> String {
    if SUBTRACTS.get() {
        text.replace("= add(", "= sub(")
    } else {
        text.into()
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_wrong_kernel_is_found_and_never_used() -> Result<()> {
    let device = Device::new_cuda(0)?;
    let x = Tensor::new(&[[1f32, 2.0], [3.0, 4.0]], &device)?;
    let function = |[x]: [&Tensor; 1]| (x.sqr()? + x)?.matmul(x)?.neg();
    for is_wrong in [true, false] {
        SUBTRACTS.set(is_wrong);
        // SAFETY: the work depends only on the input.
        let graphed = unsafe { Graphed::new(&device, function) }?;
        graphed.prepare([[&x]])?;
        assert_eq!(
            graphed.call([&x])?.to_vec2::<f32>()?,
            function([&x])?.to_vec2::<f32>()?
        );
        let stats = graphed.stats();
        assert_eq!(
            (stats.rejected_launches, stats.generated_launches),
            if is_wrong { (1, 1) } else { (0, 2) },
            "{stats}"
        );
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn our_own_products_are_no_further_from_the_truth_than_cublas() -> Result<()> {
    // The batch, the rows, the length of a sum, the columns, and whether the weights are as a linear layer has them.
    const SHAPES: [(usize, usize, usize, usize, bool); 8] = [
        (1, 1, 576, 1536, true),
        (1, 16, 1536, 384, true),
        (1, 5, 8200, 101, true),
        (1, 3, 77, 50, true),
        (1, 2, 300, 640, false),
        (12, 16, 32, 16, true),
        (3, 3, 256, 64, false),
        (1, 17, 512, 64, true),
    ];
    let device = Device::new_cuda(0)?;
    let mut random = fastrand::Rng::with_seed(1);
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        for (batch, rows, inner, columns, is_linear) in SHAPES {
            let mut numbers = |a: usize, b: usize| {
                let values = (0..batch * a * b).map(|_| random.f32() - 0.5);
                Tensor::from_iter(values, &device)?
                    .reshape((batch, a, b))?
                    .to_dtype(dtype)
            };
            let x = numbers(rows, inner)?;
            let weights = if is_linear {
                numbers(columns, inner)?.t()?
            } else {
                numbers(inner, columns)?
            };
            let own = weights.clone();
            let options = Options::new().small_products(true);
            // SAFETY: the work depends only on the input, and the closure shares the weights.
            let ours =
                unsafe { Graphed::with_options(&device, options, move |[x]| x.matmul(&own)) }?;
            ours.prepare([[&x]])?;
            assert_eq!(ours.explain().contains("// product_"), rows <= 16);
            let truth = (x.to_dtype(DType::F64)?).matmul(&weights.to_dtype(DType::F64)?)?;
            let error = |result: Tensor| {
                (result.to_dtype(DType::F64)? - &truth)?
                    .sqr()?
                    .mean_all()?
                    .sqrt()?
                    .to_scalar::<f64>()
            };
            let errors = [error(ours.call([&x])?)?, error(x.matmul(&weights)?)?];
            eprintln!(
                "{dtype:?} {:?} x {:?}: {errors:?}",
                x.shape(),
                weights.shape()
            );
            // Two orders of addition that are as good as each other still differ by chance.
            assert!(
                errors[0] <= 1.05 * errors[1],
                "{dtype:?} {:?} x {:?}: {errors:?}",
                x.shape(),
                weights.shape()
            );
        }
    }
    Ok(())
}
