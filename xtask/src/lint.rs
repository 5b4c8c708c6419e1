//! `cargo xtask lint`: rustfmt, the layers, clippy and rustdoc.

use anyhow::Result;

use crate::layers;
use crate::setup::{Needs, Setup};
use crate::shell::{Run, heading, workspace};

pub fn run() -> Result<()> {
    let setup = Setup::for_this_machine(Needs::Nvcc)?;
    heading("rustfmt");
    setup.cargo("fmt --all --check").run()?;

    heading("layers");
    layers::check(&workspace().join("cuda-graph/src"))?;

    heading("clippy");
    setup
        .cargo("clippy --workspace --all-targets --all-features -- -D warnings")
        .run()?;
    heading("rustdoc");
    (setup.cargo("doc --workspace --exclude xtask --all-features --no-deps"))
        .env("RUSTDOCFLAGS", "-D warnings")
        .run()?;

    heading("clippy on cuda-graph-sys in load mode, without `intercept`");
    Setup::without_toolkit()
        .cargo("clippy -p cuda-graph-sys --all-targets -- -D warnings")
        .run()
}
