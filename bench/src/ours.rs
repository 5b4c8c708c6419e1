//! The sides that use `cuda-graph`.

use cuda_graph::prelude::*;
use cuda_graph::{Result, Source, Target, View, ViewMut};

use crate::measure::Lane;
use crate::model::Start;
use crate::{Bench, WORK_PTX};

pub const OURS: &str = "ours";

/// Buffer `i` belongs to stream `i`, counting round.
pub struct Ours {
    pub streams: Vec<Stream>,
    pub x: Vec<DeviceBuffer<f32>>,
}

impl Ours {
    pub fn new(bench: &Bench, streams: usize, start: &Start) -> Result<Self> {
        let streams = (0..streams).map(|_| Stream::new(&bench.device));
        let streams = streams.collect::<Result<Vec<_>>>()?;
        let x = (start.0.iter().zip(streams.iter().cycle()))
            .map(|(data, stream)| stream.alloc(data.len()))
            .collect::<Result<_>>()?;
        Ok(Self { streams, x })
    }
}

impl Lane for Ours {
    fn reset(&mut self, start: &Start) -> anyhow::Result<()> {
        for ((x, data), stream) in
            (self.x.iter_mut().zip(&start.0)).zip(self.streams.iter().cycle())
        {
            stream.queue().upload(data, x)?;
        }
        Ok(())
    }

    fn synchronize(&self) -> anyhow::Result<()> {
        Ok(self.streams.iter().try_for_each(Stream::synchronize)?)
    }

    fn read(&self) -> anyhow::Result<Vec<Vec<f32>>> {
        let pairs = self.x.iter().zip(self.streams.iter().cycle());
        pairs.map(|(x, stream)| Ok(stream.download(x)?)).collect()
    }
}

pub fn load(bench: &Bench, ptx: &'static str) -> Result<Module> {
    // SAFETY: every image of this crate is PTX that NVRTC wrote.
    unsafe { Module::load(&bench.device, ptx) }
}

/// The kernels of work.cu.
pub struct Kernels {
    step: Kernel,
    weigh: Kernel,
    heavy: Kernel,
    heavy_into: Kernel,
    combine: Kernel,
    combine_slowly: Kernel,
    decrement: Kernel,
}

type Floats = DeviceBuffer<f32>;

pub fn shape(len: usize) -> (LaunchConfig, u32) {
    (LaunchConfig::for_elements(len), len as u32)
}

impl Kernels {
    pub fn load(bench: &Bench) -> Result<Self> {
        let module = load(bench, WORK_PTX)?;
        Ok(Self {
            step: module.kernel("step")?,
            weigh: module.kernel("weigh")?,
            heavy: module.kernel("heavy")?,
            heavy_into: module.kernel("heavy_into")?,
            combine: module.kernel("combine")?,
            combine_slowly: module.kernel("combine_slowly")?,
            decrement: module.kernel("decrement")?,
        })
    }

    pub fn step(&self, q: &mut Queue<'_>, x: &mut Floats, a: f32) -> Result<NodeId> {
        let (config, n) = shape(x.len());
        // SAFETY: it writes the `n` elements of `x`.
        unsafe { q.launch(&self.step, config, (x, a, n)) }
    }

    /// `count` steps that add 1.
    pub fn steps(&self, q: &mut Queue<'_>, x: &mut Floats, count: usize) -> Result<()> {
        (0..count).try_for_each(|_| self.step(q, x, 1.0).map(drop))
    }

    pub fn weigh(&self, q: &mut Queue<'_>, x: &mut Floats, weights: &Floats) -> Result<NodeId> {
        let (config, n) = shape(x.len().min(weights.len()));
        // SAFETY: it writes `n` elements of `x`, and reads as many weights.
        unsafe { q.launch(&self.weigh, config, (x, weights, n)) }
    }

    /// [`weigh`](Self::weigh) for views.
    pub fn weigh_part(
        &self,
        q: &mut Queue<'_>,
        x: &mut Floats,
        weights: View<'_, f32>,
    ) -> Result<NodeId> {
        let (config, n) = shape(x.len().min(weights.len()));
        // SAFETY: it writes `n` elements of `x`, and reads as many weights.
        unsafe { q.launch(&self.weigh, config, (x, weights, n)) }
    }

    /// A step that adds 1 to a view.
    pub fn step_part(&self, q: &mut Queue<'_>, x: ViewMut<'_, f32>) -> Result<NodeId> {
        let (config, n) = shape(x.len());
        // SAFETY: it writes the `n` elements of `x`.
        unsafe { q.launch(&self.step, config, (x, 1.0f32, n)) }
    }

    pub fn heavy(&self, q: &mut Queue<'_>, x: &mut Floats, rounds: u32) -> Result<NodeId> {
        let (config, n) = shape(x.len());
        // SAFETY: it writes the `n` elements of `x`.
        unsafe { q.launch(&self.heavy, config, (x, rounds, n)) }
    }

    pub fn heavy_into(
        &self,
        q: &mut Queue<'_>,
        to: &mut impl Target<f32>,
        from: &impl Source<f32>,
        rounds: u32,
    ) -> Result<NodeId> {
        let (to, from) = (to.as_view_mut(), from.as_view());
        let (config, n) = shape(to.len().min(from.len()));
        // SAFETY: it writes `n` elements of `to`, and reads as many of `from`.
        unsafe { q.launch(&self.heavy_into, config, (to, from, rounds, n)) }
    }

    pub fn combine(
        &self,
        q: &mut Queue<'_>,
        to: &mut impl Target<f32>,
        a: &impl Source<f32>,
        b: &impl Source<f32>,
    ) -> Result<NodeId> {
        self.combine_in(q, to, a, b, 0)
    }

    /// [`combine`](Self::combine), which takes at least so many microseconds.
    pub fn combine_in(
        &self,
        q: &mut Queue<'_>,
        to: &mut impl Target<f32>,
        a: &impl Source<f32>,
        b: &impl Source<f32>,
        micros: u32,
    ) -> Result<NodeId> {
        let (to, a, b) = (to.as_view_mut(), a.as_view(), b.as_view());
        let [a_len, b_len] = [a.len() as u32, b.len() as u32];
        assert!(!a.is_empty() && !b.is_empty());
        let (config, n) = shape(to.len());
        // SAFETY: each writes only `to`, and stays within the length given for each buffer.
        unsafe {
            match micros {
                0 => q.launch(&self.combine, config, (to, n, a, a_len, b, b_len)),
                _ => q.launch(
                    &self.combine_slowly,
                    config,
                    (to, n, a, a_len, b, b_len, micros),
                ),
            }
        }
    }

    pub fn decrement(&self, q: &mut Queue<'_>, left: &mut DeviceBuffer<u32>) -> Result<NodeId> {
        assert!(!left.is_empty());
        // SAFETY: one thread writes the first element.
        unsafe { q.launch(&self.decrement, LaunchConfig::new(1, 1), (left,)) }
    }
}
