//! Serving under limits on graphs and on memory, and running out of it.

use candle_core::{DType, Device, Tensor};
use cuda_graph_candle::{Graphed, KvCache, NotGraphable, Options};
use cuda_graph_sim::{Child, Config};

use super::wrap;
use crate::support::{cuda_tests, on_gpu, values, vector};

const MIB: usize = 1 << 20;

/// Two temporaries as large as its input are live at once, beside a copy of that.
fn product_of_two([x]: [&Tensor; 1]) -> candle_core::Result<Tensor> {
    let [a, b] = [x.copy()?, x.copy()?];
    let [row, column] = [1.0, 2.0].map(|term| a.narrow(0, 0, 1024)? + term);
    (row?.reshape((1, 1024))?)
        .matmul(&(column? + (b.narrow(0, 0, 1024)? * 0.0)?)?.reshape((1024, 1))?)
}

/// Makes four calls with an input of this many KiB, which is enough for a graph and a launch.
fn serve(model: &Graphed<1>, kib: usize, device: &Device) -> candle_core::Result<()> {
    for call in [0.0, 1.0, 2.0, 3.0] {
        let y = model.call([&vector(call, kib * 256, device)?])?;
        assert_eq!(values(&y)?, [1024.0 * (call + 1.0) * (call + 2.0)]);
    }
    Ok(())
}

cuda_tests! {
    fn all_shapes_share_their_temporaries_and_a_limit_counts_them_once(device) {
        let model = wrap(device, Options::new().memory_limit(10 * MIB), product_of_two)?;
        for kib in (1..=16).map(|size| 64 * size) {
            serve(&model, kib, device)?;
            assert!((1..=10 * MIB).contains(&model.stats().bytes), "{}", model.stats());
        }
        let before = model.stats();
        assert_eq!((before.graphs, before.evictions), (16, 0), "{before}");

        // A batch that cannot fit pushes no other out, and still runs.
        serve(&model, 12 << 10, device)?;
        let after = model.stats();
        assert!(matches!(after.last_refusal, Some(NotGraphable::TooLarge { bytes, .. }) if bytes > 10 * MIB), "{after}");
        assert!(after.graphs == 16 && after.bytes <= 10 * MIB, "{after}");

        model.clear()?;
        assert_eq!((model.stats().graphs, model.stats().bytes), (0, 0));
        serve(&model, 64, device)?;
        assert_eq!(model.stats().graphs, 1);
        Ok(())
    }

    fn more_shapes_than_room_evict_next_to_nothing_until_the_traffic_changes(device) {
        let (double, mut random) = (wrap(device, Options::new().capacity(4), |[x]| x + x)?, fastrand::Rng::with_seed(1));
        let mut run = |lens: std::ops::Range<usize>, calls| {
            for _ in 0..calls {
                let len = random.usize(lens.clone());
                assert_eq!(values(&double.call([&vector(1.0, len, device)?])?)?, vec![2.0; len]);
            }
            anyhow::Ok(double.stats())
        };
        let before = run(1..17, 1500)?;
        assert!(before.graphs == 4 && before.evictions <= 2 && before.graph_calls > 300, "{before}");
        let after = run(20..24, 300)?;
        assert!(after.evictions == before.evictions + 4 && after.graph_calls > before.graph_calls + 150, "{after}");
        Ok(())
    }

    fn shapes_that_come_once_cost_no_graph(device) {
        let double = wrap(device, Options::new().capacity(2), |[x]| x + x)?;
        for len in 1..200 {
            assert_eq!(values(&double.call([&vector(1.0, len, device)?])?)?, vec![2.0; len]);
        }
        assert_eq!(double.stats().captures, 0);
        Ok(())
    }

    fn clearing_gives_memory_back_also_after_the_last_graph_was_lost(device) {
        let weights = std::sync::Arc::new(std::sync::Mutex::new(vector(1.0, 1000, device)?));
        let (shared, x) = (weights.clone(), vector(1.0, 1000, device)?);
        let model = wrap(device, Options::new(), move |[x]| (x * &*shared.lock().unwrap())? + 1.0)?;
        model.prepare([[&x]])?;
        *weights.lock().unwrap() = vector(2.0, 1000, device)?;
        model.call([&x])?;
        model.clear()?;
        assert_eq!((model.stats().invalidations, model.stats().bytes), (1, 0));
        Ok(())
    }

    fn several_reservations_of_a_cache_are_prepared_at_once(device) {
        let cache = KvCache::new(1, (1, 1, 1024, 2), DType::F32, device)?;
        let model = wrap(device, Options::new(), |[x, _positions]| x + 1.0)?;
        let (prompt, token) = (vector(1.0, 8, device)?, vector(1.0, 1, device)?);
        model.prepare([[&prompt, &cache.advance(8)?], [&token, &cache.advance(1)?]])?;
        let before = model.stats().eager_calls;
        model.call([&prompt, &cache.advance(8)?])?;
        assert_eq!(model.stats().eager_calls, before);
        Ok(())
    }

    fn preparing_makes_each_graph_and_keeps_nothing_else(device) {
        let model = wrap(device, Options::new(), product_of_two)?;
        let inputs = [vector(1.0, 1024, device)?, vector(1.0, 2048, device)?];
        model.prepare(inputs.iter().map(|input| [input]))?;
        let before = model.stats();
        assert!(before.graphs == 2 && before.bytes < 3 * MIB, "{before}");
        serve(&model, 4, device)?;
        serve(&model, 8, device)?;
        assert_eq!(model.stats().eager_calls, before.eager_calls);
        Ok(())
    }
}

#[test]
#[ignore = "needs the simulator, through `cargo xtask candle`"]
fn simulated_full_gpu_runs_the_function_without_a_graph_until_there_is_room() {
    Child::simulated(Config::default().memory(192 << 20)).run(|| {
        on_gpu(|device| {
            let model = wrap(device, Options::new(), product_of_two)?;
            let ballast = Tensor::zeros(96 * MIB, DType::U8, device)?;
            serve(&model, 64, device)?;
            let x = vector(0.0, 4 * MIB, device)?;
            for _ in 0..4 {
                assert_eq!(values(&model.call([&x])?)?, [2048.0]);
            }
            let stats = model.stats();
            assert_eq!(stats.last_refusal, Some(NotGraphable::OutOfMemory));
            assert_eq!(stats.graph_calls, 1, "{stats}");

            drop(ballast);
            for _ in 0..8 {
                assert_eq!(values(&model.call([&x])?)?, [2048.0]);
            }
            assert_eq!(model.stats().graphs, 2, "{}", model.stats());
            Ok(())
        });
    });
}
