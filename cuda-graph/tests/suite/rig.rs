//! What every test starts from.

use cuda_graph::prelude::*;
use cuda_graph::{Result, Source, Target};
use cuda_graph_sim::kernels;

/// A device and the shared test kernels, wrapped so that tests need no `unsafe`.
pub struct Rig {
    pub device: Device,
    pub module: Module,
    add: Kernel,
    mix: Kernel,
    slow_fill: Kernel,
}

/// Runs a test alone. On the simulator it fails on any race, use after free or leak.
#[track_caller]
pub fn test(body: impl FnOnce(&Rig) -> Result<()>) {
    cuda_graph_sim::exclusive(|| {
        let device = Device::new(0).unwrap();
        warm_up(&device).unwrap();
        release_all(&device).unwrap();
        cuda_graph_sim::leak_checked(|| {
            body(&Rig::new(&device).unwrap()).unwrap();
            release_all(&device).unwrap();
        });
    });
}

/// Waits for all work, and gives back everything that is no longer in use.
pub fn release_all(device: &Device) -> Result<()> {
    device.synchronize()?;
    device.trim()?;
    device.synchronize()?;
    device.collect()
}

/// Makes what the library keeps for good: its pool, its stream and its own kernels.
fn warm_up(device: &Device) -> Result<()> {
    let stream = Stream::new(device)?;
    let (mut wide, flag) = (stream.alloc::<u64>(1)?, stream.zeroed::<u32>(1)?);
    stream
        .queue()
        .while_loop(&flag, None, |q| q.fill(&mut wide, 1))
        .map(drop)
}

impl Rig {
    pub fn new(device: &Device) -> Result<Self> {
        // SAFETY: the image is PTX that NVRTC wrote.
        let module = unsafe { Module::load(device, kernels::BASIC) }?;
        Ok(Self {
            device: *device,
            add: module.kernel("add_scalar")?,
            mix: module.kernel("mix")?,
            slow_fill: module.kernel("slow_fill")?,
            module,
        })
    }

    pub fn stream(&self) -> Stream {
        Stream::new(&self.device).unwrap()
    }

    /// `x[i] += a`.
    pub fn add(&self, q: &mut Queue<'_>, x: &mut impl Target<u32>, a: u32) -> Result<NodeId> {
        let x = x.as_view_mut();
        let n = x.len();
        // SAFETY: the kernel writes the `n` elements of `x`.
        unsafe { q.launch(&self.add, LaunchConfig::for_elements(n), (x, a, n as u32)) }
    }

    /// `dst[i] = dst[i] * a + src[i] + b`, whose result shows the order of its calls.
    pub fn mix(
        &self,
        q: &mut Queue<'_>,
        dst: &mut impl Target<u32>,
        src: &impl Source<u32>,
        a: u32,
        b: u32,
    ) -> Result<NodeId> {
        let (dst, src) = (dst.as_view_mut(), src.as_view());
        let n = dst.len();
        assert_eq!(n, src.len());
        // SAFETY: the kernel reads `n` elements of `src` and writes `n` of `dst`.
        unsafe {
            q.launch(
                &self.mix,
                LaunchConfig::for_elements(n),
                (dst, src, a, b, n as u32),
            )
        }
    }

    /// Sleeps for `ms`, then sets every element to `value`.
    pub fn slow_fill(
        &self,
        q: &mut Queue<'_>,
        dst: &mut impl Target<u32>,
        value: u32,
        ms: u32,
    ) -> Result<NodeId> {
        let dst = dst.as_view_mut();
        let n = dst.len();
        // SAFETY: the kernel writes the `n` elements of `dst`.
        unsafe {
            q.launch(
                &self.slow_fill,
                LaunchConfig::for_elements(n),
                (dst, value, n as u32, ms),
            )
        }
    }
}

/// The ways in which a closure of queue operations can be run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Eager,
    Captured,
    Recorded,
    Managed,
}

impl Mode {
    pub const ALL: [Self; 4] = [Self::Eager, Self::Captured, Self::Recorded, Self::Managed];

    /// Runs `work` once on `stream`.
    pub fn run<T>(
        self,
        stream: &mut impl CaptureStream,
        work: impl FnOnce(&mut Queue<'_>) -> Result<T>,
    ) -> Result<()> {
        let device = stream.as_ref().device();
        let graph = match self {
            Self::Eager => return work(&mut stream.as_ref().queue()).map(drop),
            Self::Captured => stream.capture(work)?,
            Self::Recorded => Graph::record(&device, work)?,
            Self::Managed => {
                let graphs = GraphManager::<u8>::new(&device)?;
                return graphs.run(&0, stream.as_ref(), work).map(drop);
            }
        };
        graph.instantiate()?.launch(stream.as_ref())
    }
}

/// Swaps two buffers in an exec while other threads, or other arguments, borrow them.
pub fn swap_shared(exec: &GraphExec, a: &impl Source<u32>, b: &impl Source<u32>) -> Result<()> {
    // SAFETY: no host function is handed the views.
    let (mut a, mut b) = unsafe { (a.as_view().assume_mut(), b.as_view().assume_mut()) };
    exec.swap(&mut a, &mut b)
}
