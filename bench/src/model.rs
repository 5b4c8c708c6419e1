//! What the kernels compute, on the host.

/// Data repeats after this many elements, so that the host follows only that many.
const PERIOD: usize = 7;

/// The kernels `step`, `step_early` and `weigh`, for one element.
pub fn step(x: f32, a: f32) -> f32 {
    x.mul_add(0.999, a)
}

/// The kernels `heavy` and `heavy_into`, for one element.
pub fn heavy(x: f32, rounds: u32) -> f32 {
    steps(x, 0.001, rounds as usize)
}

/// The kernel `combine`.
pub fn combine(len: usize, a: &[f32], b: &[f32]) -> Vec<f32> {
    let pairs = a.iter().cycle().zip(b.iter().rev().cycle());
    pairs.take(len).map(|(a, b)| (a - b) * 0.75).collect()
}

pub(crate) fn steps(x: f32, a: f32, count: usize) -> f32 {
    (0..count).fold(x, |x, _| step(x, a))
}

/// What a side's buffers hold when a round begins.
pub(crate) struct Start(pub Vec<Vec<f32>>);

impl Start {
    pub fn new(buffers: usize, len: usize) -> Self {
        Self::scaled(buffers, len, 1.0)
    }

    /// Steps approach a fixed point, where a missing one no longer shows. From small values that
    /// takes about 10,000 steps, and from these about 75,000.
    pub fn huge(buffers: usize, len: usize) -> Self {
        Self::scaled(buffers, len, 1e30)
    }

    fn scaled(buffers: usize, len: usize, scale: f32) -> Self {
        let value = |buffer, i| (1 + buffer * PERIOD + i % PERIOD) as f32 * scale;
        let buffer = |buffer| (0..len).map(|i| value(buffer, i)).collect();
        Self((0..buffers).map(buffer).collect())
    }

    /// The buffers after `change(buffer, value)` on each element.
    pub fn after(&self, change: impl Fn(usize, f32) -> f32) -> Vec<Vec<f32>> {
        let changed = |(buffer, data): (usize, &Vec<f32>)| {
            let period: Vec<_> = (data.iter().take(PERIOD).map(|&x| change(buffer, x))).collect();
            period.into_iter().cycle().take(data.len()).collect()
        };
        self.0.iter().enumerate().map(changed).collect()
    }
}
