//! An owned stream, and what every kind of stream can do.

use std::any::Any;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use cuda_graph_sys::{self as sys, cudaStreamCaptureStatus};

use super::event::is_done;
use super::{Awaitable, Device, ReleaseAfter, Timeline};
use crate::error::{Result, bail};
use crate::runtime::{
    CurrentContext, Owned, cuda, driver, forked, in_callback, lock, out, retry_once,
};

/// How urgently the GPU schedules a stream's or a node's kernels.
///
/// Two unequal values can stand for the same level, so compare streams by
/// [`Stream::priority_level`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Priority {
    /// CUDA's default, which is also its lowest.
    #[default]
    Normal,
    /// The highest priority that the device has.
    High,
    /// CUDA's own number, in which lower is more urgent. It is clamped to the device's range.
    Level(i32),
}

impl Priority {
    pub(crate) fn level(self, device: Device) -> Result<i32> {
        let wanted = match self {
            Self::Normal => return Ok(0),
            Self::High => i32::MIN,
            Self::Level(level) => level,
        };
        let (mut least, mut greatest) = (0, 0);
        // SAFETY: the outputs are valid places.
        device.run(|| unsafe {
            cuda!(cudaDeviceGetStreamPriorityRange(&mut least, &mut greatest))
        })?;
        Ok(wanted.min(least).max(greatest))
    }
}

/// A sequence of work on one device, which runs in the order issued.
///
/// Work on different streams may run at the same time. If two operations share a buffer and one of
/// them writes it, the library makes the later one wait. Dropping a stream neither waits for its
/// work nor cancels it.
///
/// The first time that a buffer passes from one stream to another, the second may also wait for
/// later work on the first, because the library records the event for that wait only when it is
/// needed.
///
/// ```
/// # use cuda_graph::prelude::*;
/// # cuda_graph_sim::init();
/// let device = Device::new(0)?;
/// let (producer, consumer) = (Stream::new(&device)?, Stream::new(&device)?);
/// let mut values = producer.alloc::<u32>(3)?;
/// producer.queue().fill(&mut values, 7)?;
/// assert_eq!(consumer.download(&values)?, [7, 7, 7]); // no event needed
/// # Ok::<(), cuda_graph::Error>(())
/// ```
#[doc(alias = "cudaStream_t", alias = "cudaStreamDestroy")]
pub struct Stream {
    line: Arc<Timeline>,
    priority: Priority,
    level: i32,
    /// The only thread that the per-thread handle means this stream on.
    thread: Option<ThreadId>,
    /// Whether other crates' safe code can issue work on it with nobody having vouched for that.
    pub(super) open_to_safe_code: bool,
    /// Whether other code has its handle, and so may add work to a capture of it.
    is_shared: AtomicBool,
    /// A capture's state lives here rather than in its guard, so that forgetting the guard cannot
    /// leave the stream capturing. Dropping the state ends the capture.
    capture: Mutex<Option<Box<dyn Any + Send>>>,
    capturing: AtomicBool,
}

impl Stream {
    /// Creates a stream of normal priority. It does not synchronize with the legacy default stream.
    #[doc(alias = "cudaStreamCreate", alias = "cudaStreamCreateWithFlags")]
    pub fn new(device: &Device) -> Result<Self> {
        Self::with_priority(device, Priority::Normal)
    }

    /// Creates a stream of the given priority. Unless the priority is normal, kernels that are
    /// captured on this stream keep it, on whichever stream their graph is launched.
    #[doc(alias = "cudaStreamCreateWithPriority")]
    pub fn with_priority(device: &Device, priority: Priority) -> Result<Self> {
        let level = priority.level(*device)?;
        let mut stream = Self::on(
            device.with_room(|| Timeline::create(*device, level))?,
            level,
            None,
        );
        stream.priority = priority;
        Ok(stream)
    }

    /// Takes ownership of a raw stream, and destroys it on drop. If this call fails, the caller
    /// still owns the stream.
    ///
    /// A green context is one that is limited to some multiprocessors. Its streams are refused
    /// because a graph would not stay on those multiprocessors.
    ///
    /// # Errors
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) for a default stream, which can only
    /// be [borrowed](Self::borrow_raw). [`Unsupported`](crate::ErrorKind::Unsupported) for a stream
    /// of any context but a device's primary one, such as a green context.
    ///
    /// # Safety
    /// `raw` is a live stream. Nothing else destroys it or begins a
    /// capture on it.
    pub unsafe fn from_raw(raw: sys::cudaStream_t) -> Result<Self> {
        if is_default(raw) {
            bail!(
                InvalidArgument,
                "a default stream cannot be owned; use Stream::borrow_raw"
            );
        }
        // SAFETY: the caller's promise.
        let (device, priority) = unsafe { describe(raw) }?;
        let _selected = device.select()?;
        // SAFETY: as above.
        let line = Timeline::new(device, raw, Some(unsafe { Owned::adopt(raw) }));
        let mut stream = Self::on(line, priority, None);
        *stream.is_shared.get_mut() = true;
        Ok(stream)
    }

    /// Gives up ownership of the raw stream, which the caller must destroy. Work that was already
    /// issued stays ordered and safe.
    pub fn into_raw(self) -> Result<sys::cudaStream_t> {
        let stream = self.ready()?.close()?;
        Ok(stream
            .expect("only an owned stream can be moved")
            .into_raw())
    }

    /// Returns the raw handle, which the library still owns: do not destroy it or begin a capture
    /// on it.
    ///
    /// The library does not see work that is issued directly on the handle. Use
    /// [`Queue::foreign`](crate::Queue::foreign) for work on the library's buffers.
    pub fn as_raw(&self) -> sys::cudaStream_t {
        self.is_shared.store(true, Ordering::Relaxed);
        self.line.raw()
    }

    /// The device that the stream runs work on.
    #[inline]
    pub fn device(&self) -> Device {
        self.line.device()
    }

    /// The priority that the stream was created with.
    pub fn priority(&self) -> Priority {
        self.priority
    }

    /// The stream's priority as CUDA numbers it: 0 is normal, and lower is more urgent.
    #[doc(alias = "cudaStreamGetPriority")]
    pub fn priority_level(&self) -> i32 {
        self.level
    }

    /// Waits for everything issued on this stream.
    ///
    /// Driver 580 may never report a kernel's trap if kernels of other processes on the same card
    /// trap at the same time. This call, other waits and futures then hang, as
    /// `cudaStreamSynchronize` does in plain C++.
    ///
    /// # Errors
    /// [`DeviceLost`](crate::ErrorKind::DeviceLost) if a kernel faulted, and
    /// [`HostPanic`](crate::ErrorKind::HostPanic) if a host function among the awaited work
    /// panicked. With `CUDA_GRAPH_CHECK=1`, [`Check`](crate::ErrorKind::Check) if earlier work
    /// changed a buffer that it was passed as `&`.
    #[doc(alias = "cudaStreamSynchronize")]
    pub fn synchronize(&self) -> Result<()> {
        let line = self.ready()?;
        self.device()
            .check_steps_for_wait(Awaitable::Stream(line.id()))?;
        let seq = line.synchronize()?;
        self.report_panics(seq)
    }

    /// Reports the host panics that a wait for this stream's operation `seq` covers.
    pub(crate) fn report_panics(&self, seq: u64) -> Result<()> {
        self.device()
            .report_panics(&[self.line.point(seq)])
            .inspect_err(|_| {
                // The next wait then covers only later work.
                self.line.advance(false);
            })
    }

    /// Whether everything issued on this stream is done.
    #[doc(alias = "cudaStreamQuery")]
    pub fn is_idle(&self) -> Result<bool> {
        let line = self.ready()?;
        let seq = line.issued();
        let idle = self.device().run_relaxed(|| {
            // SAFETY: the stream is live.
            is_done("cudaStreamQuery", unsafe {
                sys::cudaStreamQuery(line.raw())
            })
        })?;
        if idle {
            line.reached(seq);
        }
        Ok(idle)
    }

    pub(super) fn on(line: Arc<Timeline>, level: i32, thread: Option<ThreadId>) -> Self {
        line.device().load_builtins();
        Self {
            line,
            priority: if level == 0 {
                Priority::Normal
            } else {
                Priority::Level(level)
            },
            level,
            thread,
            open_to_safe_code: false,
            is_shared: AtomicBool::new(false),
            capture: Mutex::new(None),
            capturing: AtomicBool::new(false),
        }
    }

    /// The L2 window that other code has set on it, if any.
    pub(crate) fn l2_window(&self) -> Result<Option<sys::cudaAccessPolicyWindow>> {
        let id = sys::cudaLaunchAttributeID::cudaLaunchAttributeAccessPolicyWindow;
        // SAFETY: the stream is live, and the value is read as the attribute that was asked for.
        let window = self.device().run(|| unsafe {
            out(|value| cuda!(cudaStreamGetAttribute(self.line.raw(), id, value)))
                .map(|value: sys::cudaLaunchAttributeValue| value.accessPolicyWindow)
        })?;
        Ok((window.num_bytes > 0).then_some(window))
    }

    /// Whether other code can issue work on it.
    pub(crate) fn is_shared(&self) -> bool {
        self.line.is_borrowed() || self.is_shared.load(Ordering::Relaxed)
    }

    pub(crate) fn is_open_to_safe_code(&self) -> bool {
        self.open_to_safe_code
    }

    pub(crate) fn timeline(&self) -> &Arc<Timeline> {
        &self.line
    }

    /// The timeline, once it is certain that work can be issued on it.
    #[inline]
    pub(crate) fn ready(&self) -> Result<&Arc<Timeline>> {
        self.device().usable()?;
        if self.needs_making_ready() {
            self.make_ready()?;
        }
        Ok(&self.line)
    }

    /// [`ready`](Self::ready), where that has nothing to do or to refuse.
    #[inline]
    pub(crate) fn ready_as_it_is(&self) -> Option<&Arc<Timeline>> {
        (self.device().usable().is_ok() && !self.needs_making_ready()).then_some(&self.line)
    }

    #[inline]
    fn needs_making_ready(&self) -> bool {
        self.line.is_borrowed() || self.capturing.load(Ordering::Acquire)
    }

    fn make_ready(&self) -> Result<()> {
        if self
            .thread
            .is_some_and(|thread| thread != thread::current().id())
        {
            bail!(
                WrongContext,
                "a per-thread stream was used from another thread"
            );
        }
        if self.capturing.load(Ordering::Acquire) {
            // A live session borrows the stream exclusively, so a capture that is found here was forgotten. Other
            // threads wait on the lock until its capture has ended.
            let _later = self.device().defer_releases();
            let mut capture = lock(&self.capture);
            *capture = None;
            self.capturing.store(false, Ordering::Release);
        }
        if self.line.is_borrowed()
            && self
                .device()
                // SAFETY: the stream is live.
                .run(|| unsafe { is_capturing(self.line.raw()) })?
        {
            bail!(
                Capture,
                "other code is capturing this borrowed stream; use it after that capture ends"
            );
        }
        Ok(())
    }

    pub(crate) fn lock_capture(&self) -> MutexGuard<'_, Option<Box<dyn Any + Send>>> {
        lock(&self.capture)
    }

    pub(crate) fn keep_capture(&mut self, state: Box<dyn Any + Send>) {
        *self.capturing.get_mut() = true;
        *self.capture_state() = Some(state);
    }

    pub(crate) fn take_capture(&mut self) -> Option<Box<dyn Any + Send>> {
        *self.capturing.get_mut() = false;
        self.capture_state().take()
    }

    pub(crate) fn capture_state(&mut self) -> &mut Option<Box<dyn Any + Send>> {
        self.capture
            .get_mut()
            .unwrap_or_else(PoisonError::into_inner)
    }
}

/// # Safety
/// `raw` is live.
unsafe fn is_capturing(raw: sys::cudaStream_t) -> Result<bool> {
    let mut status = cudaStreamCaptureStatus::cudaStreamCaptureStatusNone;
    // SAFETY: the caller's promise; the output is a valid place.
    unsafe { cuda!(cudaStreamIsCapturing(raw, &mut status)) }?;
    Ok(status != cudaStreamCaptureStatus::cudaStreamCaptureStatusNone)
}

/// Whether `raw` means a stream of whichever context is current.
fn is_default(raw: sys::cudaStream_t) -> bool {
    [
        std::ptr::null_mut(),
        sys::cudaStreamLegacy,
        sys::cudaStreamPerThread,
    ]
    .contains(&raw)
}

/// The device and priority of a raw stream.
///
/// # Safety
/// `raw` is live.
pub(super) unsafe fn describe(raw: sys::cudaStream_t) -> Result<(Device, i32)> {
    super::availability()?;
    // SAFETY: the caller's promise; the outputs are valid places.
    unsafe {
        // The runtime would give a thread that has no context one on device 0.
        let context = (!is_default(raw))
            .then(|| out(|context| driver!(cuStreamGetCtx(raw, context))))
            .transpose()?;
        let _current = context
            .map(|context| CurrentContext::enter(context))
            .transpose()?;
        // Asking a capturing stream about itself could ruin the capture.
        if is_capturing(raw)? {
            bail!(
                Capture,
                "other code is capturing this stream; use it after that capture ends"
            );
        }
        let device =
            Device::new(out(|ordinal| cuda!(cudaStreamGetDevice(raw, ordinal)))? as usize)?;
        if out(|context| driver!(cuCtxGetCurrent(context)))? != device.context()? {
            bail!(
                Unsupported,
                "the stream is of a green context, or of another that is not the device's primary one. Graphs \
                 are built in the primary context, and would not keep to that stream's multiprocessors"
            );
        }
        Ok((
            device,
            device.run(|| out(|priority| cuda!(cudaStreamGetPriority(raw, priority))))?,
        ))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let (line, capture) = (self.line.clone(), self.take_capture());
        let close = move || {
            drop(capture);
            // If this fails, the stream stays with its timeline, which can still mark it on demand.
            let _ = retry_once(|| line.close());
        };
        if forked() || in_callback() {
            self.device().run_after(ReleaseAfter::Now, close);
        } else {
            close();
        }
    }
}

impl AsRef<Stream> for Stream {
    fn as_ref(&self) -> &Stream {
        self
    }
}

debug_as!(Stream, |this| id: this.line.id(), device: this.device(), priority: this.priority);
