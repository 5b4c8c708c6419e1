//! Sees what `cuda-graph` passes on, as a crate that does not depend on `cuda-graph-sys`.

use std::env;
use std::path::Path;

fn main() {
    let passed_on = |key| env::var(format!("DEP_CUDA_GRAPH_{key}")).expect(key);
    let include = passed_on("INCLUDE");
    assert!(env::split_paths(&include).any(|dir| dir.join("cuda_runtime_api.h").is_file()));
    assert!(Path::new(&passed_on("LIB_DIR")).starts_with(passed_on("ROOT")));
    println!("cargo::rustc-env=BUILT=CUDA {} by {}", passed_on("VERSION"), passed_on("LINK"));
}
