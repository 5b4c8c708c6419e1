//! Asks the driver, which needs no toolkit, about this machine.

use std::ffi::{c_int, c_uint};
use std::sync::OnceLock;

use libloading::Library;

use crate::sys_build::version::Version;

/// The newest CUDA that the driver supports, if there is a driver and it has a GPU.
pub fn with_gpu() -> Option<Version> {
    static ANSWER: OnceLock<Option<Version>> = OnceLock::new();
    *ANSWER.get_or_init(ask)
}

fn ask() -> Option<Version> {
    type Init = unsafe extern "C" fn(c_uint) -> c_int;
    type Query = unsafe extern "C" fn(*mut c_int) -> c_int;
    let name = if cfg!(windows) {
        "nvcuda.dll"
    } else {
        "libcuda.so.1"
    };
    let (mut count, mut version) = (0, 0);
    // SAFETY: the driver's initialisers have no preconditions, the signatures are those of cuda.h,
    // and the library stays loaded for the threads that it starts.
    let answered = unsafe {
        let driver = Box::leak(Box::new(Library::new(name).ok()?));
        driver.get::<Init>("cuInit").ok()?(0) == 0
            && driver.get::<Query>("cuDeviceGetCount").ok()?(&mut count) == 0
            && driver.get::<Query>("cuDriverGetVersion").ok()?(&mut version) == 0
    };
    (answered && count > 0).then_some(Version(version.unsigned_abs()))
}
