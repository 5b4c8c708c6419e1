//! Generated kernels give the same bits as candle's. No test here lets a kernel that differs fall back.

use anyhow::Result;
use candle_core::DType::{self, BF16, F16, F32, I64, U8, U32};
use candle_core::{D, Device, Tensor};
use candle_nn::{ops, rotary_emb};
use cuda_graph_candle::{Options, Stats};
use fastrand::Rng;

use super::wrap;
use crate::seeded::seeded_weights;
use crate::support::gpu_tests;

type Candle<T> = candle_core::Result<T>;

/// A tensor's very bytes, so that NaNs are compared too.
fn bytes(tensor: &Tensor) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    tensor.write_bytes(&mut bytes)?;
    Ok(bytes)
}

/// Compares two functions that `make` gives, of which one is fused, on several inputs. Their kernels are tried on the
/// first of those, so a difference in the others escapes the check at run time.
fn compare<const N: usize, F>(
    label: &str,
    device: &Device,
    make: impl Fn() -> Candle<F>,
    mut inputs: impl FnMut() -> Candle<[Tensor; N]>,
) -> Result<Stats>
where
    F: FnMut([&Tensor; N]) -> Candle<Vec<Tensor>> + Send + 'static,
{
    let mut plain = make()?;
    let fused = wrap(device, Options::new().eager_fallback(false), make()?)?;
    let first = inputs()?;
    fused.prepare([first.each_ref()])?;
    for _ in 0..fused.stats().eager_calls + fused.stats().graph_calls {
        plain(first.each_ref())?;
    }
    let mut differences = Vec::new();
    for inputs in [first, inputs()?, inputs()?] {
        let results = fused
            .call(inputs.each_ref())?
            .into_iter()
            .zip(plain(inputs.each_ref())?);
        for (at, (actual, expected)) in results.enumerate() {
            let size = actual.dtype().size_in_bytes();
            let actual = bytes(&actual)?;
            let expected = bytes(&expected)?;
            let differs = actual
                .chunks(size)
                .zip(expected.chunks(size))
                .enumerate()
                .find(|(_, (a, b))| a != b);
            differences.extend(differs.map(|first| format!("result {at}: {first:x?}")));
        }
    }
    let (stats, explained) = (fused.stats(), fused.explain());
    let launches = Vec::from_iter(
        explained
            .lines()
            .skip_while(|line| !line.contains("The graph for"))
            .take_while(|line| !line.is_empty()),
    );
    anyhow::ensure!(
        differences.is_empty() && stats.rejected_launches == 0,
        "{label}: {differences:?}; {stats}\n{}",
        launches.join("\n")
    );
    Ok(stats)
}

/// Mostly ordinary numbers. If `is_wild`, some are zeros, infinities, NaNs, tiny or huge.
fn numbers(
    shape: &[usize],
    dtype: DType,
    is_wild: bool,
    random: &mut Rng,
    device: &Device,
) -> Candle<Tensor> {
    const WILD: [f32; 9] = [
        0.0,
        -0.0,
        f32::INFINITY,
        f32::NEG_INFINITY,
        f32::NAN,
        1e-40,
        3e38,
        -1e-7,
        6e4,
    ];
    let mut number = |_| match random.u8(..50) {
        0 if is_wild => WILD[random.usize(..WILD.len())],
        _ => (random.f32() - 0.5) * 6.0,
    };
    let values = Vec::from_iter((0..shape.iter().product()).map(&mut number));
    Tensor::from_vec(values, shape, &Device::Cpu)?
        .to_dtype(dtype)?
        .to_device(device)
}

fn unary(x: &Tensor, which: usize) -> Candle<Tensor> {
    type Function = fn(&Tensor) -> Candle<Tensor>;
    #[rustfmt::skip]
    const FUNCTIONS: [Function; UNARY] = [
        Tensor::neg, Tensor::abs, Tensor::sqr, Tensor::sqrt, Tensor::recip, Tensor::exp, Tensor::log, Tensor::sin,
        Tensor::cos, Tensor::tanh, Tensor::erf, Tensor::ceil, Tensor::floor, Tensor::round, Tensor::sign, Tensor::relu,
        Tensor::silu, ops::sigmoid, Tensor::gelu, Tensor::gelu_erf, |x| x.elu(0.7), |x| x.powf(1.5),
        |x| x.affine(0.3, -1.1), |x| x.affine(1.0, 0.0),
    ];
    FUNCTIONS[which](x)
}
const UNARY: usize = 24;

fn binary(x: &Tensor, y: &Tensor, which: usize) -> Candle<Tensor> {
    type Function = fn(&Tensor, &Tensor) -> Candle<Tensor>;
    #[rustfmt::skip]
    const FUNCTIONS: [Function; BINARY] = [
        Tensor::broadcast_add, Tensor::broadcast_sub, Tensor::broadcast_mul, Tensor::broadcast_div,
        Tensor::broadcast_minimum, Tensor::broadcast_maximum, Tensor::broadcast_eq, Tensor::broadcast_ne,
        Tensor::broadcast_lt, Tensor::broadcast_le, Tensor::broadcast_gt, Tensor::broadcast_ge,
    ];
    FUNCTIONS[which](x, y)
}
const BINARY: usize = 12;

/// Every element-wise operation, on every value of a 16-bit type or on random bits of an f32.
fn every_operation(dtype: DType, device: &Device) -> Result<()> {
    let make = || {
        Ok(move |[x, y]: [&Tensor; 2]| {
            let whole = y.to_dtype(U32)?;
            let casts = [F32, F16, BF16, U32]
                .into_iter()
                .flat_map(|to| [x.to_dtype(to), whole.to_dtype(to)]);
            let binaries = (0..BINARY).map(|which| binary(x, y, which));
            (0..UNARY)
                .map(|which| unary(x, which))
                .chain(binaries)
                .chain(casts)
                .collect()
        })
    };
    let mut random = Rng::with_seed(1);
    let mut all_values = || {
        let mut words = Vec::from_iter(
            (0..4 << 16).map(|at: u32| if dtype == F32 { random.u32(..) } else { at }),
        );
        random.shuffle(&mut words);
        let data = Vec::from_iter(
            words
                .iter()
                .flat_map(|word| word.to_le_bytes().into_iter().take(dtype.size_in_bytes())),
        );
        Tensor::from_raw_buffer(&data, dtype, &[words.len()], device)
    };
    let stats = compare(dtype.as_str(), device, make, || {
        Ok([all_values()?, all_values()?])
    })?;
    assert!(stats.replaced_launches >= 70, "{stats}");
    Ok(())
}

/// One move of a random program on tensors of the shape `(a, b, c)`. `state` is updated in place.
fn step(x: &Tensor, y: &Tensor, state: &Tensor, random: &mut Rng) -> Candle<Tensor> {
    let ((a, b, c), dtype, device) = (x.dims3()?, x.dtype(), x.device());
    // A part of `y` that can be broadcast to these sizes.
    let part = |sizes: [usize; 3], random: &mut Rng| {
        (0..3).try_fold(y.to_dtype(dtype)?, |y, axis| {
            let len = if y.dim(axis)? >= sizes[axis] && random.u8(..4) > 0 {
                sizes[axis]
            } else {
                1
            };
            y.narrow(axis, random.usize(..=y.dim(axis)? - len), len)
        })
    };
    let filled = |sizes: [usize; 3], random: &mut Rng| {
        part(sizes, random)?
            .broadcast_as(&sizes)?
            .force_contiguous()
    };
    let indices = |len: usize, below: usize, random: &mut Rng| {
        Tensor::from_iter((0..len).map(|_| random.u32(..below as u32)), device)
    };
    let (axis, is_small) = (random.usize(..3), x.elem_count() < 1 << 15);
    let size = x.dim(axis)?;
    match random.u8(..34) {
        0..5 => unary(x, random.usize(..UNARY)),
        5..11 => binary(x, &part([a, b, c], random)?, random.usize(..6)),
        11 => {
            let other = part([a, b, c], random)?.broadcast_as(x.shape())?;
            binary(x, &other, random.usize(6..BINARY))?.where_cond(x, &other.neg()?)
        }
        12..14 => x.transpose(axis, (axis + 1) % 3),
        14 => x.narrow(axis, size / 3, size - size / 2),
        15 => x.reshape((b, 1, a * c))?.reshape(
            *random
                .choice(&[(c, a, b), (1, a * b, c), (a, 1, b * c)])
                .unwrap(),
        ),
        16 => x.to_dtype(random.choice([F32, F16, BF16]).unwrap()),
        17 if is_small => Tensor::cat(&[x, &x.narrow(axis, 0, 0)?, &x.sqr()?], axis),
        18 => x.sum_keepdim(axis),
        19 => x.broadcast_sub(&if random.bool() {
            x.max_keepdim(axis)?
        } else {
            x.min_keepdim(axis)?
        }),
        20 => ops::softmax(x, D::Minus1),
        21 => ops::softmax_last_dim(&x.contiguous()?),
        22 => ops::rms_norm(
            &x.contiguous()?,
            &filled([1, 1, c], random)?.flatten_all()?,
            1e-5,
        ),
        23 => {
            let [scale, shift] = [(); 2].map(|()| filled([1, 1, c], random)?.flatten_all());
            ops::layer_norm(&x.contiguous()?, &scale?, &shift?, 1e-5)
        }
        24 => x.broadcast_div(&(x.sqr()?.mean_keepdim(2)? + 1e-5)?.sqrt()?),
        25 => x.contiguous()?.index_select(
            &indices(size.min(5), size, random)?.to_dtype(random.choice([U32, I64]).unwrap())?,
            axis,
        ),
        26 if is_small => x
            .contiguous()?
            .gather(&indices(a * b * c, size, random)?.reshape(x.shape())?, axis),
        27 | 28 if c % 2 == 0 => {
            let (kind, rows) = (random.usize(..3), if random.bool() { a } else { 1 });
            let [cos, sin] = [(); 2].map(|()| filled([rows, b, c / 2], random)?.squeeze(0));
            let rope = [rotary_emb::rope, rotary_emb::rope_i, rotary_emb::rope_thd][kind];
            rope(&x.unsqueeze(1 + kind / 2)?.contiguous()?, &cos?, &sin?)?.reshape(x.shape())
        }
        29 => {
            let own = x.affine(0.5, 0.0)?;
            own.slice_set(&x.narrow(axis, 0, 1)?.force_contiguous()?, axis, size - 1)?;
            own.narrow(2, 0, 1)?
                .const_set(candle_core::scalar::Scalar::one(dtype))?;
            Ok(own)
        }
        30 => {
            let new = filled([2, 1, 4], random)?.to_dtype(state.dtype())?;
            let old = (state + 1.0)?;
            state.scatter_set(&indices(8, 3, random)?.reshape((2, 1, 4))?, &new, 1)?;
            old * state
        }
        31 if c <= 64 && is_small => x.force_contiguous()?.matmul(&filled([a, c, 6], random)?),
        32 => x
            .gt(0.0)?
            .to_dtype(U32)?
            .affine(3.0, 1.0)?
            .to_dtype(U8)?
            .to_dtype(dtype)?
            .add(&x.zeros_like()?),
        _ => x.copy(),
    }
}

fn random_programs(seeds: std::ops::Range<u64>, device: &Device) -> Result<()> {
    const SHAPES: [[usize; 3]; 10] = [
        [1, 1, 1],
        [1, 1, 576],
        [2, 3, 8],
        [3, 7, 33],
        [4, 16, 64],
        [1, 5, 1030],
        [9, 1, 2],
        [2, 300, 130],
        [1, 2, 9000],
        [37, 41, 100],
    ];
    let (mut replaced, mut generated, mut failures) = (0, 0, Vec::new());
    for seed in seeds.map(|seed| seed + 1000 * cuda_graph_sim::seed()) {
        let mut random = Rng::with_seed(seed);
        let shape = SHAPES[seed as usize % 10];
        let dtype = random.choice([F32, F16, BF16]).unwrap();
        let is_wild = random.bool();
        let weights = numbers(&shape, dtype, is_wild, &mut random, device)?;
        let make = || {
            let (weights, state) = (weights.clone(), Tensor::zeros((2, 3, 4), dtype, device)?);
            Ok(move |[x, y]: [&Tensor; 2]| {
                let (mut random, mut results) = (Rng::with_seed(!seed), Vec::new());
                let mut tensors = [x.clone(), y.clone(), weights.clone()];
                for _ in 0..random.usize(1..40) {
                    let [at, other] = [(); 2].map(|()| random.usize(..3));
                    tensors[at] = step(&tensors[at], &tensors[other], &state, &mut random)?;
                    results.extend((random.u8(..6) == 0).then(|| tensors[at].clone()));
                }
                Ok([&results[..], &tensors, &[x.narrow(0, 0, 0)?]].concat())
            })
        };
        let mut input = || numbers(&shape, dtype, is_wild, &mut random, device);
        match compare(&format!("program {seed}"), device, make, || {
            Ok([input()?, input()?])
        }) {
            Ok(stats) => {
                replaced += stats.replaced_launches;
                generated += stats.generated_launches;
            }
            Err(error) => failures.push(format!("{seed}: {error}")),
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert!(
        2 * replaced > 3 * generated,
        "only {replaced} launches became {generated}"
    );
    Ok(())
}

gpu_tests! {
    fn every_operation_on_f32(device) { every_operation(F32, device) }
    fn every_operation_on_f16(device) { every_operation(F16, device) }
    fn every_operation_on_bf16(device) { every_operation(BF16, device) }

    fn random_programs_1(device) { random_programs(0..20, device) }
    fn random_programs_2(device) { random_programs(20..40, device) }
    fn random_programs_3(device) { random_programs(40..60, device) }
    fn random_programs_4(device) { random_programs(60..80, device) }
    fn random_programs_5(device) { random_programs(80..100, device) }

    fn rows_of_every_kind_of_length(device) {
        let mut random = Rng::with_seed(1);
        for dtype in [F32, F16, BF16] {
            let make = || {
                Ok(|[all]: [&Tensor; 1]| {
                    let mut results = Vec::new();
                    for (rows, columns) in [(5, 2), (3, 31), (7, 35), (300, 100), (2, 1023), (3, 1024), (280, 1502), (2, 8192)] {
                        let x = all.narrow(0, 0, rows * columns)?.reshape((rows, columns))?;
                        let weight = all.narrow(0, 1, columns)?;
                        results.extend([x.sum(1)?, x.sum(0)?, x.max(1)?, x.min(1)?, ops::softmax_last_dim(&x)?]);
                        results.extend([ops::rms_norm(&x, &weight, 1e-6)?, ops::layer_norm(&x, &weight, &weight, 1e-6)?]);
                    }
                    Ok(results)
                })
            };
            let stats = compare(dtype.as_str(), device, make, || Ok([numbers(&[280 * 1502], dtype, false, &mut random, device)?]))?;
            assert!(stats.left_launches <= if dtype == F16 { 10 } else { 0 }, "{stats}");
        }
        Ok(())
    }

    fn equal_layers_share_their_kernels_and_the_source_can_be_read(device) {
        let weights = seeded_weights(F32, device).get((64, 64), "weights")?;
        let model = wrap(device, Options::new(), move |[x]| (0..20).try_fold(x.clone(), |x, _| (x.matmul(&weights)?.silu()? * 0.5)?.tanh()))?;
        model.prepare([[&Tensor::ones((3, 64), F32, device)?]])?;
        let (stats, text) = (model.stats(), model.explain());
        assert_eq!((stats.replaced_launches, stats.generated_launches), (3 * 20 + 1, 20), "{stats}");
        assert_eq!(text.matches("__global__").count(), 2, "the last layer prefetches nothing: {text}");
        assert!(text.contains("= usilu_f32 + affine_f32 + utanh_f32\n"), "{text}");
        cuda_graph::Module::compile(&cuda_graph::Device::new(0)?, &text)?;
        Ok(())
    }

    fn without_a_compiler_a_graph_is_only_slower(_device) {
        cuda_graph_sim::Child::new().env("CUDA_GRAPH_NVRTC", "/nowhere").run(|| {
            let device = &Device::new_cuda(0).unwrap();
            let (square, x) = (wrap(device, Options::new(), |[x]| x.sqr()?.neg()).unwrap(), Tensor::new(&[3f32], device).unwrap());
            square.prepare([[&x]]).unwrap();
            assert_eq!(square.call([&x]).unwrap().to_vec1::<f32>().unwrap(), [-9.0]);
            let stats = square.stats();
            assert_eq!((stats.graphs, stats.generated_launches, stats.rejected_launches), (1, 0, 1), "{stats}");
        });
        Ok(())
    }
}
