//! Fused graphs, beside compiled PyTorch and beside graphs of candle's own kernels.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use cuda_graph_candle::Options;

use crate::encoders::{self, Encoder};
use crate::models::{self, Model, wrap};
use crate::timing::take_turns;
use crate::{Ratio, row};

const CAPACITY: u32 = 256;

/// Compiled PyTorch's microseconds for each model.
pub type PyTorch = HashMap<String, f64>;

pub fn rows(device: &Device, pytorch: &PyTorch) -> Result<String> {
    let minilm = models::minilm(device)?;
    let mut random = fastrand::Rng::with_seed(1);
    let decoder = models::decoder(CAPACITY as usize, device)?.0;
    let decoder_inputs = || {
        Ok([
            Tensor::new(&[[fastrand::u32(..4000)]], device)?,
            Tensor::new(&[fastrand::u32(..CAPACITY)], device)?,
        ])
    };
    let mut encoder = |name, shape| {
        measure(name, &minilm, device, true, || {
            models::minilm_inputs(shape, &mut random, device)
        })
    };
    let small = encoder("encoder", (1, 16))?;
    let large = encoder("encoder_8x64", (8, 64))?;
    let step = measure("decoder", &decoder, device, true, decoder_inputs)?;
    let mut tsv = String::new();
    for (kind, model, ours, target) in [
        ("fused", "encoder", small.alone, 1.10),
        ("fused", "encoder_8x64", large.alone, 1.10),
        ("fused", "decoder", step.alone, 1.35),
        ("products", "encoder", small.own_products, 2.2),
        ("products", "decoder", step.own_products, 2.8),
    ] {
        match pytorch.get(model) {
            Some(&theirs) => {
                tsv += &row(
                    &format!("{kind}_{model}"),
                    [ours, theirs],
                    Ratio::Gain(Some(target)),
                )
            }
            None => println!("# {kind}_{model} took {ours:.0}, and needs --pytorch for its ratio"),
        }
    }
    Ok(tsv)
}

/// Each stock model with and without fusion.
pub fn stock_rows(device: &Device) -> Result<String> {
    type Make = fn(&Device) -> Result<Encoder>;
    let all: [(&str, Make); 6] = [
        ("modernbert", encoders::modernbert),
        ("t5", encoders::t5),
        ("clip_text", encoders::clip_text),
        ("vit", encoders::vit),
        ("resnet", encoders::resnet),
        ("convolution", encoders::convolution),
    ];
    let mut tsv = String::new();
    for (name, make) in all {
        let Encoder { forward, mut input } = make(device)?;
        let forward = Mutex::new(forward);
        let inputs = [input()?, input()?, input()?];
        let model: Model<1> = Arc::new(move |[x]| forward.lock().unwrap()(x));
        let Times { fused, unfused, .. } = measure(name, &model, device, false, || {
            Ok([inputs[fastrand::usize(..3)].clone()])
        })?;
        tsv += &row(
            &format!("fusion_{name}"),
            [fused, unfused],
            Ratio::Gain(Some(1.0)),
        );
    }
    Ok(tsv)
}

struct Times {
    /// The fused graph, taking turns with the unfused one and with plain candle.
    fused: f64,
    /// The graph of candle's own kernels, in those same turns.
    unfused: f64,
    /// The fused graph, in calls that follow each other.
    alone: f64,
    /// The graph with our own products, in calls that follow each other. It is NaN if it was not measured.
    own_products: f64,
}

fn measure<const N: usize>(
    name: &str,
    model: &Model<N>,
    device: &Device,
    with_products: bool,
    mut new_inputs: impl FnMut() -> Result<[Tensor; N]>,
) -> Result<Times> {
    let example = new_inputs()?;
    let prepared = |options| {
        let wrapper = wrap(model, device, options)?;
        wrapper.prepare([example.each_ref()])?;
        ensure!(wrapper.stats().graphs == 1, "{name}: {}", wrapper.stats());
        Ok(wrapper)
    };
    let wrappers = [
        prepared(Options::new())?,
        prepared(Options::new().fuse(false))?,
    ];
    let times = take_turns(device, 3, &mut new_inputs, |way, inputs| {
        Ok(wrappers.get(way).map_or_else(
            || model(inputs.each_ref()),
            |wrapper| wrapper.call(inputs.each_ref()),
        )?)
    })?;
    println!(
        "# {name}: plain {:.0}, not fused {:.0}, fused {:.0}; {}",
        times[2],
        times[1],
        times[0],
        wrappers[0].stats()
    );
    // PyTorch's calls follow each other too, which keeps the weights in the L2 cache.
    let alone = take_turns(device, 1, &mut new_inputs, |_, inputs| {
        Ok(wrappers[0].call(inputs.each_ref())?)
    })?[0];
    let mut own_products = f64::NAN;
    if with_products {
        let wrapper = prepared(Options::new().small_products(true))?;
        let [ours, theirs] = [
            wrapper.call(example.each_ref())?,
            model(example.each_ref())?,
        ];
        let norm = |x: &Tensor| {
            x.to_dtype(DType::F32)?
                .sqr()?
                .sum_all()?
                .sqrt()?
                .to_scalar::<f32>()
        };
        let error = norm(&(ours - &theirs)?)? / norm(&theirs)?;
        ensure!(
            error < 0.1,
            "{name}: with our own products the result is off by {error}"
        );
        own_products = take_turns(device, 1, new_inputs, |_, inputs| {
            Ok(wrapper.call(inputs.each_ref())?)
        })?[0];
        println!(
            "# with our own products {own_products:.0}, off by {error:.1e}; {}",
            wrapper.stats()
        );
    }
    Ok(Times {
        fused: times[0],
        unfused: times[1],
        alone,
        own_products,
    })
}
