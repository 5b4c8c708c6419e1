//! The kernels as safe functions. Each takes its sizes from its buffers, or checks them.

use cuda_graph::prelude::*;
use cuda_graph::{Result, View, ViewMut};

/// As in decode.cu.
const MOST_SEQUENCES: usize = 8;
const BLOCK: u32 = 256;

pub type Tensor = DeviceBuffer<f32>;

/// Activations, with a row for each sequence. They are scratch: in a graph, they lie in its arena.
pub struct Rows {
    pub data: Tensor,
    batch: usize,
    width: usize,
}

impl Rows {
    fn new(q: &mut Queue<'_>, batch: usize, width: usize) -> Result<Self> {
        let data = q.scratch(batch * width)?;
        Ok(Self { data, batch, width })
    }
}

fn block_per_row(batch: usize) -> LaunchConfig {
    LaunchConfig::new(batch as u32, BLOCK)
}

pub struct Ops {
    embed: Kernel,
    rms_norm: Kernel,
    linear: Kernel,
    attend: Kernel,
    swiglu: Kernel,
    argmax: Kernel,
}

impl Ops {
    pub fn load(device: &Device) -> Result<Self> {
        // SAFETY: the image is the PTX of decode.cu.
        let module = unsafe { Module::load(device, include_str!("kernels/decode.ptx")) }?;
        Ok(Self {
            embed: module.kernel("embed")?,
            rms_norm: module.kernel("rms_norm")?,
            linear: module.kernel("linear")?,
            attend: module.kernel("attend")?,
            swiglu: module.kernel("swiglu")?,
            argmax: module.kernel("argmax")?,
        })
    }

    /// Each token's row of `words`, plus row `position` of `places`.
    pub fn embed(
        &self,
        q: &mut Queue<'_>,
        tokens: View<'_, u32>,
        [words, places]: [&Tensor; 2],
        width: usize,
        position: usize,
    ) -> Result<Rows> {
        assert!(words.len() >= width && places.len() / width > position);
        let mut x = Rows::new(q, tokens.len(), width)?;
        let vocabulary = (words.len() / width) as u32;
        let args = (
            &mut x.data,
            &tokens,
            words,
            places,
            vocabulary,
            width as u32,
            position as u32,
        );
        // SAFETY: `places` has that row, and the kernel clamps each token to the rows of `words`.
        unsafe { q.launch(&self.embed, block_per_row(x.batch), args) }?;
        Ok(x)
    }

    pub fn norm(&self, q: &mut Queue<'_>, x: &Rows, gain: &Tensor) -> Result<Rows> {
        assert_eq!(gain.len(), x.width);
        let mut out = Rows::new(q, x.batch, x.width)?;
        let args = (&mut out.data, &x.data, gain, x.width as u32);
        // SAFETY: `out` has the shape of `x`, and `gain` that of a row.
        unsafe { q.launch(&self.rms_norm, block_per_row(x.batch), args) }?;
        Ok(out)
    }

    /// `x` times the transpose of `weights`.
    pub fn linear(&self, q: &mut Queue<'_>, x: &Rows, weights: &Tensor) -> Result<Rows> {
        let mut out = Rows::new(q, x.batch, weights.len() / x.width)?;
        self.multiply(q, &mut out, x, weights, false)?;
        Ok(out)
    }

    /// Adds that product to `out`.
    pub fn add_linear(
        &self,
        q: &mut Queue<'_>,
        out: &mut Rows,
        x: &Rows,
        weights: &Tensor,
    ) -> Result<()> {
        self.multiply(q, out, x, weights, true)
    }

    fn multiply(
        &self,
        q: &mut Queue<'_>,
        out: &mut Rows,
        x: &Rows,
        weights: &Tensor,
        add: bool,
    ) -> Result<()> {
        assert!(x.batch <= MOST_SEQUENCES && x.width.is_multiple_of(4));
        assert_eq!((out.batch, weights.len()), (x.batch, out.width * x.width));
        let [batch, inputs, outputs] = [x.batch, x.width, out.width].map(|n| n as u32);
        let warp_per_output = LaunchConfig::new(outputs.div_ceil(4), 4 * 32);
        let args = (
            &mut out.data,
            &x.data,
            weights,
            batch,
            inputs,
            outputs,
            u32::from(add),
        );
        // SAFETY: the shapes agree, and rows of whole buffers are aligned for `float4`.
        unsafe { q.launch(&self.linear, warp_per_output, args) }.map(drop)
    }

    /// Fills the last row of `cache`, which has one for each position up to this one, and attends over them all.
    pub fn attend(
        &self,
        q: &mut Queue<'_>,
        qkv: &Rows,
        cache: ViewMut<'_, f32>,
        heads: usize,
        position: usize,
    ) -> Result<Rows> {
        let mut out = Rows::new(q, qkv.batch, qkv.width / 3)?;
        let size = (out.width / heads) as u32;
        assert!(size.is_multiple_of(4) && BLOCK.is_multiple_of(size));
        let stride = cache.len() / (position + 1);
        assert!(stride.is_multiple_of(4) && stride >= 2 * out.data.len());
        let config = LaunchConfig::new((heads as u32, qkv.batch as u32), BLOCK)
            .shared_memory(4 * (BLOCK + position as u32 + 1));
        let args = (
            &mut out.data,
            cache,
            &qkv.data,
            size,
            stride as u32,
            position as u32,
        );
        // SAFETY: the cache has room, and the block and its shared memory are as the kernel asks.
        unsafe { q.launch(&self.attend, config, args) }?;
        Ok(out)
    }

    /// Gates the second half of each row by the first.
    pub fn swiglu(&self, q: &mut Queue<'_>, both: &Rows) -> Result<Rows> {
        let mut out = Rows::new(q, both.batch, both.width / 2)?;
        let n = out.data.len();
        let args = (&mut out.data, &both.data, out.width as u32, n as u32);
        // SAFETY: the kernel writes `n` elements, and reads twice as many.
        unsafe { q.launch(&self.swiglu, LaunchConfig::for_elements(n), args) }?;
        Ok(out)
    }

    /// Sets each token to the index of the highest logit in its row.
    pub fn argmax(
        &self,
        q: &mut Queue<'_>,
        mut tokens: ViewMut<'_, u32>,
        logits: &Rows,
    ) -> Result<()> {
        assert_eq!(tokens.len(), logits.batch);
        let args = (&mut tokens, &logits.data, logits.width as u32);
        // SAFETY: the kernel reads each row, and writes a token for it.
        unsafe { q.launch(&self.argmax, block_per_row(logits.batch), args) }.map(drop)
    }
}
