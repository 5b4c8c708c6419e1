//! [`Device`], and the state that everything on one device shares.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, Condvar, Mutex, OnceLock};

use cuda_graph_sys as sys;
use once_cell::sync::OnceCell;

use super::changed_inputs::ChangedInputs;
use super::discover::device_states;
use super::panics::PanicLog;
use super::pressure::SpareHolders;
use super::release::ReleaseQueue;
use super::tracker::Tracker;
use super::{Awaitable, Points, Timeline};
use crate::error::{Error, ErrorKind, Result, bail};
use crate::runtime::{PrimaryContext, Relaxed, SelectedContext, cuda, lock, may_call, out};

/// One GPU. Every stream, buffer, kernel and graph belongs to the device that it was made for, and
/// can be used from any thread.
///
/// The library works in the device's primary context, and makes that context only on a device that
/// the program opens. If other code calls `cudaDeviceReset`, every later call on the device fails
/// with `DeviceLost`, and drops do not try to free what the reset has already freed. The library
/// cannot protect a call that is in progress then, or a guard or a slice of pinned memory that you
/// hold: CUDA frees that memory while it is in use.
///
/// ```
/// # cuda_graph_sim::init();
/// let device = cuda_graph::Device::new(0)?;
/// println!("{}: {} bytes free", device.name(), device.memory()?.free);
/// # Ok::<(), cuda_graph::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Device(pub(super) &'static DeviceState);

/// A device's memory in bytes, counting every process that uses it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryInfo {
    /// The size of the device's memory.
    pub total: usize,
    /// The bytes that no process has allocated or reserved.
    pub free: usize,
}

pub(super) struct DeviceState {
    ordinal: i32,
    context: PrimaryContext,
    name: String,
    properties: sys::cudaDeviceProp,
    lost: OnceLock<Error>,
    service: OnceCell<Arc<Timeline>>,
    timelines: Mutex<Vec<Arc<Timeline>>>,
    pub(super) tracker: Mutex<Tracker>,
    /// Signalled when an operation lets go of its buffers.
    pub(super) issued: Condvar,
    pub(super) retired: ReleaseQueue,
    pub(super) spare_holders: SpareHolders,
    pub(super) panics: PanicLog,
    pub(super) changed_inputs: OnceCell<ChangedInputs>,
}

impl DeviceState {
    pub(super) fn new(ordinal: i32) -> Result<Self> {
        // SAFETY: the output is a valid place.
        let properties: sys::cudaDeviceProp = out(|properties| unsafe {
            cuda!(compat::cudaGetDeviceProperties(properties, ordinal))
        })?;
        Ok(Self::with_properties(ordinal, properties))
    }

    fn with_properties(ordinal: i32, properties: sys::cudaDeviceProp) -> Self {
        let bytes = properties.name.iter().map(|c| c.to_ne_bytes()[0]);
        let name: Vec<u8> = bytes.take_while(|&byte| byte != 0).collect();
        Self {
            ordinal,
            context: PrimaryContext::new(ordinal),
            name: String::from_utf8_lossy(&name).into_owned(),
            properties,
            lost: OnceLock::new(),
            service: OnceCell::new(),
            timelines: Mutex::default(),
            tracker: Mutex::default(),
            issued: Condvar::new(),
            retired: ReleaseQueue::default(),
            spare_holders: SpareHolders::default(),
            panics: PanicLog::default(),
            changed_inputs: OnceCell::new(),
        }
    }
}

impl Device {
    /// Returns the device with this ordinal, which is its number in CUDA, counted from 0.
    ///
    /// # Errors
    /// [`Unavailable`](crate::ErrorKind::Unavailable) if there is no usable runtime, driver or GPU,
    /// and [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the machine has no device with
    /// this ordinal.
    pub fn new(ordinal: usize) -> Result<Self> {
        let device_states = device_states()?;
        match device_states.get(ordinal) {
            Some(state) => Ok(Self(state)),
            None => bail!(
                InvalidArgument,
                "there is no device {ordinal}: this machine has {}",
                device_states.len()
            ),
        }
    }

    /// Returns this thread's current device, which is the one that other CUDA code on the thread
    /// uses.
    #[doc(alias = "cudaGetDevice")]
    pub fn current() -> Result<Self> {
        device_states()?;
        // SAFETY: the output is a valid place.
        Self::new(out(|ordinal| unsafe { cuda!(cudaGetDevice(ordinal)) })? as usize)
    }

    /// Makes this the thread's current device, for other CUDA code. The library itself never needs
    /// this call: each of its calls selects its own device, and afterwards restores whatever was
    /// current.
    #[doc(alias = "cudaSetDevice")]
    pub fn make_current(&self) -> Result<()> {
        self.usable()?;
        // SAFETY: takes no pointers.
        self.note(unsafe { cuda!(cudaSetDevice(self.0.ordinal)) })
    }

    /// The device's number in CUDA, as [`new`](Self::new) takes it.
    pub fn ordinal(&self) -> usize {
        self.0.ordinal as usize
    }

    /// The product name.
    #[doc(alias = "cudaGetDeviceProperties")]
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The compute capability, as `(major, minor)`.
    pub fn compute_capability(&self) -> (u32, u32) {
        (
            self.0.properties.major as u32,
            self.0.properties.minor as u32,
        )
    }

    /// The number of streaming multiprocessors.
    pub fn multiprocessors(&self) -> u32 {
        self.0.properties.multiProcessorCount as u32
    }

    /// Returns the device's total and free memory.
    #[doc(alias = "cudaMemGetInfo")]
    pub fn memory(&self) -> Result<MemoryInfo> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the outputs are valid places.
        self.run_relaxed(|| unsafe { cuda!(cudaMemGetInfo(&mut free, &mut total)) })?;
        Ok(MemoryInfo { total, free })
    }

    /// Waits for all work issued through this library on this device.
    ///
    /// Unlike `cudaDeviceSynchronize`, this call does not break a capture that is in progress, and
    /// does not wait for other code's streams.
    ///
    /// # Errors
    /// The same as for [`Stream::synchronize`](crate::Stream::synchronize).
    #[doc(alias = "cudaDeviceSynchronize")]
    pub fn synchronize(&self) -> Result<()> {
        self.usable()?;
        self.check_steps_for_wait(Awaitable::Device)?;
        let points = self.latest_points();
        self.run_relaxed(|| super::Point::wait_all(&points))?;
        self.report_changed_inputs()?;
        self.0.panics.report_to_device(&points)
    }

    pub(crate) fn properties(&self) -> &'static sys::cudaDeviceProp {
        &self.0.properties
    }

    pub(crate) fn raw(&self) -> i32 {
        self.0.ordinal
    }

    #[inline]
    pub(crate) fn is_lost(&self) -> bool {
        self.0.lost.get().is_some()
    }

    #[inline]
    pub(crate) fn usable(&self) -> Result<()> {
        may_call()?;
        self.0.lost.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Runs `calls` with this device current. They must be calls that no capture forbids.
    #[inline]
    pub(crate) fn run<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        self.usable()?;
        self.run_even_if_lost(calls)
    }

    #[inline]
    pub(crate) fn run_even_if_lost<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        let _selected = self.select()?;
        self.note(calls())
    }

    #[inline]
    pub(crate) fn select(&self) -> Result<SelectedContext> {
        self.note(self.0.context.select())
    }

    /// The guards of [`run_relaxed`](Self::run_relaxed), for a caller that needs them only now and then.
    pub(crate) fn relax(&self) -> Result<(Relaxed, SelectedContext)> {
        let selected = self.select()?;
        Ok((self.note(Relaxed::enter())?, selected))
    }

    /// The handle of its primary context. It fails if other code has reset the device, which frees pinned memory too.
    pub(crate) fn context(&self) -> Result<sys::driver::CUcontext> {
        self.usable()?;
        self.note(self.0.context.raw())
    }

    /// [`run`](Self::run) for any calls: the thread is put in relaxed capture mode, so they break no capture.
    pub(crate) fn run_relaxed<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        self.run(|| {
            let _relaxed = Relaxed::enter()?;
            calls()
        })
    }

    /// Remembers the first fault, which every later call then returns.
    #[inline]
    pub(crate) fn note<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| {
            if error.kind() == ErrorKind::DeviceLost {
                self.lose(error)
            } else {
                error
            }
        })
    }

    #[cold]
    pub(crate) fn lose(&self, error: Error) -> Error {
        let describe = || {
            error
                .with_kind(ErrorKind::DeviceLost)
                .context(format_args!("device {} lost", self.0.ordinal))
        };
        self.0.lost.get_or_init(describe).clone()
    }

    /// Fails unless `owner`, the device of the `what`, is this one.
    #[inline]
    pub(crate) fn expect(&self, owner: Device, what: &str) -> Result<()> {
        if owner != *self {
            bail!(
                WrongDevice,
                "the {what} belongs to device {}, but is used on device {}",
                owner.ordinal(),
                self.ordinal()
            );
        }
        Ok(())
    }

    /// The library's own stream, for allocations and frees that have no other.
    pub(crate) fn service(&self) -> Result<&'static Arc<Timeline>> {
        self.0
            .service
            .get_or_try_init(|| Timeline::create(*self, 0))
    }

    pub(super) fn register(&self, timeline: Arc<Timeline>) {
        if lock(&self.0.timelines).len() % 64 == 63 {
            self.forget_finished_timelines();
        }
        lock(&self.0.timelines).push(timeline);
    }

    /// Lets go of dropped streams whose work is done, and of events that have passed.
    pub(super) fn forget_finished_timelines(&self) {
        let mut finished = lock(&self.0.timelines).clone();
        finished.retain(|timeline| timeline.tidy());
        finished.sort_unstable_by_key(|timeline| timeline.id());
        lock(&self.0.timelines).retain(|timeline| {
            finished
                .binary_search_by_key(&timeline.id(), |other| other.id())
                .is_err()
        });
    }

    /// The end of all work so far, on every stream.
    pub(super) fn latest_points(&self) -> Points {
        let timelines = lock(&self.0.timelines);
        timelines.iter().map(Timeline::latest).collect()
    }
}

impl PartialEq for Device {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Eq for Device {}

impl Hash for Device {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.ordinal.hash(state);
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({}, {:?})", self.0.ordinal, self.0.name)
    }
}

// Its locks ignore poison, and no user code runs while their data is half changed.
impl std::panic::UnwindSafe for Device {}
impl std::panic::RefUnwindSafe for Device {}

#[cfg(test)]
mod tests {
    use super::*;

    impl Device {
        /// A device that CUDA does not know, for tests of code that makes no CUDA call.
        pub(crate) fn detached() -> Self {
            let state = DeviceState::with_properties(0, sys::cudaDeviceProp::default());
            Self(Box::leak(Box::new(state)))
        }
    }
}
