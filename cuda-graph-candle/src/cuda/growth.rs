//! Finding out whether a function keeps more memory after each call.

use candle_core::cuda::cudarc::driver::{CudaContext, result, sys};
use candle_core::{Result, Tensor};

use super::{cuda_error, tensors};

/// So many calls in a row that keep the same amount show a cache that grows. Fewer could be a model that
/// builds a mask on first use.
const CALLS_TO_PROVE_GROWTH: u32 = 3;
/// Other threads' allocations blur the measure. After so many unclear calls the capture decides.
const MOST_CALLS_WATCHED: u32 = 8;

/// What the calls so far have kept.
#[derive(Default)]
pub(super) struct Growth {
    calls: u32,
    last_bytes: i64,
    /// How many calls in a row have kept `last_bytes`.
    repeats: u32,
}

pub(super) enum Verdict {
    Steady,
    Grows(usize),
    Unclear,
}

impl Growth {
    /// Takes the bytes that one more call has kept.
    pub(super) fn add(&mut self, bytes: i64) -> Verdict {
        self.calls += 1;
        self.repeats = if bytes == self.last_bytes {
            self.repeats + 1
        } else {
            1
        };
        self.last_bytes = bytes;
        if bytes > 0 && self.repeats >= CALLS_TO_PROVE_GROWTH {
            Verdict::Grows(bytes as usize)
        } else if bytes == 0 || self.calls >= MOST_CALLS_WATCHED {
            Verdict::Steady
        } else {
            Verdict::Unclear
        }
    }
}

/// Runs `call`, and gives its outputs and the bytes that it kept apart from those.
pub(super) fn measure(
    context: &CudaContext,
    call: impl FnOnce() -> Result<Vec<Tensor>>,
) -> Result<(Vec<Tensor>, i64)> {
    let at_start = bytes_in_use(context)?;
    let outputs = call()?;
    // An output may be a view of a larger temporary, or of a kept tensor. A copy is neither.
    let before_copies = bytes_in_use(context)?;
    let copies = tensors::copies(&outputs)?;
    let of_copies = bytes_in_use(context)? - before_copies;
    drop(outputs);
    Ok((copies, bytes_in_use(context)? - of_copies - at_start))
}

/// CUDA counts an allocation and a free when each is called, so this need not wait for the GPU.
fn bytes_in_use(context: &CudaContext) -> Result<i64> {
    let mut bytes = 0u64;
    let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT;
    // SAFETY: the context keeps its device, and the attribute is a `u64`.
    unsafe {
        result::device::get_mem_pool(context.cu_device()).and_then(|pool| {
            result::mem_pool::get_attribute(pool, attribute, (&raw mut bytes).cast())
        })
    }
    .map_err(cuda_error)?;
    Ok(bytes as i64)
}
