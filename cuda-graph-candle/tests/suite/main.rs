//! The crate's behaviour. Tests that need a GPU are ignored, and run with `--include-ignored`.

#[path = "../../examples/common/mod.rs"]
mod common;
#[path = "../../examples/generate/decoder.rs"]
mod decoder;
#[path = "../../examples/embed/encoder.rs"]
mod encoder;
#[path = "../../examples/generate/seeded.rs"]
mod seeded;

mod calls;
mod import;
mod kv_cache;
mod memory;
mod models;
mod refusals;
mod support;
