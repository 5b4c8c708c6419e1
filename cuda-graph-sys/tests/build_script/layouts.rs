//! Each way in which a toolkit is packaged.

use crate::machine::{ARM, Machine, WINDOWS, X86, assert_mentions};

/// NVIDIA's Linux installer, with one entry in `targets/` for each of `platforms`.
fn installer(triple: &str, platforms: &[&str]) -> Machine {
    let machine = Machine::new(triple);
    for platform in platforms {
        let base = format!("usr/local/cuda/targets/{platform}");
        machine.headers(&base, 12080);
        machine.touch(&format!("{base}/lib/libcudart_static.a"));
    }
    for (link, folder) in [("include", "include"), ("lib64", "lib")] {
        let to = format!("usr/local/cuda/targets/{}/{folder}", platforms[0]);
        machine.symlink(&format!("usr/local/cuda/{link}"), &to);
    }
    machine.touch("usr/local/cuda/bin/nvcc");
    machine
}

#[test]
fn the_installers_platform_is_chosen_by_the_target() {
    for (triple, platforms, expected) in [
        (X86, ["x86_64-linux", "sbsa-linux"], "x86_64-linux"),
        (ARM, ["x86_64-linux", "sbsa-linux"], "sbsa-linux"),
        (ARM, ["x86_64-linux", "aarch64-linux"], "aarch64-linux"),
    ] {
        let machine = installer(triple, &platforms);
        let toolkit = machine.toolkit();
        let base = machine.path("usr/local/cuda/targets").join(expected);
        assert_eq!(toolkit.include, [base.join("include")]);
        assert_eq!(toolkit.lib_dir, Some(base.join("lib")));
        assert_eq!(toolkit.nvcc, Some(machine.path("usr/local/cuda/bin/nvcc")));
        assert_eq!(toolkit.version.to_string(), "12.8");
    }
}

#[test]
fn the_hosts_libraries_are_not_offered_to_another_target() {
    let mut machine = installer(ARM, &["x86_64-linux"]);
    machine.set_path("CUDA_PATH", "usr/local/cuda");
    assert_mentions(
        &machine.search().unwrap_err(),
        &["targets/sbsa-linux/include"],
    );
}

#[test]
fn conda_keeps_its_headers_under_targets_and_its_stubs_are_ignored() {
    let mut machine = Machine::new(X86);
    machine.headers("env/targets/x86_64-linux", 13000);
    machine.touch("env/include/zlib.h");
    machine.touch("env/targets/x86_64-linux/lib/stubs/libcudart.so.13");
    machine.set_path("CONDA_PREFIX", "env");
    let toolkit = machine.toolkit();
    assert_eq!(
        toolkit.include,
        [machine.path("env/targets/x86_64-linux/include")]
    );
    assert_eq!((toolkit.lib_dir, toolkit.shared_library), (None, None));
}

#[test]
fn distributions_use_a_multiarch_folder() {
    for (triple, folder) in [
        (X86, "usr/lib/x86_64-linux-gnu"),
        (ARM, "usr/lib/aarch64-linux-gnu"),
    ] {
        let machine = Machine::new(triple);
        machine.headers("usr", 12000);
        machine.touch("usr/lib64/ld-linux.so");
        machine.touch("usr/lib/x86_64-linux-gnu/libcudart.so.12");
        machine.touch("usr/lib/aarch64-linux-gnu/libcudart.so.12");
        assert_eq!(machine.toolkit().lib_dir, Some(machine.path(folder)));
    }
}

#[test]
fn cuda_12_wheels_are_found_from_any_of_their_folders() {
    for root in ["site", "site/nvidia", "site/nvidia/cuda_runtime/"] {
        let mut machine = Machine::new(X86);
        machine.runtime_header("site/nvidia/cuda_runtime", 12090);
        machine.touch("site/nvidia/cuda_nvcc/include/crt/host_defines.h");
        machine.touch("site/nvidia/cuda_runtime/lib/libcudart.so.12");
        machine.set_path("CUDA_PATH", root);
        let (toolkit, wheels) = (machine.toolkit(), machine.path("site/nvidia"));
        assert_eq!(
            toolkit.include,
            ["cuda_runtime/include", "cuda_nvcc/include"].map(|dir| wheels.join(dir))
        );
        assert_eq!(
            toolkit.shared_library,
            Some(wheels.join("cuda_runtime/lib/libcudart.so.12"))
        );
        assert_eq!(toolkit.nvcc, None);
    }
}

#[test]
fn the_newest_wheels_win_even_of_an_unknown_release() {
    let mut machine = Machine::new(X86);
    machine.headers("site/nvidia/cuda_runtime", 12090);
    machine.headers("site/nvidia/cu13", 13000);
    machine.headers("site/nvidia/cu14", 14020);
    machine.touch("site/nvidia/cu14/lib/libcudart.so.14");
    machine.touch("site/nvidia/cu14/bin/nvcc");
    machine.set_path("CUDA_PATH", "site");
    let toolkit = machine.toolkit();
    assert_eq!(toolkit.version.to_string(), "14.2");
    assert_eq!(toolkit.lib_dir, Some(machine.path("site/nvidia/cu14/lib")));
    assert_eq!(
        toolkit.nvcc,
        Some(machine.path("site/nvidia/cu14/bin/nvcc"))
    );
}

#[test]
fn a_runtime_wheel_alone_names_the_wheel_that_completes_it() {
    for (base, version, wheel) in [
        ("site/nvidia/cuda_runtime", 12080, "nvidia-cuda-nvcc-cu12"),
        ("site/nvidia/cu13", 13000, "nvidia-cuda-crt"),
    ] {
        let mut machine = Machine::new(X86);
        machine.runtime_header(base, version);
        machine.set_path("CUDA_PATH", "site");
        assert_mentions(
            &machine.search().unwrap_err(),
            &["crt/host_defines.h", wheel],
        );
    }
}

#[test]
fn the_windows_installers_newest_release_is_found() {
    let machine = Machine::new(WINDOWS);
    let cuda = "Program Files/NVIDIA GPU Computing Toolkit/CUDA";
    machine.headers(&format!("{cuda}/v12.9"), 12090);
    machine.headers(&format!("{cuda}/v13.0"), 13000);
    for file in [
        "lib/x64/cudart.lib",
        "bin/x64/cudart64_13.dll",
        "bin/nvcc.exe",
    ] {
        machine.touch(&format!("{cuda}/v13.0/{file}"));
    }
    let (toolkit, root) = (machine.toolkit(), machine.path(cuda).join("v13.0"));
    assert_eq!(toolkit.lib_dir, Some(root.join("lib/x64")));
    assert_eq!(
        toolkit.shared_library,
        Some(root.join("bin/x64/cudart64_13.dll"))
    );
    assert_eq!(toolkit.nvcc, Some(root.join("bin/nvcc.exe")));
}

#[test]
fn conda_and_wheels_are_found_on_windows() {
    for (variable, base) in [
        ("CONDA_PREFIX", "env/Library"),
        ("VIRTUAL_ENV", "env/Lib/site-packages/nvidia/cuda_runtime"),
    ] {
        let mut machine = Machine::new(WINDOWS);
        machine.headers(base, 12080);
        machine.touch(&format!("{base}/bin/cudart64_12.dll"));
        machine.set_path(variable, "env");
        assert_eq!(
            machine.toolkit().shared_library,
            Some(machine.path(base).join("bin/cudart64_12.dll"))
        );
    }
}
