//! An atomic, optional function pointer.

use core::marker::PhantomData;
use core::sync::atomic::{AtomicPtr, Ordering};
use core::{mem, ptr};

/// Holds the replacement of one function. `F` is always a function pointer.
#[derive(Debug)]
pub struct Slot<F> {
    address: AtomicPtr<()>,
    signature: PhantomData<fn(F) -> F>,
}

impl<F: Copy> Slot<F> {
    /// Private to the crate, which is what keeps `F` a function pointer.
    pub(super) const fn empty() -> Self {
        assert!(size_of::<F>() == size_of::<*mut ()>());
        Self {
            address: AtomicPtr::new(ptr::null_mut()),
            signature: PhantomData,
        }
    }

    /// Sends every later call, on any thread, to `function`.
    ///
    /// Callers rely on what the C function promises, so `function` must keep those promises.
    pub fn set(&self, function: F) {
        // SAFETY: `F` is a function pointer of the size of an address.
        let address = unsafe { mem::transmute_copy::<F, *mut ()>(&function) };
        self.address.store(address, Ordering::Release);
    }

    /// Removes the replacement.
    pub fn clear(&self) {
        self.address.store(ptr::null_mut(), Ordering::Release);
    }

    /// The replacement, if there is one.
    #[inline]
    pub fn get(&self) -> Option<F> {
        let address = self.address.load(Ordering::Acquire);
        // SAFETY: only `set` stores an address other than null, and it came from an `F`.
        (!address.is_null()).then(|| unsafe { mem::transmute_copy::<*mut (), F>(&address) })
    }
}
