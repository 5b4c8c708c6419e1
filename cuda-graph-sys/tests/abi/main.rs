//! Has the C compiler confirm what rustc believes about the runtime's types and constants.

#[cfg(generated)]
mod checks;
#[cfg(generated)]
#[path = "../common/mod.rs"]
mod common;
#[cfg(generated)]
mod probe;

#[cfg(not(generated))]
#[test]
#[ignore = "needs a CUDA toolkit and libclang"]
fn not_built() {
    panic!("the bindings are the snapshot, so there are no headers to compare them with");
}
