//! The runtime's functions, each of which first looks for a replacement.

#![allow(clippy::too_many_arguments)]

use core::any::TypeId;

use super::{OBSERVER, ON_UNMODELLED, slots};
use crate::fallback::status_as;
use crate::types::*;

/// The observer's answer to a call of a function that returns `R`.
pub(crate) fn observe<R: Copy + 'static>(symbol: &'static str) -> Option<R> {
    let observer = OBSERVER
        .get()
        .filter(|_| TypeId::of::<R>() == TypeId::of::<cudaError_t>())?;
    status_as(observer(cuda_13_name(symbol))?)
}

fn cuda_13_name(symbol: &'static str) -> &'static str {
    let plain = symbol
        .strip_suffix("_v2")
        .or_else(|| symbol.strip_suffix("_v3"));
    plain.filter(|_| cfg!(not(cuda_13_0))).unwrap_or(symbol)
}

// These have the Rust ABI, so that a panic in test equipment fails a test and aborts nothing.
macro_rules! runtime_functions {
    ($(pub fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)?;)*) => {$(
        /// # Safety
        ///
        /// As for the C function of this name.
        #[inline]
        pub unsafe fn $name($($argument: $type),*) $(-> $result)? {
            if let Some(answer) = observe(stringify!($name)) {
                answer
            } else if let Some(replacement) = slots::$name.get() {
                // SAFETY: a replacement has the C function's contract, which the caller upholds.
                unsafe { replacement($($argument),*) }
            } else if let Some(on_unmodelled) = ON_UNMODELLED.get() {
                on_unmodelled(stringify!($name));
                fallback!($name($($argument),*), cudaError_t::cudaErrorNotSupported)
            } else {
                // SAFETY: the caller upholds the C function's contract.
                unsafe { crate::real::$name($($argument),*) }
            }
        }
    )*};
}

include_functions!();
