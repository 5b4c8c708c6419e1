//! The runtime's functions, resolved by the linker.

#![allow(missing_docs)]

use crate::types::*;

macro_rules! runtime_functions {
    ($($declarations:tt)*) => {
        unsafe extern "C" { $($declarations)* }
    };
}

include_functions!();
