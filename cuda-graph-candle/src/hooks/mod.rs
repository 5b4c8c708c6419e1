//! Seeing, and delaying, the GPU work that candle issues.
//!
//! candle calls the driver, the runtime, cuBLAS, cuRAND and cuDNN through plain symbols. This folder defines some
//! of those symbols itself. Each such *hook* passes the call on to the real function, unless its thread is inside
//! a wrapped [`Call`]. There, allocations come from a heap, and launches are gathered into a *chunk*. To *flush* is
//! to issue that chunk, as a graph if the same kernels have come before. A call that records nothing can keep a *log*
//! instead, which becomes a program.
//!
//! | File | Job |
//! |---|---|
//! | `symbols` | defines hooks and finds the real functions; all that depends on the platform |
//! | `driver`, `runtime`, `libraries` | the hooks |
//! | `current` | the thread's call, as the hooks reach it |
//! | `call/` | what one call does with each operation, and when it flushes |
//! | `tracer` | what a wrapper keeps between calls |
//! | `operation`, `recorder`, `transfers`, `uploads`, `row_copies`, `chunk` | operations as kernel launches |
//! | `log`, `relocate` | operations as a program, with their addresses taken out |
//! | `outside` | notices the free of memory that a program uses |
//! | `functions` | what is known of each kernel |
//! | `products` | cuBLAS's matrix products as kernel launches |
//! | `execs` | chunks as graphs |
//! | `guard` | notices work that passes no hook |
//! | `stream` | tells contexts and streams apart |
//! | `gate` | keeps other threads from breaking a guard |
//! | `heap/`, `events` | memory and events without the driver |
//!
//! # Invariants
//!
//! - While a chunk holds work, its stream is guarded. So nothing can overtake that work unnoticed.
//! - A hook that neither records its operation nor knows it to be harmless flushes first.
//! - A hook that neither logs its operation nor knows that a replay can do without it, makes the log refuse.
//! - No hook panics or makes the runtime's callers see an error of ours, since Thrust would abort the process.

mod call;
mod chunk;
mod current;
mod driver;
mod events;
mod execs;
mod functions;
mod gate;
mod guard;
mod heap;
mod libraries;
mod log;
mod operation;
mod outside;
mod products;
mod recorder;
mod relocate;
mod row_copies;
mod runtime;
mod stream;
mod symbols;
mod tracer;
mod transfers;
mod uploads;

use candle_core::cuda::cudarc::driver::{CudaStream, sys::CUstreamCaptureStatus};
use candle_core::{CudaDevice, DType, Device, Tensor};

pub(crate) use self::log::{Extent, Trace};
use crate::program::Address;
pub(crate) use call::Call;
pub(crate) use current::{finish_log, is_in_call, leave_heap, run, start_log, without_recording};
pub(crate) use outside::Needs;
pub(crate) use stream::PER_THREAD;
pub(crate) use tracer::Tracer;

/// A pointer that only CUDA looks into, such as a stream or an event.
type Handle = usize;

/// What a hooked function returns. In each library, 0 is success.
type Status = u32;

const SUCCESS: Status = 0;

/// The driver and the runtime share these numbers.
const INVALID_VALUE: Status = 1;
const OUT_OF_MEMORY: Status = 2;
const CAPTURE_UNSUPPORTED: Status = 900;
const CAPTURE_INVALIDATED: Status = 901;

/// Why the wrappers must run plain candle on this device, if they must.
pub(crate) fn obstacle(cuda: &CudaDevice) -> candle_core::Result<Option<&'static str>> {
    let device = Device::Cuda(cuda.clone());
    Ok(
        if std::env::var_os("CUDA_GRAPH_EAGER").is_some_and(|value| value == "1") {
            Some("CUDA_GRAPH_EAGER is set")
        } else if !cuda.cuda_stream().context().has_async_alloc() {
            Some("this GPU cannot allocate in a stream's order")
        } else if !(driver::are_linked() && runtime::are_linked() && libraries::are_linked()) {
            Some("the wrapper needs Linux, and a CUDA runtime that is not linked statically")
        } else if !current::see(|| Tensor::zeros(1, DType::U8, &device))? {
            Some(
                "candle's calls do not reach the wrapper, which is in another shared library or another version",
            )
        } else {
            None
        },
    )
}

/// Whether the program is capturing `stream` itself. This also binds the stream's context.
pub(crate) fn is_captured(stream: &CudaStream) -> candle_core::Result<bool> {
    let status = stream.capture_status().map_err(crate::cuda_error)?;
    Ok(status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
}

/// Calls the core's own copy of a function of the runtime, and checks its status. The caller supplies the `unsafe`.
macro_rules! cuda {
    ($($name:ident)::+($($argument:expr),* $(,)?)) => {{
        let status = cuda_graph::sys::$($name)::+($($argument),*).0;
        if status != $crate::hooks::SUCCESS {
            // Otherwise the program's own CUDA code would take this error for one of its own.
            let _ = cuda_graph::sys::cudaGetLastError();
        }
        cuda_graph::Error::check_cuda(stringify!($($name)::+), status)
    }};
}
use cuda;
