//! Finding out whether CUDA works here.

use std::fmt;

use cuda_graph_sys::{self as sys, cudaError_t as Code};
use once_cell::sync::OnceCell;

use super::Device;
use super::device::DeviceState;
use crate::error::{Error, ErrorKind, Result, bail};
use crate::runtime::{cuda, may_call, out, watch_forks};

/// An older driver of the same major version starts, and then refuses the calls that load and describe kernels.
const OLDEST_DRIVER: (u32, u32) = (12, 8);

/// Whether there is a GPU to run on. If there is none, [`availability`] gives the reason.
pub fn is_available() -> bool {
    availability().is_ok()
}

/// Checks that there is a GPU to run on.
///
/// ```
/// if let Err(why) = cuda_graph::availability() {
///     eprintln!("running on the CPU: {why}");
/// }
/// ```
///
/// # Errors
/// [`Unavailable`](crate::ErrorKind::Unavailable) if there is none, with a message that says what
/// is missing.
pub fn availability() -> Result<()> {
    device_states().map(drop)
}

/// Lists every device, in order of ordinal. The list is empty if there is no driver, runtime or
/// GPU.
#[doc(alias = "cudaGetDeviceCount")]
pub fn devices() -> Vec<Device> {
    let states = device_states().unwrap_or_default();
    states.iter().map(Device).collect()
}

/// The versions of CUDA that the program uses, each as `(major, minor)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Versions {
    /// The version of the headers that the program was built with.
    pub toolkit: (u32, u32),
    /// The version of the runtime library, or `None` if it could not be loaded.
    pub runtime: Option<(u32, u32)>,
    /// The newest version that the driver supports, or `None` if there is no driver, or no runtime
    /// to ask.
    pub driver: Option<(u32, u32)>,
}

/// The versions of the toolkit, the runtime and the driver. Works without a GPU.
#[doc(alias = "cudaDriverGetVersion", alias = "cudaRuntimeGetVersion")]
pub fn versions() -> Versions {
    let ask = |call: fn(&mut i32) -> Result<()>| {
        let version = may_call().and_then(|()| out(call)).ok()?;
        (version > 0).then(|| split(version as u32))
    };
    Versions {
        toolkit: split(sys::CUDART_VERSION),
        // SAFETY: the output is a valid place.
        runtime: ask(|version| unsafe { cuda!(cudaRuntimeGetVersion(version)) }),
        // SAFETY: as above.
        driver: ask(|version| unsafe { cuda!(cudaDriverGetVersion(version)) }),
    }
}

fn split(version: u32) -> (u32, u32) {
    (version / 1000, version % 1000 / 10)
}

impl fmt::Display for Versions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |version: Option<(u32, u32)>| {
            version.map_or("none".into(), |(a, b)| format!("{a}.{b}"))
        };
        write!(
            f,
            "toolkit {}, runtime {}, driver {}",
            show(Some(self.toolkit)),
            show(self.runtime),
            show(self.driver)
        )
    }
}

/// A static with a value for each device.
pub(crate) struct PerDevice<T>(OnceCell<Vec<T>>);

impl<T> PerDevice<T> {
    pub(crate) const fn new() -> Self {
        Self(OnceCell::new())
    }

    #[inline]
    pub(crate) fn get(&self, device: Device, new: fn(Device) -> T) -> &T {
        let all = || {
            let states = DEVICES.get().into_iter().flatten();
            states.map(|state| new(Device(state))).collect()
        };
        &self.0.get_or_init(all)[device.ordinal()]
    }
}

/// A failure is not remembered, so that one that passes can be retried.
static DEVICES: OnceCell<Vec<DeviceState>> = OnceCell::new();

pub(super) fn device_states() -> Result<&'static [DeviceState]> {
    may_call()?;
    Ok(DEVICES.get_or_try_init(discover)?)
}

fn discover() -> Result<Vec<DeviceState>> {
    if let Some(error) = sys::load_error() {
        bail!(Unavailable, "{error}");
    }
    // SAFETY: the output is a valid place.
    let count = out(|count| unsafe { cuda!(cudaGetDeviceCount(count)) }).map_err(explain)?;
    watch_forks();
    if count == 0 {
        bail!(
            Unavailable,
            "the driver reports no device; check nvidia-smi and CUDA_VISIBLE_DEVICES"
        );
    }
    // SAFETY: the output is a valid place.
    let driver = out(|version| unsafe { cuda!(cudaDriverGetVersion(version)) })?;
    let (major, minor) = split(driver as u32);
    if (major, minor) < OLDEST_DRIVER {
        bail!(
            Unavailable,
            "the driver supports CUDA {major}.{minor}, but this library needs one for CUDA {}.{}, which is driver 570 or later",
            OLDEST_DRIVER.0,
            OLDEST_DRIVER.1
        );
    }
    (0..count).map(DeviceState::new).collect()
}

fn explain(error: Error) -> Error {
    let Versions {
        toolkit,
        runtime,
        driver,
    } = versions();
    let needed = runtime.unwrap_or(toolkit);
    let error = error.with_kind(ErrorKind::Unavailable);
    match driver {
        // These say more than the versions do.
        _ if error.is(Code::cudaErrorStubLibrary)
            || error.is(Code::cudaErrorInitializationError) =>
        {
            error
        }
        None => error.context("no NVIDIA driver is installed"),
        Some(driver) if driver < needed => error.context(format_args!(
            "the driver supports CUDA {}.{}, but this program uses the CUDA {}.{} runtime",
            driver.0, driver.1, needed.0, needed.1
        )),
        Some(_) => error,
    }
}
