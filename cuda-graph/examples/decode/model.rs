//! A transformer and its decoding step. Nothing here knows about graphs.

use cuda_graph::prelude::*;
use cuda_graph::{Buckets, Result};

use crate::config::{Config, Weights};
use crate::ops::{Ops, Rows, Tensor};

struct Layer {
    attention_norm: Tensor,
    qkv: Tensor,
    out: Tensor,
    mlp_norm: Tensor,
    gate_up: Tensor,
    down: Tensor,
    /// A row of keys and values for each position. A step uses the rows so far.
    cache: Tensor,
}

pub struct Model {
    config: &'static Config,
    ops: Ops,
    words: Tensor,
    places: Tensor,
    layers: Vec<Layer>,
    norm: Tensor,
    head: Tensor,
    /// Each sequence's latest token, and the host's copy.
    tokens: DeviceBuffer<u32>,
    host_tokens: PinnedBuffer<u32>,
}

/// What changes from one step to the next.
#[derive(Clone, Copy)]
pub struct Step {
    /// The number of live sequences, rounded up to a bucket.
    pub batch: usize,
    pub position: usize,
}

impl Model {
    pub fn new(stream: &Stream, config: &'static Config, weights: &Weights) -> Result<Self> {
        let sequences = config.lengths.len();
        let load = |name: &str| stream.upload(&weights[name]);
        let layer = |i| {
            let load = |name| load(&format!("{i}.{name}"));
            Ok(Layer {
                attention_norm: load("attention_norm")?,
                qkv: load("qkv")?,
                out: load("out")?,
                mlp_norm: load("mlp_norm")?,
                gate_up: load("gate_up")?,
                down: load("down")?,
                cache: stream.zeroed(sequences * 2 * config.context() * config.width)?,
            })
        };
        Ok(Self {
            config,
            ops: Ops::load(&stream.device())?,
            words: load("words")?,
            places: load("places")?,
            layers: (0..config.layers).map(layer).collect::<Result<_>>()?,
            norm: load("norm")?,
            head: load("head")?,
            tokens: stream.zeroed(sequences)?,
            host_tokens: PinnedBuffer::new(&stream.device(), sequences)?,
        })
    }

    /// Replaces each sequence's token with the next, and returns the logits behind the choice.
    pub fn step(&mut self, q: &mut Queue<'_>, Step { batch, position }: Step) -> Result<Rows> {
        let (ops, config) = (&self.ops, self.config);
        let (tokens, tables) = (self.tokens.view(..batch)?, [&self.words, &self.places]);
        let mut x = ops.embed(q, tokens, tables, config.width, position)?;
        let cached = (position + 1) * self.tokens.len() * 2 * config.width;
        for layer in &mut self.layers {
            let h = ops.norm(q, &x, &layer.attention_norm)?;
            let h = ops.linear(q, &h, &layer.qkv)?;
            let cache = layer.cache.view_mut(..cached)?;
            let h = ops.attend(q, &h, cache, config.heads, position)?;
            ops.add_linear(q, &mut x, &h, &layer.out)?;

            let h = ops.norm(q, &x, &layer.mlp_norm)?;
            let h = ops.linear(q, &h, &layer.gate_up)?;
            let h = ops.swiglu(q, &h)?;
            ops.add_linear(q, &mut x, &h, &layer.down)?;
        }
        let h = ops.norm(q, &x, &self.norm)?;
        let logits = ops.linear(q, &h, &self.head)?;
        ops.argmax(q, self.tokens.view_mut(..batch)?, &logits)?;
        q.copy(&self.tokens, &mut self.host_tokens)?;
        Ok(logits)
    }

    /// Decodes every sequence, with `run` to issue each step. Returns the tokens, position by position.
    pub fn generate(
        &mut self,
        stream: &mut Stream,
        mut run: impl FnMut(&mut Self, &mut Stream, Step) -> Result<()>,
    ) -> Result<Vec<u32>> {
        let buckets = Buckets::powers_of_two(self.tokens.len());
        stream
            .queue()
            .upload(&self.config.prompts(), &mut self.tokens)?;
        let mut tokens = Vec::new();
        for position in 0..self.config.context() {
            let live = self.config.live(position);
            let batch = buckets
                .round_up(live)
                .expect("the last bucket holds them all");
            run(self, stream, Step { batch, position })?;
            // This waits for the step, as a server that streams its tokens must.
            tokens.extend(&self.host_tokens.read()?[..live]);
        }
        Ok(tokens)
    }
}
