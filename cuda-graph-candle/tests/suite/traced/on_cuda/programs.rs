//! Random candle programs give the same bits traced as plain.

use candle_core::{DType, Device, Result, Tensor};
use cuda_graph_candle::Traced;
use fastrand::Rng;

use crate::custom::AddTwice;
use crate::support::{bits, cuda_tests, values};

const PROGRAMS: u64 = 24;
const CALLS: usize = 7;

/// The tensors that a program works on, and keeps from call to call. Each is a matrix.
struct Machine<'a> {
    tensors: Vec<Tensor>,
    device: &'a Device,
    add: &'a AddTwice,
    /// Used for nested calls, if the program is traced.
    nested: Option<&'a Traced>,
}

impl Machine<'_> {
    /// Every call makes the same moves, but for a rare change of course. Their values and sizes depend on the call.
    fn call(&mut self, seed: u64, call: usize) -> Result<()> {
        let mut random = Rng::with_seed(seed);
        for step in 0..random.usize(5..150) {
            let mut moves = random.fork();
            if call == CALLS - 2 && step % 40 == 20 {
                moves = moves.fork();
            }
            self.step(&mut moves, call)?;
        }
        Ok(())
    }

    fn step(&mut self, random: &mut Rng, call: usize) -> Result<()> {
        let (device, count) = (self.device, self.tensors.len());
        let [x, y] = [(); 2].map(|()| self.tensors[random.usize(..count)].clone());
        let (rows, columns) = x.dims2()?;
        let numbers = |rows: usize, columns: usize| {
            let values = (0..rows * columns).map(|at| ((at + call) as f32).sin());
            Tensor::from_iter(values, device)?.reshape((rows, columns))
        };
        // A contiguous tensor of its own.
        let like = |other: &Tensor| {
            other
                .narrow(0, 0, 1)?
                .narrow(1, 0, 1)?
                .broadcast_add(&x)?
                .force_contiguous()
        };
        let result = match random.u8(..40) {
            0..6 => x.affine(0.5, call as f64)?.sin()?,
            6..9 => x.t()?,
            9..13 => like(&y)?.cos()?,
            13..15 => x.t()?.force_contiguous()?.neg()?,
            15..19 => x
                .force_contiguous()?
                .matmul(&numbers(columns, random.usize(1..5))?)?
                .sin()?,
            19..22 if rows < 12 => Tensor::cat(&[&x, &numbers(1 + call % 2, columns)?], 0)?,
            19..24 => x.narrow(0, rows / 2, rows - rows / 2)?,
            24..26 => Tensor::zeros((1 + call, 3), DType::F32, device)?,
            26..28 => numbers(random.usize(1..9), random.usize(1..12))?,
            28 => numbers(40, 30 + call)?
                .narrow(0, call, 3)?
                .narrow(1, 2, 4)?,
            29..31 => x.copy()?,
            31..34 if x.is_contiguous() => {
                x.slice_set(&numbers(1, columns)?, 0, call % rows)?;
                y
            }
            34 => x.affine(1.0, values(&y)?[0].into())?.sin()?,
            35 => Tensor::randn(0f32, 1.0, (2, 3), device)?,
            36..38 => {
                let sum = like(&y)?;
                self.add.unhooked(&sum, &like(&x)?);
                sum.sin()?
            }
            38 => match self.nested {
                Some(traced) => traced.call(|| x.sqr()?.sin())?,
                None => x.sqr()?.sin()?,
            },
            _ => (&x * &x)?.sin()?,
        };
        self.tensors[random.usize(..count)] = result;
        Ok(())
    }
}

cuda_tests! {
    fn random_programs_equal_plain_candle(device) {
        let (add, without_graphs) = (AddTwice::load()?, Traced::without_graphs(device)?);
        // It serves every program, so that its graphs are also patched from one program into another.
        let traced = Traced::new(device)?;
        for seed in (0..PROGRAMS).map(|program| program + PROGRAMS * cuda_graph_sim::seed()) {
            let run = |outer: Option<&Traced>| {
                device.set_seed(seed)?;
                let tensors = (1..=6).map(|size| Tensor::ones((size, 7 - size), DType::F32, device));
                let nested = outer.map(|_| &without_graphs);
                let mut machine = Machine { tensors: tensors.collect::<Result<_>>()?, device, add: &add, nested };
                let mut seen = Vec::new();
                for call in 0..CALLS {
                    match outer {
                        Some(traced) => traced.call(|| machine.call(seed, call))?,
                        None => machine.call(seed, call)?,
                    }
                    // They are read only at the end, so that calls overlap on the GPU.
                    for tensor in &machine.tensors {
                        seen.push(tensor.force_contiguous()?);
                    }
                }
                seen.iter().map(bits).collect::<anyhow::Result<Vec<_>>>()
            };
            let expected = run(None)?;
            assert!(run(Some(&traced))? == expected, "program {seed}");
            assert!(seed % 4 > 0 || run(Some(&without_graphs))? == expected, "program {seed}, without graphs");
        }
        let stats = traced.stats();
        assert!(stats.patches > 1000 && stats.unhooked_operations > 100, "{stats}");
        Ok(())
    }
}
