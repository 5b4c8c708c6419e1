//! Loading PTX, cubins and fatbins.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use cuda_graph::prelude::*;
use cuda_graph::{ErrorKind, Result, limits};
use cuda_graph_sim::kernels::{BASIC, GLOBALS};
use cuda_graph_sim::{Child, Fault};

use crate::rig::{Rig, test};
use crate::support::*;

fn load(rig: &Rig, image: impl AsRef<[u8]>) -> Result<Module> {
    // SAFETY: every image here is text, what nvcc wrote, or the start of that.
    unsafe { Module::load(&rig.device, image) }
}

fn load_file(rig: &Rig, path: &Path) -> Result<Module> {
    // SAFETY: as in `load`.
    unsafe { Module::load_file(&rig.device, path) }
}

#[track_caller]
fn assert_runs(rig: &Rig, module: Module) -> Result<()> {
    let (stream, multiply) = (rig.stream(), module.kernel("mul_scalar")?);
    drop(module);
    rig.device.collect()?;
    let mut x = stream.upload(&[2u32, 3])?;
    // SAFETY: the kernel writes the two elements.
    unsafe {
        stream
            .queue()
            .launch(&multiply, multiply.config_for(2, 0)?, (&mut x, 7u32, 2u32))
    }?;
    assert_eq!(stream.download(&x)?, [14, 21]);
    Ok(())
}

/// A temporary folder that holds `basic.ptx`.
struct Folder(PathBuf);

impl Folder {
    /// Only one can exist at a time, which `test` sees to.
    fn new() -> Self {
        let path = env::temp_dir().join(format!("cuda-graph modulé {}", std::process::id()));
        fs::create_dir_all(&path).unwrap();
        fs::write(path.join("basic.ptx"), BASIC).unwrap();
        Self(path)
    }

    /// Has nvcc turn the PTX into a `format` for `device`.
    fn compile(&self, format: &str, flags: &[&str], device: Device) -> PathBuf {
        let installed = [
            env::var_os("CUDA_PATH").map(PathBuf::from),
            Some("/usr/local/cuda".into()),
        ];
        let mut candidates = installed
            .into_iter()
            .flatten()
            .map(|root| root.join("bin/nvcc"));
        let nvcc = candidates
            .find(|path| path.exists())
            .unwrap_or("nvcc".into());
        let (major, minor) = device.compute_capability();
        let output = Command::new(nvcc)
            .args([
                &format!("--{format}"),
                &format!("-arch=sm_{major}{minor}"),
                "basic.ptx",
                "-o",
                format,
            ])
            .args(flags)
            .current_dir(&self.0)
            .output()
            .expect("nvcc is under neither CUDA_PATH nor PATH");
        assert!(output.status.success(), "{output:?}");
        self.0.join(format)
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        fs::remove_dir_all(&self.0).unwrap_or_default();
    }
}

#[test]
fn ptx_loads_however_an_editor_or_a_compiler_saved_it() {
    let crlf = BASIC.replace('\n', "\r\n");
    test(|rig| {
        let saved = [
            format!("\u{feff}{crlf}\0"),
            crlf,
            format!("{BASIC}\0\0"),
            BASIC.trim_end().into(),
        ];
        saved
            .into_iter()
            .try_for_each(|ptx| assert_runs(rig, load(rig, ptx)?))
    });
}

#[test]
fn files_load_and_their_errors_name_the_path() {
    test(|rig| {
        let folder = Folder::new();
        assert_runs(rig, load_file(rig, &folder.0.join("basic.ptx"))?)?;
        fails(
            load_file(rig, &folder.0.join("absent.ptx")),
            ErrorKind::Module,
            "absent.ptx",
        );
        fails(load_file(rig, &folder.0), ErrorKind::Module, "modulé");
        let path = folder.0.join("odd.ptx");
        let file = fs::File::create(&path).unwrap();
        fails(
            load_file(rig, &path),
            ErrorKind::Module,
            "odd.ptx: the module is empty",
        );
        file.set_len(limits::MAX_MODULE_BYTES as u64 + 1).unwrap();
        fails(load_file(rig, &path), ErrorKind::LimitExceeded, "odd.ptx");
        Ok(())
    });
}

#[test]
fn truncated_ptx_is_refused_with_the_compilers_log() {
    test(|rig| {
        let error = fails(
            load(rig, &BASIC[..BASIC.rfind("ret;").unwrap()]),
            ErrorKind::Module,
            "the compiler says",
        );
        assert!(error.call().is_some() && error.code().is_some());
        assert_usable(rig, &mut rig.stream())
    });
}

#[test]
fn what_is_not_a_module_is_refused() {
    test(|rig| {
        let utf16: Vec<u8> = "\u{feff}.version"
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        fails(load(rig, utf16), ErrorKind::Module, "UTF-16");
        fails(
            load(rig, BASIC.replacen(".entry", "\0", 1)),
            ErrorKind::Module,
            "NUL",
        );
        fails(
            load(rig, b"\x7fELF\x02\x01"),
            ErrorKind::Module,
            "cubin is truncated",
        );
        fails(
            load(rig, "kernels/basic.ptx"),
            ErrorKind::Module,
            "cudaLibrary",
        );
        assert_usable(rig, &mut rig.stream())
    });
}

#[test]
fn a_bad_kernel_name_is_quoted() {
    test(|rig| {
        fails(
            rig.module.kernel("add"),
            ErrorKind::NotFound,
            "no kernel \"add\"",
        );
        invalid(rig.module.kernel("mix\0tail"), "\"mix\\0tail\" holds a NUL");
        assert_usable(rig, &mut rig.stream())
    });
}

#[test]
#[ignore = "needs a GPU and nvcc"]
fn a_cubin_and_a_fatbin_load_whole_and_never_in_part() {
    test(|rig| {
        let folder = Folder::new();
        let paths = ["cubin", "fatbin"].map(|format| folder.compile(format, &[], rig.device));
        let images = paths.each_ref().map(|path| fs::read(path).unwrap());
        for image in &images {
            for len in (4..image.len()).rev().step_by(7) {
                fails(load(rig, &image[..len]), ErrorKind::Module, "truncated");
            }
        }
        for (path, image) in paths.iter().zip(images) {
            assert_runs(rig, load_file(rig, path)?)?;
            let misaligned = [&[0][..], &image].concat();
            assert_runs(rig, load(rig, &misaligned[1..])?)?;
        }
        Ok(())
    });
}

#[test]
fn the_first_use_of_the_librarys_own_kernels_waits_for_no_other_stream() {
    Child::new().run(|| {
        let run = || {
            let device = Device::new(0)?;
            let (held, stream) = (Stream::new(&device)?, Stream::new(&device)?);
            let (mut wide, flag) = (stream.alloc::<u64>(1)?, stream.upload(&[1u32])?);
            let gate = Gate::hold(&held)?;
            let log = calls(|| {
                stream.queue().fill(&mut wide, 1)?;
                stream.queue().if_then(&flag, |q| q.fill(&mut wide, 2))?;
                stream.download(&wide)?;
                let unused =
                    Graph::record(&device, |q| q.if_then(&flag, |q| q.fill(&mut wide, 4)))?;
                drop(unused.instantiate()?);
                stream.queue().repeat(1, |q, _| q.fill(&mut wide, 3))
            });
            assert_eq!(stream.download(&wide)?, [3]);
            gate.open();
            // On a GPU, each of these calls would have waited.
            for call in ["cudaLibrary", "cudaFuncGet", "cudaGraphExecDestroy"] {
                assert_eq!(count(&log, call), 0, "{call}");
            }
            device.synchronize()
        };
        run().unwrap();
    });
}

#[test]
fn a_kernel_of_the_librarys_that_fails_to_load_early_is_loaded_when_needed() {
    Child::new().run(|| {
        let device = Device::new(0).unwrap();
        let fault = Fault::named("cudaLibraryLoadData")
            .code(cuda_graph::sys::cudaError_t::cudaErrorJitCompilationDisabled);
        // Both tries at the first kernel fail.
        let ((stream, first), second) =
            (fault.skip(1)).during(|| fault.during(|| Stream::new(&device).unwrap()));
        assert!(first.is_some() && second.is_some());
        assert_no_pending_error();
        let mut wide = stream.alloc::<u64>(1).unwrap();
        stream.queue().fill(&mut wide, 1).unwrap();
        assert_eq!(stream.download(&wide).unwrap(), [1]);
    });
}

#[test]
#[ignore = "needs a GPU and nvcc"]
fn the_kernels_of_machine_code_are_ordered_with_its_variables() {
    test(|rig| {
        let (folder, stream) = (Folder::new(), rig.stream());
        let mut x = stream.upload(&[1u32])?;
        fs::write(folder.0.join("basic.ptx"), GLOBALS).unwrap();
        for (format, flags) in [
            ("cubin", &[][..]),
            ("fatbin", &[]),
            ("fatbin", &["-Xfatbin=-compress-all"]),
        ] {
            let path = folder.compile(format, flags, rig.device);
            let module = load_file(rig, &path)?;
            let mut coefficients = module.global::<u32>("coefficients", 2)?;
            let line = module.kernel("line")?;
            let graph = Graph::record(&rig.device, |q| {
                q.upload(&[1, 10], &mut coefficients)?;
                // SAFETY: the kernel writes one element, and reads the coefficients.
                unsafe { q.launch(&line, LaunchConfig::new(1, 1), (&mut x, 1u32)) }
            })?;
            assert_eq!(
                crate::support::graphs::edges_of(&graph),
                [(0, 1)],
                "{format} {flags:?}"
            );
            run_once(&graph, &stream)?;
            let late = module.global::<u32>("launches", 1);
            if flags.is_empty() {
                late?;
            } else {
                fails(late, ErrorKind::Unsupported, "before its kernels");
            }
        }
        assert_eq!(stream.download(&x)?, [31]);
        Ok(())
    });
}

#[test]
fn ptx_may_have_any_text_in_its_comments_and_any_line_ends() {
    test(|rig| {
        let commented = format!("// café ☕\n/* à\n l'échelle */\n{BASIC}");
        let latin_1: Vec<u8> = (commented.chars())
            .filter_map(|letter| letter.try_into().ok())
            .collect();
        assert_runs(rig, load(rig, &commented)?)?;
        assert_runs(rig, load(rig, latin_1)?)?;
        assert_runs(rig, load(rig, commented.replace('\n', "\r"))?)?;
        assert_runs(rig, load(rig, commented.replace('\n', "\r\n"))?)?;
        fails(
            load(rig, format!("// é\n\u{a0}{BASIC}")),
            ErrorKind::Module,
            "line 2 has a character that is not ASCII",
        );
        Ok(())
    });
}
