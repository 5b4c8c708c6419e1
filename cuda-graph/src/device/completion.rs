//! Waiting without blocking a thread.

use std::ffi::c_void;
use std::fmt;
use std::future::Future;
use std::mem;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use cuda_graph_sys::{self as sys, cudaError_t};

use super::{Device, Point, Points, Stream, watchdog};
use crate::error::{Error, Result};
use crate::runtime::{Owned, catch, cuda, forked, lock, may_call, run_callback};

/// Resolves when the work that it covers is done, or with the error if the device faults.
///
/// CUDA wakes it, so it works on any executor and never spins. Dropping it cancels nothing and is
/// always safe. The wake-up shares a thread with host functions, so a slow one delays it.
///
/// The driver can lose that wake-up in a fault. So while any future waits, a thread of the library's
/// checks twice a second on those that have waited for longer than that.
#[must_use = "futures do nothing unless awaited"]
pub struct Completion {
    device: Device,
    awaited: Result<Arc<Awaited>>,
    /// Whether it reports host panics itself.
    reports: bool,
    watched: bool,
}

pub(super) struct Awaited {
    device: Device,
    points: Points,
    signal: Arc<Signal>,
}

/// All that the callback holds, so that it has nothing of CUDA's to drop.
#[derive(Default)]
struct Signal(Mutex<State>);

#[derive(Default)]
struct State {
    status: Option<cudaError_t>,
    waker: Option<Waker>,
}

impl Signal {
    /// The first status stands.
    fn raise(&self, status: cudaError_t) {
        let mut state = lock(&self.0);
        state.status.get_or_insert(status);
        let waker = state.waker.take();
        drop(state);
        waker.into_iter().for_each(Waker::wake);
    }
}

impl Awaited {
    /// Asks CUDA whether the wait is over, and if so ends it without the callback.
    pub(super) fn check(&self) -> bool {
        let over = lock(&self.signal.0).status.is_some()
            || matches!(Point::poll_all(&self.points), Ok(true))
            || self.device.is_lost();
        if over {
            // The future finds a fault by asking its device.
            let _ = catch(|| self.signal.raise(cudaError_t::cudaSuccess));
        }
        over
    }
}

impl Stream {
    /// A future for everything issued on this stream so far.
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
            points.push(Point {
                line: line.clone(),
                seq: line.advance(false),
            });
            // SAFETY: the stream is live.
            self.device()
                .run_relaxed(|| unsafe { signal_after(line.raw()) })
        });
        Completion::new(self.device(), points, signal, true)
    }
}

impl Completion {
    fn new(device: Device, points: Points, signal: Result<Arc<Signal>>, reports: bool) -> Self {
        let awaited = |signal| Awaited {
            device,
            points,
            signal,
        };
        Self {
            device,
            awaited: signal.map(awaited).map(Arc::new),
            reports,
            watched: false,
        }
    }

    /// Waits on a stream of its own, so that work issued after `points` is neither awaited nor
    /// held up. The caller reports host panics.
    pub(crate) fn of(device: Device, points: Points) -> Self {
        let signal = device.run_relaxed(|| {
            if points.iter().all(Point::is_known_past) {
                let signal = Arc::<Signal>::default();
                signal.raise(cudaError_t::cudaSuccess);
                return Ok(signal);
            }
            // SAFETY: the output takes a new stream, which finishes its work even once destroyed.
            unsafe {
                let side = Owned::create(|raw| {
                    cuda!(cudaStreamCreateWithFlags(raw, sys::cudaStreamNonBlocking))
                })?;
                points.iter().try_for_each(|point| point.hold_back(&side))?;
                signal_after(side.raw())
            }
        });
        Self::new(device, points, signal, false)
    }
}

/// # Safety
/// `stream` is live.
unsafe fn signal_after(stream: sys::cudaStream_t) -> Result<Arc<Signal>> {
    unsafe extern "C" fn fire(_: sys::cudaStream_t, status: cudaError_t, data: *mut c_void) {
        // SAFETY: CUDA calls this at most once, with the reference that it was given below.
        let _ = run_callback(|| unsafe { Arc::from_raw(data.cast::<Signal>()) }.raise(status));
    }
    let signal = Arc::<Signal>::default();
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
        let this = self.get_mut();
        let awaited = this.awaited.as_ref().map_err(Error::clone)?;
        // A waker's clone and drop are the executor's code, so they run outside the lock.
        let mut waker = Some(context.waker().clone());
        let status = {
            let mut state = lock(&awaited.signal.0);
            mem::swap(&mut state.waker, &mut waker);
            state.status
        };
        let Some(status) = status else {
            if !mem::replace(&mut this.watched, true) {
                watchdog::watch(Arc::downgrade(awaited));
            }
            return Poll::Pending;
        };
        if status != cudaError_t::cudaSuccess {
            let error = Error::from_cuda("cudaStreamAddCallback", status.0 as _);
            return Poll::Ready(this.device.note(Err(error)));
        }
        this.device.health()?;
        let points = &awaited.points;
        points
            .iter()
            .for_each(|point| point.line.reached(point.seq));
        Poll::Ready(match this.reports {
            true => this.device.report_panics(points),
            false => Ok(()),
        })
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion")
            .field("device", &self.device)
            .finish_non_exhaustive()
    }
}
