//! Stock models give the same bits traced as plain, at every step.

use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor, Var};
use candle_nn::{AdamW, Linear, Optimizer, loss, ops};
use candle_transformers::models::bert::BertModel;
use cuda_graph_candle::{Traced, TracedStats};

use crate::made_up::{self, Size};
use crate::seeded::seeded_weights;
use crate::stock::{Decoder, likeliest};
use crate::support::{bits, gpu_tests};

const SMALL: Size = (6, 4096);

/// Runs one step of a program, plain or traced, and keeps the bits of its result.
type Step<'a> =
    &'a mut dyn FnMut(&mut dyn FnMut() -> candle_core::Result<Tensor>) -> Result<Tensor>;

/// Runs `program` plain and traced. Checks that the results are equal, and that most kernels ran in graphs.
fn compare(
    device: &Device,
    mut program: impl FnMut(Step<'_>) -> Result<()>,
) -> Result<TracedStats> {
    let traced = Traced::new(device)?;
    let mut run = |is_traced| {
        let mut results = Vec::new();
        device.set_seed(1)?;
        program(&mut |work| {
            let result = if is_traced { traced.call(work) } else { work() }?;
            results.push(bits(&result)?);
            Ok(result)
        })?;
        anyhow::Ok(results)
    };
    // Traced first, so that the libraries' first calls happen under the wrapper.
    let (actual, expected) = (run(true)?, run(false)?);
    let stats = traced.stats();
    eprintln!("{stats}");
    let difference = (0..expected.len()).find(|&step| actual[step] != expected[step]);
    assert_eq!(difference, None, "the first step that differs");
    assert!(
        expected[0] != expected[expected.len() - 1],
        "the steps are all alike"
    );
    assert!(stats.kernels_outside_graphs < stats.kernels / 2, "{stats}");
    Ok(stats)
}

fn generate(
    model: &mut Decoder,
    step: Step<'_>,
    [prompt, new]: [u32; 2],
    device: &Device,
) -> Result<()> {
    let (mut tokens, mut position) = (Vec::from_iter(7..7 + prompt), 0);
    for _ in 0..=new {
        let input = Tensor::new(&tokens[position..], device)?.unsqueeze(0)?;
        let scores = step(&mut || model(&input, position))?;
        position = tokens.len();
        // Made-up weights would soon repeat one token.
        tokens.push((likeliest(&scores)? + position as u32) % 4096);
    }
    Ok(())
}

fn compare_decoder(mut model: Decoder, device: &Device) -> Result<()> {
    compare(device, |step| {
        generate(&mut model, step, [19, 64], device)?;
        generate(&mut model, step, [5, 48], device)
    })
    .map(drop)
}

/// This process's resident memory, and all that is in use on the GPU.
fn memory_in_use(device: &Device) -> Result<[usize; 2]> {
    device.synchronize()?;
    let pages = std::fs::read_to_string("/proc/self/statm")?;
    let pages: usize = pages.split(' ').nth(1).unwrap().parse()?;
    let (free, total) = device
        .as_cuda_device()?
        .cuda_stream()
        .context()
        .mem_get_info()?;
    Ok([pages * 4096, total - free])
}

gpu_tests! {
    fn llama(device) {
        compare_decoder(made_up::llama(device)?, device)
    }

    fn norms_and_softmax_get_better_kernels_with_the_same_bits(device) {
        let traced = Traced::new(device)?;
        let weights = seeded_weights(DType::BF16, device);
        let scale = weights.get((1, 1100), "scale")?.squeeze(0)?;
        let step = |x: &Tensor| {
            let x = ops::layer_norm(&ops::rms_norm(x, &scale, 1e-5)?, &scale, &scale, 1e-5)?;
            ops::softmax_last_dim(&(x * 50.0)?)
        };
        // The kernels are compiled in the background.
        for call in 0..100_000 {
            let x = weights.get((3, 1100), &call.to_string())?;
            let before = traced.stats().kernels_replaced;
            assert_eq!(bits(&traced.call(|| step(&x))?)?, bits(&step(&x)?)?, "call {call}");
            if traced.stats().kernels_replaced == before + 3 && before > 100 {
                return Ok(());
            }
        }
        anyhow::bail!("{}", traced.stats())
    }

    fn qwen3(device) {
        compare_decoder(made_up::qwen3(SMALL, device)?, device)
    }

    fn gemma3(device) {
        compare_decoder(made_up::gemma3(SMALL, device)?, device)
    }

    fn mamba(device) {
        compare_decoder(made_up::mamba(SMALL, device)?, device)
    }

    fn quantized_qwen3(device) {
        compare_decoder(made_up::quantized_qwen3(SMALL, device)?, device)
    }

    fn qwen3_with_experts(device) {
        compare_decoder(made_up::qwen3_moe((3, 4096), device)?, device)
    }

    fn bert_at_changing_lengths(device) {
        let bert = BertModel::load(seeded_weights(DType::F32, device), &Default::default())?;
        compare(device, |step| {
            for call in 0..90u32 {
                let (batch, length) = (1 + call % 2, 3 + call * 37 % 70);
                let ids = Tensor::arange(call, call + batch * length, device)?.reshape((batch as usize, ()))?;
                step(&mut || bert.forward(&ids, &ids.zeros_like()?, None))?;
            }
            Ok(())
        })
        .map(drop)
    }

    fn a_unet_with_a_changing_timestep(device) {
        let (unet, text) = made_up::unet(device)?;
        compare(device, |step| {
            let mut image = Tensor::randn(0f32, 1.0, (1, 4, 16, 16), device)?;
            // Some samplers take each timestep twice.
            for timestep in (0..16).map(|call| f64::from(999 - call / 2 * 100)) {
                image = step(&mut || &image - (unet.forward(&image, timestep, &text)? * 0.1)?)?;
            }
            Ok(())
        })
        .map(drop)
    }

    fn training_with_dropout_and_adamw(device) {
        let seeded = seeded_weights(DType::F32, device);
        compare(device, |step| {
            let variable = |layer: usize| Var::from_tensor(&seeded.get((64, 64), &layer.to_string())?);
            let variables = (0..8).map(variable).collect::<candle_core::Result<Vec<_>>>()?;
            let layers: Vec<_> = variables.iter().map(|weight| Linear::new(weight.as_tensor().clone(), None)).collect();
            let mut optimizer = AdamW::new_lr(variables.clone(), 1e-3)?;
            for _ in 0..30 {
                step(&mut || {
                    let input = Tensor::randn(0f32, 1.0, (16, 64), device)?;
                    let mut x = input.clone();
                    for pair in layers.chunks(2) {
                        let attention = ops::softmax(&pair[0].forward(&x)?.matmul(&x.t()?)?, 1)?.matmul(&x)?;
                        x = (x + ops::dropout(&pair[1].forward(&attention)?.tanh()?, 0.1)?)?;
                    }
                    let gradients = loss::mse(&x, &input.sin()?)?.backward()?;
                    optimizer.step(&gradients)?;
                    let both = variables.iter().flat_map(|one| [one.as_tensor(), gradients.get(one).unwrap()]);
                    Ok(Tensor::stack(&Vec::from_iter(both), 0)?.detach())
                })?;
            }
            Ok(())
        })
        .map(drop)
    }

    fn ten_thousand_tokens_over_many_prompts_leave_memory_flat(device) {
        let (mut model, traced) = (made_up::qwen3((2, 4096), device)?, Traced::new(device)?);
        let (mut random, mut halves) = (fastrand::Rng::with_seed(1), Vec::new());
        let mut prompts = Vec::from_iter((0..100).map(|at| 1 + at / 2 * 4));
        for _ in 0..2 {
            random.shuffle(&mut prompts);
            for &prompt in prompts.iter().chain([&100]) {
                generate(&mut model, &mut |work| Ok(traced.call(work)?), [prompt, 50], device)?;
            }
            halves.push(memory_in_use(device)?);
            eprintln!("{:?}; {}", halves[halves.len() - 1], traced.stats());
        }
        for (half, all) in halves[0].into_iter().zip(halves[1]) {
            assert!(all <= half + (32 << 20), "{halves:?}");
        }
        Ok(())
    }
}
