//! Real models through this crate, beside plain candle and PyTorch.
//!
//! The ways take turns in one process, and every result is compared bit for bit with plain candle's.

#[allow(dead_code, reason = "the rest is for the examples")]
#[path = "../../examples/common/mod.rs"]
mod common;
#[allow(dead_code, reason = "the rest is for the example")]
#[path = "../../examples/fixed_shapes/decoder.rs"]
mod decoder;
#[allow(dead_code, reason = "the rest is for the example")]
#[path = "../../examples/embed/encoder.rs"]
mod encoder;
#[path = "../../tests/suite/encoders.rs"]
mod encoders;
mod fused;
mod graphed;
#[allow(dead_code, reason = "the rest is for the tests")]
#[path = "../../tests/suite/made_up.rs"]
mod made_up;
mod models;
mod pool;
#[path = "../../examples/common/seeded.rs"]
mod seeded;
#[path = "../../examples/generate/stock.rs"]
mod stock;
mod timing;
mod traced;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use candle_core::Device;
use clap::Parser;

const GROUPS: [&str; 6] = [
    "fused", "stock", "serving", "lengths", "decoders", "families",
];

/// Measures candle models on a GPU
#[derive(Parser)]
struct Args {
    /// Measure only these groups of rows
    #[arg(value_parser = GROUPS, default_values = GROUPS)]
    groups: Vec<String>,
    /// The file that in_pytorch.py has written on this machine
    #[arg(long)]
    pytorch: Option<PathBuf>,
    /// Also write a line for each row to this file: id, ratio, ours, baseline
    #[arg(long)]
    tsv: Option<PathBuf>,
    /// `cargo bench` passes this
    #[arg(long, hide = true)]
    bench: bool,
}

/// Which way a row's ratio is taken, and its target if it has one.
#[derive(Clone, Copy)]
enum Ratio {
    /// The baseline over ours, which should be at least this.
    Gain(Option<f64>),
    /// Ours over the baseline, which should be at most this.
    Cost(Option<f64>),
}

/// Prints a row, and returns its line for the file.
fn row(id: &str, [ours, baseline]: [f64; 2], ratio: Ratio) -> String {
    let value = match ratio {
        Ratio::Gain(_) => baseline / ours,
        Ratio::Cost(_) => ours / baseline,
    };
    let verdict = match ratio {
        Ratio::Gain(Some(least)) if value >= least => format!("at least {least}"),
        Ratio::Gain(Some(least)) => format!("at least {least}: MISSED"),
        Ratio::Cost(Some(most)) if value <= most => format!("at most {most}"),
        Ratio::Cost(Some(most)) => format!("at most {most}: MISSED"),
        Ratio::Gain(None) | Ratio::Cost(None) => "none".into(),
    };
    println!("{id:<22}{ours:>10.0}{baseline:>10.0}{value:>8.3}  {verdict}");
    format!("{id}\t{value:.4}\t{ours:.4}\t{baseline:.4}\n")
}

fn main() -> Result<()> {
    let args = Args::parse();
    ensure!(!cfg!(debug_assertions), "a debug build is not worth timing");
    let pytorch = match &args.pytorch {
        Some(path) => serde_json::from_slice(&std::fs::read(path)?)?,
        None => fused::PyTorch::new(),
    };
    fastrand::seed(1);
    let device = &Device::new_cuda(0)?;
    let mut tsv = format!(
        "# {}, {}\n",
        cuda_graph::Device::new(0)?.name(),
        cuda_graph::versions()
    );
    print!("{tsv}");
    println!("# Times are in microseconds, and memory in KiB.");
    println!(
        "{:<22}{:>10}{:>10}{:>8}  target",
        "row", "ours", "baseline", "ratio"
    );

    for group in &args.groups {
        tsv += &match group.as_str() {
            "fused" => fused::rows(device, &pytorch)?,
            "stock" => fused::stock_rows(device)?,
            "serving" => graphed::rows(device)?,
            "lengths" => traced::length_rows(device)?,
            "families" => traced::family_rows(device)?,
            _ => traced::decoder_rows(device)?,
        };
    }
    Ok(args.tsv.map_or(Ok(()), |path| std::fs::write(path, tsv))?)
}
