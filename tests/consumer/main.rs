//! C and CUDA code, compiled by `build.rs`, working with the safe crate.

#[cfg(native)]
mod c_code;
#[cfg(nvcc)]
mod cuda_code;
#[cfg(native)]
mod linking;

#[cfg(not(native))]
mod c_code {
    #[test]
    #[ignore = "needs a CUDA toolkit and libclang"]
    fn not_built() {
        panic!("native/graphs.c was not compiled");
    }
}

#[cfg(not(nvcc))]
mod cuda_code {
    #[test]
    #[ignore = "needs a CUDA toolkit with nvcc, and libclang"]
    fn not_built() {
        panic!("native/axpy.cu was not compiled");
    }
}

#[test]
fn the_readmes_example_is_the_one_that_is_run() {
    let (_, example) = include_str!("../../cuda-graph/examples/readme.rs")
        .split_once("\n\n")
        .unwrap();
    assert!(include_str!("../../README.md").contains(example));
}
