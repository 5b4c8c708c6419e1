//! The solver's buffers, and its one iteration.

use cuda_graph::Result;
use cuda_graph::prelude::*;

/// The solver stops when an iteration changes the unknowns by no more than this in all.
pub const TOLERANCE: f64 = 0.01;

pub struct Solver {
    sweep: Kernel,
    judge: Kernel,
    a: DeviceBuffer<f64>,
    b: DeviceBuffer<f64>,
    pub x: DeviceBuffer<f64>,
    pub next: DeviceBuffer<f64>,
    /// Whether another iteration is needed.
    pub again: DeviceBuffer<u32>,
    pub iterations: DeviceBuffer<u32>,
}

impl Solver {
    pub fn new(stream: &Stream, n: usize) -> Result<Self> {
        // SAFETY: the image is the PTX of jacobi.cu.
        let module = unsafe { Module::load(&stream.device(), include_str!("kernels/jacobi.ptx")) }?;
        let (a, b) = crate::cpu::system(n);
        Ok(Self {
            sweep: module.kernel("sweep")?,
            judge: module.kernel("judge")?,
            a: stream.upload(&a)?,
            b: stream.upload(&b)?,
            x: stream.zeroed(n)?,
            next: stream.zeroed(n)?,
            again: stream.zeroed(1)?,
            iterations: stream.zeroed(1)?,
        })
    }

    /// Goes back to the first guess.
    pub fn reset(&mut self, q: &mut Queue<'_>) -> Result<NodeId> {
        q.fill(&mut self.x, 0.0)?;
        q.fill(&mut self.again, 1)?;
        q.fill(&mut self.iterations, 0)
    }

    /// Computes `next` from `x`, and sets `again`.
    pub fn iterate(&mut self, q: &mut Queue<'_>) -> Result<NodeId> {
        let n = self.b.len() as u32;
        let args = (&mut self.next, &self.x, &self.a, &self.b, n);
        // SAFETY: `a` has `n * n` elements and the vectors `n`. The kernel writes only `next`.
        unsafe { q.launch(&self.sweep, LaunchConfig::new(n, 32), args) }?;
        let args = (
            &mut self.again,
            &mut self.iterations,
            &self.next,
            &self.x,
            TOLERANCE,
            n,
        );
        // SAFETY: the kernel writes one element of the first two, and reads `n` of the vectors.
        unsafe { q.launch(&self.judge, LaunchConfig::new(1, 32), args) }
    }

    /// Makes the newest values `x`, without copying them.
    pub fn swap(&mut self) {
        std::mem::swap(&mut self.x, &mut self.next);
    }
}
