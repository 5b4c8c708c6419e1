//! What the examples share: one kernel, the four modes, checks, and loading a library.

pub mod nccl;

use std::iter;

use anyhow::{Context, bail, ensure};
use cuda_graph::Result;
use cuda_graph::prelude::*;
use libloading::Library;

/// `affine(f32* y, const f32* x, f32 a, f32 b, u32 n)`: `y[i] = a * x[i] + b`, one thread each.
pub const AFFINE: &str = include_str!("../kernels/affine.ptx");

/// The examples' own kernel.
pub struct Affine(Kernel);

impl Affine {
    /// Loads it onto `device`.
    pub fn load(device: &Device) -> Result<Self> {
        // SAFETY: the image is PTX that NVRTC wrote.
        unsafe { Module::load(device, AFFINE) }?
            .kernel("affine")
            .map(Self)
    }

    /// `y[i] = a * x[i] + b`.
    pub fn launch(
        &self,
        q: &mut Queue<'_>,
        y: &mut DeviceBuffer<f32>,
        x: &DeviceBuffer<f32>,
        (a, b): (f32, f32),
    ) -> Result<NodeId> {
        let n = x.len().min(y.len());
        // SAFETY: the kernel reads `n` elements of `x` and writes `n` of `y`.
        unsafe {
            q.launch(
                &self.0,
                LaunchConfig::for_elements(n),
                (y, x, a, b, n as u32),
            )
        }
    }
}

/// The ways to run one step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    /// Call by call.
    Eager,
    /// By stream capture.
    Captured,
    /// With inferred edges.
    Recorded,
    /// Re-recorded and patched.
    Managed,
}

impl Mode {
    /// All four.
    pub const ALL: [Self; 4] = [Self::Eager, Self::Captured, Self::Recorded, Self::Managed];

    /// Runs `step` once on `stream`. Only the managed mode uses `graphs`.
    pub fn run<T>(
        self,
        graphs: &GraphManager<String>,
        stream: &mut impl CaptureStream,
        step: impl FnOnce(&mut Queue<'_>) -> Result<T>,
    ) -> Result<()> {
        let graph = match self {
            Self::Eager => return step(&mut stream.as_ref().queue()).map(drop),
            Self::Managed => return graphs.run("step", stream.as_ref(), step).map(drop),
            Self::Captured => stream.capture(step)?,
            Self::Recorded => Graph::record(&graphs.device(), step)?,
        };
        graph.instantiate()?.launch(stream.as_ref())
    }
}

/// Fails unless a GPU can be used.
pub fn need_gpu() -> anyhow::Result<()> {
    cuda_graph::availability().context("this example needs a GPU")
}

/// Compares exactly.
pub fn check(
    what: &str,
    got: &[f32],
    expected: impl IntoIterator<Item = f32>,
) -> anyhow::Result<()> {
    let expected: Vec<_> = expected.into_iter().collect();
    ensure!(
        got.len() == expected.len(),
        "{what}: {} values, not {}",
        got.len(),
        expected.len()
    );
    if let Some(i) = (0..got.len()).find(|&i| got[i] != expected[i]) {
        bail!("{what}: value {i} is {}, not {}", got[i], expected[i]);
    }
    println!("ok: {what}");
    Ok(())
}

/// Fails unless `result` is an error that mentions `cause`.
pub fn check_refused<T>(what: &str, result: Result<T>, cause: &str) -> anyhow::Result<()> {
    let error = result
        .err()
        .with_context(|| format!("{what}: it was not refused"))?;
    ensure!(
        error.to_string().contains(cause),
        "{what}: the error omits {cause}: {error}"
    );
    println!("ok: {what} is refused: {error}");
    Ok(())
}

/// Calls a function of an [opened](open) library, and checks its status. The types of the arguments make its
/// signature, so they must be exactly those of the C header.
#[macro_export]
macro_rules! call {
    ($library:expr, $name:ident($($arg:expr),* $(,)?)) => {
        ($library.get::<unsafe extern "C" fn($($crate::call!(@type_of $arg)),*) -> std::ffi::c_int>(stringify!($name)))
            .map_err(cuda_graph::Error::other)
            .and_then(|function| cuda_graph::Error::check_status(stringify!($name), function($($arg),*)))
    };
    (@type_of $arg:expr) => {
        _
    };
}

/// Opens one of NVIDIA's libraries for good, from the loader's path or else the toolkit's folder.
pub fn open(file: &str) -> anyhow::Result<&'static Library> {
    let in_toolkits = cuda_graph::sys::toolkit_library_dirs()
        .into_iter()
        .map(|folder| folder.join(file));
    // SAFETY: these libraries' initialisers have no preconditions.
    let library = (iter::once(file.into()).chain(in_toolkits))
        .find_map(|path| unsafe { Library::new(path.as_os_str()) }.ok())
        .with_context(|| format!("cannot load {file}; add its folder to LD_LIBRARY_PATH"))?;
    Ok(Box::leak(Box::new(library)))
}
