//! The host's access to pinned and managed memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use crate::device::Resource;
use crate::track::Access;

/// Keeps conflicting device work from being issued, from before the wait for earlier work until drop.
pub(super) struct GuardClaim<'a>(pub(super) &'a Resource, pub(super) Access);

impl Drop for GuardClaim<'_> {
    fn drop(&mut self) {
        self.0.drop_guard(self.1);
    }
}

impl GuardClaim<'_> {
    fn slice<T>(&self) -> *mut [T] {
        let start = if self.0.bytes == 0 {
            std::ptr::dangling_mut()
        } else {
            self.0.address as *mut T
        };
        std::ptr::slice_from_raw_parts_mut(start, self.0.bytes / size_of::<T>())
    }
}

/// Lets the host read a [`PinnedBuffer`](crate::PinnedBuffer) or a
/// [`ManagedBuffer`](crate::ManagedBuffer) as a slice. While the guard lives, issuing work that
/// writes the buffer fails with [`Busy`](crate::ErrorKind::Busy).
pub struct ReadGuard<'a, T>(GuardClaim<'a>, PhantomData<&'a [T]>);

/// Lets the host use a [`PinnedBuffer`](crate::PinnedBuffer) or a
/// [`ManagedBuffer`](crate::ManagedBuffer) as a mutable slice. While the guard lives, issuing work
/// that uses the buffer fails with [`Busy`](crate::ErrorKind::Busy).
///
/// A guard of either kind that is given to `mem::forget` counts as held until the next write guard.
pub struct WriteGuard<'a, T>(GuardClaim<'a>, PhantomData<&'a mut [T]>);

macro_rules! guards {
    ($($guard:ident)*) => {$(
        impl<'a, T> $guard<'a, T> {
            pub(super) fn of(claim: GuardClaim<'a>) -> Self {
                Self(claim, PhantomData)
            }
        }

        impl<T> Deref for $guard<'_, T> {
            type Target = [T];

            fn deref(&self) -> &[T] {
                // SAFETY: the buffer holds initialised `Pod` elements. Earlier writes have finished,
                // and the claim keeps new ones out.
                unsafe { &*self.0.slice() }
            }
        }

        impl<T: fmt::Debug> fmt::Debug for $guard<'_, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                (**self).fmt(f)
            }
        }
    )*};
}

guards!(ReadGuard WriteGuard);

impl<T> DerefMut for WriteGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`; this claim also waited for readers, and keeps new ones out.
        unsafe { &mut *self.0.slice() }
    }
}
