//! Turns C arguments into types that the model can use without `unsafe`.

use std::ffi::c_void;
use std::ptr::NonNull;

use cuda_graph_sys as sys;

use crate::model::error::{INVALID, Result};

/// What a parameter of the C type `Raw` can be received as.
pub trait Argument<Raw> {
    /// # Safety
    ///
    /// `raw` is null, or valid for what `Self` does with it while `Self` lives.
    unsafe fn receive(raw: Raw) -> Self;
}

impl<T> Argument<T> for T {
    unsafe fn receive(raw: T) -> T {
        raw
    }
}

/// A handle, or an address that the model does not trust.
impl<T> Argument<*mut T> for usize {
    unsafe fn receive(raw: *mut T) -> usize {
        raw.expose_provenance()
    }
}

impl Argument<*const c_void> for usize {
    unsafe fn receive(raw: *const c_void) -> usize {
        raw.expose_provenance()
    }
}

impl<T> Argument<*const T> for Option<&T> {
    unsafe fn receive(raw: *const T) -> Self {
        // SAFETY: the caller promises that it is null or valid for reads.
        unsafe { raw.as_ref() }
    }
}

impl<T> Argument<*mut T> for Option<&mut T> {
    unsafe fn receive(raw: *mut T) -> Self {
        // SAFETY: the caller promises that it is null, or initialised and valid for writes.
        unsafe { raw.as_mut() }
    }
}

impl Argument<sys::dim3> for [u32; 3] {
    unsafe fn receive(raw: sys::dim3) -> Self {
        extent(raw)
    }
}

pub fn extent(dim: sys::dim3) -> [u32; 3] {
    [dim.x, dim.y, dim.z]
}

/// Where a result goes.
pub struct Out<T>(Option<NonNull<T>>);

impl<T> Argument<*mut T> for Out<T> {
    unsafe fn receive(raw: *mut T) -> Self {
        Self(NonNull::new(raw))
    }
}

impl<T> Out<T> {
    pub fn is_wanted(&self) -> bool {
        self.0.is_some()
    }

    /// For a result that the caller may decline.
    pub fn offer(&self, value: T) {
        // SAFETY: by the contract of `receive`, the pointer is valid for writes.
        self.0.inspect(|to| unsafe { to.write(value) });
    }

    pub fn set(&self, value: T) -> Result {
        self.0.ok_or(INVALID)?;
        self.offer(value);
        Ok(())
    }

    /// Fills the caller's array, if it gave one, as far as `items` go.
    ///
    /// # Safety
    ///
    /// The array has room for `room` elements.
    pub unsafe fn offer_all(&self, room: usize, items: impl Iterator<Item = T>) {
        let Some(to) = self.0 else { return };
        for (index, item) in items.take(room).enumerate() {
            // SAFETY: `index < room`.
            unsafe { to.add(index).write(item) };
        }
    }
}

impl<T> Out<*mut T> {
    /// Sets a handle or an address.
    pub fn set_pointer(&self, address: usize) -> Result {
        self.set(pointer(address))
    }
}

pub fn pointer<T>(address: usize) -> *mut T {
    std::ptr::with_exposed_provenance_mut(address)
}

/// # Safety
///
/// `start` is null, or points at `len` elements that outlive `'a`.
pub unsafe fn array<'a, T>(start: *const T, len: usize) -> Result<&'a [T]> {
    match len {
        0 => Ok(&[]),
        _ if start.is_null() => Err(INVALID.into()),
        // SAFETY: the caller's promise.
        _ => Ok(unsafe { std::slice::from_raw_parts(start, len) }),
    }
}
