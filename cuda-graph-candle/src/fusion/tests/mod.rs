//! The tests that need to look inside. Those that compare results are in `tests/suite/graphed/fusion.rs`.

mod passes;
pub(super) mod verdicts;
