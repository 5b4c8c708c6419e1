//! An error that gives back the value which the failed call took.

use std::fmt;

use crate::error::Error;

/// The error of a call that takes ownership of a value. It holds that value, so that the caller can
/// have it back.
pub struct Rejected<T>(Box<(Error, T)>);

impl<T> Rejected<T> {
    pub(super) fn new(error: Error, value: T) -> Self {
        Self(Box::new((error, value)))
    }

    /// Why the call failed.
    pub fn error(&self) -> &Error {
        &self.0.0
    }

    /// Returns the value, as it was before the call.
    pub fn into_inner(self) -> T {
        self.0.1
    }

    /// Drops the value, and returns the error.
    // A second `From` for `Error` would break programs in which `?` is all that gives a closure its error type.
    pub fn into_error(self) -> Error {
        self.0.0
    }
}

impl<T> fmt::Display for Rejected<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self.error(), f)
    }
}

impl<T> fmt::Debug for Rejected<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.error(), f)
    }
}

impl<T> std::error::Error for Rejected<T> {}
