//! MiniLM through this crate, beside plain candle and beside a capture made by hand with cudarc.
//!
//! The ways take turns in one process, every result is compared bit for bit with plain candle's, and the
//! figures are medians, from input tensor to output tensor with the GPU done.

#![allow(dead_code, reason = "the rest is for the examples")]

#[path = "../examples/common/mod.rs"]
mod common;
#[path = "../examples/embed/encoder.rs"]
mod encoder;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use candle_core::cuda::cudarc::driver::CudaGraph;
use candle_core::cuda::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use candle_core::{DType, Device, Tensor};
use candle_transformers::models::bert::BertModel;
use clap::Parser;
use cuda_graph_candle::Graphed;

const WARM_UP_ROUNDS: usize = 20;
const ROUNDS: usize = 300;

/// Measures candle models on a GPU
#[derive(Parser)]
struct Args {
    /// Also write a line for each row to this file: id, ratio, ours, baseline
    #[arg(long)]
    tsv: Option<PathBuf>,
    /// `cargo bench` passes this
    #[arg(long, hide = true)]
    bench: bool,
}

type Inputs = [Tensor; 3];
type Way<'a> = &'a dyn Fn(&Inputs) -> Result<Tensor>;

fn forward(bert: &BertModel, [ids, types, mask]: [&Tensor; 3]) -> candle_core::Result<Tensor> {
    bert.forward(ids, types, Some(mask))
}

/// What a careful user writes without this crate, with the same copies in and out and no checks.
struct ByHand {
    graph: CudaGraph,
    inputs: Inputs,
    output: Tensor,
}

impl ByHand {
    fn capture(bert: &BertModel, inputs: Inputs) -> Result<Self> {
        let device = bert.device.as_cuda_device()?;
        let (_cache, stream) = (device.enable_cuda_graph_htod_cache(), device.cuda_stream());
        let output = forward(bert, inputs.each_ref())?;
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        output.slice_set(&forward(bert, inputs.each_ref())?, 0, 0)?;
        let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        Ok(Self {
            graph: stream.end_capture(flags)?.context("nothing was captured")?,
            inputs,
            output,
        })
    }

    fn call(&self, inputs: &Inputs) -> Result<Tensor> {
        for (fixed, input) in self.inputs.iter().zip(inputs) {
            fixed.slice_set(input, 0, 0)?;
        }
        self.graph.launch()?;
        Ok(self.output.copy()?)
    }
}

/// The median microseconds of plain candle, of the capture by hand, and of ours.
fn measure(bert: &Arc<BertModel>, shape: (usize, usize)) -> Result<[f64; 3]> {
    let (device, mut random) = (&bert.device, fastrand::Rng::with_seed(1));
    let mut new_inputs = || -> Result<Inputs> {
        let ids = (0..shape.0 * shape.1)
            .map(|_| random.u32(1000..4000))
            .collect();
        let types = Tensor::zeros(shape, DType::U32, device)?;
        let mask = types.ones_like()?;
        Ok([Tensor::from_vec(ids, shape, device)?, types, mask])
    };
    let (by_hand, shared) = (ByHand::capture(bert, new_inputs()?)?, bert.clone());
    // SAFETY: BERT's work depends only on its inputs, and the closure shares its weights.
    let ours = unsafe { Graphed::new(device, move |inputs| forward(&shared, inputs)) }?;
    let ways: [Way<'_>; 3] = [
        &|inputs| Ok(forward(bert, inputs.each_ref())?),
        &|inputs| by_hand.call(inputs),
        &|inputs| Ok(ours.call(inputs.each_ref())?),
    ];
    let mut times = [const { Vec::new() }; 3];
    for round in 0..WARM_UP_ROUNDS + ROUNDS {
        let (inputs, mut results) = (new_inputs()?, Vec::new());
        // Each way follows each of the others equally often.
        let order = if round % 2 == 0 { [0, 1, 2] } else { [0, 2, 1] };
        for way in order {
            device.synchronize()?;
            let start = Instant::now();
            let output = ways[way](&inputs)?;
            device.synchronize()?;
            times[way].push(start.elapsed().as_secs_f64() * 1e6);
            results.push(output);
        }
        let bits = |output: &Tensor| -> Result<Vec<u32>> {
            Ok(output
                .flatten_all()?
                .to_vec1()?
                .into_iter()
                .map(f32::to_bits)
                .collect())
        };
        let plain = bits(&results[0])?;
        ensure!(
            bits(&results[1])? == plain && bits(&results[2])? == plain,
            "the results differ"
        );
    }
    ensure!(ours.stats().eager_calls == 2, "{}", ours.stats());
    Ok(times.map(|mut times| {
        let timed = &mut times[WARM_UP_ROUNDS..];
        timed.sort_by(f64::total_cmp);
        timed[ROUNDS / 2]
    }))
}

fn main() -> Result<()> {
    let args = Args::parse();
    ensure!(!cfg!(debug_assertions), "a debug build is not worth timing");
    let bert = Arc::new(encoder::load_bert(encoder::MODEL, &Device::new_cuda(0)?)?);
    let mut tsv = format!(
        "# {}, {}\n",
        cuda_graph::Device::new(0)?.name(),
        cuda_graph::versions()
    );
    print!("{tsv}");
    println!(
        "{:<20}{:>10}{:>14}{:>8}  target",
        "row", "ours, us", "baseline, us", "ratio"
    );
    for (suffix, shape) in [("", (1, 16)), ("_8x64", (8, 64))] {
        let [plain, by_hand, ours] = measure(&bert, shape)?;
        for (id, baseline, ratio, target, met) in [
            (
                "candle_eager",
                plain,
                plain / ours,
                "at least 2.5",
                plain / ours >= 2.5,
            ),
            (
                "candle_call",
                by_hand,
                ours / by_hand,
                "at most 1.08",
                ours / by_hand <= 1.08,
            ),
        ] {
            let verdict = match (suffix, met) {
                ("", true) => target.into(),
                ("", false) => format!("{target}: MISSED"),
                _ => String::from("none"),
            };
            let id = format!("{id}{suffix}");
            println!("{id:<20}{ours:>10.0}{baseline:>14.0}{ratio:>8.3}  {verdict}");
            tsv += &format!("{id}\t{ratio:.4}\t{ours:.4}\t{baseline:.4}\n");
        }
    }
    Ok(args.tsv.map_or(Ok(()), |path| std::fs::write(path, tsv))?)
}
