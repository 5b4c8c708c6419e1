//! Writes a run to a folder, for reference.py. Arrays are raw, in this machine's byte order.

use std::path::Path;

use cuda_graph::Stream;
use cuda_graph::bytemuck::cast_slice;

use crate::common::Checked;
use crate::config::{Config, Weights};
use crate::model::Model;

/// Writes `tokens`, with the logits of one more eager run and all that it takes to recompute them.
pub fn write(
    folder: &Path,
    stream: &mut Stream,
    config: &'static Config,
    weights: &Weights,
    tokens: &[u32],
) -> Checked {
    let save = |name: &str, bytes: &[u8]| {
        std::fs::create_dir_all(folder)
            .and_then(|()| std::fs::write(folder.join(name), bytes))
            .map_err(|why| format!("cannot write {name} in {}: {why}", folder.display()))
    };
    let shape = serde_json::json!({
        "layers": config.layers,
        "heads": config.heads,
        "width": config.width,
        "hidden": config.hidden,
        "vocabulary": config.vocabulary,
        "lengths": config.lengths,
        "prompts": config.prompts(),
    });
    save("config.json", shape.to_string().as_bytes())?;
    for (name, values) in weights {
        save(&format!("{name}.f32"), cast_slice(values))?;
    }
    save("tokens.u32", cast_slice(tokens))?;

    let mut logits: Vec<f32> = Vec::new();
    Model::new(stream, config, weights)?.generate(stream, |model, stream, step| {
        let rows = model.step(&mut stream.queue(), step)?;
        let live = rows
            .data
            .view(..config.live(step.position) * config.vocabulary)?;
        logits.extend(stream.download(&live)?);
        Ok(())
    })?;
    Ok(save("logits.f32", cast_slice(&logits))?)
}
