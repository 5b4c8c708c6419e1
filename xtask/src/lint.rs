//! `cargo xtask lint`: rustfmt, the layers, clippy, also for Windows, and rustdoc.

use anyhow::Result;

use crate::setup::{Needs, Setup};
use crate::shell::{Run, heading, workspace};
use crate::{layers, windows};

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
    heading("clippy for Windows");
    windows::check()?;
    heading("rustdoc");
    setup
        .cargo("doc --workspace --lib --all-features --no-deps")
        .env("RUSTDOCFLAGS", "-D warnings")
        .run()?;

    heading("clippy on cuda-graph-sys in load mode, without `intercept`");
    Setup::without_toolkit()
        .cargo("clippy -p cuda-graph-sys --all-targets -- -D warnings")
        .run()
}
