//! Stock models give the same bits wrapped as plain on every call, whether or not they can be frozen.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_transformers::models::whisper;
use cuda_graph_candle::{NotGraphable, Options, Stats};

use super::wrap;
use crate::encoders::{self, Encoder};
use crate::made_up::{self, Size};
use crate::seeded::seeded_weights;
use crate::stock::Decoder;
use crate::support::{bits, churn, gpu_tests};

const SMALL: Size = (3, 4096);

/// Compares two models that `make` gives, one of them wrapped.
///
/// With `prepares`, the later calls have fused kernels.
fn compare(device: &Device, prepares: bool, make: impl Fn() -> Result<Encoder>) -> Result<Stats> {
    let (mut plain, Encoder { mut forward, .. }) = (make()?, make()?);
    let wrapped = wrap(device, Options::new(), move |[x]| forward(x))?;
    let mut results = Vec::new();
    for call in 0..16 {
        let input = (plain.input)()?;
        if prepares && call == 8 {
            wrapped.prepare([[&input]])?;
        }
        churn(device)?;
        results.push(bits(&wrapped.call([&input])?)?);
        assert!(
            results[call] == bits(&(plain.forward)(&input)?)?,
            "call {call}; {}",
            wrapped.stats()
        );
    }
    assert!(results[14] != results[15], "the calls are all alike");
    eprintln!("{}", wrapped.stats());
    Ok(wrapped.stats())
}

fn freezes(device: &Device, make: fn(&Device) -> Result<Encoder>) -> Result<()> {
    let stats = compare(device, true, || make(device))?;
    assert!(stats.graph_calls >= 10 && stats.captures == 1, "{stats}");
    assert!(
        stats.generated_launches > 0 && stats.rejected_launches == 0,
        "{stats}"
    );
    Ok(())
}

fn refusal(device: &Device, make: impl Fn() -> Result<Encoder>) -> Result<NotGraphable> {
    let stats = compare(device, false, make)?;
    assert_eq!(stats.captures, 0, "{stats}");
    Ok(stats.last_refusal.unwrap())
}

/// The closure counts the position, as a careless user's would.
fn counting(mut decoder: Decoder, device: &Device) -> Encoder {
    let mut positions = 0..;
    Encoder::of_tokens((1, 1), device, move |token| {
        decoder(token, positions.next().unwrap())
    })
}

gpu_tests! {
    fn modernbert(device) { freezes(device, encoders::modernbert) }
    fn t5(device) { freezes(device, encoders::t5) }
    fn clip_text(device) { freezes(device, encoders::clip_text) }
    fn vit(device) { freezes(device, encoders::vit) }
    fn resnet(device) { freezes(device, encoders::resnet) }
    fn convolution(device) { freezes(device, encoders::convolution) }

    fn convolutions_of_other_kinds_and_types(device) {
        for (dtype, [size, padding, stride, dilation, groups]) in [
            (DType::F16, [3, 1, 1, 1, 1]),
            (DType::BF16, [5, 2, 2, 1, 1]),
            (DType::F32, [3, 2, 1, 2, 2]),
            (DType::F64, [1, 0, 1, 1, 1]),
        ] {
            let stats = compare(device, true, || {
                let filters = seeded_weights(dtype, device).get((32, 16 / groups, size, size), "filters")?;
                Ok(Encoder::of_images((2, 16, 20, 20), device, move |x| {
                    let y = x.to_dtype(dtype)?.conv2d(&filters, padding, stride, dilation, groups)?;
                    y.matmul(&y.t()?)
                }))
            })?;
            assert!(stats.graph_calls >= 10, "{dtype:?}: {stats}");
        }
        Ok(())
    }

    fn a_quantized_prompt(device) {
        let stats = compare(device, false, || {
            let mut model = made_up::quantized_qwen3(SMALL, device)?;
            Ok(Encoder::of_tokens((1, 6), device, move |tokens| model(tokens, 0)))
        })?;
        // It keeps its cache for the tokens that might follow.
        assert_eq!(stats.last_refusal, Some(NotGraphable::ReplacesTensors));
        Ok(())
    }

    fn a_quantized_layer(device) {
        use candle_core::quantized::{GgmlDType, QMatMul, QTensor};
        for rows in [1, 40] {
            let stats = compare(device, true, || {
                let weights = seeded_weights(DType::F32, device).get((256, 256), "weights")?;
                let layer = QMatMul::from_qtensor(QTensor::quantize(&weights, GgmlDType::Q4K)?)?;
                Ok(Encoder::of_images((1, 1, rows, 256), device, move |x| x.squeeze(0)?.apply(&layer)?.silu()?.apply(&layer)))
            })?;
            assert!(stats.graph_calls >= 10, "{rows} rows: {stats}");
        }
        Ok(())
    }

    fn gemma3(device) {
        refusal(device, || Ok(counting(made_up::gemma3(SMALL, device)?, device))).map(drop)
    }

    fn mamba(device) {
        refusal(device, || Ok(counting(made_up::mamba(SMALL, device)?, device))).map(drop)
    }

    fn a_unet_that_takes_each_timestep_twice(device) {
        let reason = refusal(device, || {
            let (unet, text) = made_up::unet(device)?;
            let mut timesteps = (0..).map(|call| f64::from(999 - call / 2 * 100));
            Ok(Encoder::of_images((1, 4, 16, 16), device, move |x| unet.forward(x, timesteps.next().unwrap(), &text)))
        })?;
        assert_eq!(reason, NotGraphable::Varies);
        Ok(())
    }

    fn a_prompt_for_experts(device) {
        let make = || {
            let mut model = made_up::qwen3_moe((2, 4096), device)?;
            Ok(Encoder::of_tokens((1, 12), device, move |tokens| model(tokens, 0)))
        };
        refusal(device, make).map(drop)
    }

    fn whispers_decoder(device) {
        let reason = refusal(device, || {
            let config = serde_json::from_value(serde_json::json!({
                "num_mel_bins": 80, "max_source_positions": 50, "d_model": 384, "encoder_attention_heads": 6,
                "encoder_layers": 1, "vocab_size": 4096, "max_target_positions": 64, "decoder_attention_heads": 6,
                "decoder_layers": 2,
            }))?;
            let weights = seeded_weights(DType::F32, device);
            let (mut model, audio) = (whisper::model::Whisper::load(&weights, config)?, weights.get((1, 50, 384), "audio")?);
            Ok(Encoder::of_tokens((1, 5), device, move |tokens: &Tensor| model.decoder.forward(tokens, &audio, true)))
        })?;
        assert_eq!(reason, NotGraphable::ReplacesTensors);
        Ok(())
    }
}
