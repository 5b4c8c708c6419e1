//! Waiting without blocking a thread.

use std::ffi::c_void;
use std::future::Future;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use cuda_graph_sys::{self as sys, cudaError_t};

use super::{Device, Point, Points, Stream};
use crate::error::{Error, Result};
use crate::runtime::{cuda, forked, lock, may_call, new_stream, run_callback};

/// A future that resolves when the work issued before [`Stream::completion`] is done. If the device
/// faults, it resolves with that error.
///
/// CUDA wakes the future, so it works on any executor and never spins. Dropping it cancels no work
/// and is always safe. The wake-up shares a thread with [host functions](crate::Queue::host), so a
/// slow host function delays it.
#[must_use = "futures do nothing unless awaited"]
pub struct Completion {
    device: Device,
    points: Points,
    /// Whether the future reports host panics, or leaves that to its caller.
    reports: bool,
    signal: Result<Arc<Mutex<CompletionSignal>>>,
}

#[derive(Default)]
struct CompletionSignal {
    status: Option<cudaError_t>,
    waker: Option<Waker>,
}

impl Stream {
    /// Returns a future that resolves when everything issued on this stream so far is done.
    ///
    /// ```
    /// # use cuda_graph::prelude::*;
    /// async fn zeros(stream: &Stream) -> cuda_graph::Result<DeviceBuffer<f32>> {
    ///     let buffer = stream.zeroed(1 << 20)?;
    ///     stream.completion().await?;
    ///     Ok(buffer)
    /// }
    /// ```
    #[doc(alias = "cudaStreamAddCallback")]
    pub fn completion(&self) -> Completion {
        let mut points = Points::new();
        let signal = self.ready().and_then(|line| {
            points.push(line.point(line.advance(false)));
            // SAFETY: the stream is live.
            self.device()
                .run_relaxed(|| unsafe { signal_after(line.raw()) })
        });
        Completion {
            device: self.device(),
            points,
            reports: true,
            signal,
        }
    }
}

impl Completion {
    /// Waits on a stream of its own, so that work issued after `points` is neither awaited nor
    /// held up. The caller reports host panics.
    pub(crate) fn of(device: Device, points: Points) -> Self {
        let signal = device.run_relaxed(|| {
            if points.iter().all(Point::is_known_past) {
                return Ok(Arc::new(Mutex::new(CompletionSignal {
                    status: Some(cudaError_t::cudaSuccess),
                    waker: None,
                })));
            }
            let side = new_stream(sys::cudaStreamNonBlocking)?;
            for point in &points {
                point.make_stream_wait(&side)?;
            }
            // SAFETY: the stream is live, and finishes its work even once destroyed.
            unsafe { signal_after(side.raw()) }
        });
        Self {
            device,
            points,
            reports: false,
            signal,
        }
    }
}

/// # Safety
/// `stream` is live.
unsafe fn signal_after(stream: sys::cudaStream_t) -> Result<Arc<Mutex<CompletionSignal>>> {
    unsafe extern "C" fn fire(_: sys::cudaStream_t, status: cudaError_t, data: *mut c_void) {
        let _ = run_callback(|| {
            // SAFETY: CUDA calls this exactly once, with the reference that it was given below.
            let signal = unsafe { Arc::from_raw(data.cast::<Mutex<CompletionSignal>>()) };
            let mut state = lock(&signal);
            state.status = Some(status);
            let waker = state.waker.take();
            drop(state);
            if let Some(waker) = waker {
                waker.wake();
            }
        });
    }
    let signal = Arc::new(Mutex::new(CompletionSignal::default()));
    let data = Arc::into_raw(signal.clone());
    // Unlike a host function, this kind of callback also runs after a fault.
    // SAFETY: the caller's promise; on failure the reference is still ours.
    unsafe {
        cuda!(cudaStreamAddCallback(
            stream,
            Some(fire),
            data.cast_mut().cast(),
            0
        ))
        .inspect_err(|_| drop(Arc::from_raw(data)))?;
    }
    Ok(signal)
}

impl Future for Completion {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        if forked() {
            may_call()?;
        }
        // A waker's clone and drop are the executor's code, so they run outside the lock.
        let mut waker = Some(context.waker().clone());
        let status = {
            let mut signal = lock(self.signal.as_ref().map_err(Error::clone)?);
            std::mem::swap(&mut signal.waker, &mut waker);
            signal.status
        };
        Poll::Ready(match status {
            None => return Poll::Pending,
            Some(cudaError_t::cudaSuccess) => {
                for point in &self.points {
                    point.line.reached(point.seq);
                }
                if self.reports {
                    self.device.report_panics(&self.points)
                } else {
                    Ok(())
                }
            }
            Some(code) => self
                .device
                .note(Err(Error::from_cuda("cudaStreamAddCallback", code.0 as _))),
        })
    }
}

debug_as!(Completion, |this| device: this.device);
