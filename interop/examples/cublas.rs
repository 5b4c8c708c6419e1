//! A cuBLAS matrix product between two kernels of our own, in every mode, and a chain of products imported.

use std::ffi::{c_int, c_void};
use std::ptr;

use anyhow::ensure;
use cuda_graph::prelude::*;
use cuda_graph::sys::{self, CUDART_VERSION, cudaStream_t};
use cuda_graph::{Error, ForeignOptions, ImportOptions, Outcome, Result};
use cuda_graph_interop::{Affine, Mode, check, check_refused, need_gpu, open};

// So long a sum makes cuBLAS split it, which takes a workspace.
const SIDE: usize = 64;
const DEPTH: usize = 16384;
const WORKSPACE: usize = 32 << 20;

type Handle = *mut c_void;
#[rustfmt::skip]
type Sgemm = unsafe extern "C" fn(
    Handle, c_int, c_int, c_int, c_int, c_int,
    &f32, *const f32, c_int, *const f32, c_int, &f32, *mut f32, c_int,
) -> c_int;

/// A handle that is never destroyed. `cublasDestroy` synchronizes the device, which breaks any
/// capture, so it must not be left to `keep_alive`.
struct Cublas {
    handle: Handle,
    set_stream: unsafe extern "C" fn(Handle, cudaStream_t) -> c_int,
    set_workspace: unsafe extern "C" fn(Handle, *mut u8, usize) -> c_int,
    sgemm: Sgemm,
}

impl Cublas {
    fn new() -> anyhow::Result<Self> {
        let library = open(&format!("libcublas.so.{}", CUDART_VERSION / 1000))?;
        // SAFETY: the signatures are those of cublas_api.h.
        unsafe {
            let create: unsafe extern "C" fn(&mut Handle) -> c_int =
                *library.get("cublasCreate_v2")?;
            let mut handle = ptr::null_mut();
            Error::check_status("cublasCreate", create(&mut handle))?;
            Ok(Self {
                handle,
                set_stream: *library.get("cublasSetStream_v2")?,
                set_workspace: *library.get("cublasSetWorkspace_v2")?,
                sgemm: *library.get("cublasSgemm_v2")?,
            })
        }
    }
}

struct Model {
    cublas: Cublas,
    affine: Affine,
    input: DeviceBuffer<f32>,
    weights: DeviceBuffer<f32>,
    /// Empty, to run without one.
    workspace: DeviceBuffer<u8>,
    output: DeviceBuffer<f32>,
    /// How often cuBLAS has been called.
    calls: u32,
}

impl Model {
    /// `output = 2 * (alpha * (input + 1) * weights + 3) + 1`, in column-major order.
    fn step(&mut self, q: &mut Queue<'_>, alpha: f32) -> Result<NodeId> {
        let (mut a, mut c) = (q.scratch(SIDE * DEPTH)?, q.scratch(SIDE * SIDE)?);
        self.affine.launch(q, &mut a, &self.input, (1.0, 1.0))?;
        q.fill(&mut c, 3.0)?;

        let Cublas {
            handle,
            set_stream,
            set_workspace,
            sgemm,
        } = self.cublas;
        let (side, depth, bytes) = (SIDE as c_int, DEPTH as c_int, self.workspace.len());
        // The key covers all that can change apart from the buffers.
        let options = ForeignOptions::new().key(alpha.to_bits().into());
        let buffers = (&a, &self.weights, &mut c, &mut self.workspace);
        // SAFETY: the shapes fit the buffers, and cuBLAS writes only `c` and the workspace.
        unsafe {
            q.foreign_with(options, buffers, |stream, (a, b, c, workspace)| {
                self.calls += 1;
                // Setting the stream resets the workspace, so it comes first.
                Error::check_status("cublasSetStream", set_stream(handle, stream))?;
                if bytes > 0 {
                    Error::check_status(
                        "cublasSetWorkspace",
                        set_workspace(handle, workspace, bytes),
                    )?;
                }
                let code = sgemm(
                    handle, 0, 0, side, side, depth, &alpha, a, side, b, depth, &1.0, c, side,
                );
                Error::check_status("cublasSgemm", code)
            })?;
        }
        self.affine.launch(q, &mut self.output, &c, (2.0, 1.0))
    }
}

fn main() -> anyhow::Result<()> {
    need_gpu()?;
    let device = Device::new(0)?;
    let (mut stream, graphs) = (Stream::new(&device)?, GraphManager::new(&device)?);
    let input: Vec<_> = (0..SIDE * DEPTH).map(|i| (i % 7) as f32).collect();
    let weights: Vec<_> = (0..SIDE * DEPTH).map(|i| (i % 5) as f32 - 1.0).collect();
    let entry = |row: usize, column: usize| -> f32 {
        (0..DEPTH)
            .map(|k| (input[k * SIDE + row] + 1.0) * weights[column * DEPTH + k])
            .sum()
    };
    let product: Vec<_> = (0..SIDE * SIDE)
        .map(|i| entry(i % SIDE, i / SIDE))
        .collect();
    let expected = |alpha: f32| product.iter().map(move |p| 2.0 * (alpha * p + 3.0) + 1.0);
    let mut model = Model {
        cublas: Cublas::new()?,
        affine: Affine::load(&device)?,
        input: stream.upload(&input)?,
        weights: stream.upload(&weights)?,
        workspace: stream.alloc(WORKSPACE)?,
        output: stream.zeroed(SIDE * SIDE)?,
        calls: 0,
    };

    for (mode, alpha) in Mode::ALL.into_iter().zip([1.0, 2.0, 3.0, 4.0]) {
        mode.run(&graphs, &mut stream, |q| model.step(q, alpha))?;
        check(
            &format!("{mode:?}"),
            &stream.download(&model.output)?,
            expected(alpha),
        )?;
    }

    for (alpha, changed) in [(4.0, false), (5.0, true), (5.0, false), (4.0, true)] {
        stream.queue().fill(&mut model.output, 0.0)?;
        model.calls = 0;
        let outcome = graphs.run("step", &stream, |q| model.step(q, alpha))?;
        let what = format!("alpha = {alpha}: {outcome:?}, {} cuBLAS calls", model.calls);
        ensure!(
            model.calls == u32::from(changed) && changed != (outcome == Outcome::Unchanged),
            what
        );
        check(&what, &stream.download(&model.output)?, expected(alpha))?;
    }

    // With no workspace cuBLAS adds allocation nodes, which only a capture can hold.
    (model.cublas, model.workspace) = (Cublas::new()?, stream.alloc(0)?);
    let recorded = Graph::record(&device, |q| model.step(q, 6.0));
    check_refused(
        "recording without a workspace",
        recorded,
        "cublasSetWorkspace",
    )?;
    model.cublas = Cublas::new()?;
    let graph = stream.capture(|q| model.step(q, 6.0))?;
    ensure!(
        graph.has_allocation_nodes(),
        "the allocation nodes were not reported"
    );
    let exec = graph.instantiate()?;
    for launch in 1..=2 {
        stream.queue().fill(&mut model.output, 0.0)?;
        exec.launch(&stream)?;
        let what = format!("captured without a workspace, launch {launch}");
        check(&what, &stream.download(&model.output)?, expected(6.0))?;
    }
    let held = device.allocation_node_bytes()?;
    drop((graph, exec));
    device.synchronize()?;
    device.trim_allocation_nodes()?;
    let left = device.allocation_node_bytes()?;
    ensure!(left < held, "graph memory went from {held} to {left} bytes");
    println!("ok: graph memory was trimmed from {held} to {left} bytes");
    import_a_chain(&stream)?;
    match std::env::var_os("CUDA_GRAPH_CHECK").is_some_and(|value| value == "1") {
        true => a_wrong_declaration_is_caught(&stream, &model),
        false => Ok(()),
    }
}

/// Passes the result of a product as `&`.
fn a_wrong_declaration_is_caught(stream: &Stream, model: &Model) -> anyhow::Result<()> {
    let (
        Cublas {
            handle,
            set_stream,
            sgemm,
            ..
        },
        side,
    ) = (Cublas::new()?, SIDE as c_int);
    // SAFETY: it breaks the contract on purpose, with no other work on the buffer meanwhile.
    unsafe {
        stream
            .queue()
            .foreign((&model.input, &model.output), |stream, (a, c)| {
                Error::check_status("cublasSetStream", set_stream(handle, stream))?;
                Error::check_status(
                    "cublasSgemm",
                    sgemm(
                        handle,
                        0,
                        0,
                        side,
                        side,
                        side,
                        &1.0,
                        a,
                        side,
                        a,
                        side,
                        &0.0,
                        c.cast_mut(),
                        side,
                    ),
                )
            })?;
    }
    check_refused(
        "a result that is passed as `&`",
        stream.synchronize(),
        "buffer 1 of a foreign call",
    )
}

/// Imports code that knows nothing of this library: five products with its own temporaries. cuBLAS splits
/// three of them, and allocates workspaces for that.
fn import_a_chain(stream: &Stream) -> anyhow::Result<()> {
    let Cublas {
        handle,
        set_stream,
        sgemm,
        ..
    } = Cublas::new()?;
    // Fractions, so that a sum in another order would have other bits.
    let values = |step: f32| {
        (0..SIDE * DEPTH)
            .map(|i| (i as f32 * step).sin())
            .collect::<Vec<_>>()
    };
    let (a, b) = (stream.upload(&values(0.37))?, stream.upload(&values(0.11))?);
    let mut output = stream.zeroed::<f32>(SIDE * SIDE)?;
    let chain = |stream, (a, b, output): (*const f32, *const f32, *mut f32)| {
        let (side, depth, mut temporaries) = (SIDE as c_int, DEPTH as c_int, [ptr::null_mut(); 3]);
        // SAFETY: the shapes fit the buffers and the temporaries.
        unsafe {
            let product = |[rows, columns, sum]: [c_int; 3], x, y, z| {
                Error::check_status(
                    "cublasSgemm",
                    sgemm(
                        handle, 0, 0, rows, columns, sum, &1.0, x, rows, y, sum, &0.0, z, rows,
                    ),
                )
            };
            Error::check_status("cublasSetStream", set_stream(handle, stream))?;
            for (temporary, len) in
                temporaries
                    .iter_mut()
                    .zip([SIDE * SIDE, SIDE * DEPTH, SIDE * DEPTH])
            {
                Error::check_cuda(
                    "cudaMallocAsync",
                    sys::cudaMallocAsync(temporary, 4 * len, stream).0,
                )?;
            }
            let [square, wide, tall] = temporaries.map(<*mut c_void>::cast::<f32>);
            product([side, side, depth], a, b, square)?;
            product([side, depth, side], square, a, wide)?;
            product([side, side, depth], b, a, output)?;
            product([depth, side, side], b, output, tall)?;
            product([side, side, depth], wide, tall, output)?;
            (temporaries.into_iter()).try_for_each(|temporary| {
                Error::check_cuda("cudaFreeAsync", sys::cudaFreeAsync(temporary, stream).0)
            })
        }
    };
    // SAFETY: the work writes only `output` and what it allocates, and cuBLAS passes addresses as arguments.
    let (graph, report, expected) = unsafe {
        stream.queue().foreign((&a, &b, &mut output), chain)?;
        let expected = stream.download(&output)?;
        let (graph, report) = Graph::import(
            &stream.device(),
            ImportOptions::new(),
            (&a, &b, &mut output),
            chain,
        )?;
        (graph, report, expected)
    };
    ensure!(
        report.temporaries > 3,
        "cuBLAS allocated no workspace: {report}"
    );
    ensure!(
        report.depth_after < report.nodes_after,
        "no products run side by side: {report}"
    );
    let exec = graph.instantiate()?;
    for launch in 1..=2 {
        // Each launch writes a new buffer, so none can pass on an earlier result.
        let mut next = stream.zeroed(SIDE * SIDE)?;
        exec.rebind(&output, &mut next)?;
        exec.launch(stream)?;
        check(
            &format!("imported, launch {launch} ({report})"),
            &stream.download(&next)?,
            expected.iter().copied(),
        )?;
        output = next;
    }
    Ok(())
}
