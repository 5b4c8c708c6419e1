//! Versions, statuses, and the boundary that every call passes.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use cuda_graph::{Error, ErrorKind};

use crate::wording::in_c;

/// The release that this header came from, as `major * 1000000 + minor * 1000 + patch`.
pub const CGR_RELEASE: u32 = 2000;

/// `CGR_OK`, or the broad cause of a failure. Later releases may add values.
pub type cgr_status = i32;

/// The call succeeded.
pub const CGR_OK: cgr_status = 0;
/// An argument is null, of the wrong kind or out of range.
pub const CGR_INVALID_ARGUMENT: cgr_status = 1;
/// There is no usable runtime, driver or device.
pub const CGR_UNAVAILABLE: cgr_status = 2;
/// A kernel faulted. The device cannot be used again in this process.
pub const CGR_DEVICE_LOST: cgr_status = 3;
/// The device, the host or a pool's limit has no room.
pub const CGR_OUT_OF_MEMORY: cgr_status = 4;
/// A handle belongs to another device.
pub const CGR_WRONG_DEVICE: cgr_status = 5;
/// A capture or a running callback holds what the call needs.
pub const CGR_BUSY: cgr_status = 6;
/// A module could not be compiled or loaded.
pub const CGR_BAD_MODULE: cgr_status = 7;
/// No kernel or graph has that name or key.
pub const CGR_NOT_FOUND: cgr_status = 8;
/// A capture could not begin, or was broken.
pub const CGR_CAPTURE_FAILED: cgr_status = 9;
/// The exec cannot take that update, and is unchanged.
pub const CGR_REFUSED: cgr_status = 10;
/// CUDA or this device does not allow it.
pub const CGR_UNSUPPORTED: cgr_status = 11;
/// A graph, a module or a kernel's arguments are too large.
pub const CGR_LIMIT_EXCEEDED: cgr_status = 12;
/// The call came from a forked child or a host function, or used a queue or a per-thread stream out of its place.
pub const CGR_WRONG_CONTEXT: cgr_status = 13;
/// Any other failure of a CUDA call, which the message names.
pub const CGR_CUDA_FAILED: cgr_status = 14;
/// The caller's callback returned a value other than 0, or a host function failed. The message gives the value
/// or the reason.
pub const CGR_CALLBACK_FAILED: cgr_status = 15;
/// A bug in the library.
pub const CGR_INTERNAL: cgr_status = 16;
/// One of the library's checks found a mistake in the program, which the message explains.
pub const CGR_CHECK_FAILED: cgr_status = 17;
/// The work uses a buffer or an arena that is asleep.
pub const CGR_ASLEEP: cgr_status = 18;
/// The work to import differs from one call to the next. Any graph of it would repeat one call, so use a manager.
pub const CGR_VARIES: cgr_status = 19;

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

/// The `CGR_RELEASE` of the library that is running. With at least that of its header, a program has all it needs.
#[unsafe(no_mangle)]
pub extern "C" fn cgr_release() -> u32 {
    CGR_RELEASE
}

/// Why this thread's latest failed call failed, in UTF-8; empty if none has. The text is for people
/// and may change. It is valid until the thread's next failed call.
#[unsafe(no_mangle)]
pub extern "C" fn cgr_error_message() -> *const c_char {
    MESSAGE
        .try_with(|message| message.borrow().as_ptr())
        .unwrap_or(c"the thread is exiting, and keeps no message".as_ptr())
}

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    status: cgr_status,
    message: String,
}

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

impl Failure {
    pub(crate) fn new(status: cgr_status, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { status, message }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(CGR_INVALID_ARGUMENT, message)
    }

    pub(crate) fn unless_zero(returned: i32) -> Result {
        if returned == 0 {
            return Ok(());
        }
        let message = format!("the callback returned {returned}");
        Err(Self::new(CGR_CALLBACK_FAILED, message))
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let of_kind = match error.kind() {
            ErrorKind::InvalidArgument => CGR_INVALID_ARGUMENT,
            ErrorKind::Unavailable => CGR_UNAVAILABLE,
            ErrorKind::DeviceLost => CGR_DEVICE_LOST,
            ErrorKind::OutOfMemory => CGR_OUT_OF_MEMORY,
            ErrorKind::WrongDevice => CGR_WRONG_DEVICE,
            ErrorKind::Busy => CGR_BUSY,
            ErrorKind::Module => CGR_BAD_MODULE,
            ErrorKind::NotFound => CGR_NOT_FOUND,
            ErrorKind::Capture => CGR_CAPTURE_FAILED,
            ErrorKind::Refused => CGR_REFUSED,
            ErrorKind::Unsupported => CGR_UNSUPPORTED,
            ErrorKind::LimitExceeded => CGR_LIMIT_EXCEEDED,
            ErrorKind::WrongContext => CGR_WRONG_CONTEXT,
            ErrorKind::Cuda => CGR_CUDA_FAILED,
            ErrorKind::Check => CGR_CHECK_FAILED,
            ErrorKind::Asleep => CGR_ASLEEP,
            ErrorKind::Varies => CGR_VARIES,
            ErrorKind::HostPanic => CGR_CALLBACK_FAILED,
            _ => CGR_INTERNAL,
        };
        // A callback's failure keeps its status, and gains the library's advice.
        let status = (error.downcast_ref::<Self>()).map_or(of_kind, |ours| ours.status);
        Self::new(status, in_c(&error.to_string()))
    }
}

pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

/// Turns a panic into a failure.
pub(crate) fn catching(body: impl FnOnce() -> Result) -> Result {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| {
        let text = (payload.downcast_ref::<String>().map(String::as_str))
            .or_else(|| payload.downcast_ref::<&str>().copied())
            .unwrap_or("no reason was given");
        let message = format!("the library panicked: {text}");
        Err(Failure::new(CGR_INTERNAL, message))
    })
}

/// Runs the body of an exported function.
pub(crate) fn boundary(body: impl FnOnce() -> Result) -> cgr_status {
    let Err(Failure { status, message }) = catching(body) else {
        return CGR_OK;
    };
    let message = c_string(&message);
    // The slot is gone in `atexit` handlers, which still get their status.
    let _ = MESSAGE.try_with(|slot| slot.replace(message));
    status
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    fn message() -> String {
        // SAFETY: it is a C string until this thread's next failure.
        let text = unsafe { CStr::from_ptr(cgr_error_message()) };
        text.to_string_lossy().into()
    }

    #[test]
    fn a_panic_becomes_a_status_and_a_message_of_its_own_thread() {
        assert_eq!(boundary(|| panic!("a\0b")), CGR_INTERNAL);
        assert_eq!(boundary(|| Ok(())), CGR_OK);
        assert_eq!(message(), "the library panicked: a\\0b");
        assert_eq!(std::thread::spawn(message).join().unwrap(), "");
    }

    #[test]
    fn the_release_is_the_packages() {
        let parts = env!("CARGO_PKG_VERSION").split(['.', '-']).take(3);
        let number = parts.fold(0, |sum, part| sum * 1000 + part.parse::<u32>().unwrap());
        assert_eq!(cgr_release(), number);
    }
}
