//! The model's shape, its seeded weights, and the requests that it serves.

use std::collections::BTreeMap;

/// Tensors by name. A matrix has a row for each output.
pub type Weights = BTreeMap<String, Vec<f32>>;

pub struct Config {
    pub layers: usize,
    pub heads: usize,
    pub width: usize,
    pub hidden: usize,
    pub vocabulary: usize,
    /// How many tokens each sequence wants, longest first, so that the live ones are the first rows.
    pub lengths: &'static [usize],
}

pub const FULL: Config = Config {
    layers: 8,
    heads: 4,
    width: 256,
    hidden: 768,
    vocabulary: 4096,
    lengths: &[256, 224, 192, 160, 128, 96, 64, 32],
};

pub const TINY: Config = Config {
    layers: 2,
    heads: 2,
    width: 16,
    hidden: 24,
    vocabulary: 50,
    lengths: &[12, 9, 6, 3],
};

impl Config {
    /// The number of positions.
    pub fn context(&self) -> usize {
        self.lengths[0]
    }

    /// How many sequences still want a token at `position`.
    pub fn live(&self, position: usize) -> usize {
        self.lengths.partition_point(|&length| length > position)
    }

    /// The token that each sequence starts from.
    pub fn prompts(&self) -> Vec<u32> {
        (1..=self.lengths.len() as u32).collect()
    }

    /// The same random weights every time, scaled so that activations stay near 1.
    pub fn weights(&self) -> Weights {
        let Self {
            width,
            hidden,
            vocabulary,
            ..
        } = *self;
        let (mut weights, mut state) = (Weights::new(), 1u64);
        let mut add = |name: String, len: usize, mean: f32, deviation: f32| {
            let draw = |_| {
                state = state
                    .wrapping_mul(6_364_136_223_846_793_005)
                    .wrapping_add(1);
                let uniform = (state >> 40) as f32 / (1 << 24) as f32 - 0.5;
                mean + deviation * 12f32.sqrt() * uniform
            };
            weights.insert(name, (0..len).map(draw).collect());
        };
        let [per_width, per_hidden] = [width, hidden].map(|inputs| (inputs as f32).sqrt().recip());
        add("words".into(), vocabulary * width, 0.0, 1.0);
        add("places".into(), self.context() * width, 0.0, 1.0);
        for i in 0..self.layers {
            add(format!("{i}.attention_norm"), width, 1.0, 0.1);
            add(format!("{i}.qkv"), 3 * width * width, 0.0, per_width);
            add(format!("{i}.out"), width * width, 0.0, per_width);
            add(format!("{i}.mlp_norm"), width, 1.0, 0.1);
            add(format!("{i}.gate_up"), 2 * hidden * width, 0.0, per_width);
            add(format!("{i}.down"), width * hidden, 0.0, per_hidden);
        }
        add("norm".into(), width, 1.0, 0.1);
        add("head".into(), vocabulary * width, 0.0, per_width);
        weights
    }
}
