//! `cargo xtask`: the project's set-up, test and packaging commands.

mod kernels;
mod nvrtc;
mod shell;
mod wheels;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Compile each `kernels/*.cu` to the PTX file beside it
    Kernels {
        /// Write nothing, and fail if a PTX file is stale
        #[arg(long)]
        check: bool,
    },
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Kernels { check } => kernels::run(check),
    }
}
