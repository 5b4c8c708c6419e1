//! The runtime's functions, each resolved when it is first called.

#![allow(missing_docs, clippy::too_many_arguments)]

use core::ffi::c_void;

use super::library::Symbol;
use crate::types::*;

macro_rules! runtime_functions {
    ($(pub fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)?;)*) => {$(
        /// # Safety
        ///
        /// As for the C function of this name.
        #[inline]
        pub unsafe extern "C" fn $name($($argument: $type),*) $(-> $result)? {
            type Function = unsafe extern "C" fn($($type),*) $(-> $result)?;
            static SYMBOL: Symbol = Symbol::new();
            match SYMBOL.address(concat!(stringify!($name), "\0")) {
                // SAFETY: the runtime is of the bindings' major version, so the symbol has this
                // signature, and it stays loaded. The caller upholds the function's contract.
                Ok(address) => unsafe {
                    core::mem::transmute::<*mut c_void, Function>(address)($($argument),*)
                },
                Err(status) => fallback!($name($($argument),*), status),
            }
        }
    )*};
}

include_functions!();
