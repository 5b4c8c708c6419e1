//! Greedy decoding with a small transformer. The step is written once, in model.rs, and runs eagerly,
//! by capturing it anew to update a graph, and through a `GraphManager`, with the same tokens.
//!
//! The position and the length of the caches change on every step, and the batch shrinks as sequences finish.
//!
//! - `--dump FOLDER` writes the model and its logits. `python reference.py FOLDER` then checks them
//!   against PyTorch, and times PyTorch on the same work.
//! - `--trace FILE` writes the time of each node in one step, for ui.perfetto.dev. It needs a GPU.

#[path = "../common/mod.rs"]
mod common;
mod config;
mod cpu;
mod dump;
mod model;
mod ops;

use std::collections::hash_map::{Entry, HashMap};
use std::path::PathBuf;

use common::Checked;
use cuda_graph::Result;
use cuda_graph::prelude::*;
use model::{Model, Step};

/// A way to issue one step.
type Way<'a> = &'a mut dyn FnMut(&mut Model, &mut Stream, Step) -> Result<()>;

fn main() -> std::process::ExitCode {
    cpu::register_twins();
    common::run(decode)
}

fn decode(device: &Device) -> Checked {
    let options = Options::parse()?;
    let config = common::size(&config::FULL, &config::TINY);
    let weights = config.weights();
    let parameters: usize = weights.values().map(Vec::len).sum();
    println!(
        "{} layers, {parameters} parameters, sequences of {:?} tokens",
        config.layers, config.lengths
    );

    // One call to CUDA for each kernel.
    let eager: Way = &mut |model, stream, step| model.step(&mut stream.queue(), step).map(drop);

    // The usual way with graphs: capture every step, and update the exec of its bucket.
    let mut execs = HashMap::<usize, GraphExec>::new();
    let recapture: Way = &mut |model, stream, step| {
        let graph = stream.capture(|q| model.step(q, step))?;
        match execs.entry(step.batch) {
            Entry::Occupied(exec) => exec.get().update(&graph)?,
            Entry::Vacant(slot) => drop(slot.insert(graph.instantiate()?)),
        }
        execs[&step.batch].launch(stream)
    };

    // The manager finds the nodes that take the position or a longer view of a cache, and patches only those.
    let graphs = GraphManager::<usize>::new(device)?;
    let managed: Way = &mut |model, stream, step| {
        graphs
            .run(&step.batch, stream, |q| model.step(q, step))
            .map(drop)
    };

    let mut stream = Stream::new(device)?;
    let mut table = common::Table::default();
    let mut expected = None;
    for (name, way) in [
        ("eager", eager),
        ("re-capture and update", recapture),
        ("manager", managed),
    ] {
        // A model of its own, so that no way finds the cache filled by another.
        let mut model = Model::new(&stream, config, &weights)?;
        let mut runs = Vec::new();
        let time = common::time(device, || {
            runs.push(model.generate(&mut stream, &mut *way)?);
            Ok(())
        })?;
        let expected = expected.get_or_insert_with(|| runs[0].clone());
        let count = expected.len();
        let rate = time.map_or_else(String::new, |time| {
            format!("{:6.0} tokens/s  ", count as f64 / time.as_secs_f64())
        });
        table.row(
            name,
            time,
            &format!("{rate}{count} tokens, ending {:?}", &runs[0][count - 4..]),
        );
        common::ensure(runs.iter().all(|run| run == expected), "the tokens differ")?;
    }
    let tokens = expected.unwrap_or_default();
    common::ensure(
        tokens.iter().any(|&token| token != tokens[0]),
        "the model gives only one token",
    )?;
    println!("All three give the same tokens.\n\n{}", graphs.stats()?);

    if let Some(folder) = options.dump {
        dump::write(&folder, &mut stream, config, &weights, &tokens)?;
    }
    if let Some(file) = options.trace {
        let exec = graphs
            .get(&config.lengths.len())
            .ok_or("the full batch has no graph")?;
        std::fs::write(&file, exec.profile(&stream)?.to_chrome_trace())
            .map_err(|why| format!("cannot write {}: {why}", file.display()))?;
    }
    Ok(())
}

#[derive(Default)]
struct Options {
    dump: Option<PathBuf>,
    trace: Option<PathBuf>,
}

impl Options {
    fn parse() -> Checked<Self> {
        let (mut options, mut args) = (Self::default(), std::env::args_os().skip(1));
        while let Some(flag) = args.next() {
            match (flag.to_str(), args.next()) {
                (Some("--dump"), Some(folder)) => options.dump = Some(folder.into()),
                (Some("--trace"), Some(file)) => options.trace = Some(file.into()),
                _ => {
                    return Err(format!(
                        "cannot use {flag:?}: the options are --dump FOLDER and --trace FILE"
                    )
                    .into());
                }
            }
        }
        let is_fake = options.trace.is_some() && cuda_graph_sim::is_simulated();
        common::ensure(!is_fake, "--trace measures times, so it needs a GPU")?;
        Ok(options)
    }
}
