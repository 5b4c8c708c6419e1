//! Seeing, and delaying, the GPU work that candle issues.
//!
//! candle calls the driver, the runtime, cuBLAS, cuRAND and cuDNN through plain symbols. This folder defines some
//! of those symbols itself. Each such *hook* passes the call on to the real function, unless its thread is inside
//! a wrapped [`Call`]. There, allocations come from a heap, and launches are gathered into a *chunk*. To *flush* is
//! to issue that chunk, as a graph if the same kernels have come before.
//!
//! | File | Job |
//! |---|---|
//! | `symbols` | defines hooks and finds the real functions; all that depends on the platform |
//! | `driver`, `runtime`, `libraries` | the hooks |
//! | `current` | the thread's call, as the hooks reach it |
//! | `call` | what one call does with each operation, and when it flushes |
//! | `tracer` | what a wrapper keeps between calls |
//! | `recorder`, `uploads`, `chunk` | operations as kernel launches |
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
mod products;
mod recorder;
mod runtime;
mod stream;
mod symbols;
mod tracer;
mod uploads;

pub(crate) use call::Call;
pub(crate) use current::{is_in_call, replace_call, see, without_recording};
pub(crate) use stream::PER_THREAD;
pub(crate) use tracer::Tracer;

/// A pointer that only CUDA looks into, such as a stream or an event.
type Handle = usize;

/// An address in the GPU's memory.
type Address = u64;

/// What a hooked function returns. In each library, 0 is success.
type Status = u32;

const SUCCESS: Status = 0;

/// The driver and the runtime share these numbers.
const INVALID_VALUE: Status = 1;
const OUT_OF_MEMORY: Status = 2;
const CAPTURE_UNSUPPORTED: Status = 900;
const CAPTURE_INVALIDATED: Status = 901;

/// Whether the linker has given every hooked symbol to this crate.
pub(crate) fn are_linked() -> bool {
    driver::are_linked() && runtime::are_linked() && libraries::are_linked()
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
