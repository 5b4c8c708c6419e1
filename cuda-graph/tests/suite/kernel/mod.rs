//! Modules and kernels as people write them: structs, variables, clusters, and checking their launches.

mod arguments;
mod checked;
mod globals;
mod modules;
mod structs;
mod tuning;

#[cfg(not(feature = "nvrtc"))]
#[test]
#[ignore = "needs NVRTC, and the feature `nvrtc`"]
fn not_built() {
    panic!("tests/compile.rs was not compiled");
}
