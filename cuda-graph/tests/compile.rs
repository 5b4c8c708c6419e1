//! Kernels from source. It needs NVRTC, and runs on a GPU if there is one, and otherwise on the simulator.

use std::fmt::Debug;
use std::fs;

use cuda_graph::prelude::*;
use cuda_graph::{CompileOptions, ErrorKind, OccupancyLimit, Result, StructArg};
use cuda_graph_sim::{Child, exclusive, register};

/// Sets `*x` to `VALUE`, which the twin takes to be 7.
const SET: &str = "extern \"C\" __global__ void set(unsigned* x) {\n    *x = VALUE;\n}\n";

fn test(body: impl FnOnce(&Device, &Stream) -> Result<()>) {
    register("set", |k| k.set(k.arg(0), 7u32));
    exclusive(|| {
        let device = Device::new(0).unwrap();
        body(&device, &Stream::new(&device).unwrap()).unwrap();
    });
}

/// What a kernel that takes one pointer writes there.
fn result_of(kernel: &Kernel, stream: &Stream) -> Result<u32> {
    let mut x = stream.zeroed::<u32>(1)?;
    // SAFETY: each such kernel writes one element.
    unsafe {
        stream
            .queue()
            .launch(kernel, LaunchConfig::new(1, 1), (&mut x,))
    }?;
    Ok(stream.download(&x)?[0])
}

#[track_caller]
fn assert_fails(result: Result<impl Debug>, kind: ErrorKind, words: &[&str]) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(
        words.iter().all(|word| error.to_string().contains(word)),
        "{error}"
    );
}

#[test]
fn flags_and_headers_reach_the_compiler() {
    test(|device, stream| {
        let options = CompileOptions::new()
            .flag("-DHALF=3")
            .header("lib/value.h", "\u{feff}#define VALUE (2 * HALF + 1)");
        let module =
            Module::compile_with(device, &format!("#include \"lib/value.h\"\n{SET}"), options)?;
        assert_eq!(result_of(&module.kernel("set")?, stream)?, 7);
        Ok(())
    });
}

#[test]
fn templates_and_variables_are_found_by_their_cpp_names() {
    register("_ZN3ops3addIjLi4EEEvPT_", |k| {
        k.set(k.arg(0), k.get::<u32>(k.global("_ZN3ops4baseE")) + 4)
    });
    test(|device, stream| {
        let source = "namespace ops { __device__ unsigned base = 30;
                      template <class T, int N> __global__ void add(T* x) { *x = base + N; } }";
        let options = CompileOptions::new()
            .instantiate("ops::add<unsigned, 4>")
            .instantiate("&ops::base");
        let module = Module::compile_with(device, source, options)?;
        let (kernel, base, mut x) = (
            module.kernel("ops::add<unsigned, 4>")?,
            module.global::<u32>("ops::base", 1)?,
            stream.zeroed::<u32>(1)?,
        );
        // SAFETY: the kernel reads the variable, and writes one element.
        unsafe {
            stream
                .queue()
                .launch(&kernel, LaunchConfig::new(1, 1), (&mut x,))
        }?;
        assert_eq!(
            (stream.download(&base)?, stream.download(&x)?, kernel.name()),
            (vec![30], vec![34], "ops::add<unsigned, 4>")
        );
        assert_fails(
            module.kernel("ops::add<float, 4>"),
            ErrorKind::NotFound,
            &["instantiate", "It has ops::add<unsigned, 4>"],
        );
        assert_fails(
            Module::compile(device, source)?.kernel("add"),
            ErrorKind::NotFound,
            &["only if it is instantiated"],
        );
        let unknown = Module::compile_with(
            device,
            source,
            CompileOptions::new().instantiate("ops::sub<int>"),
        );
        assert_fails(unknown, ErrorKind::Module, &["sub"]);
        Ok(())
    });
}

#[test]
fn a_mistake_is_reported_with_its_line() {
    test(|device, _| {
        assert_fails(
            Module::compile(device, SET),
            ErrorKind::Module,
            &["source.cu(2)", "\"VALUE\" is undefined"],
        );
        let bad_flag =
            Module::compile_with(device, SET, CompileOptions::new().flag("--no-such-flag"));
        assert_fails(bad_flag, ErrorKind::Module, &["--no-such-flag"]);
        assert_fails(
            Module::compile(device, "int\0x;"),
            ErrorKind::InvalidArgument,
            &["the source has a NUL at byte 3"],
        );
        Ok(())
    });
}

#[test]
fn files_compile_as_people_save_them_or_say_why_not() {
    test(|device, stream| {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("Données d'été, 核心");
        fs::create_dir(&folder).unwrap();
        fs::write(
            folder.join("valeur.h"),
            "// à l'échelle\r\n#define VALUE \\\r\n    7\r\n",
        )
        .unwrap();
        let text = format!("#include \"valeur.h\"\n// café ☕\n{SET}");
        let compile = |bytes: &[u8]| {
            fs::write(folder.join("échelle.cu"), bytes).unwrap();
            Module::compile_file(device, folder.join("échelle.cu"), CompileOptions::new())
        };
        let latin_1: Vec<u8> = text
            .chars()
            .filter_map(|letter| letter.try_into().ok())
            .collect();
        for saved in [
            text.as_bytes(),
            text.trim_end().as_bytes(),
            format!("\u{feff}{}", text.replace('\n', "\r\n")).as_bytes(),
            text.replace('\n', "\r").as_bytes(),
            &latin_1,
        ] {
            assert_eq!(result_of(&compile(saved)?.kernel("set")?, stream)?, 7);
        }
        fs::write(folder.join("valeur.h"), "\u{feff}#define VALUE 7").unwrap();
        assert_fails(
            compile(text.as_bytes()),
            ErrorKind::Module,
            &["byte-order mark", "valeur.h(1)"],
        );
        let utf_16: Vec<u8> = format!("\u{feff}{text}")
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        assert_fails(
            compile(&utf_16),
            ErrorKind::Module,
            &["échelle.cu", "save it as UTF-8"],
        );
        assert_fails(
            compile(b"\r\n\r\nint x = ;"),
            ErrorKind::Module,
            &["échelle.cu(3)"],
        );
        assert_fails(
            Module::compile_file(device, folder.join("gone.cu"), CompileOptions::new()),
            ErrorKind::Module,
            &["gone.cu"],
        );
        Ok(())
    });
}

#[test]
fn the_device_functions_of_graphs_need_no_header() {
    const SOURCE: &str = r#"
        extern "C" __global__ void set(unsigned* x) {
            cudaGridDependencySynchronize();
            cudaTriggerProgrammaticLaunchCompletion();
            *x = 7;
        }
        extern "C" __global__ void set_conditional(cudaGraphConditionalHandle handle, const unsigned* value) {
            cudaGraphSetConditional(handle, *value);
        }"#;
    test(|device, stream| {
        let module = Module::compile(device, SOURCE)?;
        let (set, decide) = (module.kernel("set")?, module.kernel("set_conditional")?);
        let (found, mut x) = (stream.upload(&[1u32])?, stream.zeroed::<u32>(1)?);
        let one = LaunchConfig::new(1, 1);
        let early = one.programmatic(device.compute_capability().0 >= 9);
        // SAFETY: each kernel uses one element.
        stream.queue().with_condition(|q, handle| unsafe {
            q.launch(&decide, one, (handle, &found))?;
            q.if_then(handle, |q| q.launch(&set, early, (&mut x,)))
        })?;
        assert_eq!(stream.download(&x)?, [7]);
        assert_fails(
            Module::compile(device, &SOURCE.replace("*x = 7", "*x = seven")),
            ErrorKind::Module,
            &["source.cu(5)", "seven", "1 error"],
        );
        Ok(())
    });
}

#[test]
fn a_very_long_expression_compiles_on_a_small_stack() {
    // An overflow ends the process, so this has one of its own.
    Child::new().run(|| {
        let sum = vec!["x[0]"; 20_000].join(" + ");
        let source = format!("extern \"C\" __global__ void sum(float* x) {{ x[1] = {sum}; }}");
        let compile = move || Module::compile(&Device::new(0)?, &source)?.kernel("sum");
        let thread = std::thread::Builder::new().stack_size(2 << 20);
        thread.spawn(compile).unwrap().join().unwrap().unwrap();
    });
}

#[test]
fn what_the_compiler_makes_of_variables_orders_only_the_kernels_that_must_be() {
    test(|device, stream| {
        let source = r#"
            __device__ float table[64];
            __device__ __noinline__ void bump(int i) { static unsigned calls; calls += i; }
            extern "C" __global__ void reads(float* x, int i) { *x = sinf(table[i]); printf("%d", i); }
            extern "C" __global__ void writes(float* x, int i) { table[i] = *x; }
            extern "C" __global__ void calls(float* x, int i) { bump(i); }"#;
        let module = Module::compile(device, source)?;
        let graph = Graph::record(device, |q| {
            for name in ["reads", "reads", "calls", "writes", "calls"] {
                let (kernel, mut x) = (module.kernel(name)?, stream.alloc::<f32>(1)?);
                // SAFETY: the graph is never launched.
                unsafe { q.launch(&kernel, LaunchConfig::new(1, 1), (&mut x, 0)) }?;
            }
            Ok(())
        })?;
        let edges = graph.inspect()?.edges().into_iter();
        let mut edges: Vec<_> = edges.map(|(from, to)| (from.index(), to.index())).collect();
        edges.sort_unstable();
        assert_eq!(edges, [(0, 3), (1, 3), (2, 4)]);
        Ok(())
    });
}

#[test]
fn a_missing_nvrtc_is_a_clear_error() {
    Child::new()
        .env("CUDA_GRAPH_NVRTC", "/nowhere/libnvrtc.so")
        .run(|| {
            let compiled = Module::compile(&Device::new(0).unwrap(), SET);
            assert_fails(
                compiled,
                ErrorKind::Unavailable,
                &["/nowhere/libnvrtc.so", "CUDA_GRAPH_NVRTC"],
            );
        });
}

#[test]
#[ignore = "needs a GPU and the toolkit's headers"]
fn half_floats_and_aligned_fields_arrive_as_the_compiler_lays_them_out() {
    use half::{bf16, f16};
    test(|device, stream| {
        let source = r#"#include <cuda_fp16.h>
            #include <cuda_bf16.h>
            struct Params { char tag; __half scale; float4 weights; __nv_bfloat16* out; bool negate; };
            extern "C" __global__ void run(Params p, const __half* x, __nv_bfloat16 bias) {
                float sum = p.tag + float(p.scale) * float(*x) + p.weights.w + float(bias);
                *p.out = p.negate ? -sum : sum;
            }"#;
        let kernel = Module::compile(device, source)?.kernel("run")?;
        let (x, mut out) = (
            stream.upload(&[f16::from_f32(4.0)])?,
            stream.zeroed::<bf16>(1)?,
        );
        let mut params = StructArg::new();
        params
            .push(1u8)
            .push(f16::from_f32(0.5))
            .align(16)
            .push([0.0f32, 0.0, 0.0, 8.0])
            .push(&mut out)
            .push(true);
        // SAFETY: the kernel reads one element of `x`, and writes one of `out`.
        unsafe {
            stream.queue().launch(
                &kernel,
                LaunchConfig::new(1, 1),
                (&params, &x, bf16::from_f32(16.0)),
            )
        }?;
        assert_eq!(stream.download(&out)?, [bf16::from_f32(-27.0)]);
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn machine_code_reports_its_registers_and_is_checked_like_ptx() {
    Child::new().env("CUDA_GRAPH_CHECK", "1").run(|| {
        test(|device, stream| {
            let source = r#"extern "C" __global__ void heavy(float* x, int pick) {
                __shared__ float tile[256];
                float kept[96], indexed[64];
                _Pragma("unroll") for (int i = 0; i < 96; i++) kept[i] = ((volatile float*)x)[i];
                for (int i = 0; i < 64; i++) indexed[(i + pick) % 64] = i;
                tile[threadIdx.x % 256] = indexed[pick];
                __syncthreads();
                _Pragma("unroll") for (int i = 0; i < 96; i++) ((volatile float*)x)[i] = kept[95 - i] + tile[pick] + 1;
            }"#;
            let (major, minor) = device.compute_capability();
            let options = CompileOptions::new().flag(format!("-arch=sm_{major}{minor}"));
            let kernel = Module::compile_with(device, source, options)?.kernel("heavy")?;
            let resources = kernel.resources();
            assert!(resources.registers >= 96 && resources.local_bytes >= 256 && resources.shared_bytes >= 1024, "{resources:?}");
            assert_eq!(kernel.occupancy(LaunchConfig::new(1, 256))?.limited_by, OccupancyLimit::Registers);
            let x = stream.zeroed::<f32>(96)?;
            // SAFETY: it breaks the contract on purpose, with no other work on the buffer meanwhile.
            unsafe {
                let refused = stream.queue().launch(&kernel, LaunchConfig::new(1, 1), (&x, 0));
                assert_fails(refused, ErrorKind::InvalidArgument, &["code writes to it"]);
                stream.queue().launch(&kernel, LaunchConfig::new(1, 1), (&*StructArg::new().push(&x), 0))?;
            }
            assert_fails(stream.synchronize(), ErrorKind::Check, &["argument 0 of kernel \"heavy\""]);
            Ok(())
        })
    });
}
