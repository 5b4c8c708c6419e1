//! States each belief as a C expression, and compiles it as a static assertion.

use std::process::Command;
use std::{env, fs};

use cuda_graph_sys::*;

use crate::common::{c_compiler, output};
use crate::probe;

/// Runs the C compiler with `flags` over the runtime's header followed by `body`.
fn compile(flags: &[&str], body: &str) -> Result<String, String> {
    let dir = tempfile::tempdir().unwrap();
    let source = dir.path().join("abi.c");
    fs::write(
        &source,
        format!("#include <stddef.h>\n#include <cuda_runtime_api.h>\n{body}"),
    )
    .unwrap();
    let mut compiler = c_compiler();
    for include in env::split_paths(env!("CUDA_GRAPH_SYS_INCLUDE")) {
        compiler.arg("-I").arg(include);
    }
    output(compiler.args(flags).arg(source))
}

fn confirm<T: AsRef<str>>(facts: impl IntoIterator<Item = T>) -> Result<String, String> {
    let assertion = |fact: T| format!("_Static_assert({0}, {0:?});\n", fact.as_ref());
    compile(
        &["-fsyntax-only", "-w"],
        &facts.into_iter().map(assertion).collect::<String>(),
    )
}

fn assert_confirmed<T: AsRef<str>>(facts: impl IntoIterator<Item = T>) {
    if let Err(errors) = confirm(facts) {
        panic!("the C compiler disagrees:\n{errors}");
    }
}

#[test]
fn a_wrong_belief_is_caught() {
    let errors = confirm(["sizeof(struct dim3) == 16"]).unwrap_err();
    assert!(errors.contains("sizeof(struct dim3) == 16"), "{errors}");
}

#[test]
fn every_size_alignment_offset_and_constant_agrees() {
    let header = compile(&["-E", "-P", "-D__attribute__(x)="], "").unwrap();
    let dir = tempfile::tempdir().unwrap();
    let (source, program) = (dir.path().join("probe.rs"), dir.path().join("probe"));
    fs::write(&source, probe::program(&header)).unwrap();
    let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()));
    output(
        rustc
            .arg("--edition=2024")
            .arg(source)
            .arg("-o")
            .arg(&program),
    )
    .unwrap_or_else(|errors| panic!("{errors}"));
    let facts = output(&mut Command::new(program)).unwrap();

    for covered in [
        "_Alignof(struct cudaKernelNodeParams)",
        "offsetof(struct cudaMemLocation, id)",
        "offsetof(union cudaLaunchAttributeValue, clusterDim.z)",
        "(cudaErrorStreamCaptureInvalidated)",
        "(CUDART_VERSION)",
    ] {
        assert!(facts.contains(covered), "the probe missed {covered}");
    }
    assert_confirmed(facts.lines());
}

#[test]
fn constants_written_by_hand_agree() {
    assert_confirmed([
        format!("(size_t)cudaStreamLegacy == {}", cudaStreamLegacy.addr()),
        format!(
            "(size_t)cudaStreamPerThread == {}",
            cudaStreamPerThread.addr()
        ),
        format!("cudaCpuDeviceId == {cudaCpuDeviceId}"),
        format!("cudaInvalidDeviceId == {cudaInvalidDeviceId}"),
    ]);
}

#[test]
fn type_aliases_written_by_hand_agree() {
    macro_rules! same_type {
        ($($alias:ident),*) => {[$({
            // The C typedef's name is the last part of the name that Rust resolves the alias to.
            let name = std::any::type_name::<$alias>().rsplit("::").next().unwrap();
            format!("__builtin_types_compatible_p({}, {name})", stringify!($alias))
        }),*]};
    }
    assert_confirmed(same_type!(
        cudaStreamAttrID,
        cudaStreamAttrValue,
        cudaKernelNodeAttrID,
        cudaKernelNodeAttrValue
    ));
}

#[test]
fn the_location_accessors_reach_the_id_field() {
    let location = compat::device_location(77);
    assert_eq!(
        location.type_,
        cudaMemLocationType::cudaMemLocationTypeDevice
    );
    assert_eq!(compat::location_id(&location), 77);
    // SAFETY: the struct is two `int`s, with no padding.
    let words: [i32; 2] = unsafe { std::mem::transmute(location) };
    let offset = size_of::<i32>() * words.iter().position(|&word| word == 77).unwrap();
    assert_confirmed([
        format!("offsetof(struct cudaMemLocation, id) == {offset}"),
        "sizeof(((struct cudaMemLocation *)0)->id) == sizeof(int)".into(),
    ]);
}

#[cfg(cuda_12_2)]
#[test]
fn the_kernel_accessors_reach_the_func_field() {
    let func = std::ptr::without_provenance_mut(0x1234);
    let mut params = cudaKernelNodeParamsV2::default();
    compat::set_kernel_node_func(&mut params, func);
    assert_eq!(compat::kernel_node_func(&params), func);
    // SAFETY: the struct's first word is a pointer, and was initialised by `default`.
    let first_word = unsafe { (&raw const params).cast::<usize>().read() };
    assert_eq!(first_word, func.addr());
    assert_confirmed(["offsetof(struct cudaKernelNodeParamsV2, func) == 0"]);
}
