//! The crate's behaviour. With the feature `cuda`, most tests run on the simulator if there is no GPU. Tests
//! that need a real one are ignored, and run with `--include-ignored`.

#[path = "../../examples/common/mod.rs"]
mod common;
#[path = "../../examples/fixed_shapes/decoder.rs"]
mod decoder;
#[path = "../../examples/embed/encoder.rs"]
mod encoder;
#[path = "../../examples/common/seeded.rs"]
mod seeded;
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
#[path = "../../examples/generate/stock.rs"]
mod stock;

#[cfg(feature = "cuda")]
mod custom;
#[cfg(feature = "cuda")]
mod encoders;
mod graphed;
#[cfg(feature = "cuda")]
mod made_up;
#[cfg(feature = "cuda")]
mod simulated;
mod support;
mod traced;
#[cfg(feature = "cuda")]
mod unwrapped;
