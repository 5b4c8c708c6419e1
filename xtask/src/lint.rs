//! `cargo xtask lint`: rustfmt, the layers, clippy, also for Windows, rustdoc and the public API.

use anyhow::Result;

use crate::setup::{Needs, Setup};
use crate::shell::{Run, heading, workspace};
use crate::{api, layers, windows};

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
    api::document(&setup)?;
    heading("the public API");
    api::compare(true)?;

    heading("clippy on cuda-graph-sys in load mode, without `intercept`");
    Setup::without_toolkit()
        .cargo("clippy -p cuda-graph-sys --all-targets -- -D warnings")
        .run()
}
