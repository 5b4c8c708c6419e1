//! Generates the header, and checks that the committed one is current.

use std::path::PathBuf;
use std::{env, fs};

#[test]
fn the_header_is_current() {
    let root = PathBuf::from(env::var_os("CARGO_MANIFEST_DIR").expect("cargo runs the test"));
    let mut generated = Vec::new();
    cbindgen::Builder::new()
        .with_config(cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap())
        .with_src(root.join("src/lib.rs"))
        .generate()
        .unwrap()
        .write(&mut generated);
    let path = root.join("include/cuda_graph.h");
    if env::var_os("CUDA_GRAPH_WRITE_HEADER").is_some() {
        fs::write(&path, &generated).unwrap();
    }
    assert!(
        fs::read(&path).unwrap() == generated,
        "the header is stale; run `CUDA_GRAPH_WRITE_HEADER=1 cargo test -p cuda-graph-capi --lib`"
    );
}
