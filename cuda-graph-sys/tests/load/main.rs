//! Load mode against runtimes that are absent, incomplete or of another version.

#[cfg(all(load, unix))]
#[path = "../common/mod.rs"]
mod common;
#[cfg(all(load, unix))]
mod fake_runtimes;

#[cfg(not(all(load, unix)))]
#[test]
#[ignore = "needs CUDA_GRAPH_LINK=load, on Unix"]
fn not_built() {
    panic!("this build does not load the runtime");
}
