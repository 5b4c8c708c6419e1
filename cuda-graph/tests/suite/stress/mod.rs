//! The promises under injected faults, racing threads and long runs.

mod closures;
mod handles;
mod injection;
mod races;
mod relatives;
mod soak;
mod trial;
mod workloads;

use std::io::Write;

use crate::rig::{Rig, test};

/// Runs a test in a process of its own, which is killed if it deadlocks.
#[track_caller]
fn test_with_deadline(body: impl FnOnce(&Rig) -> cuda_graph::Result<()>) {
    cuda_graph_sim::Child::new().run(|| test(body));
}

/// Prints past libtest's capture.
pub fn report(line: &str) {
    let line = format!("{line}\n");
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}
