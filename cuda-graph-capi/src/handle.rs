//! Handles, and the other pointers that C passes.
//!
//! A call holds a share of each handle that it is given, so a callback may destroy one under it.

use std::any::{TypeId, type_name};
use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use cuda_graph::Device;

use crate::status::{Failure, Result, boundary, cgr_status};

/// What a handle points at. The kind comes first, so it can be read without knowing `T`.
#[repr(C)]
pub(crate) struct Tagged<T> {
    kind: TypeId,
    value: T,
}

impl<T> Deref for Tagged<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

/// A share of what `handle` stands for.
///
/// # Safety
/// `handle` is null, or a handle of any kind that has not been destroyed.
pub(crate) unsafe fn get<T: 'static>(handle: *const T) -> Result<Arc<Tagged<T>>> {
    let name = || type_name::<T>().rsplit(':').next().unwrap_or_default();
    if handle.is_null() {
        return Err(Failure::invalid(format!("the {} is null", name())));
    }
    let tagged = handle.cast::<Tagged<T>>();
    // SAFETY: every handle starts with its kind. A queue, which points at nothing, is misaligned.
    if !tagged.is_aligned() || unsafe { tagged.cast::<TypeId>().read() } != TypeId::of::<T>() {
        return Err(Failure::invalid(format!("the handle is not a {}", name())));
    }
    // SAFETY: it came from `new_handle`, and the caller's share is still there.
    unsafe {
        Arc::increment_strong_count(tagged);
        Ok(Arc::from_raw(tagged))
    }
}

/// The whole of a function that makes a handle. `out` is null after a failure.
///
/// # Safety
/// `out` is null or valid for writes.
pub(crate) unsafe fn create<T: 'static>(
    out: *mut *mut T,
    make: impl FnOnce() -> Result<T>,
) -> cgr_status {
    boundary(|| {
        // Nothing can give a warning before the first handle is made.
        crate::warnings::listen();
        // SAFETY: the caller's promise.
        unsafe { put(out, std::ptr::null_mut()) }?;
        // SAFETY: as above.
        unsafe { put(out, new_handle(make()?)) }
    })
}

pub(crate) fn new_handle<T: 'static>(value: T) -> *mut T {
    let kind = TypeId::of::<T>();
    Arc::into_raw(Arc::new(Tagged { kind, value }))
        .cast_mut()
        .cast()
}

/// The whole of a function that destroys a handle.
///
/// # Safety
/// As for [`get`], and the caller does not use `handle` again.
pub(crate) unsafe fn destroy<T: 'static>(handle: *mut T) -> cgr_status {
    boundary(|| {
        if !handle.is_null() {
            // SAFETY: the caller's promise, and `get` checks the kind.
            unsafe {
                let _last = get(handle)?;
                Arc::decrement_strong_count(handle.cast::<Tagged<T>>());
            }
        }
        Ok(())
    })
}

/// # Safety
/// `out` is null or valid for writes.
pub(crate) unsafe fn put<T>(out: *mut T, value: T) -> Result {
    // SAFETY: the caller's promise.
    let out = unsafe { out.cast::<MaybeUninit<T>>().as_mut() };
    out.ok_or_else(|| Failure::invalid("the output pointer is null"))?
        .write(value);
    Ok(())
}

/// The caller's bytes. Null is fine if there are none.
pub(crate) fn raw_bytes(start: *const c_void, len: usize, what: &str) -> Result<*mut [u8]> {
    let start = match (start.is_null(), len) {
        (_, 0) => std::ptr::dangling_mut(),
        (true, _) => return Err(Failure::invalid(format!("the {what} is null"))),
        _ if len > isize::MAX as usize => {
            return Err(Failure::invalid(format!("no {what} has {len} bytes")));
        }
        _ => start.cast_mut().cast(),
    };
    Ok(std::ptr::slice_from_raw_parts_mut(start, len))
}

/// The caller's array. Null is fine if it is empty.
///
/// # Safety
/// `start` is null, or valid for `count` elements during `'a`.
pub(crate) unsafe fn slice_of<'a, T>(start: *const T, count: usize, what: &str) -> Result<&'a [T]> {
    raw_bytes(start.cast(), count.saturating_mul(size_of::<T>()), what)?;
    if count == 0 {
        return Ok(&[]);
    }
    // SAFETY: the caller's promise, and `raw_bytes` has refused null and too large a count.
    Ok(unsafe { std::slice::from_raw_parts(start, count) })
}

/// # Safety
/// `text` is null, or a C string during `'a`.
pub(crate) unsafe fn text_of<'a>(text: *const c_char, what: &str) -> Result<Cow<'a, str>> {
    if text.is_null() {
        return Err(Failure::invalid(format!("the {what} is null")));
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { CStr::from_ptr(text) }.to_string_lossy())
}

pub(crate) fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos() as u64
}

pub(crate) fn device_of(ordinal: i32) -> Result<Device> {
    let index = usize::try_from(ordinal)
        .map_err(|_| Failure::invalid(format!("the device number, {ordinal}, is negative")))?;
    Ok(Device::new(index)?)
}
