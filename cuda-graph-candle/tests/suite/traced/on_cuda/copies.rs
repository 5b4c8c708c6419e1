//! Copies of rows, which the wrapper joins into one launch.

use candle_core::{DType, Device, Result, Tensor};
use cuda_graph_candle::Traced;

use super::recording;
use crate::custom::AddTwice;
use crate::support::{bits, cuda_tests, gpu_tests, on_gpu};

/// Random work on matrices of four rows. `kept` lives from call to call. Every value stays between -1 and 1.
fn random_work(seed: u64, kept: &mut Vec<Tensor>, add: &AddTwice, device: &Device) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(seed);
    let fresh = |random: &mut fastrand::Rng, rows: usize, width: usize| {
        Tensor::from_iter((0..rows * width).map(|_| random.f32()), device)?.reshape((rows, width))
    };
    for _ in 0..random.usize(5..70) {
        while kept.len() < 2 {
            let width = random.usize(1..24);
            kept.push(fresh(&mut random, 4, width)?);
        }
        let [a, b] = [(); 2].map(|()| kept[random.usize(..kept.len())].clone());
        let part = |random: &mut fastrand::Rng, x: &Tensor| {
            let width = random.usize(1..=x.dim(1)?.min(12));
            x.narrow(1, random.usize(..=x.dim(1)? - width), width)
        };
        match random.u8(..16) {
            0..=3 => {
                let mut parts = Vec::new();
                for _ in 0..random.usize(2..11) {
                    let x = &kept[random.usize(..kept.len())];
                    parts.push(match random.u8(..8) {
                        0 => part(&mut random, &x.narrow(0, 1, 1)?.broadcast_as(x.shape())?)?,
                        _ => part(&mut random, x)?,
                    });
                }
                kept.push(Tensor::cat(&parts, 1)?.contiguous()?);
            }
            4..=7 if a.id() != b.id() && b.dim(1)? <= a.dim(1)? => {
                a.slice_set(&b, 1, random.usize(..=a.dim(1)? - b.dim(1)?))?;
            }
            8 | 9 if a.id() != b.id() => {
                // One row, or the same memory under another pitch.
                let rows = 1 << random.u32(..3);
                let (a, b) = (a.reshape((rows, ()))?, b.flatten_all()?);
                let width = random.usize(1..=a.dim(1)?.min(b.dim(0)? / rows));
                let b = b.narrow(0, random.usize(..=b.dim(0)? - rows * width), rows * width)?;
                a.slice_set(
                    &b.reshape((rows, width))?,
                    1,
                    random.usize(..=a.dim(1)? - width),
                )?;
            }
            10 => kept.push(a.matmul(&a.t()?)?.sin()?.matmul(&b)?.sin()?),
            11 => {
                let width = random.usize(1..=a.dim(1)?.min(20));
                a.slice_set(&fresh(&mut random, 4, width)?, 1, 0)?;
            }
            12 if a.id() != b.id() && a.dim(1)? <= b.dim(1)? => {
                b.slice_set(&a, 1, 0)?;
                let zero = a.zeros_like()?;
                add.unhooked(&zero, &a);
                b.slice_set(&zero, 1, b.dim(1)? - a.dim(1)?)?;
                kept.push(b.sin()?);
            }
            _ => drop(kept.swap_remove(random.usize(..kept.len()))),
        }
    }
    kept.truncate(8);
    Ok(())
}

cuda_tests! {
    fn the_copies_of_a_cat_share_a_launch_unless_one_needs_another(device) {
        let (traced, x) = (recording(device)?, Tensor::arange(0f32, 12.0, device)?.reshape((3, 4))?);
        let launches = |work: &dyn Fn() -> Result<Tensor>| {
            traced.call(work)?;
            let before = traced.stats().kernels;
            assert_eq!(bits(&traced.call(work)?)?, bits(&work()?)?);
            anyhow::Ok(traced.stats().kernels - before)
        };
        assert_eq!(launches(&|| Tensor::cat(&[&x; 3], 1))?, 1);
        assert_eq!(launches(&|| Tensor::cat(&[&x; 9], 1))?, 2);
        assert_eq!(launches(&|| Tensor::cat(&[&x, &Tensor::cat(&[&x; 2], 1)?], 1))?, 2);
        let overwrite = || {
            let (target, other) = (Tensor::cat(&[&x; 2], 1)?, Tensor::cat(&[&x; 2], 1)?);
            target.slice_set(&x, 1, 1)?;
            target.slice_set(&x, 1, 2)?;
            other.slice_set(&target, 1, 0)?;
            target.slice_set(&x, 1, 3)?;
            Tensor::cat(&[target, other], 1)
        };
        assert_eq!(launches(&overwrite)?, 6);
        Ok(())
    }

    fn random_copies_and_products_have_the_bits_of_plain_candle(device) {
        let (traced, add) = (Traced::new(device)?, AddTwice::load()?);
        for seed in 0..20 {
            let (mut ours, mut theirs) = (Vec::new(), Vec::new());
            for call in 0..6 {
                // The same work three times makes a graph and patches it.
                if call < 3 {
                    (ours, theirs) = (Vec::new(), Vec::new());
                }
                let seed = 10 * seed + call.max(2);
                traced.call(|| random_work(seed, &mut ours, &add, device))?;
                random_work(seed, &mut theirs, &add, device)?;
                for (ours, theirs) in ours.iter().zip(&theirs) {
                    assert_eq!(bits(ours)?, bits(theirs)?, "seed {seed}");
                }
            }
        }
        assert!(traced.stats().patches > 0, "{}", traced.stats());
        Ok(())
    }
}

gpu_tests! {
    fn a_cat_is_exact_for_every_type_width_and_alignment(device) {
        let (traced, mut random) = (recording(device)?, fastrand::Rng::with_seed(1));
        let all = Tensor::from_iter((0..3 << 20).map(|_| random.u8(..)), device)?;
        for dtype in [DType::U8, DType::BF16, DType::F16, DType::F32, DType::U32, DType::I64, DType::F64] {
            let all = all.to_dtype(dtype)?;
            for round in 0..40 {
                // The last round's copies are longer than the grid.
                let (rows, most) = if round == 39 { (3000, 999) } else { (random.usize(1..9), 5) };
                let step = 1 << random.u32(..if round == 39 { 1 } else { 5 });
                let part = |_| {
                    let (start, width) = (step * random.usize(..4), step * random.usize(most / 2..=most));
                    all.narrow(0, start, rows * width)?.reshape((rows, width))
                };
                let parts = (0..2 + (round + 1) % 10).map(part).collect::<Result<Vec<_>>>()?;
                let cat = || Tensor::cat(&parts, 1);
                assert!(bits(&traced.call(cat)?)? == bits(&cat()?)?, "{dtype:?}: {parts:?}");
            }
        }
        let stats = traced.stats();
        assert!(stats.kernels < 2 * stats.calls, "{stats}");
        Ok(())
    }
}

#[test]
#[ignore = "needs the simulator, through `cargo xtask candle`"]
fn simulated_copies_that_candle_has_changed_are_left_alone() {
    on_gpu(|device| {
        // This one adds 1 to each element.
        cuda_graph_sim::register("copy2d_u32", |k| {
            let [rows, width, from, to] = [2, 3, 4, 5].map(|at| u64::from(k.arg::<u32>(at)));
            for (row, column) in (0..rows * width).map(|at| (at / width, at % width)) {
                let value = k.get::<u32>(k.arg::<u64>(0) + 4 * (row * from + column));
                k.set(k.arg::<u64>(1) + 4 * (row * to + column), value + 1);
            }
        });
        let (traced, x) = (recording(device)?, Tensor::new(&[[1u32], [5]], device)?);
        for _ in 0..2 {
            let joined = traced.call(|| Tensor::cat(&[&x; 2], 1))?;
            assert_eq!(joined.to_vec2::<u32>()?, [[2, 2], [6, 6]]);
        }
        // All but the first copy, which was launched after the trial.
        assert_eq!(traced.stats().kernels, 3);
        Ok(())
    });
}
