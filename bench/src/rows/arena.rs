//! `arena` and `arena_any_order`: the scratch that one model's graphs hold, for every batch size.

use anyhow::{Context, Result};
use cuda_graph::prelude::*;
use cuda_graph::{Arena, GraphOptions};

use crate::Bench;
use crate::measure::check;
use crate::model;
use crate::ours::Kernels;
use crate::report::Figures;

const LAYERS: usize = 4;

/// A transformer block: the width of each tensor in eighths of the model's, and the two tensors
/// that it is made from. Tensor 0 is the block's input, and the first line makes tensor 1.
const LAYER: [(usize, [usize; 2]); 12] = [
    (8, [0, 0]),   // 1: normalised
    (8, [1, 1]),   // 2: queries
    (4, [1, 1]),   // 3: grouped keys and values
    (16, [2, 3]),  // 4: scores
    (8, [4, 3]),   // 5: attended
    (8, [5, 0]),   // 6: residual
    (8, [6, 6]),   // 7: normalised
    (28, [7, 7]),  // 8: gate
    (28, [7, 7]),  // 9: up
    (28, [8, 9]),  // 10: activated
    (8, [10, 10]), // 11: down
    (8, [11, 6]),  // 12: residual
];

/// Operation `i` makes tensor `i + 1`. The first tensor and the last are the caller's buffers, and
/// the rest are scratch.
struct Step(Vec<(usize, [usize; 2])>);

impl Step {
    /// `len` is the length of the input.
    fn new(len: usize) -> Self {
        let layer = |layer| {
            LAYER.map(|(width, from)| (width * len / 8, from.map(|t| t + layer * LAYER.len())))
        };
        Self((0..LAYERS).flat_map(layer).collect())
    }

    fn is_read_from(&self, operation: usize, tensor: usize) -> bool {
        self.0[operation..]
            .iter()
            .any(|(_, from)| from.contains(&tensor))
    }

    /// The most scratch that one operation writes or that it and later ones have yet to read.
    fn peak_bytes(&self) -> usize {
        let live_during = |operation: usize| {
            (1..self.0.len())
                .filter(|&t| {
                    t == operation + 1 || (t <= operation && self.is_read_from(operation, t))
                })
                .map(|tensor| self.0[tensor - 1].0 * size_of::<f32>())
                .sum()
        };
        (0..self.0.len()).map(live_during).max().unwrap_or(0)
    }

    fn on_host(&self, input: &[f32]) -> Vec<f32> {
        let mut tensors = vec![input.to_vec()];
        for &(len, [a, b]) in &self.0 {
            tensors.push(model::combine(len, &tensors[a], &tensors[b]));
        }
        tensors.swap_remove(self.0.len())
    }

    /// Drops each temporary after its last use.
    fn issue(
        &self,
        kernels: &Kernels,
        q: &mut Queue<'_>,
        input: &DeviceBuffer<f32>,
        output: &mut DeviceBuffer<f32>,
    ) -> cuda_graph::Result<()> {
        let mut tensors: Vec<Option<DeviceBuffer<f32>>> = vec![None];
        for (operation, &(len, from)) in self.0.iter().enumerate() {
            let is_last = operation + 1 == self.0.len();
            let mut made = (!is_last).then(|| q.scratch(len)).transpose()?;
            let [a, b] = from.map(|tensor| tensors[tensor].as_ref().unwrap_or(input));
            kernels.combine(q, made.as_mut().unwrap_or(output), a, b)?;
            tensors.push(made);
            for tensor in from {
                if !self.is_read_from(operation + 1, tensor) {
                    tensors[tensor] = None;
                }
            }
        }
        Ok(())
    }
}

struct Batch {
    step: Step,
    input: Vec<f32>,
    expected: Vec<f32>,
}

impl Batch {
    /// The batches of sizes 1 to `largest`, with the results that `run` gives.
    fn all(
        width: usize,
        largest: usize,
        run: impl Fn(&Step, &[f32]) -> Result<Vec<f32>>,
    ) -> Result<Vec<Self>> {
        let batch = |size: usize| {
            let step = Step::new(size * width);
            let input: Vec<_> = (0..size * width)
                .map(|i| ((i * i + size) % 251) as f32)
                .collect();
            Ok(Self {
                expected: run(&step, &input)?,
                step,
                input,
            })
        };
        (1..=largest).map(batch).collect()
    }
}

fn peak(batches: &[Batch]) -> (&'static str, Option<f64>) {
    (
        "peak live",
        batches
            .last()
            .map(|largest| largest.step.peak_bytes() as f64),
    )
}

pub fn arena(bench: &Bench) -> Result<Figures> {
    let on_host = |step: &Step, input: &[f32]| Ok(step.on_host(input));
    let batches = Batch::all(bench.size(1024, 16), bench.size(128, 3), on_host)?;
    Ok(Figures {
        ours: held(bench, batches.iter().rev()).context("largest first")?,
        baseline: peak(&batches),
        extras: vec![(
            "smallest first",
            held(bench, batches.iter()).context("smallest first")?,
        )],
    })
}

/// The same model, 16 times as wide. The host would take long over that, so the results are an eager run's.
pub fn any_order(bench: &Bench) -> Result<Figures> {
    let (kernels, stream) = (Kernels::load(bench)?, Stream::new(&bench.device)?);
    let eagerly = |step: &Step, input: &[f32]| {
        let (input, mut output) = (stream.upload(input)?, stream.zeroed(input.len())?);
        step.issue(&kernels, &mut stream.queue(), &input, &mut output)?;
        Ok(stream.download(&output)?)
    };
    let batches = Batch::all(bench.size(16 * 1024, 16), bench.size(128, 3), eagerly)?;
    let mut shuffled: Vec<_> = batches.iter().collect();
    fastrand::Rng::with_seed(1).shuffle(&mut shuffled);
    let extras = vec![
        ("rising", held(bench, batches.iter()).context("rising")?),
        (
            "falling",
            held(bench, batches.iter().rev()).context("falling")?,
        ),
        (
            "random",
            held(bench, shuffled.into_iter()).context("random")?,
        ),
    ];
    Ok(Figures {
        ours: extras.iter().map(|order| order.1).fold(0.0, f64::max),
        baseline: peak(&batches),
        extras,
    })
}

/// Records a graph for each batch into one arena, runs them on two streams, and gives its size.
fn held<'a>(bench: &Bench, batches: impl Iterator<Item = &'a Batch>) -> Result<f64> {
    let kernels = Kernels::load(bench)?;
    let arena = Arena::new(bench.device.pool()?);
    let streams = [Stream::new(&bench.device)?, Stream::new(&bench.device)?];
    let mut graphs = Vec::new();
    for (batch, stream) in batches.zip(streams.iter().cycle()) {
        let input = stream.upload(&batch.input)?;
        let mut output = stream.zeroed(input.len())?;
        let (graph, ()) =
            Graph::record_with(&bench.device, GraphOptions::new().arena(&arena), |q| {
                batch.step.issue(&kernels, q, &input, &mut output)
            })?;
        graphs.push((graph.instantiate()?, stream, output, batch));
    }
    for (exec, stream, ..) in &graphs {
        exec.launch(stream)?;
    }
    for (_, stream, output, batch) in &graphs {
        check(
            &[stream.download(output)?],
            std::slice::from_ref(&batch.expected),
        )
        .with_context(|| format!("the batch of {} elements", output.len()))?;
    }
    Ok(arena.bytes() as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_peak_is_the_residual_and_the_three_wide_tensors() {
        assert_eq!(Step::new(8).peak_bytes(), (8 + 3 * 28) * size_of::<f32>());
    }
}
