//! The scratch that one graph holds: `scratch_layers` and `scratch_rising`.

use anyhow::Result;
use cuda_graph::Error;
use cuda_graph::prelude::*;
use cuda_graph_sys::{cudaMemcpyAsync, cudaMemcpyKind};

use super::shapes::{CELL, elements, one};
use crate::Bench;
use crate::measure::check;
use crate::model::{self, Start};
use crate::ours::Kernels;
use crate::report::Figures;

/// Each layer expands its weights into a temporary, and combines that with the last layer's output.
pub fn layers(bench: &Bench) -> Result<Figures> {
    let (layers, len, kernels) = (
        bench.size(80, 5),
        bench.size(4 << 20, 64),
        Kernels::load(bench)?,
    );
    let (stream, start) = (Stream::new(&bench.device)?, Start::new(layers + 1, CELL));
    let (weights, mut outputs) = (
        stream.upload(&start.0.concat())?,
        stream.upload(&start.0.concat())?,
    );
    let graph = Graph::record(&bench.device, |q| {
        for layer in 1..=layers {
            let (mut expanded, weights) = (q.scratch(len)?, weights.view(elements(&one(layer)))?);
            kernels.combine(q, &mut expanded, &weights, &weights)?;
            let (done, mut rest) = outputs.split_at_mut(layer * CELL)?;
            kernels.combine(
                q,
                &mut rest.view_mut(..CELL)?,
                &done.view(elements(&one(layer - 1)))?,
                &expanded,
            )?;
        }
        Ok(())
    })?;
    graph.instantiate()?.launch(&stream)?;
    let mut expected = start.0[0].clone();
    for weights in &start.0[1..] {
        // The temporary repeats after one cell.
        let expanded = model::combine(CELL, weights, weights);
        expected.extend(model::combine(
            CELL,
            &expected[expected.len() - CELL..],
            &expanded,
        ));
    }
    check(&[stream.download(&outputs)?], &[expected])?;
    Ok(Figures {
        ours: graph.memory().scratch as f64,
        baseline: ("peak live", Some((len * size_of::<f32>()) as f64)),
        extras: Vec::new(),
    })
}

/// Each temporary is longer than the last. A kernel fills it, and foreign work copies its last cell out.
pub fn rising(bench: &Bench) -> Result<Figures> {
    let (count, step) = (bench.size(64, 5), bench.size(64 << 10, CELL));
    let (stream, start) = (Stream::new(&bench.device)?, Start::new(count, CELL));
    let (inputs, mut outputs) = (
        stream.upload(&start.0.concat())?,
        stream.zeroed::<f32>(count * CELL)?,
    );
    let kernels = Kernels::load(bench)?;
    let graph = Graph::record(&bench.device, |q| {
        for nth in 0..count {
            let (len, cell) = ((nth + 1) * step, elements(&one(nth)));
            let (mut temporary, input) = (q.scratch::<f32>(len)?, inputs.view(cell.clone())?);
            kernels.combine(q, &mut temporary, &input, &input)?;
            let buffers = (outputs.view_mut(cell)?, temporary.view(len - CELL..)?);
            // SAFETY: it copies one cell from one of its buffers to the other, on the given stream.
            unsafe {
                q.foreign(buffers, |stream, (to, from)| {
                    let (bytes, kind) =
                        (CELL * size_of::<f32>(), cudaMemcpyKind::cudaMemcpyDefault);
                    let status = cudaMemcpyAsync(to.cast(), from.cast(), bytes, kind, stream);
                    Error::check_cuda("cudaMemcpyAsync", status.0 as _)
                })
            }?;
        }
        Ok(())
    })?;
    graph.instantiate()?.launch(&stream)?;
    let expected = start
        .0
        .iter()
        .flat_map(|input| model::combine(CELL, input, input));
    check(&[stream.download(&outputs)?], &[expected.collect()])?;
    Ok(Figures {
        ours: graph.memory().scratch as f64,
        baseline: ("peak live", Some((count * step * size_of::<f32>()) as f64)),
        extras: Vec::new(),
    })
}
