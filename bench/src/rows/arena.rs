//! `arena`: the scratch that one model's graphs hold, for every batch size.

use anyhow::{Context, Result};
use cuda_graph::prelude::*;
use cuda_graph::{Arena, GraphOptions};

use crate::Bench;
use crate::measure::check;
use crate::model;
use crate::ours::Kernels;
use crate::report::{Figures, Unit};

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

pub fn arena(bench: &Bench) -> Result<Figures> {
    let (width, largest) = (bench.size(1024, 16), bench.size(128, 3));
    let batch = |size: usize| {
        let step = Step::new(size * width);
        let input: Vec<_> = (0..size * width)
            .map(|i| ((i * i + size) % 251) as f32)
            .collect();
        Batch {
            expected: step.on_host(&input),
            step,
            input,
        }
    };
    let batches: Vec<_> = (1..=largest).map(batch).collect();
    let peak = batches[largest - 1].step.peak_bytes() as f64;
    Ok(Figures {
        unit: Unit::Bytes,
        ours: held(bench, batches.iter().rev()).context("largest first")?,
        baseline: ("peak live", Some(peak)),
        extras: vec![(
            "smallest first",
            held(bench, batches.iter()).context("smallest first")?,
        )],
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
