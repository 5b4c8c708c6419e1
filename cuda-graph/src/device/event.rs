//! The program's own events, for timing and for ordering with other code.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use cuda_graph_sys::{self as sys, CUevent_st, cudaError_t};

use super::{Awaitable, Device, Point, Stream};
use crate::error::{Result, bail};
use crate::runtime::{Owned, cuda, lock, out, status_to_result};

/// A marker in a stream, for timing, or for ordering that the library cannot see.
///
/// Work on the library's buffers needs no events, because the library orders it. A clone refers to
/// the same event.
///
/// ```
/// # use cuda_graph::prelude::*;
/// # cuda_graph_sim::init();
/// # let device = Device::new(0)?;
/// # let stream = Stream::new(&device)?;
/// let (start, end) = (Event::with_timing(&device)?, Event::with_timing(&device)?);
/// stream.record_event(&start)?;
/// let _zeros = stream.zeroed::<f32>(1 << 20)?;
/// stream.record_event(&end)?;
/// end.synchronize()?;
/// let _took = end.elapsed_since(&start)?;
/// # Ok::<(), cuda_graph::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "cudaEvent_t")]
pub struct Event(Arc<EventInner>);

struct EventInner {
    device: Device,
    raw: Owned<CUevent_st>,
    timed: bool,
    recorded: Mutex<Option<Point>>,
}

impl Event {
    /// Creates an event that orders work but keeps no time, which is the cheaper kind.
    #[doc(alias = "cudaEventCreateWithFlags")]
    pub fn new(device: &Device) -> Result<Self> {
        Self::create(*device, false)
    }

    /// Creates an event that also keeps the time, for [`elapsed_since`](Self::elapsed_since).
    #[doc(alias = "cudaEventCreate")]
    pub fn with_timing(device: &Device) -> Result<Self> {
        Self::create(*device, true)
    }

    fn create(device: Device, timed: bool) -> Result<Self> {
        let flags = if timed {
            sys::cudaEventDefault
        } else {
            sys::cudaEventDisableTiming
        };
        let raw = device.with_room(|| create_event(device, flags))?;
        Ok(Self(Arc::new(EventInner {
            device,
            raw,
            timed,
            recorded: Mutex::new(None),
        })))
    }

    /// The device that the event belongs to.
    pub fn device(&self) -> Device {
        self.0.device
    }

    /// Whether the work issued before the event was last recorded is done. It is `true` for an
    /// event that was never recorded.
    #[doc(alias = "cudaEventQuery")]
    pub fn is_complete(&self) -> Result<bool> {
        self.0.device.check_steps_for_wait(self.awaitable())?;
        query_event(self.0.device, &self.0.raw)
    }

    /// Waits for the work issued before the event was last recorded.
    #[doc(alias = "cudaEventSynchronize")]
    pub fn synchronize(&self) -> Result<()> {
        self.0.device.usable()?;
        self.0.device.check_steps_for_wait(self.awaitable())?;
        let recorded = lock(&self.0.recorded).clone();
        self.0
            .device
            // SAFETY: the event is ours.
            .run_relaxed(|| unsafe { cuda!(cudaEventSynchronize(self.as_raw())) })?;
        self.0.device.report_panics(recorded.as_slice())
    }

    /// Returns the GPU time from `start` to this event, or zero if this event came first. Both
    /// events must be complete.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if either event was not made by
    /// [`with_timing`](Self::with_timing).
    #[doc(alias = "cudaEventElapsedTime")]
    pub fn elapsed_since(&self, start: &Self) -> Result<Duration> {
        self.0.device.expect(start.0.device, "event")?;
        if !(self.0.timed && start.0.timed) {
            bail!(
                InvalidArgument,
                "the event keeps no time; make it with Event::with_timing"
            );
        }
        let milliseconds: f32 = self
            .0
            .device
            .run_relaxed(|| {
                // SAFETY: both events are ours, and the output is a valid place.
                out(|time| unsafe {
                    cuda!(compat::cudaEventElapsedTime(
                        time,
                        start.as_raw(),
                        self.as_raw()
                    ))
                })
            })
            .map_err(|error| error.advise("both events must be recorded and complete"))?;
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }

    pub(crate) fn awaitable(&self) -> Awaitable {
        Awaitable::Event(self.as_raw().addr())
    }

    pub(crate) fn note_recorded(&self, point: Point) {
        *lock(&self.0.recorded) = Some(point);
    }

    /// Returns the raw handle, which the library still owns.
    pub fn as_raw(&self) -> sys::cudaEvent_t {
        self.0.raw.raw()
    }
}

impl Stream {
    /// Records `event` after the work issued so far.
    #[doc(alias = "cudaEventRecord")]
    pub fn record_event(&self, event: &Event) -> Result<()> {
        self.device().expect(event.device(), "event")?;
        let line = self.ready()?;
        self.device()
            // SAFETY: both handles are kept.
            .run(|| unsafe { cuda!(cudaEventRecord(event.as_raw(), line.raw())) })?;
        let point = line.point(line.advance(false));
        event.note_recorded(point);
        Ok(())
    }

    /// Makes later work on this stream wait for the work issued before `event` was last recorded.
    /// The event may belong to another device.
    #[doc(alias = "cudaStreamWaitEvent")]
    pub fn wait_event(&self, event: &Event) -> Result<()> {
        let line = self.ready()?;
        event.device().check_steps_for_wait(event.awaitable())?;
        self.device()
            // SAFETY: both handles are kept.
            .run(|| unsafe { cuda!(cudaStreamWaitEvent(line.raw(), event.as_raw(), 0)) })?;
        line.advance(false);
        let recorded = lock(&event.0.recorded).clone();
        recorded.inspect(|point| line.note_awaited(point, 0));
        Ok(())
    }
}

debug_as!(Event, |this| device: this.0.device, timed: this.0.timed);

pub(super) fn create_event(device: Device, flags: u32) -> Result<Owned<CUevent_st>> {
    // SAFETY: the output is a valid place, and takes a new event.
    device
        .run_relaxed(|| unsafe { Owned::create(|raw| cuda!(cudaEventCreateWithFlags(raw, flags))) })
}

pub(super) fn query_event(device: Device, event: &Owned<CUevent_st>) -> Result<bool> {
    device.run_relaxed(|| {
        // SAFETY: the event is kept.
        is_done("cudaEventQuery", unsafe {
            sys::cudaEventQuery(event.raw())
        })
    })
}

pub(super) fn is_done(call: &'static str, code: cudaError_t) -> Result<bool> {
    if code == cudaError_t::cudaErrorNotReady {
        Ok(false)
    } else {
        status_to_result(call, code).map(|()| true)
    }
}
