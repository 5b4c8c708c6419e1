//! The examples' models against plain candle. Each is read from the model hub, or from a folder of its name.

use std::sync::Arc;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::LlamaConfig;
use cuda_graph_candle::{KvCache, NotGraphable, Options};

use super::{graph_calls, wrap};
use crate::common::{load_config, load_tokenizer, load_weights, model_file};
use crate::decoder::{self, Decoder};
use crate::encoder::{self, QUERY, SENTENCES};
use crate::seeded::seeded_weights;
use crate::support::{bits, churn, gpu_tests, on_both};

const PROMPT: [u32; 5] = [11, 47, 3, 29, 8];

fn small_config() -> Result<LlamaConfig> {
    Ok(serde_json::from_value(serde_json::json!({
        "hidden_size": 48, "intermediate_size": 64, "vocab_size": 200, "num_hidden_layers": 3,
        "num_attention_heads": 6, "num_key_value_heads": 2, "rms_norm_eps": 1e-5,
        "max_position_embeddings": 64,
    }))?)
}

/// The first `count` tokens that follow `prompt`, from an emptied cache.
fn tokens(
    prompt: &[u32],
    count: usize,
    cache: &KvCache,
    device: &Device,
    forward: impl FnMut(&Tensor, &Tensor) -> candle_core::Result<Tensor>,
) -> Result<Vec<u32>> {
    let mut tokens = Vec::new();
    cache.truncate(0)?;
    decoder::generate(&[prompt.to_vec()], cache, device, forward, |_, token| {
        tokens.push(token);
        Ok(tokens.len() < count)
    })?;
    Ok(tokens)
}

/// candle-transformers' own Llama as a step, whose cache grows by concatenation.
fn llama_step(
    weights: &VarBuilder<'_>,
    config: &LlamaConfig,
) -> Result<impl FnMut(&Tensor) -> candle_core::Result<Tensor> + use<>> {
    let (mut llama, mut position) = (crate::stock::llama(weights, config)?, 0);
    Ok(move |tokens: &Tensor| {
        position += tokens.dim(1)?;
        llama(tokens, position - tokens.dim(1)?)
    })
}

/// Asserts that our decoder, wrapped, continues `prompt` as candle-transformers' Llama does.
fn continues_as_llama_does(
    weights: &VarBuilder<'_>,
    config: &LlamaConfig,
    prompt: &[u32],
    count: usize,
) -> Result<Vec<u32>> {
    let device = weights.device();
    let decoder = Decoder::load(weights, config, 1, prompt.len() + count)?;
    let cache = decoder.cache.clone();
    let mut llama = llama_step(weights, config)?;
    let step = wrap(device, Options::new(), move |[tokens, at]| {
        decoder.forward(tokens, at)
    })?;
    let ours = tokens(prompt, count, &cache, device, |tokens, at| {
        step.call([tokens, at])
    })?;
    assert_eq!(
        ours,
        tokens(prompt, count, &cache, device, |tokens, _| llama(tokens))?
    );
    assert_eq!(
        step.stats().graph_calls,
        graph_calls(device, count as u64 - 1)
    );
    Ok(ours)
}

on_both! {
    gpu_tests:

    fn minilm_ranks_sentences_as_it_does_unwrapped(device) {
        let bert = Arc::new(encoder::load_bert(encoder::MODEL, device)?);
        let (tokenizer, shared) = (encoder::load_padding_tokenizer(encoder::MODEL)?, bert.clone());
        let embed = wrap(device, Options::new(), move |[ids, mask]| encoder::embed(&shared, ids, mask))?;
        let ranking = encoder::rank(QUERY, &SENTENCES, |sentence| {
            let [ids, mask] = encoder::tokenize(&tokenizer, sentence, device)?;
            let embedding = embed.call([&ids, &mask])?;
            assert_eq!(bits(&embedding)?, bits(&encoder::embed(&bert, &ids, &mask)?)?);
            Ok(embedding)
        })?;
        let mut closest = [ranking[0].1, ranking[1].1];
        closest.sort_unstable();
        assert_eq!(closest, [SENTENCES[3], SENTENCES[1]], "{ranking:?}");
        assert_eq!(embed.stats().graph_calls > 0, device.is_cuda());
        Ok(())
    }

    fn a_small_decoder_gives_llamas_tokens(device) {
        let tokens = continues_as_llama_does(&seeded_weights(DType::F32, device), &small_config()?, &PROMPT, 30)?;
        assert!(tokens.iter().any(|&token| token != tokens[0]), "{tokens:?} proves little");
        Ok(())
    }

    fn prompts_of_several_lengths_continue_together_as_they_do_alone(device) {
        let (weights, config) = (seeded_weights(DType::F32, device), small_config()?);
        let (prompts, counts) = ([PROMPT.to_vec(), vec![5, 6], vec![90, 91, 92]], [20, 7, 25]);
        let decoder = Decoder::load(&weights, &config, 3, 40)?;
        let (cache, mut answers) = (decoder.cache.clone(), [const { Vec::new() }; 3]);
        let step = wrap(device, Options::new(), move |[tokens, at]| decoder.forward(tokens, at))?;
        decoder::generate(&prompts, &cache, device, |tokens, at| step.call([tokens, at]), |row, token| {
            answers[row].push(token);
            Ok(answers[row].len() < counts[row])
        })?;
        for row in 0..3 {
            assert_eq!(answers[row], continues_as_llama_does(&weights, &config, &prompts[row], counts[row])?);
        }
        assert_eq!(step.stats().graph_calls, graph_calls(device, 24));
        Ok(())
    }
}

#[test]
#[ignore = "downloads 269 MB, and is slow without --release"]
fn downloaded_smollm2_gives_llamas_tokens_on_the_cpu() -> Result<()> {
    let weights = load_weights(decoder::MODEL, DType::F32, &Device::Cpu)?;
    let tokenizer = load_tokenizer(decoder::MODEL)?;
    let prompt = tokenizer
        .encode("The capital of France is", true)
        .map_err(anyhow::Error::msg)?;
    let tokens = continues_as_llama_does(
        &weights,
        &load_config(decoder::MODEL)?,
        prompt.get_ids(),
        48,
    )?;
    let text = tokenizer
        .decode(&tokens, true)
        .map_err(anyhow::Error::msg)?;
    assert!(text.contains("Paris"), "{text}");
    Ok(())
}

#[test]
fn a_model_that_cannot_be_found_is_named() -> Result<()> {
    let empty = tempfile::tempdir()?;
    for (model, cause) in [
        (empty.path().to_str().unwrap(), "has no config.json"),
        ("../nowhere", "neither a folder"),
    ] {
        let error = model_file(model, "config.json").unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    Ok(())
}

fn minilm_equals_plain_candle(device: &Device, import: bool) -> Result<()> {
    let bert = Arc::new(encoder::load_bert(encoder::MODEL, device)?);
    let shared = bert.clone();
    let mut random = fastrand::Rng::with_seed(1);
    let embed = wrap(device, Options::new().import(import), move |[ids, mask]| {
        encoder::embed(&shared, ids, mask)
    })?;
    for round in 0..10 {
        for (batch, len) in [(1, 16), (8, 64), (3, 32), (2, 256)] {
            let ids = (0..batch * len).map(|_| random.u32(1000..4000)).collect();
            let ids = Tensor::from_vec(ids, (batch, len), device)?;
            let words = random.usize(1..=len);
            let mask = ids
                .narrow(1, 0, words)?
                .ones_like()?
                .pad_with_zeros(1, 0, len - words)?;
            if round == 6 {
                embed.prepare([[&ids, &mask]])?;
            }
            churn(device)?;
            assert_eq!(
                bits(&embed.call([&ids, &mask])?)?,
                bits(&encoder::embed(&bert, &ids, &mask)?)?
            );
        }
    }
    let stats = embed.stats();
    assert!(stats.graphs == 4 && stats.graph_calls >= 28, "{stats}");
    assert_eq!(
        (stats.generated_launches > 0, stats.rejected_launches),
        (import, 0),
        "{stats}"
    );
    Ok(())
}

fn decoder_equals_plain_candle(device: &Device, import: bool) -> Result<()> {
    let weights = seeded_weights(DType::BF16, device);
    let config = load_config(decoder::MODEL)?;
    let plain = Decoder::load(&weights, &config, 1, 64)?;
    let decoder = Decoder::load(&weights, &config, 1, 64)?;
    let cache = decoder.cache.clone();
    let step = wrap(
        device,
        Options::new().import(import),
        move |[tokens, at]| decoder.forward(tokens, at),
    )?;
    for sequence in 0..4 {
        plain.cache.truncate(0)?;
        tokens(
            &PROMPT.map(|token| token + sequence),
            60,
            &cache,
            device,
            |tokens, at| {
                churn(device).unwrap();
                if sequence == 1 && cache.len() == 30 {
                    step.prepare([[tokens, at]])?;
                }
                let logits = step.call([tokens, at])?;
                let expected =
                    plain.forward(tokens, &plain.cache.advance_rows(&[tokens.dim(1)?])?)?;
                assert!(bits(&logits).unwrap() == bits(&expected).unwrap());
                Ok(logits)
            },
        )?;
    }
    let stats = step.stats();
    assert!(stats.graphs == 2 && stats.graph_calls >= 230, "{stats}");
    assert_eq!(
        (stats.generated_launches > 0, stats.rejected_launches),
        (import, 0),
        "{stats}"
    );
    let error = tokens(&PROMPT, 61, &cache, device, |tokens, at| {
        step.call([tokens, at])
    })
    .unwrap_err();
    assert!(error.to_string().contains("holds 64 of 64"), "{error}");
    Ok(())
}

gpu_tests! {
    fn a_chain_of_minilm_equals_plain_candle_bit_for_bit_at_several_shapes(device) {
        minilm_equals_plain_candle(device, false)
    }

    fn minilm_equals_plain_candle_bit_for_bit_at_several_shapes(device) {
        minilm_equals_plain_candle(device, true)
    }

    fn a_chain_of_a_decoder_of_smollm2s_shape_equals_plain_candle_bit_for_bit(device) {
        decoder_equals_plain_candle(device, false)
    }

    fn a_decoder_of_smollm2s_shape_equals_plain_candle_bit_for_bit(device) {
        decoder_equals_plain_candle(device, true)
    }

    fn llama_with_its_growing_cache_is_refused_or_runs_eagerly(device) {
        let (weights, config) = (seeded_weights(DType::F32, device), small_config()?);
        let cache = Decoder::load(&weights, &config, 1, 40)?.cache;
        let mut plain = llama_step(&weights, &config)?;
        let expected = tokens(&PROMPT, 20, &cache, device, |tokens, _| plain(tokens))?;
        for fallback in [false, true] {
            let mut llama = llama_step(&weights, &config)?;
            let step = wrap(device, Options::new().eager_fallback(fallback), move |[tokens]| llama(tokens))?;
            let result = tokens(&PROMPT, 20, &cache, device, |tokens, _| step.call([tokens]));
            assert_eq!(result.ok(), fallback.then(|| expected.clone()));
            assert!(matches!(step.stats().last_refusal, Some(NotGraphable::Grows { .. })), "{}", step.stats());
        }
        Ok(())
    }
}
