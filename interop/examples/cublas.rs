//! A cuBLAS matrix product between two kernels of our own, in every mode, and plain and batched products imported.

use std::ffi::{c_int, c_void};
use std::ptr;

use anyhow::ensure;
use cuda_graph::prelude::*;
use cuda_graph::sys::{self, CUDART_VERSION, cudaStream_t};
use cuda_graph::{Error, ForeignOptions, ImportOptions, Outcome, Result};
use cuda_graph_interop::{Affine, Mode, call, check, check_refused, need_gpu, open};
use libloading::Library;

// So long a sum makes cuBLAS split it, which takes a workspace.
const SIDE: usize = 64;
const DEPTH: usize = 16384;
const WORKSPACE: usize = 32 << 20;

/// A handle that is never destroyed. `cublasDestroy` synchronizes the device, which breaks any
/// capture, so it must not be left to `keep_alive`.
#[derive(Clone, Copy)]
struct Cublas {
    library: &'static Library,
    handle: *mut c_void,
}

impl Cublas {
    fn new() -> anyhow::Result<Self> {
        let (library, mut handle) = (
            open(&format!("libcublas.so.{}", CUDART_VERSION / 1000))?,
            ptr::null_mut(),
        );
        // SAFETY: the output is a valid place.
        unsafe { call!(library, cublasCreate_v2(&mut handle)) }?;
        Ok(Self { library, handle })
    }

    /// # Safety
    /// The stream is live.
    unsafe fn set_stream(self, stream: cudaStream_t) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.library, cublasSetStream_v2(self.handle, stream)) }
    }

    /// `c = alpha * a * b + beta * c`, in column-major order, where each entry is a sum of `depth` terms.
    ///
    /// # Safety
    /// The matrices have those sizes. The scalars are on the host, or else the handle is in device pointer mode.
    unsafe fn product(
        self,
        sizes: [usize; 3],
        [alpha, beta]: [*const f32; 2],
        a: *const f32,
        b: *const f32,
        c: *mut f32,
    ) -> Result<()> {
        let [rows, columns, depth] = sizes.map(|size| size as c_int);
        // SAFETY: the caller's promise. The arguments have the types of cublas_api.h.
        unsafe {
            call!(
                self.library,
                cublasSgemm_v2(
                    self.handle,
                    0,
                    0,
                    rows,
                    columns,
                    depth,
                    alpha,
                    a,
                    rows,
                    b,
                    depth,
                    beta,
                    c,
                    rows
                )
            )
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

        let (cublas, bytes) = (self.cublas, self.workspace.len());
        // The key covers all that can change apart from the buffers.
        let options = ForeignOptions::new().key(alpha.to_bits().into());
        let buffers = (&a, &self.weights, &mut c, &mut self.workspace);
        // SAFETY: the shapes fit the buffers, and cuBLAS writes only `c` and the workspace.
        unsafe {
            q.foreign_with(options, buffers, |stream, (a, b, c, workspace)| {
                self.calls += 1;
                // Setting the stream resets the workspace, so it comes first.
                cublas.set_stream(stream)?;
                if bytes > 0 {
                    call!(
                        cublas.library,
                        cublasSetWorkspace_v2(cublas.handle, workspace, bytes)
                    )?;
                }
                cublas.product([SIDE, SIDE, DEPTH], [&alpha, &1.0], a, b, c)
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
    device.trim()?;
    let left = device.allocation_node_bytes()?;
    ensure!(left < held, "graph memory went from {held} to {left} bytes");
    println!("ok: graph memory was trimmed from {held} to {left} bytes");
    a_loop_with_its_scalars_on_the_device(&stream)?;
    import_a_chain(&stream)?;
    import_batches(&stream)?;
    match std::env::var_os("CUDA_GRAPH_CHECK").is_some_and(|value| value == "1") {
        true => a_wrong_declaration_is_caught(&stream, &model),
        false => Ok(()),
    }
}

/// Scalars that lie on the device are read at each launch, so a loop's body can change them. This one cubes a
/// number on each turn, by taking it for both matrices and for `alpha`.
fn a_loop_with_its_scalars_on_the_device(stream: &Stream) -> anyhow::Result<()> {
    const DEVICE_POINTER_MODE: c_int = 1;
    let cublas = Cublas::new()?;
    let (mut x, zero) = (stream.upload(&[2.0f32])?, stream.zeroed::<f32>(1)?);
    stream.queue().repeat(2, |q, _| {
        let (mut cube, mut workspace) = (q.scratch::<f32>(1)?, q.scratch::<u8>(WORKSPACE)?);
        // SAFETY: every matrix has one entry, and cuBLAS writes only `cube` and the workspace.
        unsafe {
            q.foreign(
                (&x, &zero, &mut cube, &mut workspace),
                |stream, (x, zero, cube, workspace)| {
                    cublas.set_stream(stream)?;
                    call!(
                        cublas.library,
                        cublasSetWorkspace_v2(cublas.handle, workspace, WORKSPACE)
                    )?;
                    call!(
                        cublas.library,
                        cublasSetPointerMode_v2(cublas.handle, DEVICE_POINTER_MODE)
                    )?;
                    cublas.product([1; 3], [x, zero], x, x, cube)
                },
            )?;
        }
        q.copy(&cube, &mut x)
    })?;
    check(
        "a loop in device pointer mode",
        &stream.download(&x)?,
        [512.0],
    )
}

/// Passes the result of a product as `&`.
fn a_wrong_declaration_is_caught(stream: &Stream, model: &Model) -> anyhow::Result<()> {
    let cublas = Cublas::new()?;
    // SAFETY: it breaks the contract on purpose, with no other work on the buffer meanwhile.
    unsafe {
        stream
            .queue()
            .foreign((&model.input, &model.output), |stream, (a, c)| {
                cublas.set_stream(stream)?;
                cublas.product([SIDE; 3], [&1.0, &0.0], a, a, c.cast_mut())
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
    let cublas = Cublas::new()?;
    // Fractions, so that a sum in another order would have other bits.
    let values = |step: f32| {
        (0..SIDE * DEPTH)
            .map(|i| (i as f32 * step).sin())
            .collect::<Vec<_>>()
    };
    let (a, b) = (stream.upload(&values(0.37))?, stream.upload(&values(0.11))?);
    let mut output = stream.zeroed::<f32>(SIDE * SIDE)?;
    let chain = |stream, (a, b, output): (*const f32, *const f32, *mut f32)| {
        let mut temporaries = [ptr::null_mut(); 3];
        // SAFETY: the shapes fit the buffers and the temporaries.
        unsafe {
            let product = |sizes, a, b, c| cublas.product(sizes, [&1.0, &0.0], a, b, c);
            cublas.set_stream(stream)?;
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
            product([SIDE, SIDE, DEPTH], a, b, square)?;
            product([SIDE, DEPTH, SIDE], square, a, wide)?;
            product([SIDE, SIDE, DEPTH], b, a, output)?;
            product([DEPTH, SIDE, SIDE], b, output, tall)?;
            product([SIDE, SIDE, DEPTH], wide, tall, output)?;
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
            ImportOptions::new().overlap(true),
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

/// Imports a chain of batched products. Those reach their matrices through arrays of pointers, so no argument shows
/// that each needs the one before, and they must not be imported with overlap.
fn import_batches(stream: &Stream) -> anyhow::Result<()> {
    const STEPS: usize = 10;
    const MATRIX: usize = SIDE * SIDE;
    let cublas = Cublas::new()?;
    // The first matrix doubles whatever it multiplies. Each step makes the next matrix from the one before.
    let mut start = vec![0.0f32; (STEPS + 2) * MATRIX];
    for row in 0..SIDE {
        start[row * (SIDE + 1)] = 2.0;
    }
    start[MATRIX..2 * MATRIX].fill(1.0);
    let mut matrices = stream.upload(&start)?;
    let addresses: Vec<_> = (0..STEPS + 2)
        .map(|index| matrices.as_raw().wrapping_add(index * MATRIX) as u64)
        .collect();
    let table = stream.upload(&addresses)?;
    let batches = |stream, (table, _): (*const u64, *mut f32)| {
        let side = SIDE as c_int;
        // SAFETY: each array has one pointer, to a matrix of this size. The arguments have the types of cublas_api.h.
        unsafe {
            cublas.set_stream(stream)?;
            for step in 1..=STEPS {
                let (alpha, beta) = (ptr::from_ref(&1f32), ptr::from_ref(&0f32));
                let (from, to) = (table.wrapping_add(step), table.wrapping_add(step + 1));
                call!(
                    cublas.library,
                    cublasSgemmBatched(
                        cublas.handle,
                        0,
                        0,
                        side,
                        side,
                        side,
                        alpha,
                        table,
                        side,
                        from,
                        side,
                        beta,
                        to,
                        side,
                        1
                    )
                )?;
            }
        }
        Ok(())
    };
    // SAFETY: the work uses only the two buffers, and the matrices are not rebound.
    let (graph, report) = unsafe {
        stream.queue().foreign((&table, &mut matrices), batches)?;
        Graph::import(
            &stream.device(),
            ImportOptions::new(),
            (&table, &mut matrices),
            batches,
        )?
    };
    stream
        .queue()
        .fill(&mut matrices.view_mut(2 * MATRIX..)?, 0.0)?;
    graph.instantiate()?.launch(stream)?;
    check(
        &format!("batches, imported ({report})"),
        &stream.download(&matrices)?[MATRIX..],
        (0..(STEPS + 1) * MATRIX).map(|at| (1 << (at / MATRIX)) as f32),
    )
}
