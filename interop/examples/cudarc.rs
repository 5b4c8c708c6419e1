//! Unmodified cudarc launches between kernels of our own, on each kind of stream and in every mode.

use std::sync::Arc;

use anyhow::{Context, ensure};
use cuda_graph::prelude::*;
use cuda_graph::{CudarcStream, ForeignOptions, Outcome, Result};
use cuda_graph_interop::{AFFINE, Affine, Mode, check, check_refused, need_gpu};
use cudarc::driver::{
    self, CudaContext, CudaFunction, CudaSlice, CudaStream, DevicePtr, DriverError, PushKernelArg,
};
use cudarc::nvrtc::Ptx;

const LEN: usize = 1 << 16;

/// `y = a * x`, as code that knows only cudarc would write it.
fn scale(
    stream: &Arc<CudaStream>,
    affine: &CudaFunction,
    y: &mut CudaSlice<f32>,
    x: &CudaSlice<f32>,
    a: f32,
) -> Result<(), DriverError> {
    let n = x.len().min(y.len()) as u32;
    let mut launch = stream.launch_builder(affine);
    launch.arg(y).arg(x).arg(&a).arg(&0f32).arg(&n);
    // SAFETY: the kernel reads `n` elements of `x` and writes `n` of `y`.
    unsafe { launch.launch(driver::LaunchConfig::for_num_elems(n)) }.map(drop)
}

struct Model {
    ours: Affine,
    theirs: CudaFunction,
    input: DeviceBuffer<f32>,
    output: DeviceBuffer<f32>,
    /// Whether cudarc's part goes through a temporary that it allocates.
    allocates: bool,
}

impl Model {
    /// `output = 2 * a * (input + 1) + 3`.
    fn step(&mut self, q: &mut Queue<'_>, on: &impl CudarcStream, a: f32) -> Result<NodeId> {
        let (mut x, mut y) = (q.scratch(LEN)?, q.scratch(LEN)?);
        self.ours.launch(q, &mut x, &self.input, (1.0, 1.0))?;
        q.keep_alive(self.theirs.clone());
        let options = ForeignOptions::new().key(a.to_bits().into());
        // SAFETY: cudarc touches the two buffers and its own temporary, and its kernel is kept.
        unsafe {
            q.cudarc_with(options, on, (&x, &mut y), |stream, (x, y)| {
                let temporary = self.allocates.then(|| stream.clone_dtod(x)).transpose()?;
                Ok(scale(
                    stream,
                    &self.theirs,
                    y,
                    temporary.as_ref().unwrap_or(x),
                    a,
                )?)
            })?;
        }
        self.ours.launch(q, &mut self.output, &y, (2.0, 3.0))
    }

    /// Checks the output, and clears it for the next run.
    fn check(&mut self, what: &str, stream: &Stream, a: f32) -> anyhow::Result<()> {
        let expected = (0..LEN).map(|i| 2.0 * a * (i + 1) as f32 + 3.0);
        check(what, &stream.download(&self.output)?, expected)?;
        stream.queue().fill(&mut self.output, 0.0)?;
        Ok(())
    }

    /// Runs cudarc's part on `on`, and the rest on `stream`.
    fn try_all(
        &mut self,
        name: &str,
        stream: &mut impl CaptureStream,
        on: &impl CudarcStream,
    ) -> anyhow::Result<()> {
        let graphs = GraphManager::new(&stream.as_ref().device())?;
        self.allocates = false;
        for mode in Mode::ALL {
            let what = format!("{name}: {mode:?}");
            mode.run(&graphs, stream, |q| self.step(q, on, 2.0))
                .context(what.clone())?;
            self.check(&what, stream.as_ref(), 2.0)?;
        }
        for (a, changed) in [(2.0, false), (3.0, true), (3.0, false)] {
            let outcome = graphs.run("step", stream.as_ref(), |q| self.step(q, on, a))?;
            let what = format!("{name}: a = {a}: {outcome:?}");
            ensure!(changed != (outcome == Outcome::Unchanged), what);
            self.check(&what, stream.as_ref(), a)?;
        }

        self.allocates = true;
        let recorded = Graph::record(&graphs.device(), |q| self.step(q, on, 4.0));
        check_refused(
            &format!("{name}: recording an allocation"),
            recorded,
            "allocation nodes",
        )?;
        graphs.capture("allocates", stream, |q| self.step(q, on, 4.0))?;
        let stream = stream.as_ref();
        for launch in 1..=2 {
            graphs.launch("allocates", stream)?;
            self.check(
                &format!("{name}: a captured allocation, launch {launch}"),
                stream,
                4.0,
            )?;
        }
        Ok(())
    }
}

fn main() -> anyhow::Result<()> {
    need_gpu()?;
    let (device, context) = (Device::new(0)?, CudaContext::new(0)?);
    let (own, per_thread) = (context.new_stream()?, context.per_thread_stream());
    let mut stream = Stream::new(&device)?;

    let slice = own.clone_htod(&(0..LEN).map(|i| i as f32).collect::<Vec<_>>())?;
    let address = slice.device_ptr(&own).0;
    let mut model = Model {
        ours: Affine::load(&device)?,
        theirs: context
            .load_module(Ptx::from_src(AFFINE))?
            .load_function("affine")?,
        input: DeviceBuffer::from_cudarc(slice)?,
        output: stream.zeroed(LEN)?,
        allocates: false,
    };
    ensure!(
        model.input.as_raw() as u64 == address,
        "the slice was copied"
    );

    let tracked = model.step(&mut stream.queue(), &own, 1.0);
    check_refused("event tracking", tracked, "disable_event_tracking")?;
    // SAFETY: no slice of cudarc's own is used on two streams.
    unsafe { context.disable_event_tracking() };
    let on_default = model.step(&mut stream.queue(), &context.default_stream(), 1.0);
    check_refused("the default stream", on_default, "per_thread_stream")?;

    model.try_all("our stream, lent", &mut stream, &context)?;
    for (name, theirs) in [
        ("cudarc's stream", &own),
        ("the per-thread stream", &per_thread),
    ] {
        model.try_all(&format!("{name}, beside ours"), &mut stream, theirs)?;
        // SAFETY: no other thread uses the stream.
        let mut borrowed = unsafe { Stream::borrow_cudarc(theirs) }?;
        model.try_all(&format!("{name}, borrowed"), &mut borrowed, theirs)?;
    }

    // A slice that was taken over can be dropped while its stream is captured.
    // SAFETY: no other thread uses the stream.
    let mut borrowed = unsafe { Stream::borrow_cudarc(&own) }?;
    let spare = DeviceBuffer::from_cudarc(own.alloc_zeros::<f32>(LEN)?)?;
    own.synchronize()?;
    model.allocates = false;
    let graph = borrowed.capture(|q| {
        drop(spare);
        model.step(q, &own, 5.0)
    })?;
    // And the graph keeps the one that it reads.
    model.input = stream.alloc(0)?;
    device.collect()?;
    let _reuses_what_was_freed = [own.alloc_zeros::<f32>(LEN)?, own.alloc_zeros(LEN)?];
    graph.instantiate()?.launch(&borrowed)?;
    model.check("slices dropped during and after a capture", &stream, 5.0)?;
    Ok(context.check_err()?)
}
