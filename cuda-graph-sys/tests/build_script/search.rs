//! The order of the search, and its failures.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::build::find::Found;
use crate::machine::{Machine, X86, assert_mentions};

#[test]
fn each_source_outranks_those_after_it() {
    let mut machine = Machine::new(X86);
    let mut version = 12000;
    let mut expect = |machine: &Machine, base: &str| {
        version += 10;
        machine.headers(base, version);
        assert_eq!(
            machine.toolkit().version.0,
            version,
            "{base} should have won"
        );
    };
    for base in [
        "usr",
        "opt/cuda",
        "usr/local/cuda-12.9",
        "usr/local/cuda-12.10",
        "usr/local/cuda",
    ] {
        expect(&machine, base);
    }

    machine.write(
        "bin/python3",
        &format!("#!/bin/sh\necho\necho '{}'", machine.path("site").display()),
    );
    fs::set_permissions(
        machine.path("bin/python3"),
        PermissionsExt::from_mode(0o755),
    )
    .unwrap();
    machine.set_path("PATH", "bin");
    expect(&machine, "site/nvidia/cu13");

    for (variable, root, base) in [
        (
            "VIRTUAL_ENV",
            "venv",
            "venv/lib/python3.12/site-packages/nvidia/cu13",
        ),
        ("PYTHONPATH", "extra", "extra/nvidia/cu13"),
        ("CONDA_PREFIX", "conda", "conda"),
    ] {
        machine.set_path(variable, root);
        expect(&machine, base);
    }

    machine.touch("sdk/bin/nvcc");
    machine.symlink("bin/nvcc", "sdk/bin/nvcc");
    expect(&machine, "sdk");

    for variable in [
        "CUDA_TOOLKIT_ROOT_DIR",
        "CUDA_ROOT",
        "CUDA_HOME",
        "CUDA_PATH",
    ] {
        machine.set_path(variable, variable);
        expect(&machine, variable);
    }
}

#[test]
fn a_wrong_variable_is_an_error_even_with_a_toolkit_elsewhere() {
    let mut machine = Machine::new(X86);
    machine.headers("usr/local/cuda", 13000);
    machine.set_path("CUDA_HOME", "typo");
    let header = machine.path("typo/include/cuda_runtime_api.h");
    assert_mentions(
        &machine.search().unwrap_err(),
        &["CUDA_HOME", header.to_str().unwrap()],
    );

    machine.variables.insert("CUDA_HOME", "cuda".into());
    assert_mentions(&machine.search().unwrap_err(), &["CUDA_HOME", "absolute"]);
}

#[test]
fn an_empty_variable_counts_as_unset() {
    let mut machine = Machine::new(X86);
    machine.headers("opt/cuda", 13000);
    machine.variables.insert("CUDA_PATH", "".into());
    assert_eq!(machine.toolkit().root, machine.path("opt/cuda"));
}

#[test]
fn a_toolkit_that_is_too_old_is_passed_over_unless_it_was_named() {
    let mut machine = Machine::new(X86);
    machine.headers("usr/local/cuda", 11080);
    let Ok(Found::Nothing(reasons)) = machine.search() else {
        panic!("11.8 was accepted")
    };
    assert_mentions(&reasons.concat(), &["usr/local/cuda", "11.8"]);

    machine.headers("opt/cuda", 12000);
    assert_eq!(machine.toolkit().root, machine.path("opt/cuda"));

    machine.set_path("CUDA_PATH", "usr/local/cuda");
    assert_mentions(
        &machine.search().unwrap_err(),
        &["11.8", "minimum is 12.0", "CUDA_GRAPH_NO_TOOLKIT"],
    );
}

#[test]
fn a_header_without_a_version_is_named() {
    let mut machine = Machine::new(X86);
    machine.touch("cuda/include/cuda_runtime_api.h");
    machine.set_path("CUDA_PATH", "cuda");
    assert_mentions(
        &machine.search().unwrap_err(),
        &["does not define CUDART_VERSION"],
    );
}

#[test]
fn every_link_on_the_way_to_the_toolkit_is_watched() {
    let mut machine = Machine::new(X86);
    machine.headers("usr/local/cuda-13.0", 13000);
    machine.symlink("etc/alternatives/cuda", "usr/local/cuda-13.0");
    machine.symlink("usr/local/cuda", "etc/alternatives/cuda");
    machine.set_path("CUDA_PATH", "usr/local/cuda/");
    let watched = machine.toolkit().watched_paths();
    for path in [
        "usr/local/cuda/include/cuda_runtime_api.h",
        "usr/local/cuda",
        "etc/alternatives/cuda",
    ] {
        // As text, since a trailing slash would make cargo look through the link.
        assert!(
            watched
                .iter()
                .any(|it| it.as_os_str() == machine.path(path)),
            "{path} is not in {watched:?}"
        );
    }
}

#[test]
fn a_named_toolkit_does_not_depend_on_other_variables() {
    let mut machine = Machine::new(X86);
    machine.headers("cuda", 13000);
    machine.set_path("CUDA_HOME", "cuda");
    machine.toolkit();
    assert_eq!(*machine.consulted.borrow(), ["CUDA_PATH", "CUDA_HOME"]);
}
