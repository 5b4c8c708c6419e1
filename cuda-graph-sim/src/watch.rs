//! Sees each CUDA call before it runs, and decides whether to fail it.

use std::cell::Cell;
use std::sync::{Mutex, MutexGuard, PoisonError};

use cuda_graph_sys::cudaError_t;

use crate::model::thread::LAST_ERROR;

/// Calls that only touch the thread's own state, and that a real runtime does not fail.
const INFALLIBLE: [&str; 3] = [
    "cudaGetLastError",
    "cudaPeekAtLastError",
    "cudaThreadExchangeStreamCaptureMode",
];

/// One for each scope that is open, the innermost last.
static WATCHES: Mutex<Vec<Watch>> = Mutex::new(Vec::new());

thread_local! {
    /// Whether this thread has run a test, and has given up its turn. Its thread-local destructors may still call
    /// CUDA, while the next test watches.
    pub(crate) static TURN_IS_OVER: Cell<bool> = const { Cell::new(false) };
}

#[derive(Default)]
pub(crate) struct Watch {
    pub count: usize,
    pub log: Option<Vec<&'static str>>,
    pub fault: Option<Fault>,
    pub struck: Option<&'static str>,
}

impl Watch {
    fn see(&mut self, name: &'static str) -> Option<cudaError_t> {
        self.count += 1;
        if let Some(log) = &mut self.log {
            log.push(name);
        }
        let fault = self
            .fault
            .as_mut()
            .filter(|_| !INFALLIBLE.contains(&name))?;
        if self.struck.is_some() {
            return fault.sticky.then_some(fault.code);
        }
        if fault.name.is_some_and(|wanted| wanted != name) {
            return None;
        }
        if let Some(fewer) = fault.skip.checked_sub(1) {
            fault.skip = fewer;
            return None;
        }
        self.struck = Some(name);
        Some(fault.code)
    }
}

pub(crate) fn watches() -> MutexGuard<'static, Vec<Watch>> {
    WATCHES.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn observe(name: &'static str) -> Option<cudaError_t> {
    if TURN_IS_OVER.get() {
        return None;
    }
    let answer = watches()
        .iter_mut()
        .fold(None, |answer, watch| watch.see(name).or(answer));
    answer.inspect(|&code| LAST_ERROR.set(code))
}

/// Makes a chosen CUDA call fail, to test how code handles errors. It works on a GPU too.
///
/// The chosen call does not run at all, so a failed release releases nothing, and a failed
/// `cudaStreamEndCapture` leaves its stream capturing. `cudaGetLastError`, `cudaPeekAtLastError`
/// and `cudaThreadExchangeStreamCaptureMode` never fail, and [`nth`](Self::nth) does not count
/// them.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Fault {
    name: Option<&'static str>,
    skip: usize,
    code: cudaError_t,
    sticky: bool,
}

impl Fault {
    /// Fails the call numbered `index`, from zero, with `cudaErrorMemoryAllocation`.
    pub fn nth(index: usize) -> Self {
        Self {
            name: None,
            skip: index,
            code: cudaError_t::cudaErrorMemoryAllocation,
            sticky: false,
        }
    }

    /// Fails the first call of the function `name`, with `cudaErrorMemoryAllocation`.
    pub fn named(name: &'static str) -> Self {
        Self {
            name: Some(name),
            ..Self::nth(0)
        }
    }

    /// Lets `calls` more of the matching calls succeed before one fails.
    pub fn skip(self, calls: usize) -> Self {
        Self {
            skip: self.skip + calls,
            ..self
        }
    }

    /// Makes the call fail with `code`, in place of `cudaErrorMemoryAllocation`.
    pub fn code(self, code: cudaError_t) -> Self {
        Self { code, ..self }
    }

    /// Fails every later call too, and sets the code to `cudaErrorLaunchFailure`.
    ///
    /// Code that sees this error takes the device to be lost, so use this in a
    /// [`Child`](crate::Child).
    pub fn sticky(self) -> Self {
        Self {
            sticky: true,
            code: cudaError_t::cudaErrorLaunchFailure,
            ..self
        }
    }
}
