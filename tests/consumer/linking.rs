//! C and Rust see one toolkit and one runtime. No GPU is needed.

use cuda_graph_consumer::consumer_header_version;
use cuda_graph_sys::CUDART_VERSION;

#[test]
fn c_and_rust_were_built_from_the_same_headers() {
    // SAFETY: the function has no precondition.
    let in_c = unsafe { consumer_header_version() };
    assert_eq!(in_c.unsigned_abs(), CUDART_VERSION);
}

#[cfg(target_os = "linux")]
#[test]
fn the_process_holds_one_runtime_of_the_toolkits_version() {
    use std::collections::BTreeSet;

    let versions = cuda_graph::versions();
    assert_eq!(versions.runtime, Some(versions.toolkit));

    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let files = maps
        .lines()
        .filter_map(|line| line.find('/').map(|start| &line[start..]));
    let shared: BTreeSet<_> = files.filter(|file| file.contains("libcudart.so")).collect();
    let expected = if cuda_graph_sys::build_info::LINK == "static" {
        0
    } else {
        1
    };
    assert_eq!(shared.len(), expected, "{shared:?}");
}
