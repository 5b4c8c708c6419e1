//! Serving under a limit on memory, and running out of it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use candle_core::{DType, Device, Tensor};
use cuda_graph_candle::{Graphed, NotGraphable, Options};

use crate::support::{gpu_tests, values, vector, wrap};

const MIB: usize = 1 << 20;

/// Makes three calls of `2 x + 1` with an input of this many MiB, which is enough for a graph.
fn serve(model: &Graphed<1>, mib: usize, device: &Device) -> candle_core::Result<()> {
    let len = mib * MIB / size_of::<f32>();
    for call in 0..3u8 {
        let y = model.call([&vector(call.into(), len, device)?])?;
        assert!(values(&y)? == vec![f32::from(2 * call + 1); len]);
    }
    Ok(())
}

gpu_tests! {
    fn changing_batch_sizes_stay_within_a_memory_limit(device) {
        for import in [false, true] {
            let options = Options::new().import(import).memory_limit(64 * MIB);
            let model = wrap(device, options.clone(), |[x]| (x + x)? + 1.0)?;
            for mib in [1, 8, 2, 7, 3, 6, 4, 5, 8, 1] {
                serve(&model, mib, device)?;
                assert!((1..=64 * MIB).contains(&model.stats().bytes), "{}", model.stats());
            }
            let before = model.stats();
            assert!(before.evictions > 0 && before.graphs > 1, "{before}");

            // A batch that cannot fit pushes no other out.
            let refused = serve(&model, 32, device).unwrap_err();
            assert!(matches!(NotGraphable::of(&refused), Some(NotGraphable::TooLarge { bytes, .. }) if *bytes > 64 * MIB));
            assert_eq!(model.stats().graphs, before.graphs);
            serve(&wrap(device, options.eager_fallback(true), |[x]| (x + x)? + 1.0)?, 32, device)?;

            model.clear()?;
            assert_eq!((model.stats().graphs, model.stats().bytes), (0, 0));
            serve(&model, 1, device)?;
            assert_eq!(model.stats().graphs, 1);
        }
        Ok(())
    }

    fn running_out_of_memory_evicts_the_other_graphs_and_does_not_last(device) {
        for import in [false, true] {
            let temporary_bytes = Arc::new(AtomicUsize::new(4));
            let bytes = temporary_bytes.clone();
            let model = wrap(device, Options::new().import(import), move |[x]| {
                drop(Tensor::zeros(bytes.load(Ordering::Relaxed), DType::U8, x.device())?);
                (x + x)? + 1.0
            })?;
            serve(&model, 1, device)?;
            let x = vector(1.0, 4, device)?;
            for _ in 0..2 {
                model.call([&x])?;
            }
            // Its graph would need more than any GPU has.
            temporary_bytes.store(1 << 39, Ordering::Relaxed);
            let refused = model.call([&x]).unwrap_err();
            assert_eq!(NotGraphable::of(&refused), Some(&NotGraphable::OutOfMemory), "{refused}");
            assert_eq!((model.stats().graphs, model.stats().evictions), (0, 1));

            temporary_bytes.store(4, Ordering::Relaxed);
            for _ in 0..3 {
                assert_eq!(values(&model.call([&x])?)?, [3.0; 4]);
            }
            assert_eq!(model.stats().graphs, 1);
        }
        Ok(())
    }
}
